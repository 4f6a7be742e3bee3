//! Mamba-2's scan as matrix products over chunks of tokens (Dao and Gu, 2024).
//!
//! Within a chunk, let L[t, s] be the decay from token s to token t, which is zero across rows, and
//! H the state that enters. With G = C·Bᵀ and M[t, s] = G[t, s] · L[t, s] · Δ[s]:
//!
//!   y = M·x + entering · C·Hᵀ + d · x, and the next H = entering[last] · H + (leaving · Δ · x)ᵀ·B.
//!
//! First a task for each head carries its state from chunk to chunk. Then the chunks are
//! independent, and a task takes one chunk of one group, so that it owns the gradients of B and C.

use std::ops::Range;

use super::dispatch::GemmKernels;
use super::gemm::{Accumulator, Band, Mode, PACKING_LEN};
use super::math::{axpby, dot, exp, sigmoid, softplus};
use super::pool::{ThreadPool, TileOrder};
use super::scratch::{SCRATCH_LEN, ScratchMatrix, take_scratch};
use super::view::{Inputs, OperandView, View, ViewMut};
use crate::scan::CHUNK;
use crate::{MAX_SCAN_DIM, Scan, ScanShape};

const _: () = assert!(PACKING_LEN + 4 * CHUNK * (CHUNK + MAX_SCAN_DIM) + 2 * MAX_SCAN_DIM <= SCRATCH_LEN);

/// The lower triangle, in which row t has the tokens up to t.
const EARLIER: Band = Band { start: -(CHUNK as isize), end: 1 };
/// The upper triangle, in which row s has the tokens from s on.
const LATER: Band = Band { start: 0, end: CHUNK as isize };

type PerToken = [f32; CHUNK];

/// One head's step sizes Δ in one chunk, and the decays that follow from them.
struct Steps {
    delta: PerToken,
    /// The derivative of Δ by dt.
    slope: PerToken,
    /// The log of the decay from the chunk's start.
    log_decay: PerToken,
    /// The decay from the state that enters.
    entering: PerToken,
    /// The decay to the state that leaves.
    leaving: PerToken,
    /// The decay across the whole chunk, which is the last token's `entering`.
    through: f32,
    /// Mamba's A, which is `-exp(a_log)`.
    rate: f32,
}

/// What the backward writes.
pub struct Gradients<'a> {
    pub d_xbc: ViewMut<'a>,
    pub d_dt: ViewMut<'a>,
    /// Scratch for the gradient of the state that leaves each chunk.
    pub d_states: ViewMut<'a>,
}

/// The inputs of one scan, which its forward and its backward both read.
pub struct ChunkedScan<'a> {
    shape: ScanShape,
    xbc: View<'a>,
    dt: View<'a>,
    dt_bias: View<'a>,
    a_log: View<'a>,
    d: View<'a>,
    positions: View<'a>,
    dt_limits: [f32; 2],
    gemm_kernels: GemmKernels,
}

impl<'a> ChunkedScan<'a> {
    pub fn new(pool: &ThreadPool, inputs: &Inputs<'a>, op: &Scan) -> Self {
        Self {
            shape: op.shape,
            xbc: inputs.view(op.xbc),
            dt: inputs.view(op.dt),
            dt_bias: inputs.view(op.dt_bias),
            a_log: inputs.view(op.a_log),
            d: inputs.view(op.d),
            positions: inputs.view(op.positions),
            dt_limits: op.dt_limits,
            gemm_kernels: pool.kernels.gemm_kernels(),
        }
    }

    fn chunks(&self) -> usize {
        self.xbc.rows().div_ceil(CHUNK)
    }

    fn tokens(&self, chunk: usize) -> Range<usize> {
        chunk * CHUNK..self.xbc.rows().min((chunk + 1) * CHUNK)
    }

