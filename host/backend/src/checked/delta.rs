//! The checks of the operations of the gated delta rule.

use super::Checked;
use crate::{Backend, DeltaOps};

impl<B: Backend> DeltaOps for Checked<B> {}
