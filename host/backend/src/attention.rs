//! The arguments of attention and of rotary position embeddings (RoPE).

use crate::Buf;

/// The widest attention head that every backend supports.
pub const MAX_HEAD_DIM: usize = 256;

/// Which two elements of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Element `i` is paired with `i + dim/2`.
    RotateHalf,
    /// Element `2i` is paired with `2i + 1`, in the first half of the head only.
    Interleaved,
}

impl RopeStyle {
    /// Returns the size of the heads that `angles` was made for.
    pub(crate) fn head_dim(self, angles: Buf) -> usize {
        if self == Self::RotateHalf { angles.cols } else { 2 * angles.cols }
    }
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
    pub lse: Buf, // [tokens, heads], f32: the log of each softmax's denominator
    pub head_dim: usize,
    /// The sliding window: a token sees at most this many tokens, counting itself.
    pub window: Option<usize>,
    /// The lengths of the rows that lie end to end. No token sees another row.
    pub row_lens: &'a [usize],
    /// Each token's position in its row, which tells a kernel the same as `row_lens`.
    pub positions: Buf, // [tokens, 1], u32
}

impl Attention<'_> {
    /// Returns the window, or the number of tokens if that is less.
    pub(crate) fn effective_window(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(self.out.rows)
    }

    pub(crate) fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }
}
