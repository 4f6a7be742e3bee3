//! The operations of mixtures of experts.

use super::Cpu;
use crate::ExpertOps;

impl ExpertOps for Cpu {}
