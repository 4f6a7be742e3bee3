//! The operations of mixtures of experts.

use super::DryRun;
use crate::ExpertOps;

impl ExpertOps for DryRun {}
