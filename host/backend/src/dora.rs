//! The operations of DoRA, which gives each output of a linear layer with LoRA a trained magnitude.
//!
//! The layer's matrix is W + scale · B·A, with each row divided by its norm n and multiplied by its magnitude m. So an
//! output changes by the factor m / n. The operations add the *correction* (m − n) / n times the output, which is
//! exactly nothing while m = n. An output whose norm is zero gets no correction, and its magnitude gets no gradient.

use crate::{Buf, DType, Result};

/// The norms of the rows of W + scale · B·A, without that matrix: n[i]² = |W[i]|² + 2 · scale · B[i] · cross[:, i].
#[derive(Clone, Copy, Debug)]
pub struct RowNorms {
    /// W may have any type, and may be quantized.
    pub weight: Buf, // [out, in]
    pub b: Buf, // [out, rank], f32
    /// A·(W + scale/2 · B·A)ᵀ, which follows from A·Wᵀ and A·Aᵀ.
    pub cross: Buf, // [rank, out], f32
    pub scale: f32,
}

/// Values in the shape of a layer's output, of which the part without the bias is used: `values − bias`.
#[derive(Clone, Copy, Debug)]
pub struct Unbiased {
    /// The values may be strided.
    pub values: Buf, // [tokens, out]
    pub bias: Option<Buf>, // [1, out], f32
}

/// DoRA's correction to some outputs: (magnitudes − norms) / norms · x, column by column.
#[derive(Clone, Copy, Debug)]
pub struct DoraCorrection {
    pub x: Unbiased,
    pub magnitudes: Buf, // [1, out], f32
    pub norms: Buf,      // [1, out], f32
}

/// The part of [`Backend`](crate::Backend) for DoRA.
pub trait DoraOps {
    /// Writes the norms, as one row of f32. A square that rounding has made negative counts as zero.
    fn row_norms(&mut self, op: &RowNorms, norms: Buf) -> Result;

    /// Writes the correction to `out`, or adds it if `accumulate`. `out` may be strided, and may be `op.x.values`.
    fn dora_correction(&mut self, op: &DoraCorrection, out: Buf, accumulate: bool) -> Result;

    /// Adds Σ dy · x / norms to `grad`, where the sum is over the tokens. `grad` and `norms` are one row of f32 each,
    /// and `dy` may be strided.
    fn add_magnitude_grad(&mut self, grad: Buf, dy: Buf, x: Unbiased, norms: Buf) -> Result;
}

impl RowNorms {
    pub(crate) fn is_valid(&self, norms: Buf) -> bool {
        let [outputs, rank] = self.b.shape();
        self.weight.rows == outputs
            && self.weight.cols > 0
            && self.weight.dtype != DType::U32
            && self.b.dtype == DType::F32
            && self.cross.is([rank, outputs], DType::F32)
            && norms.is([1, outputs], DType::F32)
            && [self.weight, self.b, self.cross].iter().all(|buf| buf.is_contiguous())
    }
}

impl Unbiased {
    /// Tells whether the bias and each of `rows` has one f32 for each column of the values.
    pub(crate) fn agrees_with(&self, rows: [Buf; 2]) -> bool {
        rows.iter().chain(&self.bias).all(|row| row.is([1, self.values.cols], DType::F32))
    }
}
