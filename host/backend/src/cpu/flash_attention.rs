//! One task of flash attention: causal attention in blocks, with an online softmax, so that no scores outlive a
//! thread's scratch.
//!
//! With S = scale · q·kᵀ, P = softmax(S), δ = rowsum(dO·O) and dS = scale · P·(dO·vᵀ - δ):
//! O = P·v, dq = dS·k, dk = dSᵀ·q and dv = Pᵀ·dO. A sink only adds to the denominator of P, so the backward, which
//! takes that from the log-sum-exp, need not know of it.
//!
//! A task keeps some vectors *resident* in its scratch, and *streams* past them the vectors that they attend to, or
//! that attend to them. It writes only the results for its resident vectors. So the backward has two stages: one with
//! resident queries, and one with resident keys.

use std::ops::Range;

use super::heads::{HeadVectors, StreamedBlock, pack_resident, panel_width, scores_to_weights, store_resident};
use super::isa::{Isa, Line, line};
use super::math::{dot, exp};
use super::scratch::{SCRATCH_LEN, take_scratch};
use super::view::{SharedViewMut, View};
use crate::{Attention, MAX_HEAD_DIM, chunk_ranges};

/// The most vectors that a task keeps resident.
const MAX_RESIDENT: usize = 192;
/// The most vectors that are streamed at once.
const MAX_STREAMED: usize = 96;
/// The widest panel of any instruction set.
const MAX_PANEL_WIDTH: usize = 64;

/// The scratch holds [`MAX_RESIDENT`] vectors of heads up to this size.
const MAX_NARROW_HEAD_DIM: usize = 256;

/// Returns how many vectors a task keeps resident. It is a multiple of every panel's width.
#[inline(always)]
pub const fn resident_vectors(head_dim: usize) -> usize {
    if head_dim <= MAX_NARROW_HEAD_DIM { MAX_RESIDENT } else { MAX_PANEL_WIDTH }
}

/// Returns the scratch that the backward for the keys takes, which is the most of any stage.
const fn scratch_len(head_dim: usize) -> usize {
    (4 * resident_vectors(head_dim) + 2 * MAX_STREAMED) * head_dim + 2 * MAX_STREAMED * MAX_PANEL_WIDTH
}

const _: () = assert!(scratch_len(MAX_NARROW_HEAD_DIM) <= SCRATCH_LEN && scratch_len(MAX_HEAD_DIM) <= SCRATCH_LEN);

/// What both stages of the backward read, besides q, k and v.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    pub out: View<'a>,
    pub lse: View<'a>,
    pub d_out: View<'a>,
}

/// What the tasks compute, with the outputs that they share. A task's resident vectors may begin and end among one
/// token's heads, so its part of an output is not a rectangle.
#[derive(Clone, Copy)]
pub enum Stage<'a> {
    Forward { out: SharedViewMut<'a>, lse: SharedViewMut<'a> },
    BackwardQueries { saved: Saved<'a>, dq: SharedViewMut<'a>, deltas: SharedViewMut<'a> },
    BackwardKeys { saved: Saved<'a>, deltas: View<'a>, dk: SharedViewMut<'a>, dv: SharedViewMut<'a> },
}

impl Stage<'_> {
    #[inline(always)]
    pub fn keys_are_resident(&self) -> bool {
        matches!(self, Self::BackwardKeys { .. })
    }
}

/// What all the tasks of one stage have in common.
pub struct Context<'a> {
    pub op: &'a Attention<'a>,
    pub stage: Stage<'a>,
    pub q: View<'a>,
    pub k: View<'a>,
    pub v: View<'a>,
    pub sinks: Option<View<'a>>,
    pub kv_heads: usize,
    /// The number of query heads that share a KV head.
    pub group: usize,
}

/// One block of resident vectors, of one KV head in one row.
pub struct Task<'a> {
    pub context: &'a Context<'a>,
    /// The row's tokens.
    pub row: Range<usize>,
    pub kv_head: usize,
    /// The resident vectors, numbered from the row's start as [`HeadVectors`] does.
    pub resident: Range<usize>,
}

