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

use super::gemm::{Accumulator, Band, GemmKernels, Mode, PACKING_LEN};
use super::math::{dot, exp, sigmoid, softplus};
use super::pool::{SCRATCH_LEN, ThreadPool, take_scratch};
use super::view::{Memory, OperandView, View};
use crate::scan::CHUNK;
use crate::{MAX_SCAN_DIM, Scan, ScanShape};

const _: () = assert!(PACKING_LEN + 4 * CHUNK * (CHUNK + MAX_SCAN_DIM) + 2 * MAX_SCAN_DIM <= SCRATCH_LEN);

/// Row t involves the tokens up to t.
const EARLIER: Band = Band { start: -(CHUNK as isize), end: 1 };
/// Row s involves the tokens from s on.
const LATER: Band = Band { start: 0, end: CHUNK as isize };

type PerToken = [f32; CHUNK];

/// One head's steps in one chunk.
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
    /// `entering` of the last token.
    through: f32,
    rate: f32,
}

/// An f32 matrix in a thread's scratch.
struct ScratchMatrix<'a> {
    values: &'a mut [f32],
    shape: [usize; 2],
    stride: usize,
}

impl<'a> ScratchMatrix<'a> {
    #[inline(always)]
    fn new(scratch: &mut &'a mut [f32], shape: [usize; 2]) -> Self {
        let stride = shape[1].next_multiple_of(16);
        let [values] = take_scratch(scratch, shape[0].next_multiple_of(2) * stride);
        values.fill(0.0);
        Self { values, shape, stride }
    }

    #[inline(always)]
    fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.shape[1]]
    }

    fn view(&mut self) -> View<'_> {
        View::of(self.values, self.shape, self.stride)
    }

    #[inline(always)]
    fn store(&mut self, to: View) {
        (0..to.rows()).for_each(|row| to.store(row, 0, self.row(row)));
    }
}

/// `sums = keep · sums + scale · x`
#[inline(always)]
fn axpby(sums: &mut [f32], keep: f32, scale: f32, x: &[f32]) {
    sums.iter_mut().zip(x).for_each(|(sum, x)| *sum = keep * *sum + scale * x);
}

pub struct ChunkedScan<'a> {
    shape: ScanShape,
    xbc: View<'a>,
    dt: View<'a>,
    dt_bias: View<'a>,
    a_log: View<'a>,
    d: View<'a>,
    positions: View<'a>,
    dt_limits: [f32; 2],
    /// For each chunk, the state that enters, and the gradient of the one that leaves.
    states: [View<'a>; 2],
    gemm_kernels: GemmKernels,
}

impl<'a> ChunkedScan<'a> {
    pub fn new(memory: Memory<'a>, pool: &ThreadPool, op: &Scan) -> Self {
        let [xbc, dt, dt_bias, a_log, d, positions] = memory.views(op.inputs());
        let (states, rest) = op.states();
        let states = memory.views([states, rest.slice(0..states.elements()).with_cols(states.cols())]);
        let gemm_kernels = pool.kernels.gemm_kernels();
        Self { shape: op.shape, xbc, dt, dt_bias, a_log, d, positions, dt_limits: op.dt_limits, states, gemm_kernels }
    }

    fn chunks(&self) -> usize {
        self.xbc.rows().div_ceil(CHUNK)
    }

    fn tokens(&self, chunk: usize) -> Range<usize> {
        chunk * CHUNK..self.xbc.rows().min((chunk + 1) * CHUNK)
    }

