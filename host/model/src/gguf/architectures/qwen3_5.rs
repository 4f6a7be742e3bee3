//! Qwen3.5, with or without experts.

use fthost_backend::DeltaShape;
use fthost_types::Result;

use super::architecture::{Architecture, Names};
use crate::gguf::description::{AttentionLayer, Description};
use crate::gguf::header::GgufValue;
use crate::gguf::rope::OtherScaling;
use crate::gguf::selection::Selection;
use crate::gguf::tensor::{Change, GgufTensor};
use crate::layer::LayerSpec;
use crate::mixers::{GatedDeltaSpec, MixerSpec};

const NAMES: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

pub(super) const QWEN35: Architecture =
    Architecture { name: "qwen35", families: &["qwen3_5_text"], names: &[NAMES], has_biases: false, describe };

pub(super) const QWEN35_MOE: Architecture =
    Architecture { name: "qwen35moe", families: &["qwen3_5_moe_text"], ..QWEN35 };

fn describe(description: &mut Description) -> Result<()> {
    let AttentionLayer { attention, rope } = description.first_attention()?;
    description.add_heads(attention);
    description.add_rope(rope, OtherScaling::None)?;
    // RoPE's pairs take turns among time, height and width, which in a text all hold the token's position.
    let pairs = rope.rotary_dim as i32 / 2;
    description.add("rope.dimension_sections", GgufValue::I32s(vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]));
    description.add_count("full_attention_interval", description.full_attention_period()?);
    if let Some(width) = description.find("ffn_down_shexp.weight").map(GgufTensor::cols) {
        description.add_count("expert_shared_feed_forward_length", width);
    }

    let as_delta = |layer: &LayerSpec| if let MixerSpec::GatedDelta(delta) = layer.mixer { Some(delta) } else { None };
    let Some(GatedDeltaSpec { shape, conv_kernel, .. }) = description.spec.layers.iter().find_map(as_delta) else {
        return Err(description.unsupported("layer_types without linear_attention"));
    };
    if shape.key_dim != shape.value_dim {
        return Err(description.unsupported("a linear_value_head_dim that differs from linear_key_head_dim"));
    }
    description.add_count("ssm.conv_kernel", conv_kernel);
    description.add_count("ssm.state_size", shape.key_dim);
    description.add_count("ssm.group_count", shape.key_heads);
    description.add_count("ssm.time_step_rank", shape.value_heads);
    description.add_count("ssm.inner_size", shape.value_width());

    for tensor in &mut description.tensors {
        reorder_value_heads(tensor, shape);
        tensor.change = match tensor.name_in_layer() {
            "ssm_a" => Change::NegatedExp,
            name if name.ends_with("_norm.weight") && name != "ssm_norm.weight" => Change::AddOne { factor: 1.0 },
            _ => Change::None,
        };
    }
    Ok(())
}

/// In transformers, neighbouring value heads share a key head. In llama.cpp, the value heads take the key heads in
/// turn. So every tensor that has a part for each value head is reordered.
fn reorder_value_heads(tensor: &mut GgufTensor, shape: DeltaShape) {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim } = shape;
    let heads = |first, run| Selection::Transposed { first, outer: key_heads, inner: value_heads / key_heads, run };
    match tensor.name_in_layer() {
        "attn_qkv.weight" | "ssm_conv1d.weight" => tensor.rows = heads(2 * key_heads * key_dim, value_dim),
        "attn_gate.weight" => tensor.rows = heads(0, value_dim),
        "ssm_alpha.weight" | "ssm_beta.weight" => tensor.rows = heads(0, 1),
        "ssm_a" | "ssm_dt.bias" => tensor.columns = heads(0, 1),
        "ssm_out.weight" => tensor.columns = heads(0, value_dim),
        _ => {}
    }
}