/// Runs one task.
///
/// # Safety
/// The processor must have the instruction set `I`, and nothing else may touch the stage's outputs for the task's
/// resident vectors. The unsafe methods of [`Task`] require the same.
pub unsafe fn attend<I: Isa>(task: &Task, scratch: &mut [f32]) {
    // SAFETY: our caller promises the instruction set and the outputs.
    unsafe {
        I::with_features(
            #[inline(always)]
            || match task.context.stage {
                Stage::Forward { out, lse } => task.forward::<I>(out, lse, scratch),
                Stage::BackwardQueries { saved, dq, deltas } => task.backward_queries::<I>(saved, dq, deltas, scratch),
                Stage::BackwardKeys { saved, deltas, dk, dv } => {
                    task.backward_keys::<I>(saved, deltas, dk, dv, scratch);
                }
            },
        );
    }
}

/// A panel of resident vectors, and the streamed vectors that the mask pairs with any of them.
struct TilePair {
    /// The index of the panel's first vector among the task's resident ones.
    first: usize,
    resident: Range<usize>,
    streamed: Range<usize>,
}

/// Returns P and dS / scale for one line of lanes, from q·kᵀ and dO·vᵀ.
#[inline(always)]
fn score_gradients([scores, d_probs]: [Line; 2], scale: f32, lse: Line, delta: Line) -> [Line; 2] {
    let probs = line(|i| exp(scores[i] * scale - lse[i]));
    [probs, line(|i| probs[i] * (d_probs[i] - delta[i]))]
}

impl<'a> Task<'a> {
    /// Returns the columns of the task's KV head, or of its query heads, in a matrix with `cols` columns.
    fn own_cols(&self, cols: usize) -> Range<usize> {
        let width = cols / self.context.kv_heads;
        self.kv_head * width..(self.kv_head + 1) * width
    }

