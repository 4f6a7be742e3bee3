//! Qwen3: Llama with a norm over each head of q and k.

use super::family::{Family, SILU};
use super::llama_like::{Bias, LlamaLike};
use super::sliding_window;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| QWEN3.read(config),
};

pub(super) const QWEN3: LlamaLike = LlamaLike {
    default_key_value_heads: Some(32),
    default_head_dim: Some(128),
    qkv_bias: Bias::IfKey("attention_bias"),
    output_bias: Bias::IfKey("attention_bias"),
    qk_norm: true,
    windows: sliding_window::from_max_window_layers,
    ..LlamaLike::PLAIN
};
