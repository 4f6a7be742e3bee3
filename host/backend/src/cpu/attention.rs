//! Causal attention in blocks, so that no scores outlive a thread's scratch.
//!
//! With S = q·kᵀ/√dim, P = softmax(S), δ = rowsum(dO·O) and dS = P·(dO·vᵀ - δ)/√dim:
//! O = P·v, dq = dS·k, dk = dSᵀ·q and dv = Pᵀ·dO. The backward makes one pass that holds queries
//! and another that holds keys, so that each task owns what it sums.

use std::ops::Range;

use super::heads::{HeadVectors, StreamedBlock, pack_resident, panel_width, scores_to_weights, store_resident};
use super::isa::{Isa, Line, line};
use super::math::{dot, exp};
use super::pool::{SCRATCH_LEN, ThreadPool, take_scratch};
use super::view::{Memory, View};
use crate::{Attention, DType, MAX_HEAD_DIM, chunk_ranges};

/// The most vectors that a task holds, and that pass by at once.
const MAX_RESIDENT: usize = 192;
const MAX_STREAMED: usize = 96;
/// The widest panel.
const MAX_PANEL_WIDTH: usize = 64;

const _: () =
    assert!((4 * MAX_RESIDENT + 2 * MAX_STREAMED) * MAX_HEAD_DIM + 2 * MAX_STREAMED * MAX_PANEL_WIDTH <= SCRATCH_LEN);

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Forward,
    /// Writes `dq`, and δ for the next stage.
    BackwardQueries,
    BackwardKeys,
}

