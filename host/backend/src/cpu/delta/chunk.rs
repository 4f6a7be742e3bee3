//! The steps on one chunk that the forward and the backward of the gated delta rule share.

use std::ops::Range;

use super::inputs::RuleInputs;
use crate::cpu::dispatch::IsaKernels;
use crate::cpu::gemm::{Accumulator, Band, Mode, PACKING_LEN};
use crate::cpu::math::{axpby, scale};
use crate::cpu::pool::ThreadPool;
use crate::cpu::scratch::{ScratchMatrix, take_scratch};
use crate::cpu::view::{Inputs, OperandView, View};
use crate::delta::CHUNK;
use crate::{DType, DeltaScan, DeltaShape};

/// The lower triangle, in which row t has the tokens up to t.
pub const EARLIER: Band = Band { start: -(CHUNK as isize), end: 1 };
/// The upper triangle, in which row s has the tokens from s on.
pub const LATER: Band = Band { start: 0, end: CHUNK as isize };

/// In a matrix with two rows for each token, these rows belong to the queries.
pub const QUERIES: Range<usize> = 0..CHUNK;
/// In a matrix with two rows for each token, these rows belong to the keys.
pub const KEYS: Range<usize> = CHUNK..2 * CHUNK;

/// How many tokens ahead an input is prefetched. One head's values are too far apart for the processor to do that.
pub const PREFETCH_TOKENS: usize = 8;

pub type PerToken = [f32; CHUNK];

/// The inputs of one scan, which its forward and its backward both read.
pub struct ChunkedScan<'a> {
    pub rule: RuleInputs<'a>,
    positions: View<'a>,
    exact_kernels: IsaKernels,
    /// The kernels for products that read a state. They may round to bf16 if the activations are bf16.
    state_kernels: IsaKernels,
}

impl<'a> ChunkedScan<'a> {
    pub fn new(pool: &ThreadPool, inputs: &Inputs<'a>, op: &DeltaScan) -> Self {
        let kernels = pool.kernels.gemm_kernels();
        Self {
            rule: RuleInputs::new(inputs, &op.rule),
            positions: inputs.view(op.positions),
            exact_kernels: kernels.exact,
            state_kernels: if op.rule.qkv.dtype == DType::Bf16 { kernels.rounding } else { kernels.exact },
        }
    }
}

/// Runs a task's GEMMs.
pub struct Products<'a> {
    exact_kernels: IsaKernels,
    state_kernels: IsaKernels,
    packing: &'a mut [f32],
}

impl Products<'_> {
    /// Multiplies two matrices that have a row for each token, and rounds neither.
    pub fn exact(&mut self, out: Accumulator, a: OperandView, b: OperandView, mode: Mode) {
        self.exact_kernels.tiled(out, &[(a, b)], mode, self.packing);
    }

    /// Computes a product that reads a state, or its gradient.
    pub fn with_state(&mut self, out: Accumulator, a: OperandView, b: OperandView, mode: Mode) {
        self.state_kernels.tiled(out, &[(a, b)], mode, self.packing);
    }
}

/// Returns a matrix as the output of a GEMM, from `first_row` on.
#[inline(always)]
pub fn sums_from<'a>(matrix: &'a mut ScratchMatrix, first_row: usize) -> Accumulator<'a> {
    Accumulator { values: &mut matrix.values[first_row * matrix.stride..], stride: matrix.stride }
}

/// Returns a matrix as the output of a GEMM.
#[inline(always)]
pub fn sums<'a>(matrix: &'a mut ScratchMatrix) -> Accumulator<'a> {
    sums_from(matrix, 0)
}

/// Returns some whole rows of a matrix.
#[inline(always)]
pub fn rows_of<'a>(matrix: &'a ScratchMatrix, rows: Range<usize>) -> View<'a> {
    matrix.view().part(rows, 0..matrix.shape[1])
}

/// Returns the rows of a matrix that has a column for each token.
#[inline(always)]
pub fn token_rows<'a>(matrix: &'a mut ScratchMatrix) -> &'a mut [PerToken] {
    matrix.values.as_chunks_mut().0
}

/// Turns a decay that is too small to matter into zero, which keeps slow subnormal numbers out of the GEMMs.
#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay < 1e-15 { 0.0 } else { decay }
}

