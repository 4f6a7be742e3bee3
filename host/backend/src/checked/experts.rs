//! The checks of the operations of mixtures of experts.

use super::Checked;
use crate::{Backend, ExpertOps};

impl<B: Backend> ExpertOps for Checked<B> {}