    /// Returns one head's columns of x, or of a matrix like it, in one chunk.
    fn head<'v>(&self, view: View<'v>, chunk: usize, head: usize) -> View<'v> {
        view.part(self.tokens(chunk), self.shape.x_cols(head))
    }

    /// Returns B and C of one group in one chunk.
    fn b_and_c(&self, chunk: usize, group: usize) -> [View<'a>; 2] {
        self.shape.bc_cols(group).map(|cols| self.xbc.part(self.tokens(chunk), cols))
    }

    /// Returns one head's `[head_dim, state]` in one chunk, from the states or from their gradients.
    fn state_of<'v>(&self, states: View<'v>, chunk: usize, head: usize) -> View<'v> {
        states.part(self.shape.x_cols(chunk * self.shape.heads + head), 0..self.shape.state)
    }

    fn gemm(&self, out: &mut ScratchMatrix, a: OperandView, b: OperandView, mode: Mode, packing: &mut [f32]) {
        self.gemm_kernels.gemm(Accumulator { values: out.values, stride: out.stride }, a, b, mode, packing);
    }

    /// Returns the position in its row of the chunk's token `t`, which is how many earlier tokens it sees.
    #[inline(always)]
    fn position_in_row(&self, chunk: usize, t: usize) -> usize {
        self.positions.id(chunk * CHUNK + t) as usize
    }

    #[inline(always)]
    fn steps(&self, chunk: usize, head: usize) -> Steps {
        let mut delta = [0.0; CHUNK];
        let mut slope = [0.0; CHUNK];
        let mut log_decay = [0.0; CHUNK];
        let mut entering = [0.0; CHUNK];
        let mut leaving = [0.0; CHUNK];
        let rate = -exp(self.a_log.get(0, head));
        let [low, high] = self.dt_limits;
        let mut total = 0.0;
        for (t, token) in self.tokens(chunk).enumerate() {
            let raw = self.dt.get(token, head) + self.dt_bias.get(0, head);
            let soft = softplus(raw);
            delta[t] = soft.clamp(low, high);
            slope[t] = if (low..=high).contains(&soft) { sigmoid(raw) } else { 0.0 };
            total += rate * delta[t];
            log_decay[t] = total;
            entering[t] = if self.position_in_row(chunk, t) > t { exp(total) } else { 0.0 };
        }
        let last = self.tokens(chunk).len() - 1;
        for s in last.saturating_sub(self.position_in_row(chunk, last))..=last {
            leaving[s] = exp(total - log_decay[s]);
        }
        Steps { delta, slope, log_decay, entering, leaving, through: entering[last], rate }
    }

    /// Fills `states` with the state that enters each chunk. Given `d_out`, it runs backwards instead, and fills
    /// `states` with the gradient of the state that leaves each chunk. A task takes one head.
    fn propagate_states(&self, pool: &mut ThreadPool, states: ViewMut, d_out: Option<View>) {
        let ScanShape { heads, head_dim, state, .. } = self.shape;
        let is_backward = d_out.is_some();
        // With a row for each chunk, a head's states are a band of columns.
        let states = states.reshape([self.chunks(), heads * head_dim * state]);
        pool.run_tiles(
            [states.into_tiles([self.chunks(), head_dim * state])],
            TileOrder::RowMajor,
            #[inline(always)]
            |[_, head], [mut states], mut scratch| {
                let [packing] = take_scratch(&mut scratch, PACKING_LEN);
                let mut carried = ScratchMatrix::new(&mut scratch, [head_dim, state]);
                for done in 0..self.chunks() {
                    let chunk = if is_backward { self.chunks() - 1 - done } else { done };
                    for row in 0..head_dim {
                        states.store(chunk, row * state, carried.row(row));
                    }
                    if done + 1 == self.chunks() {
                        break;
                    }
                    let steps = self.steps(chunk, head);
                    let from = self.head(d_out.unwrap_or(self.xbc), chunk, head);
                    let mut weighted = ScratchMatrix::new(&mut &mut *scratch, [from.rows(), head_dim]);
                    for t in 0..from.rows() {
                        let weight = if is_backward { steps.entering[t] } else { steps.leaving[t] * steps.delta[t] };
                        from.load(t, 0, weighted.row(t));
                        weighted.row(t).iter_mut().for_each(|value| *value *= weight);
                    }
                    carried.values.iter_mut().for_each(|value| *value *= steps.through);
                    let [b, c] = self.b_and_c(chunk, head / self.shape.heads_per_group());
                    let shared = if is_backward { c } else { b };
                    self.gemm(&mut carried, weighted.view().t(), shared.n(), Mode::Add, packing);
                }
            },
        );
    }

    /// Writes y to `out`. `states` is scratch for the state that enters each chunk.
    pub fn forward(&self, mut pool: ThreadPool, mut states: ViewMut, out: ViewMut) {
        self.propagate_states(&mut pool, states.reborrow(), None);
        let states = states.view();
        let head_dim = self.shape.head_dim;
        let heads_per_group = self.shape.heads_per_group();
        pool.run_tiles(
            [out.into_tiles([CHUNK, heads_per_group * head_dim])],
            TileOrder::RowMajor,
            #[inline(always)]
            |[chunk, group], [mut out], mut scratch| {
                let [b, c] = self.b_and_c(chunk, group);
                let len = self.tokens(chunk).len();
                let [packing] = take_scratch(&mut scratch, PACKING_LEN);
                let [line] = take_scratch(&mut scratch, head_dim);
                let mut g = ScratchMatrix::new(&mut scratch, [len, len]);
                let mut m = ScratchMatrix::new(&mut scratch, [len, len]);
                let mut y = ScratchMatrix::new(&mut scratch, [len, head_dim]);
                self.gemm(&mut g, c.n(), b.t(), Mode::SetBand(EARLIER), packing);

                for member in 0..heads_per_group {
                    let head = group * heads_per_group + member;
                    let steps = self.steps(chunk, head);
                    let x = self.head(self.xbc, chunk, head);
                    self.gemm(&mut y, c.n(), self.state_of(states, chunk, head).t(), Mode::Set, packing);
                    for t in 0..len {
                        x.load(t, 0, line);
                        axpby(y.row(t), steps.entering[t], self.d.get(0, head), line);
                        let seen = t.saturating_sub(self.position_in_row(chunk, t))..t + 1;
                        let m = &mut m.row(t)[seen.clone()];
                        let g = &g.row(t)[seen.clone()];
                        let log_decay = &steps.log_decay[seen.clone()];
                        let delta = &steps.delta[seen];
                        for ((m, g), (log_decay, delta)) in m.iter_mut().zip(g).zip(log_decay.iter().zip(delta)) {
                            *m = g * exp(steps.log_decay[t] - log_decay) * delta;
                        }
                    }
                    self.gemm(&mut y, m.view().n(), x.n(), Mode::AddFromBand(EARLIER), packing);
                    y.store(&mut out, member * head_dim);
                }
            },
        );
    }

    /// Writes the gradients for xbc and dt, after computing the states again in `states`. Here G and M are
    /// transposed, with a row for each earlier token s.
    pub fn backward(&self, mut pool: ThreadPool, mut states: ViewMut, d_out: View, gradients: Gradients) {
        let Gradients { d_xbc, d_dt, mut d_states } = gradients;
        self.propagate_states(&mut pool, states.reborrow(), None);
        self.propagate_states(&mut pool, d_states.reborrow(), Some(d_out));
        let states = states.view();
        let d_states = d_states.view();
        let ScanShape { head_dim, groups, state, .. } = self.shape;
        let heads_per_group = self.shape.heads_per_group();
        let (d_x, d_bc) = d_xbc.split_at_col(self.shape.inner());
        let (d_b, d_c) = d_bc.split_at_col(groups * state);
        pool.run_tiles(
            [
                d_x.into_tiles([CHUNK, heads_per_group * head_dim]),
                d_b.into_tiles([CHUNK, state]),
                d_c.into_tiles([CHUNK, state]),
                d_dt.into_tiles([CHUNK, heads_per_group]),
            ],
            TileOrder::RowMajor,
            #[inline(always)]
            |[chunk, group], [mut out_dx, mut out_db, mut out_dc, mut out_dt], mut scratch| {
                let [b, c] = self.b_and_c(chunk, group);
                let len = self.tokens(chunk).len();
                let [packing] = take_scratch(&mut scratch, PACKING_LEN);
                let [line] = take_scratch(&mut scratch, head_dim);
                let [wide] = take_scratch(&mut scratch, state);
                let [mut g, mut dg, mut m, mut dm] = [(); 4].map(|()| ScratchMatrix::new(&mut scratch, [len, len]));
                let [mut db, mut dc, mut product] = [(); 3].map(|()| ScratchMatrix::new(&mut scratch, [len, state]));
                let mut dx = ScratchMatrix::new(&mut scratch, [len, head_dim]);
                self.gemm(&mut g, b.n(), c.t(), Mode::SetBand(LATER), packing);
                let mut row_ends = [len; CHUNK];
                for s in (1..len).rev() {
                    row_ends[s - 1] = if self.position_in_row(chunk, s) == 0 { s } else { row_ends[s] };
                }

                for member in 0..heads_per_group {
                    let head = group * heads_per_group + member;
                    let steps = self.steps(chunk, head);
                    let h = self.state_of(states, chunk, head);
                    let dh = self.state_of(d_states, chunk, head);
                    let x = self.head(self.xbc, chunk, head);
                    let dy = self.head(d_out, chunk, head);
                    let mut paths = PathGradients::ZERO;

                    self.gemm(&mut product, dy.n(), h.n(), Mode::Set, packing);
                    for t in 0..len {
                        c.load(t, 0, wide);
                        paths.received[t] = steps.entering[t] * dot(product.row(t), wide);
                        axpby(dc.row(t), 1.0, steps.entering[t], product.row(t));
                    }
                    for row in 0..head_dim {
                        paths.through += steps.through * dot(h.row_slice(row, 0, state), dh.row_slice(row, 0, state));
                    }

                    self.gemm(&mut product, x.n(), dh.n(), Mode::Set, packing);
                    self.gemm(&mut dx, b.n(), dh.t(), Mode::Set, packing);
                    self.gemm(&mut dm, x.n(), dy.t(), Mode::SetBand(LATER), packing);
                    for (s, row_end) in (0..len).zip(row_ends) {
                        let delta = steps.delta[s];
                        let leaving = steps.leaving[s];
                        let later = s..row_end;
                        axpby(db.row(s), 1.0, leaving * delta, product.row(s));
                        x.load(s, 0, line);
                        paths.sent_on[s] = leaving * dot(dx.row(s), line);
                        dy.load(s, 0, line);
                        axpby(dx.row(s), leaving * delta, self.d.get(0, head), line);

                        let [g, dg, m, dm] =
                            [&mut g, &mut dg, &mut m, &mut dm].map(|all| &mut all.row(s)[later.clone()]);
                        for (decay, log_decay) in m.iter_mut().zip(&steps.log_decay[later.clone()]) {
                            *decay = exp(log_decay - steps.log_decay[s]);
                        }
                        dm.iter_mut().zip(&*m).for_each(|(dm, decay)| *dm *= decay);
                        paths.sent_within[s] = dot(dm, g);
                        axpby(dg, 1.0, delta, dm);
                        for ((m, received), (g, dm)) in
                            m.iter_mut().zip(&mut paths.received[later]).zip(g.iter().zip(dm))
                        {
                            *m = *m * g * delta;
                            *received += *dm * g * delta;
                        }
                    }
                    self.gemm(&mut dx, m.view().n(), dy.n(), Mode::AddFromBand(LATER), packing);
                    dx.store(&mut out_dx, member * head_dim);
                    paths.store_for_dt(&steps, &mut out_dt, member);
                }

                self.gemm(&mut db, dg.view().n(), c.n(), Mode::AddFromBand(LATER), packing);
                self.gemm(&mut dc, dg.view().t(), b.n(), Mode::AddFromBand(EARLIER), packing);
                db.store(&mut out_db, 0);
                dc.store(&mut out_dc, 0);
            },
        );
    }
}

