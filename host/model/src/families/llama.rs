//! Llama 2 and 3, and CodeLlama.

use super::family::{Family, SILU};
use super::llama_like::{Bias, LlamaLike};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| LLAMA.read(config),
};

const LLAMA: LlamaLike = LlamaLike {
    qkv_bias: Bias::IfKey("attention_bias"),
    output_bias: Bias::IfKey("attention_bias"),
    mlp_bias: Bias::IfKey("mlp_bias"),
    ..LlamaLike::PLAIN
};
