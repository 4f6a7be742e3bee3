//! LFM2.

use fthost_types::Result;

use super::architecture::{Architecture, Names};
use crate::gguf::description::{AttentionLayer, Description};
use crate::gguf::rope::OtherScaling;
use crate::gguf::tensor::GgufTensor;

const NAMES: Names = &[
    // This is the final norm, whatever its names suggest.
    ("embedding_norm", "token_embd_norm"),
    ("operator_norm", "attn_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("feed_forward.w1", "ffn_gate"),
    ("feed_forward.w3", "ffn_up"),
    ("feed_forward.w2", "ffn_down"),
];

pub(super) const LFM2: Architecture =
    Architecture { name: "lfm2", families: &["lfm2"], names: &[NAMES], has_biases: false, describe };

fn describe(description: &mut Description) -> Result<()> {
    let AttentionLayer { attention, rope } = description.first_attention()?;
    description.require_heads_to_fill_hidden_size(attention)?;
    description.add_head_dim(attention.head_dim);
    description.add_rope(rope, OtherScaling::None)?;

    // llama.cpp takes a layer without key-value heads for a convolution.
    let count_heads = |layer: Option<AttentionLayer>| layer.map_or(0, |layer| layer.attention.key_value_heads);
    let key_value_heads: Vec<_> = description.attention_layers().into_iter().map(count_heads).collect();
    description.add_counts("attention.head_count_kv", &key_value_heads);
    match description.find("shortconv.conv.weight").map(GgufTensor::cols) {
        Some(kernel @ 2..) => description.add_count("shortconv.l_cache", kernel),
        _ => return Err(description.unsupported("a model without a convolution, or a conv_L_cache of 1")),
    }
    Ok(())
}
