//! Qwen2: Llama with biases on q, k and v.

use super::family::{Family, SILU};
use super::llama_like::{Bias, LlamaLike};
use super::sliding_window;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| QWEN2.read(config),
};

const QWEN2: LlamaLike = LlamaLike {
    default_key_value_heads: Some(32),
    qkv_bias: Bias::Always,
    windows: sliding_window::from_max_window_layers,
    ..LlamaLike::PLAIN
};
