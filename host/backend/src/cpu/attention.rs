//! Causal attention in blocks, so that no scores outlive a thread's scratch.
//!
//! With S = q·kᵀ/√dim, P = softmax(S), δ = rowsum(dO·O) and dS = P·(dO·vᵀ - δ)/√dim:
//! O = P·v, dq = dS·k, dk = dSᵀ·q and dv = Pᵀ·dO. The backward makes one pass that holds queries
//! and another that holds keys, so that each task owns what it sums.

use std::ops::Range;

use super::heads::{Passing, Vectors, hold, release, weigh, width};
use super::isa::{Isa, Line, line};
use super::math::{dot, exp};
use super::team::{SCRATCH, Team, carve};
use super::view::{Memory, View};
use crate::{Attention, DType, MAX_HEAD_DIM, chunk_ranges};

/// The most vectors that a task holds, and that pass by at once.
const HELD: usize = 192;
const PASSING: usize = 96;
/// The widest panel.
const WIDEST: usize = 64;

const _: () = assert!((4 * HELD + 2 * PASSING) * MAX_HEAD_DIM + 2 * PASSING * WIDEST <= SCRATCH);

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Forward,
    /// Writes `dq`, and δ for the next stage.
    Queries,
    Keys,
}

/// Some vectors of one key head in one row, whose numbers count from the row's start.
pub struct Task<'a> {
    pass: &'a Pass<'a>,
    stage: Stage,
    row: Range<usize>,
    key_head: usize,
    held: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    op: &'a Attention<'a>,
    /// q, k and v.
    inputs: [View<'a>; 3],
    out: View<'a>,
    lse: View<'a>,
    /// Of `out`, q, k and v, and then δ.
    grads: Option<[View<'a>; 5]>,
    key_heads: usize,
    /// Query heads for each key head.
    group: usize,
}

impl<'a> Pass<'a> {
    pub fn new(memory: Memory<'a>, op: &'a Attention, grads: Option<[View<'a>; 5]>) -> Self {
        let [q, k, v, out, lse] = memory.views([op.heads.q, op.heads.k, op.heads.v, op.out, op.lse]);
        let key_heads = k.cols() / op.head_dim;
        let group = q.cols() / k.cols();
        Self { op, inputs: [q, k, v], out, lse, grads, key_heads, group }
    }

    pub fn run(&self, team: &mut Team, stage: Stage) {
        let mut blocks = Vec::new();
        let mut start = 0;
        for &len in self.op.row_lens {
            let vectors = if stage == Stage::Keys { len } else { len * self.group };
            blocks.extend(chunk_ranges(0..vectors, HELD).map(|held| (start..start + len, held)));
            start += len;
        }
        // Late queries meet the most, as early keys do, so they go first.
        if stage != Stage::Keys {
            blocks.reverse();
        }
        let multiplier = team.kernels.multiplier();
        let products = if self.inputs[0].dtype() == DType::Bf16 { multiplier.rounding } else { multiplier.exact };
        team.run(blocks.len() * self.key_heads, |task, scratch| {
            let (row, held) = blocks[task / self.key_heads].clone();
            products.attend(&Task { pass: self, stage, row, key_head: task % self.key_heads, held }, scratch);
        });
    }
}

/// # Safety
/// The processor must have the instruction set, as for the task's unsafe methods.
pub unsafe fn attend<I: Isa>(task: &Task, scratch: &mut [f32]) {
    // SAFETY: our caller has the instruction set.
    unsafe {
        I::compiled(
            #[inline(always)]
            || match task.stage {
                Stage::Forward => task.forward::<I>(scratch),
                Stage::Queries => task.backward::<I, false>(scratch),
                Stage::Keys => task.backward::<I, true>(scratch),
            },
        );
    }
}

/// A panel of held vectors, and the passing ones that any of them meets.
struct Meeting {
    /// The place of the panel's first among the task's.
    first: usize,
    held: Range<usize>,
    passing: Range<usize>,
}

impl<'a> Task<'a> {
    /// Our part of a matrix that has `dim` columns for each head.
    fn vectors(&self, view: View<'a>, dim: usize) -> Vectors<'a> {
        let cols = view.cols() / self.pass.key_heads;
        Vectors::new(view.part(self.row.clone(), self.key_head * cols..(self.key_head + 1) * cols), dim)
    }

    /// The keys that any of `some` queries sees or, for `keys`, the queries that see any of them.
    #[inline(always)]
    fn partners(&self, some: &Range<usize>, keys: bool) -> Range<usize> {
        let group = self.pass.group;
        let window = self.pass.op.reach();
        if keys {
            some.start * group..self.row.len().min(some.end - 1 + window) * group
        } else {
            (some.start / group + 1).saturating_sub(window)..some.end.div_ceil(group)
        }
    }

    fn panels<I: Isa>(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        chunk_ranges(self.held.clone(), width::<I>()).map(|held| (held.start - self.held.start, held))
    }

    fn meetings<I: Isa>(&self, block: &Range<usize>) -> impl Iterator<Item = Meeting> {
        self.panels::<I>().filter_map(|(first, held)| {
            let partners = self.partners(&held, self.stage == Stage::Keys);
            // Pairs are packed from the block's start.
            let start = block.start + partners.start.saturating_sub(block.start) / 2 * 2;
            let passing = start..partners.end.min(block.end);
            (partners.start < block.end && !passing.is_empty()).then_some(Meeting { first, held, passing })
        })
    }

    /// Sinks the scores of those that do not meet, and of the row that makes their number even.
    #[inline(always)]
    fn mask<I: Isa>(&self, Meeting { held, passing, .. }: &Meeting, scores: &mut [f32]) {
        let lanes = |vector: usize| {
            let partners = self.partners(&(vector..vector + 1), self.stage != Stage::Keys);
            [partners.start, partners.end].map(|end| end.clamp(held.start, held.end) - held.start)
        };
        if lanes(passing.end - 1)[0] > 0 || lanes(passing.start)[1] < held.len() {
            for (vector, scores) in passing.clone().zip(scores.chunks_exact_mut(width::<I>())) {
                let [start, end] = lanes(vector).map(|lane| lane as u32);
                for (lane, score) in (0..).zip(scores) {
                    *score = if start <= lane && lane < end { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        scores[passing.len() * width::<I>()..passing.len().next_multiple_of(2) * width::<I>()].fill(f32::NEG_INFINITY);
    }

    #[inline(always)]
    unsafe fn forward<I: Isa>(&self, mut scratch: &mut [f32]) {
        let Pass { op, inputs: [q, k, v], out, lse, .. } = *self.pass;
        let width = width::<I>();
        let [q, k, v, out] = [q, k, v, out].map(|view| self.vectors(view, op.head_dim));
        let stride = q.stride();
        let scale = op.scale();
        let [queries, sums] = carve(&mut scratch, HELD * stride);
        let [keys, values] = carve(&mut scratch, PASSING * stride);
        let [scores] = carve(&mut scratch, PASSING * width);
        // Each softmax's denominator is `total · exp(highest)`.
        let mut highest = [[f32::MIN; 16]; HELD / 16];
        let mut total = [[0.0; 16]; HELD / 16];
        sums[..self.held.len().next_multiple_of(width) * stride].fill(0.0);

        // SAFETY: our caller has the instruction set.
        unsafe {
            self.panels::<I>().for_each(|(first, held)| hold::<I>(q, held, &mut queries[first * stride..], keys));
            for block in chunk_ranges(self.partners(&self.held, false), PASSING) {
                let keys = Passing::pack::<I>(k, block.clone(), keys);
                let values = Passing::pack::<I>(v, block.clone(), values);
                for meeting in self.meetings::<I>(&block) {
                    let Meeting { first, ref held, ref passing } = meeting;
                    let sums = &mut sums[first * stride..][..width * stride];
                    keys.score::<I>(passing, &queries[first * stride..], held.len(), scores);
                    self.mask::<I>(&meeting, scores);
                    for at in 0..held.len().div_ceil(16) {
                        let before = highest[first / 16 + at];
                        let mut top = [f32::NEG_INFINITY; 16];
                        for scores in scores.as_chunks::<16>().0[at..].iter().step_by(width / 16).take(passing.len()) {
                            top = line(|i| if top[i] > scores[i] { top[i] } else { scores[i] });
                        }
                        let now = line(|i| before[i].max(top[i] * scale));
                        let shrink = line(|i| exp(before[i] - now[i]));
                        let mut sum = line(|i| total[first / 16 + at][i] * shrink[i]);
                        weigh::<I, 1>(
                            [scores],
                            passing.len(),
                            at,
                            #[inline(always)]
                            |_, [scores]| {
                                let weights = line(|i| exp(scores[i] * scale - now[i]));
                                sum = line(|i| sum[i] + weights[i]);
                                [weights]
                            },
                        );
                        for sums in sums.as_chunks_mut::<16>().0[at..].iter_mut().step_by(width / 16) {
                            *sums = line(|i| sums[i] * shrink[i]);
                        }
                        highest[first / 16 + at] = now;
                        total[first / 16 + at] = sum;
                    }
                    values.mix::<I>(passing, scores, held.len(), sums);
                }
            }

            let highest = highest.as_flattened_mut();
            let total = total.as_flattened_mut();
            for (highest, total) in highest.iter_mut().zip(&mut total[..self.held.len()]) {
                *highest += total.ln();
                *total = total.recip();
            }
            self.vectors(lse, 1).store(self.held.clone(), highest, 1);
            for (first, held) in self.panels::<I>() {
                release::<I>(out, held, &sums[first * stride..], &total[first..], keys);
            }
        }
    }

    /// Holds q and dO while k and v pass by or, for `KEYS`, the other way round.
    #[inline(always)]
    unsafe fn backward<I: Isa, const KEYS: bool>(&self, mut scratch: &mut [f32]) {
        let Pass { op, inputs: [q, k, v], out, lse, grads, .. } = *self.pass;
        let width = width::<I>();
        let Some([d_out, dq, dk, dv, deltas]) = grads else { return };
        let [q, k, v, out, d_out, dq, dk, dv] =
            [q, k, v, out, d_out, dq, dk, dv].map(|view| self.vectors(view, op.head_dim));
        let [lse, deltas] = [lse, deltas].map(|view| self.vectors(view, 1));
        let ([held_a, held_b], [passing_a, passing_b]) = if KEYS { ([k, v], [q, d_out]) } else { ([q, d_out], [k, v]) };
        let stride = q.stride();
        let scale = op.scale();
        let [panels_a, panels_b, sums_a, sums_b] = carve(&mut scratch, HELD * stride);
        let [room_a, room_b] = carve(&mut scratch, PASSING * stride);
        let [scores, d_probs] = carve(&mut scratch, PASSING * width);
        let [mut log_sum, mut delta] = [[0.0; HELD]; 2];

        // SAFETY: our caller has the instruction set.
        unsafe {
            for (first, held) in self.panels::<I>() {
                hold::<I>(held_a, held.clone(), &mut panels_a[first * stride..], room_a);
                hold::<I>(held_b, held.clone(), &mut panels_b[first * stride..], room_a);
                sums_a[first * stride..][..width * stride].fill(0.0);
                if KEYS {
                    sums_b[first * stride..][..width * stride].fill(0.0);
                } else {
                    out.load(held.clone(), room_a, stride);
                    d_out.load(held.clone(), room_b, stride);
                    for (i, delta) in delta[first..][..held.len()].iter_mut().enumerate() {
                        *delta = dot(&room_a[i * stride..][..q.dim], &room_b[i * stride..][..q.dim]);
                    }
                }
            }
            if !KEYS {
                lse.load(self.held.clone(), &mut log_sum, 1);
                deltas.store(self.held.clone(), &delta, 1);
            }

            for block in chunk_ranges(self.partners(&self.held, KEYS), PASSING) {
                let a = Passing::pack::<I>(passing_a, block.clone(), room_a);
                let b = Passing::pack::<I>(passing_b, block.clone(), room_b);
                if KEYS {
                    lse.load(block.clone(), &mut log_sum, 1);
                    deltas.load(block.clone(), &mut delta, 1);
                }
                for meeting in self.meetings::<I>(&block) {
                    let Meeting { first, ref held, ref passing } = meeting;
                    a.score::<I>(passing, &panels_a[first * stride..], held.len(), scores);
                    b.score::<I>(passing, &panels_b[first * stride..], held.len(), d_probs);
                    self.mask::<I>(&meeting, scores);
                    for at in 0..held.len().div_ceil(16) {
                        let of_queries = |values: &[f32; HELD], row: usize| -> Line {
                            if KEYS {
                                [values[passing.start - block.start + row]; 16]
                            } else {
                                values.as_chunks().0[first / 16 + at]
                            }
                        };
                        weigh::<I, 2>(
                            [scores, d_probs],
                            passing.len(),
                            at,
                            #[inline(always)]
                            |row, [scores, d_probs]| {
                                let log_sum = of_queries(&log_sum, row);
                                let delta = of_queries(&delta, row);
                                let probs = line(|i| exp(scores[i] * scale - log_sum[i]));
                                [probs, line(|i| probs[i] * (d_probs[i] - delta[i]))]
                            },
                        );
                    }
                    a.mix::<I>(passing, d_probs, held.len(), &mut sums_a[first * stride..]);
                    if KEYS {
                        b.mix::<I>(passing, scores, held.len(), &mut sums_b[first * stride..]);
                    }
                }
            }

            for (first, held) in self.panels::<I>() {
                release::<I>(
                    if KEYS { dk } else { dq },
                    held.clone(),
                    &sums_a[first * stride..],
                    &[scale; WIDEST],
                    room_a,
                );
                if KEYS {
                    release::<I>(dv, held, &sums_b[first * stride..], &[1.0; WIDEST], room_a);
                }
            }
        }
    }
}
