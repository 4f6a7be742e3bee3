//! The operations of mixtures of experts.

use super::Candle;
use crate::ExpertOps;

impl ExpertOps for Candle {}
