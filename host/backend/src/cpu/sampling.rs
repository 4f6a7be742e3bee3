//! Samples tokens from logits, with temperature, top-k and top-p.

use super::math::{OnlineSoftmax, exp, max, sum};
use super::pool::{ThreadPool, TileOrder};
use super::scratch::{SCRATCH_LEN, take_scratch};
use super::view::{Inputs, ViewMut};
use crate::{MAX_SAMPLING_VOCAB, SampleTokens};

/// The search for the sampled id first finds a block of this many ids, and then the id within it.
const BLOCK: usize = 256;
const MAX_BLOCKS: usize = MAX_SAMPLING_VOCAB / BLOCK;
/// The most weights that a thread's scratch holds, beside one more block and the sum of each block.
const MAX_STORED: usize = SCRATCH_LEN - BLOCK - MAX_BLOCKS;

const _: () = assert!(MAX_STORED.is_multiple_of(BLOCK));

/// A weight is from zero to one, so it has 30 bits. They are three digits of this many.
const DIGIT_BITS: u32 = 10;
const BINS: usize = 1 << DIGIT_BITS;

/// Turns a logit into its weight, which is zero if it is below `threshold`.
#[derive(Clone, Copy)]
struct Weighing {
    max_logit: f32,
    inverse_temperature: f32,
    threshold: f32,
}

impl Weighing {
    /// Writes the weights of `logits` to the start of `room`, and returns them.
    #[inline(always)]
    fn weigh<'a>(self, logits: &[f32], room: &'a mut [f32]) -> &'a mut [f32] {
        let weights = &mut room[..logits.len()];
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = exp((logit - self.max_logit) * self.inverse_temperature);
        }
        zero_below(weights, self.threshold);
        weights
    }
}

/// One row's sampling weights. The first [`MAX_STORED`] are kept in the scratch. The rest of a larger vocabulary's are
/// computed again in every pass, a block at a time.
struct Weights<'a> {
    logits: &'a [f32],
    weighing: Weighing,
    stored: &'a mut [f32],
    block: &'a mut [f32],
}

impl<'a> Weights<'a> {
    #[inline(always)]
    fn new(logits: &'a [f32], temperature: f32, mut scratch: &'a mut [f32]) -> Self {
        let weighing = Weighing { max_logit: max(logits), inverse_temperature: 1.0 / temperature, threshold: 0.0 };
        let [block] = take_scratch(&mut scratch, BLOCK);
        let stored = weighing.weigh(&logits[..logits.len().min(MAX_STORED)], scratch);
        Self { logits, weighing, stored, block }
    }

    /// Makes one pass over the weights, in order. Every piece but the last is a whole number of blocks.
    #[inline(always)]
    fn for_each_piece(&mut self, mut visit: impl FnMut(&[f32])) {
        visit(self.stored);
        for logits in self.logits[self.stored.len()..].chunks(BLOCK) {
            visit(self.weighing.weigh(logits, self.block));
        }
    }

    /// Sets the weights that are below `threshold` to zero.
    #[inline(always)]
    fn drop_below(&mut self, threshold: f32) {
        self.weighing.threshold = self.weighing.threshold.max(threshold);
        zero_below(self.stored, threshold);
    }

    #[inline(always)]
    fn total(&mut self) -> f32 {
        let mut total = 0.0;
        self.for_each_piece(
            #[inline(always)]
            |piece| total += f64::from(sum(piece)),
        );
        total as f32
    }

    /// Returns the id at which the running sum of the weights passes `uniform` times their total.
    #[inline(always)]
    fn draw(&mut self, uniform: f32, block_sums: &mut [f32]) -> usize {
        let mut blocks = 0;
        self.for_each_piece(
            #[inline(always)]
            |piece| {
                for block in piece.chunks(BLOCK) {
                    block_sums[blocks] = sum(block);
                    blocks += 1;
                }
            },
        );
        let mut rest = uniform * self.total();
        let first = BLOCK * inverse_cdf(&block_sums[..blocks], &mut rest);
        let logits = &self.logits[first..self.logits.len().min(first + BLOCK)];
        first + inverse_cdf(self.weighing.weigh(logits, self.block), &mut rest)
    }
}

/// Neighbours go to different parts of a bin, so that an addition need not wait for the one before it.
type Bin = [f64; 4];

/// Adds `measure(weight)` to the bin of its digit at `shift`, for each weight whose bits are from `low` to `high`.
#[inline(always)]
fn add_to_histogram(
    bins: &mut [Bin; BINS],
    weights: &[f32],
    [low, high]: [u32; 2],
    shift: u32,
    measure: impl Fn(f32) -> f64,
) {
    let is_candidate = |weight: f32| weight.to_bits().wrapping_sub(low) <= high - low;
    let mut add = |index: usize, weight: f32| {
        let parts = &mut bins[(weight.to_bits() >> shift) as usize % BINS];
        parts[index % parts.len()] += measure(weight);
    };
    let (groups, rest) = weights.as_chunks::<32>();
    for group in groups {
        // This loop is vectorized, and most groups have no candidate.
        let mut candidates = 0_u32;
        for (index, weight) in group.iter().enumerate() {
            candidates |= u32::from(is_candidate(*weight)) << index;
        }
        if candidates == u32::MAX {
            for (index, weight) in group.iter().enumerate() {
                add(index, *weight);
            }
            continue;
        }
        while candidates != 0 {
            let index = candidates.trailing_zeros() as usize;
            add(index, group[index]);
            candidates &= candidates - 1;
        }
    }
    for (index, weight) in rest.iter().enumerate().filter(|(_, weight)| is_candidate(**weight)) {
        add(index, *weight);
    }
}

