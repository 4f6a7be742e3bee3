//! Mistral: Llama with a sliding window.

use super::family::{Family, SILU};
use super::llama_like::LlamaLike;
use super::sliding_window;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    // transformers saves a Mistral that has `layer_types` under this name.
    aliases: &["ministral"],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| MISTRAL.read(config),
};

const MISTRAL: LlamaLike = LlamaLike {
    default_key_value_heads: Some(8),
    windows: |config, layer_count| sliding_window::from_layer(config, layer_count, 0),
    ..LlamaLike::PLAIN
};
