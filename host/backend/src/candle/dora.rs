//! The specification of DoRA's operations.

use candle_core::Tensor;

use super::{Candle, Computed};
use crate::{Buf, DoraCorrection, DoraOps, Result, RowNorms, Unbiased};

/// Returns `x / norms`, or zero where a norm is zero.
fn over_norms(x: &Tensor, norms: &Tensor) -> Computed {
    norms.eq(0.0)?.where_cond(&x.zeros_like()?, &(x / norms)?)
}

impl Candle {
    fn unbiased(&self, x: Unbiased) -> Computed {
        let values = self.get(x.values)?;
        match x.bias {
            Some(bias) => values.broadcast_sub(&self.get(bias)?),
            None => Ok(values),
        }
    }
}

impl DoraOps for Candle {
    fn row_norms(&mut self, op: &RowNorms, norms: Buf) -> Result {
        let of_weight = self.get(op.weight)?.sqr()?.sum(1)?;
        let of_lora = (self.get(op.b)? * self.get(op.cross)?.t()?)?.sum(1)?;
        let squares = (of_weight + (of_lora * (2.0 * f64::from(op.scale)))?)?;
        self.put(norms, squares.relu()?.sqrt())
    }

    fn dora_correction(&mut self, op: &DoraCorrection, out: Buf, accumulate: bool) -> Result {
        let norms = self.get(op.norms)?;
        let factors = over_norms(&(self.get(op.magnitudes)? - &norms)?, &norms)?;
        self.put_or_add(out, self.unbiased(op.x)?.broadcast_mul(&factors), accumulate)
    }

    fn add_magnitude_grad(&mut self, grad: Buf, dy: Buf, x: Unbiased, norms: Buf) -> Result {
        let sums = (self.get(dy)? * self.unbiased(x)?)?.sum_keepdim(0)?;
        self.put_or_add(grad, over_norms(&sums, &self.get(norms)?), true)
    }
}
