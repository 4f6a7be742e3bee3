//! The forward of the gated delta rule, in chunks.

use super::chunk::{Chunk, ChunkedScan, EARLIER, KEYS, QUERIES, rows_of, sums};
use super::saved::Slot;
use crate::cpu::gemm::Mode;
use crate::cpu::math::scale;
use crate::cpu::pool::{ThreadPool, TileOrder};
use crate::cpu::scratch::ScratchMatrix;
use crate::cpu::view::ViewMut;
use crate::delta::{CHUNK, SPAN};
use crate::{DeltaShape, chunk_ranges};

/// Returns the place of one head's state among its key head's columns of the checkpoints.
#[inline(always)]
pub fn checkpoint_slot(shape: DeltaShape, span: usize, member: usize) -> Slot {
    Slot { row: span, start: member * shape.head_state_len(), shape: [shape.key_dim, shape.value_dim] }
}

impl ChunkedScan<'_> {
    /// Writes o and the checkpoints. Between chunks, a state waits in the checkpoint of its span.
    pub fn forward(&self, mut pool: ThreadPool, out: ViewMut, checkpoints: ViewMut) {
        let shape = self.rule.shape;
        let members = shape.heads_per_key();
        let all_tokens = out.rows();
        let spans = checkpoints.rows();
        pool.run_tiles(
            [
                out.into_tiles([all_tokens, members * shape.value_dim]),
                checkpoints.into_tiles([spans, members * shape.head_state_len()]),
            ],
            TileOrder::RowMajor,
            #[inline(always)]
            |[_, key_head], [mut out, mut checkpoints], scratch| {
                let mut scratch = &mut *scratch;
                let mut chunk = Chunk::new(self, key_head, &mut scratch);
                // This holds Q·S and then K·S. Its first half becomes O.
                let mut from_state = ScratchMatrix::new(&mut scratch, [2 * CHUNK, shape.value_dim]);
                for member in 0..members {
                    checkpoint_slot(shape, 0, member).clear(&mut checkpoints, &mut chunk.state);
                }
                for tokens in chunk_ranges(0..all_tokens, CHUNK) {
                    chunk.load_queries_and_keys(tokens.clone());
                    chunk.compute_scores(QUERIES);
                    chunk.compute_scores(KEYS);
                    for member in 0..members {
                        let previous_span = tokens.start.saturating_sub(1) / SPAN;
                        let state = checkpoint_slot(shape, previous_span, member).view(checkpoints.view());
                        chunk.load_gates(member);
                        chunk.products.with_state(sums(&mut from_state), chunk.qk.view().n(), state.n(), Mode::Set);
                        chunk.advance(state, rows_of(&from_state, KEYS));
                        checkpoint_slot(shape, tokens.start / SPAN, member).store(&mut checkpoints, chunk.state.view());

                        chunk.compute_mixing();
                        for t in QUERIES {
                            scale(from_state.row(t), chunk.entering[t]);
                        }
                        let mixing = chunk.mixing.view();
                        let updates = chunk.updates.view();
                        chunk.products.exact(
                            sums(&mut from_state),
                            mixing.n(),
                            updates.n(),
                            Mode::AddFromBand(EARLIER),
                        );
                        for (t, token) in tokens.clone().enumerate() {
                            out.store(token, member * shape.value_dim, from_state.row(t));
                        }
                    }
                }
            },
        );
    }
}