/// The gradient that flows along each kind of path through a chunk.
struct PathGradients {
    /// The flow into each token's output, from the entering state and from the chunk's tokens.
    received: PerToken,
    /// The flow from each token to the chunk's outputs, for each unit of Δ.
    sent_within: PerToken,
    /// The flow from each token to the leaving state, for each unit of Δ.
    sent_on: PerToken,
    /// The flow from the entering state to the leaving one.
    through: f32,
}

impl PathGradients {
    const ZERO: Self = Self { received: [0.0; CHUNK], sent_within: [0.0; CHUNK], sent_on: [0.0; CHUNK], through: 0.0 };

    /// Writes the gradient for dt to the column `col`. Δ scales what its token sends, and decays every path that starts
    /// before it and ends at or after it.
    fn store_for_dt(&self, steps: &Steps, d_dt: &mut ViewMut, col: usize) {
        let mut crossing = [0.0; CHUNK];
        let mut sum = 0.0;
        for t in (0..d_dt.rows()).rev() {
            sum += self.received[t] - steps.delta[t] * self.sent_within[t];
            crossing[t] = sum;
        }
        let mut passing = self.through;
        for (t, crossing) in crossing.into_iter().enumerate().take(d_dt.rows()) {
            let d_delta = self.sent_within[t] + self.sent_on[t] + steps.rate * (crossing + passing);
            d_dt.store(t, col, &[d_delta * steps.slope[t]]);
            passing += steps.delta[t] * self.sent_on[t];
        }
    }
}
