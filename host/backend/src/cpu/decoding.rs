//! The kernels of sampling.

use super::gemm::{Accumulator, Mode, PACKING_LEN};
use super::math::{OnlineSoftmax, exp, max, softplus, sum, sum_of};
use super::pool::{SCRATCH_LEN, ThreadPool, take_scratch};
use super::view::{Memory, View};
use crate::{CachedAttention, MAX_HEAD_DIM, MAX_SAMPLING_VOCAB, SampleTokens, Scan, ScanShape, chunk_ranges};

/// The most queries, and the most keys, in one product.
const MAX_HEADS: usize = 48;
const MAX_KEYS: usize = 192;

const _: () = assert!(
    PACKING_LEN + MAX_HEADS * (MAX_KEYS + 2 * MAX_HEAD_DIM) <= SCRATCH_LEN && MAX_SAMPLING_VOCAB <= SCRATCH_LEN
);

/// A task takes the heads of one sequence that share a key head, as the rows of its products.
pub fn attend_cached(memory: Memory, mut pool: ThreadPool, op: &CachedAttention, out: View) {
    let [q, keys, values, spans] = memory.views(op.inputs());
    let dim = op.head_dim;
    let kv_heads = keys.cols() / dim;
    let group = q.cols() / keys.cols();
    let stride = dim.next_multiple_of(16);
    let gemm_kernels = pool.kernels.gemm_kernels();
    pool.run(
        q.rows() * kv_heads,
        #[inline(always)]
        |task, mut scratch| {
            let sequence = task / kv_heads;
            let kv_head = task % kv_heads;
            let [packing] = take_scratch(&mut scratch, PACKING_LEN);
            let [scores] = take_scratch(&mut scratch, MAX_HEADS * MAX_KEYS);
            let [queries, sums] = take_scratch(&mut scratch, MAX_HEADS * stride);
            for heads in chunk_ranges(kv_head * group..(kv_head + 1) * group, MAX_HEADS) {
                let count = heads.len();
                let mut softmaxes = [OnlineSoftmax::EMPTY; MAX_HEADS];
                q.load(sequence, heads.start * dim, &mut queries[..count * dim]);
                sums[..count.next_multiple_of(2) * stride].fill(0.0);
                for slots in op
                    .visible_slots(spans.row_slice(sequence, 0, 4))
                    .into_iter()
                    .flat_map(|run| chunk_ranges(run, MAX_KEYS))
                {
                    let [k, v] = [keys, values].map(|all| all.part(slots.clone(), kv_head * dim..(kv_head + 1) * dim));
                    let queries = View::of(queries, [count, dim], dim);
                    gemm_kernels.gemm(
                        Accumulator { values: scores, stride: MAX_KEYS },
                        queries.n(),
                        k.t(),
                        Mode::Set,
                        packing,
                    );
                    for (i, softmax) in softmaxes[..count].iter_mut().enumerate() {
                        let rescale = softmax.update(&mut scores[i * MAX_KEYS..][..slots.len()], op.scale());
                        sums[i * stride..][..stride].iter_mut().for_each(|sum| *sum *= rescale);
                    }
                    let weights = View::of(scores, [count, slots.len()], MAX_KEYS);
                    gemm_kernels.gemm(Accumulator { values: sums, stride }, weights.n(), v.n(), Mode::Add, packing);
                }
                for ((head, softmax), sums) in heads.zip(softmaxes).zip(sums.chunks_exact_mut(stride)) {
                    sums.iter_mut().for_each(|sum| *sum /= softmax.sum);
                    out.store(sequence, head * dim, &sums[..dim]);
                }
            }
        },
    );
}

/// A task takes one head of one run, token by token.
pub fn scan_cached(memory: Memory, mut pool: ThreadPool, op: &Scan, [runs, states, out]: [View; 3]) {
    let shape @ ScanShape { heads, head_dim, state, .. } = op.shape;
    let [low, high] = op.dt_limits;
    let [xbc, dt, dt_bias, a_log, d, _] = memory.views(op.inputs());
    pool.run(
        runs.rows() * heads,
        #[inline(always)]
        |task, mut scratch| {
            let run = runs.row_slice::<u32>(task / heads, 0, 3);
            let head = task % heads;
            let [h] = take_scratch(&mut scratch, state * head_dim);
            let [x, y] = take_scratch(&mut scratch, head_dim);
            let [b, c] = take_scratch(&mut scratch, state);
            let [b_cols, c_cols] = shape.bc_cols(head / shape.heads_per_group());
            states.load(run[2] as usize, head * h.len(), h);
            for token in run[0] as usize..run[1] as usize {
                xbc.load(token, head * head_dim, x);
                xbc.load(token, b_cols.start, b);
                xbc.load(token, c_cols.start, c);
                let delta = softplus(dt.get(token, head) + dt_bias.get(0, head)).clamp(low, high);
                let decay = exp(-delta * exp(a_log.get(0, head)));
                let skip = d.get(0, head);
                y.iter_mut().zip(&*x).for_each(|(y, x)| *y = skip * x);
                for ((h, b), c) in h.chunks_exact_mut(head_dim).zip(&*b).zip(&*c) {
                    for ((h, x), y) in h.iter_mut().zip(&*x).zip(y.iter_mut()) {
                        *h = decay * *h + delta * b * x;
                        *y += c * *h;
                    }
                }
                out.store(token, head * head_dim, y);
            }
            states.store(run[2] as usize, head * h.len(), h);
        },
    );
}

/// The largest threshold at which the weights that reach it `measure` at least `wanted`. Floats that are
/// not negative have the order of their bits, which are found from the highest down.
#[inline(always)]
fn threshold(weights: &[f32], wanted: f32, measure: impl Fn(f32) -> f32) -> f32 {
    let mut found = 0.0_f32;
    for bit in (0..30).rev() {
        let higher = f32::from_bits(found.to_bits() | 1 << bit);
        if sum_of(weights, |weight| if weight >= higher { measure(weight) } else { 0.0 }) >= wanted {
            found = higher;
        }
    }
    found
}

#[inline(always)]
fn keep_from(weights: &mut [f32], threshold: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight >= threshold { *weight } else { 0.0 });
}

/// The index at which the running sum passes `rest`, or else the last that counts. It leaves what is left of `rest` there.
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

pub fn sample_tokens(mut pool: ThreadPool, op: &SampleTokens, [logits, uniforms, out]: [View; 3]) {
    const BLOCK: usize = 256;
    pool.run(
        logits.rows(),
        #[inline(always)]
        |row, scratch| {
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
                weights
                    .iter_mut()
                    .zip(allowed)
                    .for_each(|(weight, logit)| *weight = exp((logit - max_logit) * inverse_temperature));
                if let Some(top_k) = op.effective_top_k() {
                    keep_from(weights, threshold(weights, top_k as f32, |_| 1.0));
                }
                if op.top_p < 1.0 {
                    keep_from(weights, threshold(weights, op.top_p * sum(weights), |weight| weight));
                }
                let mut rest = uniforms.get(row, 0) * sum(weights);
                let first = BLOCK * inverse_cdf(weights.chunks(BLOCK).map(sum), &mut rest);
                first + inverse_cdf(weights[first..].iter().copied().take(BLOCK), &mut rest)
            };
            out.store(row, 0, &[id as f32, all[id] - softmax.max - softmax.sum.ln()]);
        },
    );
}