/// Finds the largest threshold at which `measure`, summed over the weights that reach it, is at least `wanted`. The
/// caller knows that it is not below `floor`.
///
/// Floats that are not negative have the same order as their bits. So this is a radix select, which makes a pass for
/// each digit of the threshold, from the highest down.
#[inline(always)]
fn find_threshold(weights: &mut Weights, floor: f32, wanted: f64, measure: impl Fn(f32) -> f64) -> f32 {
    let mut prefix = 0_u32;
    // The measure of the weights that are above all those that start with `prefix`.
    let mut above = 0.0;
    for shift in [2 * DIGIT_BITS, DIGIT_BITS, 0] {
        let high = prefix | ((1 << (shift + DIGIT_BITS)) - 1);
        let low = floor.to_bits().clamp(prefix, high);
        let mut bins = [Bin::default(); BINS];
        weights.for_each_piece(
            #[inline(always)]
            |piece| add_to_histogram(&mut bins, piece, [low, high], shift, &measure),
        );
        let bins: [f64; BINS] = bins.map(|parts| parts.iter().sum());
        // If rounding leaves the bins just short of `wanted`, this ends at the lowest that is not empty.
        let mut digit = 0;
        let mut reached = above;
        for (index, bin) in bins.iter().enumerate().rev().filter(|(_, bin)| **bin > 0.0) {
            digit = index as u32;
            above = reached;
            reached += bin;
            if reached >= wanted {
                break;
            }
        }
        prefix |= digit << shift;
    }
    f32::from_bits(prefix)
}

/// Returns the `top_k`-th largest weight. There must be that many.
#[inline(always)]
fn top_k_threshold(weights: &mut Weights, top_k: usize) -> f32 {
    // Each of `top_k` separate runs has a weight that reaches the least of their maxima.
    let run_len = weights.stored.len() / top_k;
    let mut floor = 0.0;
    if run_len >= 32 {
        floor = 1.0_f32;
        for run in weights.stored.chunks_exact(run_len).take(top_k) {
            floor = floor.min(max(run));
        }
    }
    find_threshold(weights, floor, top_k as f64, |_| 1.0)
}

/// Returns the least of the fewest weights that hold `top_p` of their total.
#[inline(always)]
fn top_p_threshold(weights: &mut Weights, top_p: f32) -> f32 {
    let total = weights.total();
    // All the weights below this hold at most half of what may be left out.
    let floor = 0.5 * (1.0 - top_p) * total / weights.logits.len() as f32;
    find_threshold(weights, floor, f64::from(top_p * total), f64::from)
}

#[inline(always)]
fn zero_below(weights: &mut [f32], threshold: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight >= threshold { *weight } else { 0.0 });
}

/// Returns the index at which the running sum of `weights` passes `rest`, or else the index of the last positive
/// weight. It subtracts the weights before that index from `rest`.
#[inline(always)]
fn inverse_cdf(weights: &[f32], rest: &mut f32) -> usize {
    let mut found = 0;
    let mut left = *rest;
    for (index, &weight) in weights.iter().enumerate() {
        if weight > 0.0 && left >= 0.0 {
            found = index;
            *rest = left;
            left -= weight;
        }
    }
    found
}

/// Samples a token for each sequence, with temperature, top-k and top-p. A task takes one sequence.
pub fn sample_tokens(mut pool: ThreadPool, inputs: &Inputs, op: &SampleTokens, out: ViewMut) {
    let logits = inputs.view(op.logits);
    let uniforms = inputs.view(op.uniforms);
    pool.run_tiles(
        [out.into_tiles([1, 2])],
        TileOrder::RowMajor,
        #[inline(always)]
        |[row, _], [mut out], mut scratch| {
            let all = logits.row_slice::<f32>(row, 0, logits.cols());
            let mut softmax = OnlineSoftmax::EMPTY;
            for piece in all.chunks(SCRATCH_LEN) {
                scratch[..piece.len()].copy_from_slice(piece);
                softmax.update(&mut scratch[..piece.len()], 1.0);
            }

            let allowed = &all[..op.allowed];
            let id = if op.temperature == 0.0 {
                let max_logit = max(allowed);
                allowed.iter().position(|logit| *logit == max_logit).unwrap_or_default()
            } else {
                let [block_sums] = take_scratch(&mut scratch, MAX_BLOCKS);
                let mut weights = Weights::new(allowed, op.temperature, scratch);
                if let Some(top_k) = op.effective_top_k() {
                    let threshold = top_k_threshold(&mut weights, top_k);
                    weights.drop_below(threshold);
                }
                if op.top_p < 1.0 {
                    let threshold = top_p_threshold(&mut weights, op.top_p);
                    weights.drop_below(threshold);
                }
                weights.draw(uniforms.get(row, 0), block_sums)
            };
            let log_prob = all[id] - softmax.max - softmax.sum.ln();
            out.store(0, 0, &[id as f32, log_prob]);
        },
    );
}
