//! The operations of mixtures of experts.

use super::Cuda;
use crate::ExpertOps;

impl ExpertOps for Cuda {}
