//! The specification of the short convolution and of Mamba-2's scan, over whole rows.

use candle_core::Tensor;

use super::{Candle, Computed, HOST};
use crate::{Buf, Conv, Scan, ScanShape};

impl Candle {
    /// Concatenates what `of_row(start, len)` gives for each row of tokens.
    pub(super) fn by_row(&self, positions: Buf, of_row: impl Fn(usize, usize) -> Computed) -> Computed {
        let positions = self.get(positions)?.flatten_all()?.to_vec1::<u32>()?;
        let mut start = 0;
        let mut rows = Vec::new();
        for row in positions.chunk_by(|_, next| *next > 0) {
            rows.push(of_row(start, row.len())?);
            start += row.len();
        }
        Tensor::cat(&rows, 0)
    }

    pub(super) fn causal_conv(&self, op: &Conv, x: &Tensor) -> Computed {
        let weight = self.get(op.weight)?;
        let taps = op.weight.rows;
        self.by_row(op.positions, |start, len| {
            let padded = x.narrow(0, start, len)?.pad_with_zeros(0, taps - 1, 0)?;
            let mut sum = op.bias.map_or_else(|| weight.narrow(0, 0, 1)?.zeros_like(), |bias| self.get(bias))?;
            for tap in 0..taps {
                sum = sum.broadcast_add(&padded.narrow(0, tap, len)?.broadcast_mul(&weight.get(tap)?)?)?;
            }
            if op.silu { sum.silu() } else { Ok(sum) }
        })
    }

    /// Computes the recurrence written out, in f64: y[t] = Σ (C[t]·B[s]) · decay(s to t) · Δ[s] · x[s] + d · x[t].
    pub(super) fn selective_scan(&self, op: &Scan, xbc: &Tensor, dt: &Tensor) -> Computed {
        let shape @ ScanShape { heads, head_dim, groups, state } = op.shape;
        let [low, high] = op.dt_limits;
        let wide = |x: &Tensor| x.to_dtype(candle_core::DType::F64);
        let per_head = |buf| wide(&self.get(buf)?)?.reshape((heads, 1, 1));
        self.by_row(op.positions, |start, len| {
            // This gives `[heads, len, dim]` from `own` vectors for each token, which neighbouring heads share.
            let by_head = |x: &Tensor, first, own, dim| {
                let x = wide(&x.narrow(0, start, len)?.narrow(1, first, own * dim)?)?.reshape((len, own, 1, dim))?;
                x.repeat((1, 1, heads / own, 1))?.reshape((len, heads, dim))?.transpose(0, 1)?.contiguous()
            };
            let x = by_head(xbc, 0, heads, head_dim)?;
            let [b, c] = shape.bc_cols(0).map(|at| by_head(xbc, at.start, groups, state));
            let softplus = (by_head(dt, 0, heads, 1)?.broadcast_add(&per_head(op.dt_bias)?)?.exp()? + 1.0)?.log()?;
            let delta = softplus.clamp(f64::from(low), f64::from(high))?;
            let earlier = Tensor::tril2(len, candle_core::DType::F64, HOST)?;
            let logs = earlier.broadcast_matmul(&delta.broadcast_mul(&per_head(op.a_log)?.exp()?.neg()?)?)?;
            let decay = logs.broadcast_sub(&logs.t()?)?.broadcast_mul(&earlier)?.exp()?.broadcast_mul(&earlier)?;
            let mixed = (c?.matmul(&b?.t()?)? * decay)?.matmul(&x.broadcast_mul(&delta)?)?;
            let y = (mixed + x.broadcast_mul(&per_head(op.d)?)?)?;
            y.transpose(0, 1)?.reshape((len, shape.inner()))?.to_dtype(candle_core::DType::F32)
        })
    }
}