    fn head<'v>(&self, view: View<'v>, chunk: usize, head: usize) -> View<'v> {
        view.part(self.tokens(chunk), self.shape.x_cols(head))
    }

    /// B and C.
    fn group<'v>(&self, view: View<'v>, chunk: usize, group: usize) -> [View<'v>; 2] {
        self.shape.bc_cols(group).map(|cols| view.part(self.tokens(chunk), cols))
    }

    fn states_of(&self, chunk: usize, head: usize) -> [View<'a>; 2] {
        self.states.map(|all| all.part(self.shape.x_cols(chunk * self.shape.heads + head), 0..self.shape.state))
    }

    fn gemm(&self, out: &mut ScratchMatrix, a: OperandView, b: OperandView, mode: Mode, packing: &mut [f32]) {
        self.gemm_kernels.gemm(Accumulator { values: out.values, stride: out.stride }, a, b, mode, packing);
    }

    /// How far back the chunk's token `t` sees.
    #[inline(always)]
    fn position_in_row(&self, chunk: usize, t: usize) -> usize {
        self.positions.id(chunk * CHUNK + t) as usize
    }

    #[inline(always)]
    fn steps(&self, chunk: usize, head: usize) -> Steps {
        let [mut delta, mut slope, mut log_decay, mut entering, mut leaving] = [[0.0; CHUNK]; 5];
        let rate = -exp(self.a_log.get(0, head));
        let [low, high] = self.dt_limits;
        let mut total = 0.0;
        for (t, token) in self.tokens(chunk).enumerate() {
            let raw = self.dt.get(token, head) + self.dt_bias.get(0, head);
            let soft = softplus(raw);
            delta[t] = soft.clamp(low, high);
            slope[t] = if (low..=high).contains(&soft) { sigmoid(raw) } else { 0.0 };
            total += rate * delta[t];
            (log_decay[t], entering[t]) = (total, if self.position_in_row(chunk, t) > t { exp(total) } else { 0.0 });
        }
        let last = self.tokens(chunk).len() - 1;
        for s in last.saturating_sub(self.position_in_row(chunk, last))..=last {
            leaving[s] = exp(total - log_decay[s]);
        }
        Steps { delta, slope, log_decay, entering, leaving, through: entering[last], rate }
    }

    /// Writes every chunk's entering state or, given `d_out`, the gradient of its leaving one.
    fn propagate_states(&self, pool: &mut ThreadPool, d_out: Option<View>) {
        let ScanShape { heads, head_dim, state, .. } = self.shape;
        let side = usize::from(d_out.is_some());
        pool.run(
            heads,
            #[inline(always)]
            |head, mut scratch| {
                let [packing] = take_scratch(&mut scratch, PACKING_LEN);
                let mut carried = ScratchMatrix::new(&mut scratch, [head_dim, state]);
                for done in 0..self.chunks() {
                    let chunk = if d_out.is_some() { self.chunks() - 1 - done } else { done };
                    carried.store(self.states_of(chunk, head)[side]);
                    if done + 1 == self.chunks() {
                        break;
                    }
                    let steps = self.steps(chunk, head);
                    let from = self.head(d_out.unwrap_or(self.xbc), chunk, head);
                    let mut weighted = ScratchMatrix::new(&mut &mut *scratch, [from.rows(), head_dim]);
                    for t in 0..from.rows() {
                        let weight = [steps.leaving[t] * steps.delta[t], steps.entering[t]][side];
                        from.load(t, 0, weighted.row(t));
                        weighted.row(t).iter_mut().for_each(|value| *value *= weight);
                    }
                    carried.values.iter_mut().for_each(|value| *value *= steps.through);
                    let shared = self.group(self.xbc, chunk, head / self.shape.heads_per_group())[side];
                    self.gemm(&mut carried, weighted.view().t(), shared.n(), Mode::Add, packing);
                }
            },
        );
    }

    pub fn forward(&self, mut pool: ThreadPool, out: View) {
        self.propagate_states(&mut pool, None);
        let ScanShape { head_dim, groups, .. } = self.shape;
        let heads_per_group = self.shape.heads_per_group();
        pool.run(
            self.chunks() * groups,
            #[inline(always)]
            |task, mut scratch| {
                let chunk = task / groups;
                let group = task % groups;
                let [b, c] = self.group(self.xbc, chunk, group);
                let len = self.tokens(chunk).len();
                let [packing] = take_scratch(&mut scratch, PACKING_LEN);
                let [line] = take_scratch(&mut scratch, head_dim);
                let [mut g, mut m, mut y] =
                    [len, len, head_dim].map(|cols| ScratchMatrix::new(&mut scratch, [len, cols]));
                self.gemm(&mut g, c.n(), b.t(), Mode::SetBand(EARLIER), packing);

                for head in group * heads_per_group..(group + 1) * heads_per_group {
                    let steps = self.steps(chunk, head);
                    let x = self.head(self.xbc, chunk, head);
                    self.gemm(&mut y, c.n(), self.states_of(chunk, head)[0].t(), Mode::Set, packing);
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
                    y.store(self.head(out, chunk, head));
                }
            },
        );
    }

    /// Here G and M are transposed: a row for each earlier token s.
    pub fn backward(&self, mut pool: ThreadPool, [d_out, d_xbc, d_dt]: [View; 3]) {
        self.propagate_states(&mut pool, None);
        self.propagate_states(&mut pool, Some(d_out));
        let ScanShape { head_dim, groups, state, .. } = self.shape;
        let heads_per_group = self.shape.heads_per_group();
        pool.run(
            self.chunks() * groups,
            #[inline(always)]
            |task, mut scratch| {
                let chunk = task / groups;
                let group = task % groups;
                let [b, c] = self.group(self.xbc, chunk, group);
                let len = self.tokens(chunk).len();
                let [packing] = take_scratch(&mut scratch, PACKING_LEN);
                let [line] = take_scratch(&mut scratch, head_dim);
                let [wide] = take_scratch(&mut scratch, state);
                let [mut g, mut dg, mut m, mut dm, mut db, mut dc, mut product, mut dx] =
                    [len, len, len, len, state, state, state, head_dim]
                        .map(|cols| ScratchMatrix::new(&mut scratch, [len, cols]));
                self.gemm(&mut g, b.n(), c.t(), Mode::SetBand(LATER), packing);
                let mut row_ends = [len; CHUNK];
                for s in (1..len).rev() {
                    row_ends[s - 1] = if self.position_in_row(chunk, s) == 0 { s } else { row_ends[s] };
                }

                for head in group * heads_per_group..(group + 1) * heads_per_group {
                    let steps = self.steps(chunk, head);
                    let [h, dh] = self.states_of(chunk, head);
                    let [x, dy] = [self.xbc, d_out].map(|view| self.head(view, chunk, head));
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
                    dx.store(self.head(d_xbc, chunk, head));
                    paths.store_for_dt(&steps, d_dt.part(self.tokens(chunk), head..head + 1));
                }

                self.gemm(&mut db, dg.view().n(), c.n(), Mode::AddFromBand(LATER), packing);
                self.gemm(&mut dc, dg.view().t(), b.n(), Mode::AddFromBand(EARLIER), packing);
                let [to_b, to_c] = self.group(d_xbc, chunk, group);
                db.store(to_b);
                dc.store(to_c);
            },
        );
    }
}

