//! The gated delta rule from cached states, a token at a time.

use super::inputs::RuleInputs;
use crate::DeltaShape;
use crate::cpu::decoding::disjoint_runs;
use crate::cpu::math::{axpby, scale};
use crate::cpu::pool::ThreadPool;
use crate::cpu::scratch::take_scratch;
use crate::cpu::view::{View, ViewMut};

/// Advances the state of each run over its tokens. A task takes one run and one value head.
pub fn scan(mut pool: ThreadPool, rule: &RuleInputs, runs: View, mut states: ViewMut, mut out: ViewMut) {
    let shape @ DeltaShape { value_heads, key_dim, value_dim, .. } = rule.shape;
    let runs = disjoint_runs(runs);
    let states = states.share();
    let out = out.share();
    let state_len = shape.head_state_len();
    pool.run(
        runs.len() * value_heads,
        #[inline(always)]
        |task, mut scratch| {
            let run = &runs[task / value_heads];
            let head = task % value_heads;
            let own_state = states.part(run.state..run.state + 1, head * state_len..(head + 1) * state_len);
            let own_out = out.part(run.tokens.clone(), shape.value_cols(head));
            // SAFETY: no other run has this row of `states`, and no other head has these columns.
            let mut own_state = unsafe { own_state.assume_exclusive() };
            // SAFETY: no other run has these tokens, and no other head has these columns.
            let mut own_out = unsafe { own_out.assume_exclusive() };

            let [state] = take_scratch(&mut scratch, state_len);
            let [q, k] = take_scratch(&mut scratch, key_dim);
            let [update, o] = take_scratch(&mut scratch, value_dim);
            own_state.view().load(0, 0, state);
            for (own_row, token) in run.tokens.clone().enumerate() {
                rule.load_query(token, head / shape.heads_per_key(), q);
                rule.load_key(token, head / shape.heads_per_key(), k);
                rule.load_value(token, head, update);
                let decay = rule.decay(token, head);
                for (row, k) in state.chunks_exact(value_dim).zip(&*k) {
                    axpby(update, 1.0, -decay * k, row);
                }
                scale(update, rule.beta(token, head));
                o.fill(0.0);
                for (row, (q, k)) in state.chunks_exact_mut(value_dim).zip(q.iter().zip(&*k)) {
                    axpby(row, decay, *k, update);
                    axpby(o, 1.0, *q, row);
                }
                own_out.store(own_row, 0, o);
            }
            own_state.store(0, 0, state);
        },
    );
}
