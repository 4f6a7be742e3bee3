//! The values that all layers share during one pass over a batch.

use fthost_backend::Buf;

use super::linear::LinearContext;
use super::rope::BatchAngles;
use super::shared_kv::SharedKv;

pub(crate) struct Pass<'a> {
    /// The length of each row. No token sees a token of another row.
    pub row_lens: &'a [usize],
    /// Each token's index in its row.
    pub positions: Buf, // [tokens, 1]
    pub rope_angles: BatchAngles,
    pub linear: LinearContext<'a>,
    pub mlp_chunk_tokens: usize,
    /// Gemma 4's inputs of all layers, side by side. Each layer's backward replaces its own with their gradient.
    pub per_layer_inputs: Option<Buf>, // [tokens, layers · width]
    pub shared_kv: SharedKv,
}