/// How much of the loss flows along each path through a chunk.
struct PathGradients {
    /// Into a token's output, from the entering state and from the chunk's tokens.
    received: PerToken,
    /// For each unit of Δ: from a token to the chunk's outputs, and to the leaving state.
    sent_within: PerToken,
    sent_on: PerToken,
    /// From the entering state to the leaving one.
    through: f32,
}

impl PathGradients {
    const ZERO: Self = Self { received: [0.0; CHUNK], sent_within: [0.0; CHUNK], sent_on: [0.0; CHUNK], through: 0.0 };

    /// Δ scales what its token sends, and decays every path that starts before it and ends at or after it.
    fn store_for_dt(&self, steps: &Steps, d_dt: View) {
        let mut crossing = [0.0; CHUNK];
        let mut sum = 0.0;
        for t in (0..d_dt.rows()).rev() {
            sum += self.received[t] - steps.delta[t] * self.sent_within[t];
            crossing[t] = sum;
        }
        let mut passing = self.through;
        for (t, crossing) in crossing.into_iter().enumerate().take(d_dt.rows()) {
            let d_delta = self.sent_within[t] + self.sent_on[t] + steps.rate * (crossing + passing);
            d_dt.store(t, 0, &[d_delta * steps.slope[t]]);
            passing += steps.delta[t] * self.sent_on[t];
        }
    }
}
