//! The backward of the gated delta rule. For each span, from the last to the first, a task repeats the forward from the
//! span's checkpoint, and then goes back through its chunks.

use std::ops::Range;

use super::chunk::{
    Chunk, ChunkedScan, EARLIER, KEYS, LATER, PREFETCH_TOKENS, PerToken, QUERIES, rows_of, sums, sums_from, token_rows,
};
use super::forward::checkpoint_slot;
use super::saved::Slot;
use crate::cpu::gemm::{Mode, PACKING_LEN};
use crate::cpu::math::{axpby, dot, scale, sum};
use crate::cpu::pool::{ThreadPool, TileOrder};
use crate::cpu::scratch::{SCRATCH_LEN, ScratchMatrix};
use crate::cpu::view::{View, ViewMut};
use crate::delta::{CHUNK, SPAN};
use crate::{DeltaShape, MAX_DELTA_DIM, chunk_ranges};

// These are the matrices of a `Chunk` and of a `ChunkGradients`.
const _: () = assert!(PACKING_LEN + CHUNK * (9 * CHUNK + 12 * MAX_DELTA_DIM) + MAX_DELTA_DIM.pow(2) <= SCRATCH_LEN);

/// What the backward writes.
pub struct Outputs<'a> {
    pub d_qkv: ViewMut<'a>,
    pub d_gates: ViewMut<'a>,
    pub scratch: ViewMut<'a>,
}

/// The places in a task's share of the scratch of what it keeps for one head: the gradient for its state, and what the
/// repeated forward gave for one chunk.
struct Kept {
    d_state: Slot,
    state: Slot,
    updates: Slot,
    inverse: Slot,
}

impl Kept {
    /// Finds the slots of the `member`-th head, for the chunk that starts at `token`.
    #[inline(always)]
    fn at(shape: DeltaShape, token: usize, member: usize) -> Self {
        let DeltaShape { key_dim, value_dim, .. } = shape;
        let members = shape.heads_per_key();
        let state_len = shape.head_state_len();
        let index = token % SPAN / CHUNK * members + member;
        let start = members * state_len + index * (state_len + CHUNK * (value_dim + CHUNK));
        let state = Slot { row: 0, start, shape: [key_dim, value_dim] };
        let updates = Slot { row: 0, start: state.start + state.len(), shape: [CHUNK, value_dim] };
        let inverse = Slot { row: 0, start: updates.start + updates.len(), shape: [CHUNK, CHUNK] };
        Self { d_state: Slot { start: member * state_len, ..state }, state, updates, inverse }
    }
}

impl ChunkedScan<'_> {
    pub fn backward(&self, mut pool: ThreadPool, checkpoints: View, d_out: View, outputs: Outputs) {
        let shape = self.rule.shape;
        let members = shape.heads_per_key();
        let all_tokens = d_out.rows();
        if all_tokens == 0 {
            return;
        }
        let (dq, d_kv) = outputs.d_qkv.split_at_col(shape.key_width());
        let (dk, dv) = d_kv.split_at_col(shape.key_width());
        let (db, da) = outputs.d_gates.split_at_col(shape.value_heads);
        // The size of the scratch is a multiple of the number of heads.
        let share = outputs.scratch.rows() / shape.key_heads;
        pool.run_tiles(
            [
                dq.into_tiles([all_tokens, shape.key_dim]),
                dk.into_tiles([all_tokens, shape.key_dim]),
                dv.into_tiles([all_tokens, members * shape.value_dim]),
                db.into_tiles([all_tokens, members]),
                da.into_tiles([all_tokens, members]),
                outputs.scratch.flat().into_tiles([1, share]),
            ],
            TileOrder::RowMajor,
            #[inline(always)]
            |[_, key_head], [dq, dk, dv, db, da, kept], scratch| {
                let mut scratch = &mut *scratch;
                let chunk = Chunk::new(self, key_head, &mut scratch);
                let grads = ChunkGradients::new(shape, &mut scratch);
                let state_cols = members * shape.head_state_len();
                let own_cols = key_head * state_cols..(key_head + 1) * state_cols;
                let checkpoints = checkpoints.part(0..checkpoints.rows(), own_cols);
                Task { shape, chunk, grads, checkpoints, d_out, kept, dq, dk, dv, db, da }.run();
            },
        );
    }
}

