//! The arguments of attention and of rotary position embeddings (RoPE).

use crate::Buf;

/// The widest attention head that every backend takes.
pub const MAX_HEAD_DIM: usize = 256;

/// Which two elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// `i` and `i + dim/2`.
    RotateHalf,
    /// `2i` and `2i + 1`, in the first half of the head only.
    Interleaved,
}

impl RopeStyle {
    pub(crate) fn head_dim(self, angles: Buf) -> usize {
        if self == Self::RotateHalf { angles.cols } else { 2 * angles.cols }
    }
}

/// Queries, keys and values, or their gradients.
#[derive(Clone, Copy, Debug)]
pub struct Qkv {
    pub q: Buf, // [tokens, heads · dim]
    pub k: Buf, // [tokens, kv_heads · dim]
    pub v: Buf, // [tokens, kv_heads · dim]
}

#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub heads: Qkv,
    pub out: Buf, // [tokens, heads · dim]
    pub lse: Buf, // [tokens, heads], f32: the log of each softmax's denominator
    pub head_dim: usize,
    /// A token sees at most this many, counting itself.
    pub window: Option<usize>,
    /// The lengths of the rows that lie end to end. No token sees another row.
    pub row_lens: &'a [usize],
    /// The same, for the device: each token's place in its row.
    pub positions: Buf, // [tokens, 1], u32
}

impl Attention<'_> {
    /// The window, or the number of tokens if that is less.
    pub(crate) fn effective_window(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(self.out.rows)
    }

    pub(crate) fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }
}
