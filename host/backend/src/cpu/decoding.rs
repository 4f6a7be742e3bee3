//! The kernels of generation: attention over a KV cache, and Mamba-2's recurrence from cached states.

use std::ops::Range;

use super::gemm::{Accumulator, Mode, PACKING_LEN};
use super::math::{OnlineSoftmax, exp, softplus};
use super::pool::{ThreadPool, TileOrder};
use super::scratch::{SCRATCH_LEN, take_scratch};
use super::view::{Inputs, View, ViewMut};
use crate::{CachedAttention, MAX_HEAD_DIM, NewestKv, Scan, ScanShape, chunk_ranges};

/// The most query heads in one GEMM.
const MAX_HEADS: usize = 48;
/// The most keys in one GEMM.
const MAX_KEYS: usize = 192;

const _: () = assert!(PACKING_LEN + MAX_HEADS * (MAX_KEYS + 2 * MAX_HEAD_DIM) <= SCRATCH_LEN);

/// Stores each sequence's newest key and value, if there are any, in its last slot.
pub fn append_to_cache(mut pool: ThreadPool, inputs: &Inputs, op: &CachedAttention, caches: [ViewMut; 2]) {
    let Some(NewestKv { k, v }) = op.newest else { return };
    let spans = inputs.view(op.spans);
    let newest = [k, v].map(|buf| inputs.view(buf));
    pool.run_serial(
        #[inline(always)]
        |scratch| {
            for (mut cache, newest) in caches.into_iter().zip(newest) {
                for sequence in 0..spans.rows() {
                    let slot = CachedAttention::newest_slot(spans.row_slice(sequence, 0, 4));
                    for cols in chunk_ranges(0..newest.cols(), SCRATCH_LEN) {
                        newest.load(sequence, cols.start, &mut scratch[..cols.len()]);
                        cache.store(slot, cols.start, &scratch[..cols.len()]);
                    }
                }
            }
        },
    );
}

/// Attends over the KV cache. A task takes the query heads of one sequence that share a KV head, as the rows of its
/// GEMMs.
pub fn attend_cached(mut pool: ThreadPool, inputs: &Inputs, op: &CachedAttention, out: ViewMut) {
    let q = inputs.view(op.q);
    let sinks = op.sinks.map(|sinks| inputs.view(sinks));
    let keys = inputs.view(op.keys);
    let values = inputs.view(op.values);
    let spans = inputs.view(op.spans);
    let dim = op.head_dim;
    let group = q.cols() / keys.cols();
    let stride = dim.next_multiple_of(16);
    let kernels = pool.kernels.gemm_kernels();
    pool.run_tiles(
        [out.into_tiles([1, group * dim])],
        TileOrder::RowMajor,
        #[inline(always)]
        |[sequence, kv_head], [mut out], mut scratch| {
            let [packing] = take_scratch(&mut scratch, PACKING_LEN);
            let [scores] = take_scratch(&mut scratch, MAX_HEADS * MAX_KEYS);
            let [queries, sums] = take_scratch(&mut scratch, MAX_HEADS * stride);
            let kv_cols = kv_head * dim..(kv_head + 1) * dim;
            // Heads are numbered within the group.
            for heads in chunk_ranges(0..group, MAX_HEADS) {
                let count = heads.len();
                let mut softmaxes = [OnlineSoftmax::EMPTY; MAX_HEADS];
                if let Some(sinks) = sinks {
                    // A sink is the first score that a softmax meets.
                    for (softmax, head) in softmaxes.iter_mut().zip(heads.clone()) {
                        *softmax = OnlineSoftmax { max: sinks.get(0, kv_head * group + head), sum: 1.0 };
                    }
                }
                q.load(sequence, (kv_head * group + heads.start) * dim, &mut queries[..count * dim]);
                sums[..count.next_multiple_of(2) * stride].fill(0.0);
                let visible = op.visible_slots(spans.row_slice(sequence, 0, 4));
                for slots in visible.into_iter().flat_map(|span| chunk_ranges(span, MAX_KEYS)) {
                    let k = keys.part(slots.clone(), kv_cols.clone());
                    let v = values.part(slots.clone(), kv_cols.clone());
                    let queries = View::of(queries, [count, dim], dim);
                    let into_scores = Accumulator { values: scores, stride: MAX_KEYS };
                    kernels.gemm(into_scores, queries.n(), k.t(), Mode::Set, packing);
                    for (i, softmax) in softmaxes[..count].iter_mut().enumerate() {
                        let rescale = softmax.update(&mut scores[i * MAX_KEYS..][..slots.len()], op.scale);
                        sums[i * stride..][..stride].iter_mut().for_each(|sum| *sum *= rescale);
                    }
                    let weights = View::of(scores, [count, slots.len()], MAX_KEYS);
                    kernels.gemm(Accumulator { values: sums, stride }, weights.n(), v.n(), Mode::Add, packing);
                }
                for ((head, softmax), sums) in heads.zip(softmaxes).zip(sums.chunks_exact_mut(stride)) {
                    sums.iter_mut().for_each(|sum| *sum /= softmax.sum);
                    out.store(0, head * dim, &sums[..dim]);
                }
            }
        },
    );
}