/// One key head's chunk, with the matrices of one of its value heads at a time. A short chunk is padded with tokens
/// that change nothing: their α is one, and all else is zero.
pub struct Chunk<'a> {
    pub scan: &'a ChunkedScan<'a>,
    pub products: Products<'a>,
    pub key_head: usize,
    pub tokens: Range<usize>,
    pub qk: ScratchMatrix<'a>, // [2 · CHUNK, key_dim]: Q, then K
    /// Qᵀ and Kᵀ, side by side. Transposing once is cheaper than each head's GEMM doing it.
    pub qk_transposed: ScratchMatrix<'a>, // [key_dim, 2 · CHUNK]
    /// The factor that normalized each row of `qk`.
    pub norm_factors: [f32; 2 * CHUNK],
    pub scores: ScratchMatrix<'a>, // [2 · CHUNK, CHUNK]: Q·Kᵀ, then K·Kᵀ

    /// The value head that the fields below belong to.
    pub head: usize,
    pub beta: PerToken,
    pub entering: PerToken,
    pub leaving: PerToken,
    pub decays: ScratchMatrix<'a>,  // [CHUNK, CHUNK]: L
    pub mixing: ScratchMatrix<'a>,  // [CHUNK, CHUNK]: P
    pub inverse: ScratchMatrix<'a>, // [CHUNK, CHUNK]: T
    pub updates: ScratchMatrix<'a>, // [CHUNK, value_dim]: U
    pub state: ScratchMatrix<'a>,   // [key_dim, value_dim]: S', or dS
    /// Room for a result that only the next product reads.
    pub temporary: ScratchMatrix<'a>, // [CHUNK, value_dim]
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    pub fn new(scan: &'a ChunkedScan<'a>, key_head: usize, scratch: &mut &'a mut [f32]) -> Self {
        let DeltaShape { key_dim, value_dim, .. } = scan.rule.shape;
        let [packing] = take_scratch(scratch, PACKING_LEN);
        Self {
            scan,
            products: Products { exact_kernels: scan.exact_kernels, state_kernels: scan.state_kernels, packing },
            key_head,
            tokens: 0..0,
            qk: ScratchMatrix::new(scratch, [2 * CHUNK, key_dim]),
            qk_transposed: ScratchMatrix::new(scratch, [key_dim, 2 * CHUNK]),
            norm_factors: [0.0; 2 * CHUNK],
            scores: ScratchMatrix::new(scratch, [2 * CHUNK, CHUNK]),
            head: 0,
            beta: [0.0; CHUNK],
            entering: [0.0; CHUNK],
            leaving: [0.0; CHUNK],
            decays: ScratchMatrix::new(scratch, [CHUNK, CHUNK]),
            mixing: ScratchMatrix::new(scratch, [CHUNK, CHUNK]),
            inverse: ScratchMatrix::new(scratch, [CHUNK, CHUNK]),
            updates: ScratchMatrix::new(scratch, [CHUNK, value_dim]),
            state: ScratchMatrix::new(scratch, [key_dim, value_dim]),
            temporary: ScratchMatrix::new(scratch, [CHUNK, value_dim]),
        }
    }

    /// Makes `tokens` the current chunk, and loads its Q, K and Kᵀ.
    #[inline(always)]
    pub fn load_queries_and_keys(&mut self, tokens: Range<usize>) {
        let rule = &self.scan.rule;
        let key_dim = rule.shape.key_dim;
        if tokens.len() < CHUNK {
            self.qk.values.fill(0.0);
        }
        for (t, token) in tokens.clone().enumerate() {
            rule.q.prefetch(token + PREFETCH_TOKENS, self.key_head * key_dim, key_dim);
            rule.k.prefetch(token + PREFETCH_TOKENS, self.key_head * key_dim, key_dim);
            self.norm_factors[t] = rule.load_query(token, self.key_head, self.qk.row(t));
            self.norm_factors[CHUNK + t] = rule.load_key(token, self.key_head, self.qk.row(CHUNK + t));
        }
        self.tokens = tokens;
        self.transpose(KEYS);
    }

    /// Copies the rows of `QUERIES` or of `KEYS` to `qk_transposed`.
    #[inline(always)]
    pub fn transpose(&mut self, rows: Range<usize>) {
        /// The tokens that are taken at once, whose rows stay in the L1 cache.
        const TOKENS: usize = 8;
        let [_, key_dim] = self.qk.shape;
        let from = self.qk.view();
        for first in rows.step_by(TOKENS) {
            let tokens: [&[f32]; TOKENS] = std::array::from_fn(|t| from.row_slice(first + t, 0, key_dim));
            let columns = self.qk_transposed.values.as_chunks_mut::<{ 2 * CHUNK }>().0;
            for (col, column) in columns[..key_dim].iter_mut().enumerate() {
                for t in 0..TOKENS {
                    column[first + t] = tokens[t][col];
                }
            }
        }
    }

    /// Computes the scores of `QUERIES` or of `KEYS`, up to the diagonal.
    #[inline(always)]
    pub fn compute_scores(&mut self, rows: Range<usize>) {
        let out = sums_from(&mut self.scores, rows.start);
        let keys = self.qk_transposed.view().part(0..self.qk.shape[1], KEYS);
        self.products.exact(out, rows_of(&self.qk, rows).n(), keys.n(), Mode::SetBand(EARLIER));
    }

    /// Makes the key head's `member`-th value head the current one, and computes its β and its decays.
    #[inline(always)]
    pub fn load_gates(&mut self, member: usize) {
        let rule = &self.scan.rule;
        self.head = self.key_head * rule.shape.heads_per_key() + member;
        let mut alphas = [1.0; CHUNK];
        self.beta = [0.0; CHUNK];
        for (t, token) in self.tokens.clone().enumerate() {
            let starts_row = self.scan.positions.id(token) == 0;
            alphas[t] = if starts_row { 0.0 } else { flushed(rule.decay(token, self.head)) };
            self.beta[t] = rule.beta(token, self.head);
        }

        let mut from_state = 1.0;
        let mut from_tokens = [0.0; CHUNK];
        for (t, row) in token_rows(&mut self.decays).iter_mut().enumerate() {
            from_state = flushed(from_state * alphas[t]);
            self.entering[t] = from_state;
            for (s, decay) in from_tokens.iter_mut().enumerate() {
                *decay = if s as u32 == t as u32 { 1.0 } else { flushed(*decay * alphas[t]) };
            }
            *row = from_tokens;
        }
        self.leaving = from_tokens;
    }

    /// Returns the decay from the state that enters to the one that leaves.
    #[inline(always)]
    pub fn through(&self) -> f32 {
        self.entering[CHUNK - 1]
    }

    /// Computes P. Above the diagonal L is zero, and the scores are finite leftovers.
    #[inline(always)]
    pub fn compute_mixing(&mut self) {
        for ((mixing, score), decay) in
            self.mixing.values.iter_mut().zip(&*self.scores.values).zip(&*self.decays.values)
        {
            *mixing = score * decay;
        }
    }

    /// Computes T, by forward substitution.
    #[inline(always)]
    fn compute_inverse(&mut self) {
        let key_scores = &token_rows(&mut self.scores)[KEYS];
        let inverse = token_rows(&mut self.inverse);
        for t in 0..CHUNK {
            let mut row = [0.0; CHUNK];
            for (score, earlier) in key_scores[t].iter().zip(&inverse[..t]) {
                for s in 0..CHUNK {
                    row[s] += score * earlier[s];
                }
            }
            for s in 0..CHUNK {
                inverse[t][s] = -self.beta[t] * row[s];
            }
            inverse[t][t] = 1.0;
        }
        self.inverse.values.iter_mut().zip(&*self.decays.values).for_each(|(value, decay)| *value *= decay);
    }

    /// Computes T, U and the state that leaves. `entering_state` is S, and `recalled` is K·S.
    #[inline(always)]
    pub fn advance(&mut self, entering_state: View, recalled: View) {
        let rule = &self.scan.rule;
        let value_dim = rule.shape.value_dim;
        self.compute_inverse();
        if self.tokens.len() < CHUNK {
            self.temporary.values.fill(0.0);
        }
        for (t, token) in self.tokens.clone().enumerate() {
            rule.v.prefetch(token + PREFETCH_TOKENS, self.head * value_dim, value_dim);
            let row = self.temporary.row(t);
            rule.load_value(token, self.head, row);
            axpby(row, self.beta[t], -self.beta[t] * self.entering[t], recalled.row_slice(t, 0, value_dim));
        }
        self.updates.values.fill(0.0);
        let inverse = self.inverse.view();
        let right_side = self.temporary.view();
        self.products.exact(sums(&mut self.updates), inverse.n(), right_side.n(), Mode::AddFromBand(EARLIER));

        self.weigh_updates();
        self.decay_state(entering_state);
        let keys = self.qk_transposed.view().part(0..rule.shape.key_dim, KEYS);
        self.products.exact(sums(&mut self.state), keys.n(), self.temporary.view().n(), Mode::Add);
    }

    /// Writes leaving ∘ U to `temporary`.
    #[inline(always)]
    pub fn weigh_updates(&mut self) {
        for t in 0..CHUNK {
            for (weighted, update) in self.temporary.row(t).iter_mut().zip(self.updates.row(t)) {
                *weighted = self.leaving[t] * *update;
            }
        }
    }

    /// Writes through · `from` to `state`.
    #[inline(always)]
    pub fn decay_state(&mut self, from: View) {
        let through = self.through();
        for row in 0..from.rows() {
            from.load(row, 0, self.state.row(row));
            scale(self.state.row(row), through);
        }
    }
}
