//! The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), which is the recurrence of Qwen3.5's linear attention.
//!
//! # In chunks
//!
//! The tuned backends turn the recurrence into matrix products over `CHUNK` tokens at a time, wherever rows begin. A
//! row's start is a decay α of zero. For one head in one chunk, let S be the state that enters, and let the rows of Q,
//! K, V and U be the tokens' q, k, v and u. A vector before `∘` scales the rows of a matrix.
//!
//! | Name | Is |
//! |---|---|
//! | L[t, s] | the decay from token s to token t, which is zero for s > t |
//! | entering[t] | the decay from the state that enters to token t |
//! | leaving[s] | the decay from token s to the state that leaves |
//! | through | the decay from the state that enters to the one that leaves |
//! | P | L ∘ Q·Kᵀ |
//! | T | L ∘ (I + β ∘ K·Kᵀ below its diagonal)⁻¹ |
//!
//! Each update depends on the earlier ones, and T solves that triangular system. The forward is:
//!
//! ```text
//! U  = T·(β ∘ (V - entering ∘ K·S))
//! O  = entering ∘ Q·S + P·U
//! S' = through · S + Kᵀ·(leaving ∘ U)
//! ```
//!
//! With dR as the gradient for the right side of that system, the backward is:
//!
//! ```text
//! dR = Tᵀ·(Pᵀ·dO + leaving ∘ K·dS')
//! dV = β ∘ dR
//! dS = through · dS' + Qᵀ·(entering ∘ dO) - Kᵀ·(entering ∘ dV)
//! G  = L ∘ dO·Uᵀ, the gradient for Q·Kᵀ
//! H  = -L ∘ dV·Uᵀ below its diagonal, the gradient for K·Kᵀ
//! dQ = entering ∘ dO·Sᵀ + G·K
//! dK = -entering ∘ dV·Sᵀ + leaving ∘ U·dS'ᵀ + H·K + Gᵀ·Q + Hᵀ·K
//! db = (1 - β) · (dR·u), for each token
//! ```
//!
//! The gradient for a token's log α is the sum of what flows along the paths that α decays: those that start before the
//! token, at an update or at S, and end at or after it, at a token or at S'.
//!
//! Three choices keep this accurate. Decays are running products, since differences of summed logarithms would lose
//! digits after one strong decay. T comes from forward substitution, since the powers in a series for it would grow
//! huge where keys repeat. And only the products that read a state may round their operands, since the terms of a sum
//! over tokens then cancel.

use std::ops::Range;

use crate::{Buf, DType, Result};

/// The widest key head, and the widest value head, that every backend can scan.
pub const MAX_DELTA_DIM: usize = 128;

/// The number of tokens in a chunk.
pub(crate) const CHUNK: usize = 64;
/// The number of tokens between two checkpoints of the state. The scratch holds one such *span* at a time.
pub(crate) const SPAN: usize = 16 * CHUNK;
/// What the L2 norms of q and k add under their root.
pub(crate) const L2_NORM_EPS: f32 = 1e-6;

/// The part of [`Backend`](crate::Backend) for the gated delta rule.
pub trait DeltaOps {
    /// Writes o to `out`, as `[tokens, value_width]`, and writes `op.checkpoints`.
    fn delta_scan(&mut self, op: &DeltaScan, out: Buf) -> Result;

    /// Writes the gradients for `op.rule.qkv` and `op.rule.gates`. It reads the checkpoints that the forward wrote.
    fn delta_scan_backward(&mut self, op: &DeltaScan, d_out: Buf, d_qkv: Buf, d_gates: Buf) -> Result;

    /// Runs the recurrence for generation, from cached states that it updates. Each row of `runs` (u32) names a first
    /// token, the token after the last, and a row of `states` (f32, each `[value_heads, key_dim, value_dim]`). No two
    /// runs may share a token or a state.
    fn delta_scan_cached(&mut self, rule: &DeltaRule, runs: Buf, states: Buf, out: Buf) -> Result;
}