/// Some vectors of one key head in one row, whose numbers count from the row's start.
pub struct Task<'a> {
    pass: &'a FlashAttention<'a>,
    stage: Stage,
    row: Range<usize>,
    kv_head: usize,
    resident: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct FlashAttention<'a> {
    op: &'a Attention<'a>,
    /// q, k and v.
    inputs: [View<'a>; 3],
    out: View<'a>,
    lse: View<'a>,
    /// Of `out`, q, k and v, and then δ.
    grads: Option<[View<'a>; 5]>,
    kv_heads: usize,
    /// Query heads for each key head.
    group: usize,
}

impl<'a> FlashAttention<'a> {
    pub fn new(memory: Memory<'a>, op: &'a Attention, grads: Option<[View<'a>; 5]>) -> Self {
        let [q, k, v, out, lse] = memory.views([op.heads.q, op.heads.k, op.heads.v, op.out, op.lse]);
        let kv_heads = k.cols() / op.head_dim;
        let group = q.cols() / k.cols();
        Self { op, inputs: [q, k, v], out, lse, grads, kv_heads, group }
    }

    pub fn run(&self, pool: &mut ThreadPool, stage: Stage) {
        let mut blocks = Vec::new();
        let mut start = 0;
        for &len in self.op.row_lens {
            let vectors = if stage == Stage::BackwardKeys { len } else { len * self.group };
            blocks.extend(chunk_ranges(0..vectors, MAX_RESIDENT).map(|resident| (start..start + len, resident)));
            start += len;
        }
        // Late queries meet the most, as early keys do, so they go first.
        if stage != Stage::BackwardKeys {
            blocks.reverse();
        }
        let gemm_kernels = pool.kernels.gemm_kernels();
        let isa_kernels =
            if self.inputs[0].dtype() == DType::Bf16 { gemm_kernels.rounding } else { gemm_kernels.exact };
        pool.run(blocks.len() * self.kv_heads, |task, scratch| {
            let (row, resident) = blocks[task / self.kv_heads].clone();
            isa_kernels.attend(&Task { pass: self, stage, row, kv_head: task % self.kv_heads, resident }, scratch);
        });
    }
}

/// # Safety
/// The processor must have the instruction set, as for the task's unsafe methods.
pub unsafe fn attend<I: Isa>(task: &Task, scratch: &mut [f32]) {
    // SAFETY: our caller has the instruction set.
    unsafe {
        I::with_features(
            #[inline(always)]
            || match task.stage {
                Stage::Forward => task.forward::<I>(scratch),
                Stage::BackwardQueries => task.backward::<I, false>(scratch),
                Stage::BackwardKeys => task.backward::<I, true>(scratch),
            },
        );
    }
}

/// A panel of held vectors, and the passing ones that any of them meets.
struct TilePair {
    /// The place of the panel's first among the task's.
    first: usize,
    resident: Range<usize>,
    streamed: Range<usize>,
}

impl<'a> Task<'a> {
    /// Our part of a matrix that has `dim` columns for each head.
    fn vectors(&self, view: View<'a>, dim: usize) -> HeadVectors<'a> {
        let cols = view.cols() / self.pass.kv_heads;
        HeadVectors::new(view.part(self.row.clone(), self.kv_head * cols..(self.kv_head + 1) * cols), dim)
    }

    /// The keys that any of `range` queries sees or, for `keys`, the queries that see any of them.
    #[inline(always)]
    fn partners(&self, range: &Range<usize>, keys: bool) -> Range<usize> {
        let group = self.pass.group;
        let window = self.pass.op.effective_window();
        if keys {
            range.start * group..self.row.len().min(range.end - 1 + window) * group
        } else {
            (range.start / group + 1).saturating_sub(window)..range.end.div_ceil(group)
        }
    }

    fn panels<I: Isa>(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        chunk_ranges(self.resident.clone(), panel_width::<I>())
            .map(|resident| (resident.start - self.resident.start, resident))
    }

    fn tile_pairs<I: Isa>(&self, block: &Range<usize>) -> impl Iterator<Item = TilePair> {
        self.panels::<I>().filter_map(|(first, resident)| {
            let partners = self.partners(&resident, self.stage == Stage::BackwardKeys);
            // Pairs are packed from the block's start.
            let start = block.start + partners.start.saturating_sub(block.start) / 2 * 2;
            let streamed = start..partners.end.min(block.end);
            (partners.start < block.end && !streamed.is_empty()).then_some(TilePair { first, resident, streamed })
        })
    }

    /// Sinks the scores of those that do not meet, and of the row that makes their number even.
    #[inline(always)]
    fn mask<I: Isa>(&self, TilePair { resident, streamed, .. }: &TilePair, scores: &mut [f32]) {
        let lanes = |vector: usize| {
            let partners = self.partners(&(vector..vector + 1), self.stage != Stage::BackwardKeys);
            [partners.start, partners.end].map(|end| end.clamp(resident.start, resident.end) - resident.start)
        };
        if lanes(streamed.end - 1)[0] > 0 || lanes(streamed.start)[1] < resident.len() {
            for (vector, scores) in streamed.clone().zip(scores.chunks_exact_mut(panel_width::<I>())) {
                let [start, end] = lanes(vector).map(|lane| lane as u32);
                for (lane, score) in (0..).zip(scores) {
                    *score = if start <= lane && lane < end { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        scores[streamed.len() * panel_width::<I>()..streamed.len().next_multiple_of(2) * panel_width::<I>()]
            .fill(f32::NEG_INFINITY);
    }

    #[inline(always)]
    unsafe fn forward<I: Isa>(&self, mut scratch: &mut [f32]) {
        let FlashAttention { op, inputs: [q, k, v], out, lse, .. } = *self.pass;
        let panel_width = panel_width::<I>();
        let [q, k, v, out] = [q, k, v, out].map(|view| self.vectors(view, op.head_dim));
        let stride = q.stride();
        let scale = op.scale();
        let [queries, sums] = take_scratch(&mut scratch, MAX_RESIDENT * stride);
        let [keys, values] = take_scratch(&mut scratch, MAX_STREAMED * stride);
        let [scores] = take_scratch(&mut scratch, MAX_STREAMED * panel_width);
        // Each softmax's denominator is `running_sum · exp(running_max)`.
        let mut running_max = [[f32::MIN; 16]; MAX_RESIDENT / 16];
        let mut running_sum = [[0.0; 16]; MAX_RESIDENT / 16];
        sums[..self.resident.len().next_multiple_of(panel_width) * stride].fill(0.0);

        // SAFETY: our caller has the instruction set.
        unsafe {
            self.panels::<I>()
                .for_each(|(first, resident)| pack_resident::<I>(q, resident, &mut queries[first * stride..], keys));
            for block in chunk_ranges(self.partners(&self.resident, false), MAX_STREAMED) {
                let keys = StreamedBlock::pack::<I>(k, block.clone(), keys);
                let values = StreamedBlock::pack::<I>(v, block.clone(), values);
                for tile_pair in self.tile_pairs::<I>(&block) {
                    let TilePair { first, ref resident, ref streamed } = tile_pair;
                    let sums = &mut sums[first * stride..][..panel_width * stride];
                    keys.score::<I>(streamed, &queries[first * stride..], resident.len(), scores);
                    self.mask::<I>(&tile_pair, scores);
                    for at in 0..resident.len().div_ceil(16) {
                        let old_max = running_max[first / 16 + at];
                        let mut top = [f32::NEG_INFINITY; 16];
                        for scores in
                            scores.as_chunks::<16>().0[at..].iter().step_by(panel_width / 16).take(streamed.len())
                        {
                            top = line(|i| if top[i] > scores[i] { top[i] } else { scores[i] });
                        }
                        let new_max = line(|i| old_max[i].max(top[i] * scale));
                        let rescale = line(|i| exp(old_max[i] - new_max[i]));
                        let mut sum = line(|i| running_sum[first / 16 + at][i] * rescale[i]);
                        scores_to_weights::<I, 1>(
                            [scores],
                            streamed.len(),
                            at,
                            #[inline(always)]
                            |_, [scores]| {
                                let weights = line(|i| exp(scores[i] * scale - new_max[i]));
                                sum = line(|i| sum[i] + weights[i]);
                                [weights]
                            },
                        );
                        for sums in sums.as_chunks_mut::<16>().0[at..].iter_mut().step_by(panel_width / 16) {
                            *sums = line(|i| sums[i] * rescale[i]);
                        }
                        running_max[first / 16 + at] = new_max;
                        running_sum[first / 16 + at] = sum;
                    }
                    values.accumulate::<I>(streamed, scores, resident.len(), sums);
                }
            }

            let running_max = running_max.as_flattened_mut();
            let running_sum = running_sum.as_flattened_mut();
            for (running_max, running_sum) in running_max.iter_mut().zip(&mut running_sum[..self.resident.len()]) {
                *running_max += running_sum.ln();
                *running_sum = running_sum.recip();
            }
            self.vectors(lse, 1).store(self.resident.clone(), running_max, 1);
            for (first, resident) in self.panels::<I>() {
                store_resident::<I>(out, resident, &sums[first * stride..], &running_sum[first..], keys);
            }
        }
    }

    /// Holds q and dO while k and v pass by or, for `KEYS`, the other way round.
    #[inline(always)]
    unsafe fn backward<I: Isa, const KEYS: bool>(&self, mut scratch: &mut [f32]) {
        let FlashAttention { op, inputs: [q, k, v], out, lse, grads, .. } = *self.pass;
        let panel_width = panel_width::<I>();
        let Some([d_out, dq, dk, dv, deltas]) = grads else { return };
        let [q, k, v, out, d_out, dq, dk, dv] =
            [q, k, v, out, d_out, dq, dk, dv].map(|view| self.vectors(view, op.head_dim));
        let [lse, deltas] = [lse, deltas].map(|view| self.vectors(view, 1));
        let ([resident_a, resident_b], [streamed_a, streamed_b]) =
            if KEYS { ([k, v], [q, d_out]) } else { ([q, d_out], [k, v]) };
        let stride = q.stride();
        let scale = op.scale();
        let [panels_a, panels_b, sums_a, sums_b] = take_scratch(&mut scratch, MAX_RESIDENT * stride);
        let [staging_a, staging_b] = take_scratch(&mut scratch, MAX_STREAMED * stride);
        let [scores, d_probs] = take_scratch(&mut scratch, MAX_STREAMED * panel_width);
        let [mut lse_values, mut delta] = [[0.0; MAX_RESIDENT]; 2];

        // SAFETY: our caller has the instruction set.
        unsafe {
            for (first, resident) in self.panels::<I>() {
                pack_resident::<I>(resident_a, resident.clone(), &mut panels_a[first * stride..], staging_a);
                pack_resident::<I>(resident_b, resident.clone(), &mut panels_b[first * stride..], staging_a);
                sums_a[first * stride..][..panel_width * stride].fill(0.0);
                if KEYS {
                    sums_b[first * stride..][..panel_width * stride].fill(0.0);
                } else {
                    out.load(resident.clone(), staging_a, stride);
                    d_out.load(resident.clone(), staging_b, stride);
                    for (i, delta) in delta[first..][..resident.len()].iter_mut().enumerate() {
                        *delta = dot(&staging_a[i * stride..][..q.dim], &staging_b[i * stride..][..q.dim]);
                    }
                }
            }
            if !KEYS {
                lse.load(self.resident.clone(), &mut lse_values, 1);
                deltas.store(self.resident.clone(), &delta, 1);
            }

            for block in chunk_ranges(self.partners(&self.resident, KEYS), MAX_STREAMED) {
                let a = StreamedBlock::pack::<I>(streamed_a, block.clone(), staging_a);
                let b = StreamedBlock::pack::<I>(streamed_b, block.clone(), staging_b);
                if KEYS {
                    lse.load(block.clone(), &mut lse_values, 1);
                    deltas.load(block.clone(), &mut delta, 1);
                }
                for tile_pair in self.tile_pairs::<I>(&block) {
                    let TilePair { first, ref resident, ref streamed } = tile_pair;
                    a.score::<I>(streamed, &panels_a[first * stride..], resident.len(), scores);
                    b.score::<I>(streamed, &panels_b[first * stride..], resident.len(), d_probs);
                    self.mask::<I>(&tile_pair, scores);
                    for at in 0..resident.len().div_ceil(16) {
                        let of_queries = |values: &[f32; MAX_RESIDENT], row: usize| -> Line {
                            if KEYS {
                                [values[streamed.start - block.start + row]; 16]
                            } else {
                                values.as_chunks().0[first / 16 + at]
                            }
                        };
                        scores_to_weights::<I, 2>(
                            [scores, d_probs],
                            streamed.len(),
                            at,
                            #[inline(always)]
                            |row, [scores, d_probs]| {
                                let lse_values = of_queries(&lse_values, row);
                                let delta = of_queries(&delta, row);
                                let probs = line(|i| exp(scores[i] * scale - lse_values[i]));
                                [probs, line(|i| probs[i] * (d_probs[i] - delta[i]))]
                            },
                        );
                    }
                    a.accumulate::<I>(streamed, d_probs, resident.len(), &mut sums_a[first * stride..]);
                    if KEYS {
                        b.accumulate::<I>(streamed, scores, resident.len(), &mut sums_b[first * stride..]);
                    }
                }
            }

            for (first, resident) in self.panels::<I>() {
                store_resident::<I>(
                    if KEYS { dk } else { dq },
                    resident.clone(),
                    &sums_a[first * stride..],
                    &[scale; MAX_PANEL_WIDTH],
                    staging_a,
                );
                if KEYS {
                    store_resident::<I>(dv, resident, &sums_b[first * stride..], &[1.0; MAX_PANEL_WIDTH], staging_a);
                }
            }
        }
    }
}
