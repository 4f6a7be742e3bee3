//! The operations of mixtures of experts.
//!
//! A router assigns each token to `top_k` experts. The tokens × `top_k` *assignments* are sorted by expert, and each
//! becomes one *sorted row* of the activations. So no buffer's size depends on the routing, and only the device knows
//! where one expert's rows end and the next one's begin. A layer's forward is:
//!
//! 1. [`route`](ExpertOps::route) and [`sort_by_expert`](ExpertOps::sort_by_expert);
//! 2. [`gather`](crate::Backend::gather) with [`ExpertOrder::tokens`], which copies each token to its sorted rows;
//! 3. a [`grouped_matmul`](ExpertOps::grouped_matmul) for each of the experts' projections;
//! 4. [`combine`](ExpertOps::combine), which sums each token's rows.

use crate::{Buf, Operand, Result};

/// The most experts that a layer may have.
pub const MAX_EXPERTS: usize = 1024;
/// The most experts that a token may be assigned to.
pub const MAX_TOP_K: usize = 32;

/// A router's choice of experts for each token. A token's weight for expert e is softmax(logits)[e] · scales[e].
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub logits: Buf, // [tokens, experts], f32 or bf16
    /// Whether the softmax is over the chosen experts alone, which is the same as renormalizing their probabilities.
    pub renormalize: bool,
    pub expert_scales: Option<Buf>, // [1, experts]
    /// The chosen experts, from the highest logit down. Among equal logits the lowest id comes first. A NaN counts as
    /// the highest logit, as in PyTorch, and makes the token's weights NaN.
    pub ids: Buf, // [tokens, top_k], u32
}

/// The assignments in the order of their experts. Those of one expert are in the order of their tokens.
#[derive(Clone, Copy, Debug)]
pub struct ExpertOrder {
    /// Expert e has the sorted rows from `offsets[e]` up to `offsets[e + 1]`.
    pub offsets: Buf, // [experts + 1, 1], u32
    /// The token of each sorted row.
    pub tokens: Buf, // [tokens · top_k, 1], u32
    /// The sorted row of each assignment.
    pub rows: Buf, // [tokens, top_k], u32
}

/// A product in which each expert's sorted rows meet that expert's matrix: `scale · x·W[e] + bias[e]`.
#[derive(Clone, Copy, Debug)]
pub struct GroupedMatmul {
    /// The [`ExpertOrder::offsets`] of the rows of `x`.
    pub offsets: Buf,
    /// The sorted rows, in f32 or bf16. They may be strided.
    pub x: Buf,
    /// The experts' matrices, stacked as `[experts · out, in]`, in any type. They may be strided. `stack.t()` gives
    /// x·W[e]ᵀ for a forward, and `stack.n()` gives dy·W[e] for a backward. If `x` is bf16, the weights may be rounded
    /// to bf16 too.
    pub weights: Operand,
    pub scale: f32,
    /// A row for each expert, with the columns of the output.
    pub bias: Option<Buf>,
    /// Whether the result is added to the output.
    pub accumulate: bool,
}

/// The gradient for a stack of experts' matrices: `scale · dyᵀ·x`, over each expert's sorted rows.
#[derive(Clone, Copy, Debug)]
pub struct GroupedWeightGrad {
    /// The [`ExpertOrder::offsets`] of the rows of `dy` and `x`.
    pub offsets: Buf,
    /// The gradient for the product's output. It has the type of `x`, and both may be strided.
    pub dy: Buf, // [rows, out]
    pub x: Buf, // [rows, in]
    pub scale: f32,
    /// Whether the result is added to the output. Otherwise an expert without rows gets zeros.
    pub accumulate: bool,
}

/// The part of [`Backend`](crate::Backend) for mixtures of experts. No operation's number of kernel launches depends on
/// the number of experts.
pub trait ExpertOps {
    /// Writes `op.ids`, and the routing weight of each of them to `weights` (f32).
    fn route(&mut self, op: &Routing, weights: Buf) -> Result;

    /// Writes the gradient for `op.logits` from that for the routing weights (f32). It reads the `op.ids` that `route`
    /// wrote.
    fn route_backward(&mut self, op: &Routing, d_weights: Buf, d_logits: Buf) -> Result;

    /// Writes all of `order` from the [`Routing::ids`].
    fn sort_by_expert(&mut self, ids: Buf, order: ExpertOrder) -> Result;

    /// Writes the product to `out`, which has the type of `op.x` or is f32, and may be strided. Each sum is in f32, and
    /// is rounded once.
    fn grouped_matmul(&mut self, op: &GroupedMatmul, out: Buf) -> Result;

    /// Writes the gradient to `grad`, which is f32 and `[experts · out, in]`.
    fn grouped_weight_grad(&mut self, op: &GroupedWeightGrad, grad: Buf) -> Result;

    /// Writes `out[t] = Σ weights[t, k] · sorted[rows[t, k]]`, or adds it if `accumulate`. `rows` is
    /// [`ExpertOrder::rows`], and the sum runs in the order of k.
    ///
    /// Without `weights` this is the backward of the `gather` into sorted rows. Its own backward is that `gather`, and
    /// then `weigh_backward`.
    fn combine(&mut self, out: Buf, sorted: Buf, rows: Buf, weights: Option<Buf>, accumulate: bool) -> Result;

    /// Runs the backward of multiplying each row of `sorted` by its routing weight. For r = `rows[t, k]`, it writes
    /// `d_weights[t, k] = grad[r] · sorted[r]`, and then multiplies `grad[r]` by `weights[t, k]`.
    /// `grad` and `sorted` may be strided.
    fn weigh_backward(&mut self, grad: Buf, sorted: Buf, rows: Buf, weights: Buf, d_weights: Buf) -> Result;

    /// Writes `out[t] = sigmoid(gate[t]) · x[t]`, or adds it if `accumulate`. `gate` is one column, and may be strided.
    fn gate_rows(&mut self, out: Buf, x: Buf, gate: Buf, accumulate: bool) -> Result;

    /// Replaces the `x` and `gate` of `gate_rows` with their gradients.
    fn gate_rows_backward(&mut self, x: Buf, gate: Buf, d_out: Buf) -> Result;

    /// Writes `out = xᵀ` in the type of `out`, or adds it if `accumulate`. PEFT stores the experts' B as the transpose
    /// of a stack.
    fn transpose(&mut self, out: Buf, x: Buf, accumulate: bool) -> Result;
}

impl Routing {
    pub(crate) fn experts(&self) -> usize {
        self.logits.cols
    }

    pub(crate) fn top_k(&self) -> usize {
        self.ids.cols
    }
}

/// Returns the number of experts that an [`ExpertOrder::offsets`] describes.
pub(crate) fn expert_count(offsets: Buf) -> usize {
    offsets.rows.saturating_sub(1)
}

impl GroupedMatmul {
    /// Returns the shape in which one expert's matrix is stored.
    pub(crate) fn stored_shape(&self) -> [usize; 2] {
        [self.weights.buf.rows / expert_count(self.offsets), self.weights.buf.cols]
    }

    /// Returns one expert's matrix.
    pub(crate) fn weights_of(&self, expert: usize) -> Operand {
        let [rows, _] = self.stored_shape();
        Operand { buf: self.weights.buf.slice(expert * rows..(expert + 1) * rows), ..self.weights }
    }
}
