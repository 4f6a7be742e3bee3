//! The arguments of attention.

use crate::{Buf, DType};

/// The widest attention head that every backend supports.
pub const MAX_HEAD_DIM: usize = 512;

/// Returns 1/√head_dim, by which most models multiply their scores.
pub fn usual_attention_scale(head_dim: usize) -> f32 {
    1.0 / (head_dim as f32).sqrt()
}

/// Tells whether there are either no sinks, or one for each of `heads`.
pub(crate) fn sinks_are_valid(sinks: Option<Buf>, heads: usize) -> bool {
    sinks.is_none_or(|sinks| sinks.is([1, heads], DType::F32))
}

/// Queries, keys and values, or their gradients. Each may be strided, with a stride of its own.
#[derive(Clone, Copy, Debug)]
pub struct Qkv {
    pub q: Buf, // [tokens, heads · dim]
    pub k: Buf, // [tokens, kv_heads · dim]
    pub v: Buf, // [tokens, kv_heads · dim]
}

/// Causal grouped-query attention over packed rows.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub heads: Qkv,
    pub out: Buf, // [tokens, heads · dim]
    pub lse: Buf, // [tokens, heads], f32: the log of each softmax's denominator, which includes the sink
    pub head_dim: usize,
    /// The positive factor of the scores, which is usually [`usual_attention_scale`](crate::usual_attention_scale).
    pub scale: f32,
    /// A sink is one more score in each of a head's softmaxes, which has no value, and which `scale` does not
    /// multiply. It gets no gradient.
    pub sinks: Option<Buf>, // [1, heads], f32
    /// The sliding window: a token sees at most this many tokens, counting itself.
    pub window: Option<usize>,
    /// The lengths of the rows that lie end to end. No token sees another row.
    pub row_lens: &'a [usize],
    /// Each token's position in its row, which tells a kernel the same as `row_lens`.
    pub positions: Buf, // [tokens, 1], u32
}

impl Attention<'_> {
    /// Lists the buffers that the forward reads.
    pub(crate) fn inputs(&self) -> Vec<Buf> {
        let mut inputs = vec![self.heads.q, self.heads.k, self.heads.v, self.positions];
        inputs.extend(self.sinks);
        inputs
    }

    /// Returns the window, or the number of tokens if that is less.
    pub(crate) fn effective_window(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(self.out.rows)
    }
}
