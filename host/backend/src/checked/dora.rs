//! The checks of DoRA's operations.

use super::{Checked, same_shape};
use crate::buf::refuse_frozen;
use crate::{Backend, Buf, DoraCorrection, DoraOps, Result, RowNorms, Unbiased};

impl<B: Backend> DoraOps for Checked<B> {
    fn row_norms(&mut self, op: &RowNorms, norms: Buf) -> Result {
        refuse_frozen("row_norms", &[norms])?;
        self.check_access("row_norms", op.is_valid(norms), &[norms], &[op.weight, op.b, op.cross])?.row_norms(op, norms)
    }

    fn dora_correction(&mut self, op: &DoraCorrection, out: Buf, accumulate: bool) -> Result {
        let valid = same_shape(&[out, op.x.values]) && op.x.agrees_with([op.magnitudes, op.norms]);
        let mut reads = vec![op.magnitudes, op.norms];
        reads.extend(op.x.bias);
        if op.x.values != out {
            reads.push(op.x.values);
        }
        self.check_strided("dora_correction", valid, &[out], &reads)?.dora_correction(op, out, accumulate)
    }

    fn add_magnitude_grad(&mut self, grad: Buf, dy: Buf, x: Unbiased, norms: Buf) -> Result {
        let valid = same_shape(&[dy, x.values]) && x.agrees_with([grad, norms]);
        let mut reads = vec![dy, x.values, norms];
        reads.extend(x.bias);
        self.check_strided("add_magnitude_grad", valid, &[grad], &reads)?.add_magnitude_grad(grad, dy, x, norms)
    }
}