    /// Returns the task's row and heads of an input that has `dim` columns for each head.
    fn input(&self, view: View<'a>, dim: usize) -> HeadVectors<View<'a>> {
        HeadVectors::new(view.part(self.row.clone(), self.own_cols(view.cols())), dim)
    }

    /// Returns the task's row and heads of an output that has `dim` columns for each head.
    fn output(&self, view: SharedViewMut<'a>, dim: usize) -> HeadVectors<SharedViewMut<'a>> {
        HeadVectors::new(view.part(self.row.clone(), self.own_cols(view.cols())), dim)
    }

    /// Returns the keys that any of the queries in `vectors` sees. If `are_keys`, it returns the queries that see any
    /// of those keys.
    #[inline(always)]
    fn partners(&self, vectors: &Range<usize>, are_keys: bool) -> Range<usize> {
        let group = self.context.group;
        let window = self.context.op.effective_window();
        if are_keys {
            vectors.start * group..self.row.len().min(vectors.end - 1 + window) * group
        } else {
            (vectors.start / group + 1).saturating_sub(window)..vectors.end.div_ceil(group)
        }
    }

    /// Cuts the resident vectors into panels. Each comes with the index of its first vector among the task's.
    fn panels<I: Isa>(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        chunk_ranges(self.resident.clone(), panel_width::<I>()).map(|panel| (panel.start - self.resident.start, panel))
    }

    /// Pairs each panel with its partners in the streamed `block`, and skips the panels that have none there.
    fn tile_pairs<I: Isa>(&self, block: &Range<usize>) -> impl Iterator<Item = TilePair> {
        self.panels::<I>().filter_map(|(first, resident)| {
            let partners = self.partners(&resident, self.context.stage.keys_are_resident());
            // Streamed vectors are packed two to a word from the block's start, so the range starts at an even index.
            let start = block.start + partners.start.saturating_sub(block.start) / 2 * 2;
            let streamed = start..partners.end.min(block.end);
            (partners.start < block.end && !streamed.is_empty()).then_some(TilePair { first, resident, streamed })
        })
    }

    /// Applies the causal mask and the window: it sets hidden scores to -∞. It does the same to the row of padding that
    /// follows an odd number of streamed vectors.
    #[inline(always)]
    fn mask<I: Isa>(&self, TilePair { resident, streamed, .. }: &TilePair, scores: &mut [f32]) {
        let width = panel_width::<I>();
        let visible_lanes = |vector: usize| {
            let partners = self.partners(&(vector..vector + 1), !self.context.stage.keys_are_resident());
            let lane = |partner: usize| partner.clamp(resident.start, resident.end) - resident.start;
            lane(partners.start)..lane(partners.end)
        };
        if visible_lanes(streamed.end - 1).start > 0 || visible_lanes(streamed.start).end < resident.len() {
            for (vector, scores) in streamed.clone().zip(scores.chunks_exact_mut(width)) {
                let visible = visible_lanes(vector);
                let start = visible.start as u32;
                let end = visible.end as u32;
                for (lane, score) in (0..).zip(scores) {
                    *score = if start <= lane && lane < end { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        scores[streamed.len() * width..streamed.len().next_multiple_of(2) * width].fill(f32::NEG_INFINITY);
    }

    /// Keeps q resident while k and v stream past, and writes O and the log-sum-exp.
    #[inline(always)]
    unsafe fn forward<I: Isa>(&self, out: SharedViewMut<'a>, lse: SharedViewMut<'a>, mut scratch: &mut [f32]) {
        let Context { op, q, k, v, sinks, group, .. } = *self.context;
        let [q, k, v] = [q, k, v].map(|view| self.input(view, op.head_dim));
        let out = self.output(out, op.head_dim);
        let width = panel_width::<I>();
        let stride = q.stride();
        let scale = op.scale;
        let [queries, sums] = take_scratch(&mut scratch, resident_vectors(op.head_dim) * stride);
        let [keys, values] = take_scratch(&mut scratch, MAX_STREAMED * stride);
        let [scores] = take_scratch(&mut scratch, MAX_STREAMED * width);
        // Each softmax's denominator is `running_sum · exp(running_max)`.
        let mut running_max = [[f32::MIN; 16]; MAX_RESIDENT / 16];
        let mut running_sum = [[0.0; 16]; MAX_RESIDENT / 16];
        if let Some(sinks) = sinks {
            // A sink is the first score that a softmax meets.
            for (index, vector) in self.resident.clone().enumerate() {
                running_max.as_flattened_mut()[index] = sinks.get(0, self.kv_head * group + vector % group);
                running_sum.as_flattened_mut()[index] = 1.0;
            }
        }
        sums[..self.resident.len().next_multiple_of(width) * stride].fill(0.0);

        // SAFETY: our caller has the instruction set, and only resident vectors are stored.
        unsafe {
            for (first, resident) in self.panels::<I>() {
                pack_resident::<I>(q, resident, &mut queries[first * stride..], keys);
            }
            for block in chunk_ranges(self.partners(&self.resident, false), MAX_STREAMED) {
                let keys = StreamedBlock::pack::<I>(k, block.clone(), keys);
                let values = StreamedBlock::pack::<I>(v, block.clone(), values);
                for pair in self.tile_pairs::<I>(&block) {
                    let TilePair { first, ref resident, ref streamed } = pair;
                    let sums = &mut sums[first * stride..][..width * stride];
                    keys.score::<I>(streamed, &queries[first * stride..], resident.len(), scores);
                    self.mask::<I>(&pair, scores);
                    // The online softmax takes 16 queries at a time.
                    for at in 0..resident.len().div_ceil(16) {
                        let old_max = running_max[first / 16 + at];
                        let mut top = [f32::NEG_INFINITY; 16];
                        for scores in scores.as_chunks::<16>().0[at..].iter().step_by(width / 16).take(streamed.len()) {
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
                        for sums in sums.as_chunks_mut::<16>().0[at..].iter_mut().step_by(width / 16) {
                            *sums = line(|i| sums[i] * rescale[i]);
                        }
                        running_max[first / 16 + at] = new_max;
                        running_sum[first / 16 + at] = sum;
                    }
                    values.accumulate::<I>(streamed, scores, resident.len(), sums);
                }
            }

            // The maxima become the log-sum-exps, and the sums their reciprocals.
            let lse_values = running_max.as_flattened_mut();
            let reciprocals = running_sum.as_flattened_mut();
            for (max, sum) in lse_values.iter_mut().zip(&mut reciprocals[..self.resident.len()]) {
                *max += sum.ln();
                *sum = sum.recip();
            }
            self.output(lse, 1).store(self.resident.clone(), lse_values, 1);
            for (first, resident) in self.panels::<I>() {
                store_resident::<I>(out, resident, &sums[first * stride..], &reciprocals[first..], keys);
            }
        }
    }

    /// Keeps q and dO resident while k and v stream past, and writes dq and δ.
    #[inline(always)]
    unsafe fn backward_queries<I: Isa>(
        &self,
        saved: Saved<'a>,
        dq: SharedViewMut<'a>,
        deltas: SharedViewMut<'a>,
        mut scratch: &mut [f32],
    ) {
        let Context { op, q, k, v, .. } = *self.context;
        let [q, k, v, out, d_out] = [q, k, v, saved.out, saved.d_out].map(|view| self.input(view, op.head_dim));
        let dq = self.output(dq, op.head_dim);
        let width = panel_width::<I>();
        let stride = q.stride();
        let scale = op.scale;
        let [q_panels, d_out_panels, dq_sums] = take_scratch(&mut scratch, resident_vectors(op.head_dim) * stride);
        let [staging_a, staging_b] = take_scratch(&mut scratch, MAX_STREAMED * stride);
        let [scores, d_probs] = take_scratch(&mut scratch, MAX_STREAMED * width);
        let mut lse = [0.0; MAX_RESIDENT];
        let mut delta = [0.0; MAX_RESIDENT];

        // SAFETY: our caller has the instruction set, and only resident vectors are stored.
        unsafe {
            for (first, resident) in self.panels::<I>() {
                pack_resident::<I>(q, resident.clone(), &mut q_panels[first * stride..], staging_a);
                pack_resident::<I>(d_out, resident.clone(), &mut d_out_panels[first * stride..], staging_a);
                dq_sums[first * stride..][..width * stride].fill(0.0);
                out.load(resident.clone(), staging_a, stride);
                d_out.load(resident.clone(), staging_b, stride);
                for (i, delta) in delta[first..][..resident.len()].iter_mut().enumerate() {
                    *delta = dot(&staging_a[i * stride..][..q.dim], &staging_b[i * stride..][..q.dim]);
                }
            }
            self.input(saved.lse, 1).load(self.resident.clone(), &mut lse, 1);
            self.output(deltas, 1).store(self.resident.clone(), &delta, 1);

            for block in chunk_ranges(self.partners(&self.resident, false), MAX_STREAMED) {
                let keys = StreamedBlock::pack::<I>(k, block.clone(), staging_a);
                let values = StreamedBlock::pack::<I>(v, block.clone(), staging_b);
                for pair in self.tile_pairs::<I>(&block) {
                    let TilePair { first, ref resident, ref streamed } = pair;
                    keys.score::<I>(streamed, &q_panels[first * stride..], resident.len(), scores);
                    values.score::<I>(streamed, &d_out_panels[first * stride..], resident.len(), d_probs);
                    self.mask::<I>(&pair, scores);
                    for at in 0..resident.len().div_ceil(16) {
                        // Each lane is a query.
                        let lse = lse.as_chunks().0[first / 16 + at];
                        let delta = delta.as_chunks().0[first / 16 + at];
                        scores_to_weights::<I, 2>(
                            [scores, d_probs],
                            streamed.len(),
                            at,
                            #[inline(always)]
                            |_, lines| score_gradients(lines, scale, lse, delta),
                        );
                    }
                    keys.accumulate::<I>(streamed, d_probs, resident.len(), &mut dq_sums[first * stride..]);
                }
            }

            for (first, resident) in self.panels::<I>() {
                store_resident::<I>(dq, resident, &dq_sums[first * stride..], &[scale; MAX_PANEL_WIDTH], staging_a);
            }
        }
    }

    /// Keeps k and v resident while q and dO stream past, and writes dk and dv.
    #[inline(always)]
    unsafe fn backward_keys<I: Isa>(
        &self,
        saved: Saved<'a>,
        deltas: View<'a>,
        dk: SharedViewMut<'a>,
        dv: SharedViewMut<'a>,
        mut scratch: &mut [f32],
    ) {
        let Context { op, q, k, v, .. } = *self.context;
        let [q, k, v, d_out] = [q, k, v, saved.d_out].map(|view| self.input(view, op.head_dim));
        let all_lse = self.input(saved.lse, 1);
        let all_deltas = self.input(deltas, 1);
        let dk = self.output(dk, op.head_dim);
        let dv = self.output(dv, op.head_dim);
        let width = panel_width::<I>();
        let stride = q.stride();
        let scale = op.scale;
        let [k_panels, v_panels, dk_sums, dv_sums] = take_scratch(&mut scratch, resident_vectors(op.head_dim) * stride);
        let [staging_a, staging_b] = take_scratch(&mut scratch, MAX_STREAMED * stride);
        let [scores, d_probs] = take_scratch(&mut scratch, MAX_STREAMED * width);
        let mut lse = [0.0; MAX_RESIDENT];
        let mut delta = [0.0; MAX_RESIDENT];

        // SAFETY: our caller has the instruction set, and only resident vectors are stored.
        unsafe {
            for (first, resident) in self.panels::<I>() {
                pack_resident::<I>(k, resident.clone(), &mut k_panels[first * stride..], staging_a);
                pack_resident::<I>(v, resident, &mut v_panels[first * stride..], staging_a);
                dk_sums[first * stride..][..width * stride].fill(0.0);
                dv_sums[first * stride..][..width * stride].fill(0.0);
            }

            for block in chunk_ranges(self.partners(&self.resident, true), MAX_STREAMED) {
                let queries = StreamedBlock::pack::<I>(q, block.clone(), staging_a);
                let d_outs = StreamedBlock::pack::<I>(d_out, block.clone(), staging_b);
                all_lse.load(block.clone(), &mut lse, 1);
                all_deltas.load(block.clone(), &mut delta, 1);
                for pair in self.tile_pairs::<I>(&block) {
                    let TilePair { first, ref resident, ref streamed } = pair;
                    queries.score::<I>(streamed, &k_panels[first * stride..], resident.len(), scores);
                    d_outs.score::<I>(streamed, &v_panels[first * stride..], resident.len(), d_probs);
                    self.mask::<I>(&pair, scores);
                    for at in 0..resident.len().div_ceil(16) {
                        scores_to_weights::<I, 2>(
                            [scores, d_probs],
                            streamed.len(),
                            at,
                            #[inline(always)]
                            |row, lines| {
                                // Each row is a query.
                                let query = streamed.start - block.start + row;
                                score_gradients(lines, scale, [lse[query]; 16], [delta[query]; 16])
                            },
                        );
                    }
                    queries.accumulate::<I>(streamed, d_probs, resident.len(), &mut dk_sums[first * stride..]);
                    d_outs.accumulate::<I>(streamed, scores, resident.len(), &mut dv_sums[first * stride..]);
                }
            }

            for (first, resident) in self.panels::<I>() {
                let dk_sums = &dk_sums[first * stride..];
                let dv_sums = &dv_sums[first * stride..];
                store_resident::<I>(dk, resident.clone(), dk_sums, &[scale; MAX_PANEL_WIDTH], staging_a);
                store_resident::<I>(dv, resident, dv_sums, &[1.0; MAX_PANEL_WIDTH], staging_a);
            }
        }
    }
}
