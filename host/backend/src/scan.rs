//! The arguments of Mamba-2's selective scan.

use std::ops::Range;

use crate::{Buf, DType};

/// The widest head, and the widest state, that every backend can scan.
pub const MAX_SCAN_DIM: usize = 256;

/// The tuned backends scan this many tokens at a time, wherever rows begin and end.
pub(crate) const CHUNK: usize = 128;

/// The sizes of a Mamba-2 mixer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanShape {
    pub heads: usize,
    pub head_dim: usize,
    /// Neighbouring heads share a group's B and C.
    pub groups: usize,
    /// The size of the state for each of a head's values.
    pub state: usize,
}

/// For each head, with Δ = clamp(softplus(dt + dt_bias)) and a state h that is zero where a row begins:
///
/// h[t] = exp(-Δ[t] · exp(a_log)) · h[t-1] + Δ[t] · x[t] ⊗ B[t], and y[t] = h[t]·C[t] + d · x[t].
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub shape: ScanShape,
    pub xbc: Buf,       // [tokens, channels]: x, then B, then C
    pub dt: Buf,        // [tokens, heads]
    pub dt_bias: Buf,   // [1, heads], f32
    pub a_log: Buf,     // [1, heads], f32
    pub d: Buf,         // [1, heads], f32
    pub positions: Buf, // [tokens, 1], u32: each token's place in its row
    /// The lowest and the highest Δ.
    pub dt_limits: [f32; 2],
    /// An f32 buffer of the shape that [`ScanShape::scratch`] gives. Nothing in it outlives an operation.
    pub scratch: Buf,
}

impl ScanShape {
    /// Returns the width of x, and of y.
    pub fn inner(self) -> usize {
        self.heads * self.head_dim
    }

    /// Returns the width of x, B and C together.
    pub fn channels(self) -> usize {
        self.inner() + 2 * self.groups * self.state
    }

    /// Returns the shape of a scan's scratch. It holds the state that enters each chunk, and then either their
    /// gradients (on the CPU) or one chunk's intermediate matrices (on a GPU).
    pub fn scratch(self, tokens: usize) -> [usize; 2] {
        let state = self.inner() * self.state;
        let states = tokens.div_ceil(CHUNK) * state;
        let per_token =
            2 * (self.heads + self.groups) * CHUNK + 2 * self.channels() + 5 * self.inner() + 4 * self.heads;
        [states + states.max(state + CHUNK * per_token + 64), 1]
    }

    pub(crate) fn heads_per_group(self) -> usize {
        self.heads / self.groups
    }

    /// Returns a head's columns of x.
    pub(crate) fn x_cols(self, head: usize) -> Range<usize> {
        head * self.head_dim..(head + 1) * self.head_dim
    }

    /// Returns the columns of a group's B, and those of its C.
    pub(crate) fn bc_cols(self, group: usize) -> [Range<usize>; 2] {
        let b = self.inner() + group * self.state;
        let c = b + self.groups * self.state;
        [b..b + self.state, c..c + self.state]
    }
}

impl Scan {
    /// Splits the scratch into the chunks' states, as `[chunks · inner, state]`, and the rest.
    pub(crate) fn states(&self) -> (Buf, Buf) {
        let len = self.xbc.rows.div_ceil(CHUNK) * self.shape.inner() * self.shape.state;
        (self.scratch.slice(0..len).with_cols(self.shape.state), self.scratch.slice(len..self.scratch.rows))
    }

    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        self.shapes_are_valid(out)
            && self.positions.is([out.rows, 1], DType::U32)
            && self.scratch.is(self.shape.scratch(out.rows), DType::F32)
    }

    pub(crate) fn shapes_are_valid(&self, out: Buf) -> bool {
        let shape @ ScanShape { heads, head_dim, groups, state } = self.shape;
        let tokens = self.xbc.rows;
        [head_dim, state].iter().all(|dim| (1..=MAX_SCAN_DIM).contains(dim))
            && groups > 0
            && heads.is_multiple_of(groups)
            && self.xbc.cols == shape.channels()
            && self.dt.shape() == [tokens, heads]
            && out.shape() == [tokens, shape.inner()]
            && [self.dt_bias, self.a_log, self.d].iter().all(|buf| buf.is([1, heads], DType::F32))
    }

    pub(crate) fn inputs(&self) -> [Buf; 6] {
        [self.xbc, self.dt, self.dt_bias, self.a_log, self.d, self.positions]
    }
}
