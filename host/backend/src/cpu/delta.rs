//! The operations of the gated delta rule.

use super::Cpu;
use crate::DeltaOps;

impl DeltaOps for Cpu {}
