//! Gemma 4, with or without experts.

use fthost_types::Result;

use super::architecture::{Architecture, Names};
use super::gemma3::{NORM_NAMES, add_soft_cap, add_window};
use crate::blocks::KvSharing;
use crate::gguf::description::{AttentionLayer, Description};
use crate::gguf::header::GgufValue;

const PER_LAYER_TABLE: &str = "per_layer_token_embd.weight";

const NAMES: Names = &[
    ("layer_scalar", "layer_output_scale.weight"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
];

pub(super) const GEMMA4: Architecture = Architecture {
    name: "gemma4",
    families: &["gemma4_text"],
    names: &[NORM_NAMES, NAMES],
    has_biases: false,
    describe,
};

fn describe(description: &mut Description) -> Result<()> {
    let layers: Vec<_> = description.attention_layers().into_iter().flatten().collect();
    add_attention(description, &layers)?;
    add_shared_layers(description, &layers)?;
    add_soft_cap(description);

    let spec = description.spec;
    description.add_count("embedding_length_per_layer_input", spec.per_layer_inputs.map_or(0, |inputs| inputs.width));
    // The table of per-layer inputs may have rows past the vocabulary, which llama.cpp does not expect.
    if let Some(table) = description.tensors.iter_mut().find(|tensor| tensor.name == PER_LAYER_TABLE) {
        table.shape[0] = spec.embedding.vocab_size;
    }
    Ok(())
}

fn add_attention(description: &mut Description, layers: &[AttentionLayer]) -> Result<()> {
    let (Some(full), Some((sliding, window))) = (description.first_full_layer(), description.first_sliding_layer())
    else {
        return Err(description.unsupported("layer_types without sliding_attention"));
    };
    let are_sliding: Vec<_> = layers.iter().map(|layer| layer.attention.window.is_some()).collect();
    for (layer, is_sliding) in layers.iter().zip(&are_sliding) {
        let first_of_type = if *is_sliding { sliding } else { full };
        if layer.attention.head_dim != first_of_type.attention.head_dim {
            return Err(description.unsupported("a head_dim that differs between layers of one type"));
        }
    }
    if full.rope.attention_factor() != 1.0 || full.rope.longest_short_sequence().is_some() {
        return Err(description.unsupported("RoPE scaling yarn or longrope"));
    }
    let key_value_heads: Vec<_> = layers.iter().map(|layer| layer.attention.key_value_heads).collect();
    description.add_counts("attention.head_count_kv", &key_value_heads);
    description.add("attention.sliding_window_pattern", GgufValue::Bools(are_sliding));

    description.add_head_dim(full.attention.head_dim);
    description.add_count("rope.dimension_count", full.rope.rotary_dim);
    description.add("rope.freq_base", GgufValue::Float(full.rope.theta));
    // llama.cpp requires this tensor, and applies it to the full layers alone.
    description.add_frequencies(full.rope);

    description.add_count("attention.key_length_swa", sliding.attention.head_dim);
    description.add_count("attention.value_length_swa", sliding.attention.head_dim);
    description.add_count("rope.dimension_count_swa", sliding.rope.rotary_dim);
    add_window(description, window, sliding.rope)
}

/// llama.cpp takes a full layer's shared keys and values from the last layer that has its own, and a sliding layer's
/// from the layer before that.
fn add_shared_layers(description: &mut Description, layers: &[AttentionLayer]) -> Result<()> {
    let own_layers = layers.iter().take_while(|layer| !layer.attention.reuses_kv()).count();
    for AttentionLayer { attention, .. } in layers {
        let distance = if attention.window.is_some() { 2 } else { 1 };
        if matches!(attention.kv_sharing, KvSharing::Reuses(source) if source + distance != own_layers) {
            return Err(
                description.unsupported("num_kv_shared_layers unless a sliding and a full layer come just before")
            );
        }
    }
    description.add_count("attention.shared_kv_layers", layers.len() - own_layers);
    Ok(())
}
