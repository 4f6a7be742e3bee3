//! The operations of the gated delta rule.

use super::Candle;
use crate::DeltaOps;

impl DeltaOps for Candle {}
