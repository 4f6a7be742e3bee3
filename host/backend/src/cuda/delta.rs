//! The operations of the gated delta rule.

use super::Cuda;
use crate::DeltaOps;

impl DeltaOps for Cuda {}
