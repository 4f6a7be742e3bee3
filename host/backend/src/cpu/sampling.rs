//! Samples tokens from logits, with temperature, top-k and top-p.

use super::math::{OnlineSoftmax, exp, max, sum};
use super::pool::{ThreadPool, TileOrder};
use super::scratch::SCRATCH_LEN;
use super::view::{Inputs, ViewMut};
use crate::{MAX_SAMPLING_VOCAB, SampleTokens};

const _: () = assert!(MAX_SAMPLING_VOCAB <= SCRATCH_LEN);

/// A weight is from zero to one, so it has 30 bits. They are three digits of this many.
const DIGIT_BITS: u32 = 10;
const BINS: usize = 1 << DIGIT_BITS;

/// Adds `measure(weight)` to the bin of its digit at `shift`, for each weight whose bits are from `low` to `high`.
#[inline(always)]
fn histogram(weights: &[f32], [low, high]: [u32; 2], shift: u32, measure: impl Fn(f32) -> f64) -> [f64; BINS] {
    let is_candidate = |weight: f32| weight.to_bits().wrapping_sub(low) <= high - low;
    // Neighbours go to different parts of a bin, so that an addition need not wait for the one before it.
    const PARTS: usize = 4;
    let mut bins = [[0.0; PARTS]; BINS];
    let mut add = |index: usize, weight: f32| {
        bins[(weight.to_bits() >> shift) as usize % BINS][index % PARTS] += measure(weight);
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
    bins.map(|parts| parts.iter().sum())
}

/// Finds the largest threshold at which `measure`, summed over the weights that reach it, is at least `wanted`. The
/// caller knows that it is not below `floor`.
///
/// Floats that are not negative have the same order as their bits. So this is a radix select, which makes a pass for
/// each digit of the threshold, from the highest down.
#[inline(always)]
fn find_threshold(weights: &[f32], floor: f32, wanted: f64, measure: impl Fn(f32) -> f64) -> f32 {
    let mut prefix = 0_u32;
    // The measure of the weights that are above all those that start with `prefix`.
    let mut above = 0.0;
    for shift in [2 * DIGIT_BITS, DIGIT_BITS, 0] {
        let high = prefix | ((1 << (shift + DIGIT_BITS)) - 1);
        let bins = histogram(weights, [floor.to_bits().clamp(prefix, high), high], shift, &measure);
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
fn top_k_threshold(weights: &[f32], top_k: usize) -> f32 {
    // Each of `top_k` separate runs has a weight that reaches the least of their maxima.
    let run_len = weights.len() / top_k;
    let mut floor = 0.0;
    if run_len >= 32 {
        floor = 1.0_f32;
        for run in weights.chunks_exact(run_len).take(top_k) {
            floor = floor.min(max(run));
        }
    }
    find_threshold(weights, floor, top_k as f64, |_| 1.0)
}

/// Returns the least of the fewest weights that hold `top_p` of their total.
#[inline(always)]
fn top_p_threshold(weights: &[f32], top_p: f32) -> f32 {
    let total = sum(weights);
    // All the weights below this hold at most half of what may be left out.
    let floor = 0.5 * (1.0 - top_p) * total / weights.len() as f32;
    find_threshold(weights, floor, f64::from(top_p * total), f64::from)
}

#[inline(always)]
fn zero_below(weights: &mut [f32], threshold: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight >= threshold { *weight } else { 0.0 });
}

/// Returns the index at which the running sum of `weights` passes `rest`, or else the index of the last positive
/// weight. It subtracts the weights before that index from `rest`.
#[inline(always)]
fn inverse_cdf(weights: impl Iterator<Item = f32>, rest: &mut f32) -> usize {
    let mut found = 0;
    let mut left = *rest;
    for (index, weight) in weights.enumerate() {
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
    /// The search first finds a block of this many ids, and then the id within it.
    const BLOCK: usize = 256;
    let logits = inputs.view(op.logits);
    let uniforms = inputs.view(op.uniforms);
    pool.run_tiles(
        [out.into_tiles([1, 2])],
        TileOrder::RowMajor,
        #[inline(always)]
        |[row, _], [mut out], scratch| {
            let all = logits.row_slice::<f32>(row, 0, logits.cols());
            let mut softmax = OnlineSoftmax::EMPTY;
            scratch[..all.len()].copy_from_slice(all);
            softmax.update(&mut scratch[..all.len()], 1.0);

            let allowed = &all[..op.allowed];
            let weights = &mut scratch[..op.allowed];
            let max_logit = max(allowed);
            let inverse_temperature = 1.0 / op.temperature;
            let id = if op.temperature == 0.0 {
                allowed.iter().position(|logit| *logit == max_logit).unwrap_or_default()
            } else {
                for (weight, logit) in weights.iter_mut().zip(allowed) {
                    *weight = exp((logit - max_logit) * inverse_temperature);
                }
                if let Some(top_k) = op.effective_top_k() {
                    zero_below(weights, top_k_threshold(weights, top_k));
                }
                if op.top_p < 1.0 {
                    zero_below(weights, top_p_threshold(weights, op.top_p));
                }
                let mut rest = uniforms.get(row, 0) * sum(weights);
                let first = BLOCK * inverse_cdf(weights.chunks(BLOCK).map(sum), &mut rest);
                first + inverse_cdf(weights[first..].iter().copied().take(BLOCK), &mut rest)
            };
            let log_prob = all[id] - softmax.max - softmax.sum.ln();
            out.store(0, 0, &[id as f32, log_prob]);
        },
    );
}
