//! Gemma 3, and what Gemma 4 has in common with it.

use fthost_backend::usual_attention_scale;
use fthost_types::Result;

use super::architecture::{Architecture, Names};
use crate::blocks::{RopeScaling, RopeSpec};
use crate::gguf::description::{AttentionLayer, Description};
use crate::gguf::header::GgufValue;
use crate::gguf::rope::OtherScaling;
use crate::gguf::tensor::Change;

/// llama.cpp recognizes Gemma 3 27B by this number of layers, and scales its scores by another width than a head's.
const LAYERS_OF_27B: usize = 62;

pub(super) const NORM_NAMES: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

pub(super) const GEMMA3: Architecture =
    Architecture { name: "gemma3", families: &["gemma3_text"], names: &[NORM_NAMES], has_biases: false, describe };

fn describe(description: &mut Description) -> Result<()> {
    let spec = description.spec;
    let AttentionLayer { attention, rope } = description.first_full_layer().unwrap_or(description.first_attention()?);
    description.add_heads(attention);
    description.add_rope(rope, OtherScaling::None)?;
    if description.metadata.iter().any(|(key, _)| *key == "rope.scaling.attn_factor") {
        return Err(description.unsupported("YaRN with another attention factor than its default"));
    }
    if let Some((sliding, window)) = description.first_sliding_layer() {
        add_window(description, window, sliding.rope)?;
        description.add_count("attention.sliding_window_pattern", description.full_attention_period()?);
    }
    add_soft_cap(description);

    // GGUF has no key for `query_pre_attn_scalar`, so the norm of the queries makes up for any difference.
    let is_27b = spec.layers() == LAYERS_OF_27B;
    let assumed_width = if is_27b { spec.embedding.hidden_size / attention.heads } else { attention.head_dim };
    let query_factor = attention.scale / usual_attention_scale(assumed_width);
    for tensor in description.tensors.iter_mut().filter(|tensor| tensor.name.ends_with("_norm.weight")) {
        let factor = if tensor.name_in_layer() == "attn_q_norm.weight" { query_factor } else { 1.0 };
        tensor.change = Change::AddOne { factor };
    }
    Ok(())
}

/// Describes the sliding layers, whose RoPE is `rope`.
pub(super) fn add_window(description: &mut Description, window: usize, rope: &RopeSpec) -> Result<()> {
    if rope.scaling != RopeScaling::None {
        return Err(description.unsupported("RoPE scaling in the sliding layers"));
    }
    description.add_count("attention.sliding_window", window);
    description.add("rope.freq_base_swa", GgufValue::Float(rope.theta));
    Ok(())
}

/// Adds the soft cap of the logits, in which zero means none.
pub(super) fn add_soft_cap(description: &mut Description) {
    description.add("final_logit_softcapping", GgufValue::Float(description.spec.logit_soft_cap.unwrap_or(0.0)));
}
