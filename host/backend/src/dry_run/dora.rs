//! The work of DoRA's operations.

use super::DryRun;
use crate::buf::refuse_frozen;
use crate::{Buf, DoraCorrection, DoraOps, Result, RowNorms, Unbiased};

impl DoraOps for DryRun {
    fn row_norms(&mut self, op: &RowNorms, norms: Buf) -> Result {
        refuse_frozen("row_norms", &[norms])?;
        self.work += self.costs.weight * op.weight.elements() as f64;
        self.count_elementwise(op.b)
    }

    fn dora_correction(&mut self, _: &DoraCorrection, out: Buf, _: bool) -> Result {
        refuse_frozen("dora_correction", &[out])?;
        self.count_elementwise(out)
    }

    fn add_magnitude_grad(&mut self, grad: Buf, dy: Buf, _: Unbiased, _: Buf) -> Result {
        refuse_frozen("add_magnitude_grad", &[grad])?;
        self.count_elementwise(dy)
    }
}
