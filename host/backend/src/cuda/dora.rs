//! Launches DoRA's kernels.

use super::gpu::{arguments, checked_cast};
use super::{Cuda, SCRATCH};
use crate::{Buf, DType, DoraCorrection, DoraOps, Result, RowNorms, Unbiased};

/// The magnitudes' gradient is first summed over spans of tokens, side by side. There are at most this many spans.
const MAX_SPANS: usize = 64;
/// The fewest tokens in a span, unless it is the last one.
const MIN_SPAN_TOKENS: usize = 16;

/// `dora.cu` declares the same layout.
#[repr(C)]
struct NormArgs {
    norms: u64,
    b: u64,
    cross: u64,
    rank: u32,
    scale: f32,
}

impl DoraOps for Cuda {
    fn row_norms(&mut self, op: &RowNorms, norms: Buf) -> Result {
        let [norms, b, cross] = [norms, op.b, op.cross].map(|buf| self.gpu.address(buf));
        let args = NormArgs { norms, b, cross, rank: checked_cast(op.b.cols)?, scale: op.scale };
        let shape = op.weight.shape();
        if op.weight.dtype.is_quantized() {
            self.launch_per_row("dora_quantized_norms", shape, arguments![self.quantized_matrix(op.weight)?, args])
        } else {
            self.launch_per_row("dora_norms", shape, arguments![self.gpu.tensor(op.weight), args])
        }
    }

    fn dora_correction(&mut self, op: &DoraCorrection, out: Buf, accumulate: bool) -> Result {
        let shape = out.shape();
        let bias = self.tensor_or_null(op.x.bias);
        let [out, x, magnitudes, norms] = self.tensors([out, op.x.values, op.magnitudes, op.norms]);
        let add = u32::from(accumulate);
        self.launch_elementwise("dora_correction", shape, arguments![out, x, bias, magnitudes, norms, add])
    }

    fn add_magnitude_grad(&mut self, grad: Buf, dy: Buf, x: Unbiased, norms: Buf) -> Result {
        let [tokens, outputs] = dy.shape();
        if dy.elements() == 0 {
            return Ok(());
        }
        let most_spans = (SCRATCH / grad.bytes().len()).clamp(1, MAX_SPANS);
        let span_tokens = tokens.div_ceil(most_spans).max(MIN_SPAN_TOKENS);
        let spans = tokens.div_ceil(span_tokens);
        let sums = self.scratch().push([spans, outputs], DType::F32)?;
        let bias = self.tensor_or_null(x.bias);
        let [grad, sums, dy, x, norms] = self.tensors([grad, sums, dy, x.values, norms]);
        self.launch_elementwise(
            "dora_span_sums",
            [spans, outputs],
            arguments![sums, dy, x, bias, tokens as u64, span_tokens as u64],
        )?;
        self.launch_elementwise("dora_magnitude_grad", [1, outputs], arguments![grad, sums, norms, spans as u64])
    }
}