/// The sizes of a gated DeltaNet mixer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    /// The number of heads of q and of k. Neighbouring value heads share one.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// The inputs of the gated delta rule. Each value head has a state S of `[key_dim, value_dim]`, and for each token:
///
/// ```text
/// α = exp(-exp(a_log) · softplus(a + dt_bias))    β = sigmoid(b)
/// u = β · (v - α · Sᵀ·k)    S ← α · S + k ⊗ u    o = Sᵀ·q
/// ```
///
/// Before that, each head of q and of k is divided by √(Σx² + 10⁻⁶), and q also by √key_dim.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    pub shape: DeltaShape,
    pub qkv: Buf, // [tokens, channels]: q, then k, then v
    /// b, and then a. It may be strided, and so may its gradient.
    pub gates: Buf, // [tokens, 2 · value_heads]
    pub dt_bias: Buf, // [1, value_heads], f32
    pub a_log: Buf, // [1, value_heads], f32
}

/// The gated delta rule over rows that lie end to end. The state is zero where a row begins.
#[derive(Clone, Copy, Debug)]
pub struct DeltaScan {
    pub rule: DeltaRule,
    pub positions: Buf, // [tokens, 1], u32: each token's place in its row
    /// The state after each span of tokens, in an f32 buffer of the shape that [`DeltaShape::checkpoints`] gives.
    pub checkpoints: Buf,
    /// An f32 buffer of the shape that [`DeltaShape::scratch`] gives. Nothing in it outlives an operation.
    pub scratch: Buf,
}

impl DeltaShape {
    /// Returns the width of q, and of k.
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    /// Returns the width of v, and of o.
    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Returns the width of q, k and v together.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Returns the number of values in the states of all heads.
    pub fn state_len(self) -> usize {
        self.key_dim * self.value_width()
    }

    /// Returns the shape of a scan's checkpoints.
    pub fn checkpoints(self, tokens: usize) -> [usize; 2] {
        [tokens.div_ceil(SPAN), self.state_len()]
    }

    /// Returns the shape of a scan's scratch, which stops growing after one span. A GPU fills it with the matrices of
    /// `cuda/delta.rs`. The CPU needs less.
    pub fn scratch(self, tokens: usize) -> [usize; 2] {
        let Self { value_heads, key_dim, value_dim, .. } = self;
        let per_token = 4 + 4 * key_dim + 3 * value_dim + key_dim.max(value_dim) + 4 * CHUNK;
        let per_chunk = value_heads * CHUNK * per_token + 2 * self.state_len();
        [tokens.min(SPAN).div_ceil(CHUNK) * per_chunk + self.state_len(), 1]
    }

    pub(crate) fn heads_per_key(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Returns the number of values in one head's state.
    pub(crate) fn head_state_len(self) -> usize {
        self.key_dim * self.value_dim
    }

    /// Returns a value head's columns of v, or of o.
    pub(crate) fn value_cols(self, head: usize) -> Range<usize> {
        head * self.value_dim..(head + 1) * self.value_dim
    }

    /// Returns the length that the queries are normalized to.
    pub(crate) fn query_length(self) -> f32 {
        1.0 / (self.key_dim as f32).sqrt()
    }
}

impl DeltaRule {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        let shape @ DeltaShape { key_heads, value_heads, key_dim, value_dim } = self.shape;
        let tokens = self.qkv.rows;
        [key_dim, value_dim].iter().all(|dim| (1..=MAX_DELTA_DIM).contains(dim))
            && value_heads > 0
            && value_heads.is_multiple_of(key_heads)
            && self.qkv.cols == shape.channels()
            && self.gates.shape() == [tokens, 2 * value_heads]
            && out.shape() == [tokens, shape.value_width()]
            && [self.dt_bias, self.a_log].iter().all(|buf| buf.is([1, value_heads], DType::F32))
            && [self.qkv, out].iter().all(|buf| buf.is_contiguous())
    }

    pub(crate) fn inputs(&self) -> [Buf; 4] {
        [self.qkv, self.gates, self.dt_bias, self.a_log]
    }

    /// Narrows the inputs to some of their tokens.
    pub(crate) fn slice(&self, tokens: Range<usize>) -> Self {
        Self { qkv: self.qkv.slice(tokens.clone()), gates: self.gates.slice(tokens), ..*self }
    }
}

impl DeltaScan {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        self.rule.is_valid(out)
            && self.positions.is([out.rows, 1], DType::U32)
            && self.checkpoints.is(self.rule.shape.checkpoints(out.rows), DType::F32)
            && self.scratch.is(self.rule.shape.scratch(out.rows), DType::F32)
            && [self.positions, self.checkpoints, self.scratch].iter().all(|buf| buf.is_contiguous())
    }
}