/// The tokens of one sequence, and the row of `states` that they continue from and update.
pub struct TokenRun {
    pub tokens: Range<usize>,
    pub state: usize,
}

/// Reads the rows of `runs`.
///
/// # Panics
/// It panics if two runs share a token or a state. `Checked` cannot see that, and it would be a data race.
pub fn disjoint_runs(runs: View) -> Vec<TokenRun> {
    let read = |row| {
        let run = runs.row_slice::<u32>(row, 0, 3);
        TokenRun { tokens: run[0] as usize..run[1] as usize, state: run[2] as usize }
    };
    let mut runs: Vec<_> = (0..runs.rows()).map(read).collect();
    runs.sort_unstable_by_key(|run| run.state);
    assert!(runs.windows(2).all(|pair| pair[0].state != pair[1].state), "two runs share a state");
    runs.sort_unstable_by_key(|run| (run.tokens.start, run.tokens.end));
    assert!(runs.windows(2).all(|pair| pair[0].tokens.end <= pair[1].tokens.start), "two runs share a token");
    runs
}

/// Runs Mamba-2's recurrence token by token. A task takes one head of one run.
pub fn scan_cached(
    mut pool: ThreadPool,
    inputs: &Inputs,
    op: &Scan,
    runs: View,
    mut states: ViewMut,
    mut out: ViewMut,
) {
    let shape @ ScanShape { heads, head_dim, state, .. } = op.shape;
    let [low, high] = op.dt_limits;
    let xbc = inputs.view(op.xbc);
    let dt = inputs.view(op.dt);
    let dt_bias = inputs.view(op.dt_bias);
    let a_log = inputs.view(op.a_log);
    let d = inputs.view(op.d);
    let runs = disjoint_runs(runs);
    let states = states.share();
    let out = out.share();
    let state_len = state * head_dim;
    pool.run(
        runs.len() * heads,
        #[inline(always)]
        |task, mut scratch| {
            let run = &runs[task / heads];
            let head = task % heads;
            let own_state = states.part(run.state..run.state + 1, head * state_len..(head + 1) * state_len);
            let own_out = out.part(run.tokens.clone(), shape.x_cols(head));
            // SAFETY: no other run has this row of `states`, and no other head has these columns.
            let mut own_state = unsafe { own_state.assume_exclusive() };
            // SAFETY: no other run has these tokens, and no other head has these columns.
            let mut own_out = unsafe { own_out.assume_exclusive() };

            let [h] = take_scratch(&mut scratch, state_len);
            let [x, y] = take_scratch(&mut scratch, head_dim);
            let [b, c] = take_scratch(&mut scratch, state);
            let [b_cols, c_cols] = shape.bc_cols(head / shape.heads_per_group());
            own_state.view().load(0, 0, h);
            for (own_row, token) in run.tokens.clone().enumerate() {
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
                own_out.store(own_row, 0, y);
            }
            own_state.store(0, 0, h);
        },
    );
}