/// The backward's own matrices for one chunk. Each has a row for each query, and then one for each key.
struct ChunkGradients<'a> {
    /// dO and -dV, which are the gradients for what the queries and the keys read.
    d_read: ScratchMatrix<'a>, // [2 · CHUNK, value_dim]
    /// The current head's `d_read`·Uᵀ.
    d_weights: ScratchMatrix<'a>, // [2 · CHUNK, CHUNK]
    /// The current head's share of dQ and dK that comes from reading S.
    from_state: ScratchMatrix<'a>, // [2 · CHUNK, key_dim]
    /// G and H, summed over the heads.
    d_scores: ScratchMatrix<'a>, // [2 · CHUNK, CHUNK]
    /// dQ and dK, summed over the heads.
    d_qk: ScratchMatrix<'a>, // [2 · CHUNK, key_dim]
}

impl<'a> ChunkGradients<'a> {
    #[inline(always)]
    fn new(shape: DeltaShape, scratch: &mut &'a mut [f32]) -> Self {
        Self {
            d_read: ScratchMatrix::new(scratch, [2 * CHUNK, shape.value_dim]),
            d_weights: ScratchMatrix::new(scratch, [2 * CHUNK, CHUNK]),
            from_state: ScratchMatrix::new(scratch, [2 * CHUNK, shape.key_dim]),
            d_scores: ScratchMatrix::new(scratch, [2 * CHUNK, CHUNK]),
            d_qk: ScratchMatrix::new(scratch, [2 * CHUNK, shape.key_dim]),
        }
    }
}

/// The gradient that flows along the paths that involve a state.
struct StateFlows {
    /// The flow from S to each token.
    received: PerToken,
    /// The flow from each token to S'.
    sent: PerToken,
    /// The flow from S to S'.
    through: f32,
}

/// The backward for one key head. The checkpoints and the outputs hold only the columns of its heads.
struct Task<'a> {
    shape: DeltaShape,
    chunk: Chunk<'a>,
    grads: ChunkGradients<'a>,
    checkpoints: View<'a>,
    d_out: View<'a>,
    kept: ViewMut<'a>,
    dq: ViewMut<'a>,
    dk: ViewMut<'a>,
    dv: ViewMut<'a>,
    db: ViewMut<'a>,
    da: ViewMut<'a>,
}

