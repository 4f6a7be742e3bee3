//! The arguments of what attention does to its queries and keys first: a norm of each head, rotary position embeddings
//! (RoPE), and a scale of the queries.

use crate::{Buf, DType, MAX_HEAD_DIM};

fn has_id_for_each_token(ids: Buf, tokens: usize) -> bool {
    ids.is([tokens, 1], DType::U32) && ids.is_contiguous()
}

/// magnitude · [cos a, sin a] for each token, where a = position · frequencies.
#[derive(Clone, Copy, Debug)]
pub struct RopeAngles {
    pub positions: Buf,   // [tokens, 1], u32
    pub frequencies: Buf, // [tables, pairs]
    /// The row of `frequencies` that each token takes. Without it, all take the first.
    pub table_of_token: Option<Buf>, // [tokens, 1], u32
    /// YaRN and longrope lengthen the values that they rotate by this factor.
    pub magnitude: f32,
}

impl RopeAngles {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        has_id_for_each_token(self.positions, out.rows)
            && self.table_of_token.is_none_or(|tables| has_id_for_each_token(tables, out.rows))
            && self.frequencies.rows > 0
            && out.cols == 2 * self.frequencies.cols
    }

    /// Lists the buffers that the operation reads.
    pub(crate) fn inputs(&self) -> Vec<Buf> {
        let mut inputs = vec![self.positions, self.frequencies];
        inputs.extend(self.table_of_token);
        inputs
    }
}

/// Which two elements of a head RoPE rotates together. The first `2 · pairs` elements rotate, and the rest stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Element `i` is paired with `i + pairs`.
    RotateHalf,
    /// Element `2i` is paired with `2i + 1`. The pairs fill exactly the first half of the head.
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

/// A factor of 1 + beta · ln(1 + ⌊position / period⌋) on each of a token's queries.
#[derive(Clone, Copy, Debug)]
pub struct QueryScale {
    pub positions: Buf, // [tokens, 1], u32
    pub beta: f32,
    pub period: u32,
}

/// scale(rope(norm(head))), for every head of the queries and the keys. Any of the steps may be left out.
#[derive(Clone, Copy, Debug)]
pub struct QkNormRope {
    /// Each row holds a token's query heads, and then its key heads. There may be none of either. It may be strided.
    pub qk: Buf, // [tokens, (heads + kv_heads) · head_dim]
    pub query_heads: usize,
    pub head_dim: usize,
    pub norms: Option<QkNorms>,
    pub rotation: Option<Rotation>,
    pub query_scale: Option<QueryScale>,
}

impl QkNormRope {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        let rotation_is_valid = |Rotation { angles, style }: Rotation| {
            let fits_in_head = match style {
                RopeStyle::RotateHalf => (2..=self.head_dim).contains(&angles.cols),
                RopeStyle::Interleaved => 2 * angles.cols == self.head_dim,
            };
            angles.rows == out.rows && angles.cols.is_multiple_of(2) && fits_in_head
        };
        let scale_is_valid = |scale: QueryScale| has_id_for_each_token(scale.positions, out.rows) && scale.period > 0;
        let norms_are_valid = |QkNorms { q, k }| [q, k].iter().all(|norm| norm.weight.shape() == [1, self.head_dim]);
        (1..=MAX_HEAD_DIM).contains(&self.head_dim)
            && out.shape() == self.qk.shape()
            && out.cols.is_multiple_of(self.head_dim)
            && self.query_heads <= out.cols / self.head_dim
            && self.rotation.is_none_or(rotation_is_valid)
            && self.norms.is_none_or(norms_are_valid)
            && self.query_scale.is_none_or(scale_is_valid)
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
        if let Some(scale) = self.query_scale {
            constants.push(scale.positions);
        }
        constants
    }
}
