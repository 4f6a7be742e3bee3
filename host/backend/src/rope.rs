//! The arguments of what attention does to its queries and keys first: a norm of each head, and rotary position
//! embeddings (RoPE).

use crate::{Buf, MAX_HEAD_DIM};

/// Which two elements of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Element `i` is paired with `i + dim/2`.
    RotateHalf,
    /// Element `2i` is paired with `2i + 1`, in the first half of the head only.
    Interleaved,
}

/// The rotation of one batch's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// The output of [`Backend::rope_angles`](crate::Backend::rope_angles).
    pub angles: Buf, // [tokens, 2 · pairs]
    pub style: RopeStyle,
}

/// The RMSNorm of one head.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorm {
    pub weight: Buf, // [1, head_dim]
    pub eps: f32,
}

/// The norms of the queries' heads and of the keys' heads.
#[derive(Clone, Copy, Debug)]
pub struct QkNorms {
    pub q: HeadNorm,
    pub k: HeadNorm,
}

/// rope(norm(head)), for every head of the queries and the keys. Either step may be left out.
#[derive(Clone, Copy, Debug)]
pub struct QkNormRope {
    /// Each row holds a token's query heads, and then its key heads. It may be strided.
    pub qk: Buf, // [tokens, (heads + kv_heads) · head_dim]
    pub query_heads: usize,
    pub head_dim: usize,
    pub norms: Option<QkNorms>,
    pub rotation: Option<Rotation>,
}

impl QkNormRope {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        let rotation_is_valid = |Rotation { angles, style }: Rotation| {
            let head_dim = if style == RopeStyle::RotateHalf { angles.cols } else { 2 * angles.cols };
            angles.rows == out.rows && angles.cols.is_multiple_of(2) && head_dim == self.head_dim
        };
        let norms_are_valid = |QkNorms { q, k }| [q, k].iter().all(|norm| norm.weight.shape() == [1, self.head_dim]);
        (1..=MAX_HEAD_DIM).contains(&self.head_dim)
            && out.shape() == self.qk.shape()
            && out.cols.is_multiple_of(self.head_dim)
            && self.query_heads <= out.cols / self.head_dim
            && self.rotation.is_none_or(rotation_is_valid)
            && self.norms.is_none_or(norms_are_valid)
    }

    /// Lists the buffers that the operation reads besides `qk`.
    pub(crate) fn constants(&self) -> Vec<Buf> {
        let mut constants = Vec::new();
        if let Some(QkNorms { q, k }) = self.norms {
            constants.extend([q.weight, k.weight]);
        }
        if let Some(rotation) = self.rotation {
            constants.push(rotation.angles);
        }
        constants
    }
}