impl Task<'_> {
    #[inline(always)]
    fn run(&mut self) {
        for member in 0..self.shape.heads_per_key() {
            Kept::at(self.shape, 0, member).d_state.clear(&mut self.kept, &mut self.chunk.state);
        }
        for start in (0..self.d_out.rows()).step_by(SPAN).rev() {
            let span = start..self.d_out.rows().min(start + SPAN);
            self.repeat_forward(span.clone());
            for start in span.clone().step_by(CHUNK).rev() {
                self.chunk_backward(start..span.end.min(start + CHUNK));
            }
        }
    }

    /// Keeps S, U and T for each chunk of a span.
    #[inline(always)]
    fn repeat_forward(&mut self, span: Range<usize>) {
        let Self { shape, chunk, grads, checkpoints, kept, .. } = self;
        for member in 0..shape.heads_per_key() {
            let first = Kept::at(*shape, span.start, member).state;
            match (span.start / SPAN).checked_sub(1) {
                Some(previous) => first.store(kept, checkpoint_slot(*shape, previous, member).view(*checkpoints)),
                None => first.clear(kept, &mut chunk.state),
            }
        }
        for tokens in chunk_ranges(span.clone(), CHUNK) {
            chunk.load_queries_and_keys(tokens.clone());
            chunk.compute_scores(KEYS);
            for member in 0..shape.heads_per_key() {
                let slots = Kept::at(*shape, tokens.start, member);
                let state = slots.state.view(kept.view());
                // No gradient is being computed yet, so its matrix has room for K·S.
                let recalled = &mut grads.d_read;
                chunk.load_gates(member);
                chunk.products.with_state(sums(recalled), rows_of(&chunk.qk, KEYS).n(), state.n(), Mode::Set);
                chunk.advance(state, recalled.view());
                slots.updates.store(kept, chunk.updates.view());
                slots.inverse.store(kept, chunk.inverse.view());
                if tokens.end < span.end {
                    Kept::at(*shape, tokens.end, member).state.store(kept, chunk.state.view());
                }
            }
        }
    }

    #[inline(always)]
    fn chunk_backward(&mut self, tokens: Range<usize>) {
        self.chunk.load_queries_and_keys(tokens.clone());
        self.chunk.transpose(QUERIES);
        self.chunk.compute_scores(QUERIES);
        self.chunk.compute_scores(KEYS);
        self.grads.d_scores.values.fill(0.0);
        self.grads.d_qk.values.fill(0.0);
        for member in 0..self.shape.heads_per_key() {
            let slots = Kept::at(self.shape, tokens.start, member);
            slots.updates.load(self.kept.view(), &mut self.chunk.updates);
            self.chunk.load_gates(member);
            let mut flows = StateFlows { received: [0.0; CHUNK], sent: [0.0; CHUNK], through: 0.0 };
            self.values_backward(member, &slots, &mut flows);
            self.weights_backward();
            self.states_backward(&slots, &mut flows);
            self.decays_backward(member, flows);
        }
        self.queries_and_keys_backward();
    }

    /// Writes dv and db, and fills `d_read` and `flows.sent`.
    #[inline(always)]
    fn values_backward(&mut self, member: usize, slots: &Kept, flows: &mut StateFlows) {
        let chunk = &mut self.chunk;
        let d_read = &mut self.grads.d_read;
        let value_dim = self.shape.value_dim;
        d_read.values.fill(0.0);
        for (t, token) in chunk.tokens.clone().enumerate() {
            self.d_out.prefetch(token + PREFETCH_TOKENS, chunk.head * value_dim, value_dim);
            self.d_out.load(token, chunk.head * value_dim, d_read.row(t));
        }

        chunk.compute_mixing();
        let d_updates = &mut chunk.temporary;
        let d_state = slots.d_state.view(self.kept.view());
        chunk.products.with_state(sums(d_updates), rows_of(&chunk.qk, KEYS).n(), d_state.n(), Mode::Set);
        for t in 0..CHUNK {
            scale(d_updates.row(t), chunk.leaving[t]);
            flows.sent[t] = dot(d_updates.row(t), chunk.updates.row(t));
        }
        let d_out = rows_of(d_read, QUERIES);
        chunk.products.exact(sums(d_updates), chunk.mixing.view().t(), d_out.n(), Mode::AddFromBand(LATER));
        let inverse = slots.inverse.view(self.kept.view());
        chunk.products.exact(sums_from(d_read, CHUNK), inverse.t(), d_updates.view().n(), Mode::AddFromBand(LATER));

        for (t, token) in chunk.tokens.clone().enumerate() {
            // This row goes from dR to dV, and then to -dV.
            let row = d_read.row(CHUNK + t);
            let db = chunk.scan.rule.one_minus_beta(token, chunk.head) * dot(row, chunk.updates.row(t));
            self.db.store(token, member, &[db]);
            scale(row, chunk.beta[t]);
            self.dv.store(token, member * value_dim, row);
            scale(row, -1.0);
        }
    }

    /// Fills `d_weights` up to the diagonals.
    #[inline(always)]
    fn weights_backward(&mut self) {
        let Chunk { products, updates, .. } = &mut self.chunk;
        for rows in [QUERIES, KEYS] {
            let out = sums_from(&mut self.grads.d_weights, rows.start);
            products.exact(out, rows_of(&self.grads.d_read, rows).n(), updates.view().t(), Mode::SetBand(EARLIER));
        }
    }

    /// Adds to dQ and dK what comes from S and from dS', completes `flows`, and replaces dS' with dS.
    #[inline(always)]
    fn states_backward(&mut self, slots: &Kept, flows: &mut StateFlows) {
        let chunk = &mut self.chunk;
        let ChunkGradients { d_read, from_state, d_qk, .. } = &mut self.grads;
        let state = slots.state.view(self.kept.view());
        let d_state = slots.d_state.view(self.kept.view());
        for row in 0..2 * CHUNK {
            scale(d_read.row(row), chunk.entering[row % CHUNK]);
        }
        chunk.products.with_state(sums(from_state), d_read.view().n(), state.t(), Mode::Set);
        for row in 0..2 * CHUNK {
            flows.received[row % CHUNK] += dot(from_state.row(row), chunk.qk.row(row));
        }
        axpby(d_qk.values, 1.0, 1.0, from_state.values);
        chunk.weigh_updates();
        chunk.products.with_state(sums_from(d_qk, CHUNK), chunk.temporary.view().n(), d_state.t(), Mode::Add);

        let len = slots.state.len();
        flows.through = chunk.through() * dot(state.flat().row_slice(0, 0, len), d_state.flat().row_slice(0, 0, len));
        chunk.decay_state(d_state);
        chunk.products.exact(sums(&mut chunk.state), chunk.qk_transposed.view().n(), d_read.view().n(), Mode::Add);
        slots.d_state.store(&mut self.kept, chunk.state.view());
    }

    /// Adds the current head's G and H to `d_scores`, and writes da.
    #[inline(always)]
    fn decays_backward(&mut self, member: usize, flows: StateFlows) {
        let chunk = &mut self.chunk;
        let decays = token_rows(&mut chunk.decays);
        let scores = token_rows(&mut chunk.scores);
        let d_weights = token_rows(&mut self.grads.d_weights);
        let d_scores = token_rows(&mut self.grads.d_scores);
        // Going back through the tokens, these gather the flows that end at or after token t, by where they start.
        let mut from_state = flows.through;
        let mut from_tokens = flows.sent;
        for (t, token) in chunk.tokens.clone().enumerate().rev() {
            // A key does not read its own update.
            d_weights[CHUNK + t][t] = 0.0;
            for row in [t, CHUNK + t] {
                let mut d_row = d_scores[row];
                for s in 0..CHUNK {
                    let d_score = d_weights[row][s] * decays[t][s];
                    d_row[s] += d_score;
                    from_tokens[s] += d_score * scores[row][s];
                }
                d_scores[row] = d_row;
            }
            from_state += flows.received[t];
            from_tokens[t..].fill(0.0);
            let d_log_decay = from_state + sum(&from_tokens);
            self.da.store(token, member, &[d_log_decay * chunk.scan.rule.log_decay_slope(token, chunk.head)]);
        }
    }

    /// Completes dQ and dK, and takes them back through the L2 norms.
    #[inline(always)]
    fn queries_and_keys_backward(&mut self) {
        let Chunk { products, qk, tokens, norm_factors, .. } = &mut self.chunk;
        let ChunkGradients { d_scores, d_qk, .. } = &mut self.grads;
        for rows in [QUERIES, KEYS] {
            let d_scores = rows_of(d_scores, rows.clone());
            let keys = rows_of(qk, KEYS);
            products.exact(sums_from(d_qk, rows.start), d_scores.n(), keys.n(), Mode::AddFromBand(EARLIER));
            products.exact(sums_from(d_qk, CHUNK), d_scores.t(), rows_of(qk, rows).n(), Mode::AddFromBand(LATER));
        }
        for (rows, length, out) in [(QUERIES, self.shape.query_length(), &mut self.dq), (KEYS, 1.0, &mut self.dk)] {
            for (row, token) in rows.zip(tokens.clone()) {
                // A change along the vector itself is normalized away.
                let along = dot(d_qk.row(row), qk.row(row)) / (length * length);
                axpby(d_qk.row(row), norm_factors[row], -norm_factors[row] * along, qk.row(row));
                out.store(token, 0, d_qk.row(row));
            }
        }
    }
}
