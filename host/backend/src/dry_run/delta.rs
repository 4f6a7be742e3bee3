//! The operations of the gated delta rule.

use super::DryRun;
use crate::DeltaOps;

impl DeltaOps for DryRun {}
