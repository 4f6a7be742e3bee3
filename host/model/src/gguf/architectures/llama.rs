//! Llama, and the architectures whose attention is nearly Llama's: Mistral 3, Phi-3, Qwen2, Qwen3 and Qwen3 MoE.

use fthost_types::Result;

use super::architecture::Architecture;
use super::experts;
use crate::gguf::description::{AttentionLayer, Description};
use crate::gguf::rope::OtherScaling;
use crate::gguf::selection::Selection;

/// llama.cpp recognizes a model of 70B parameters by this number of layers.
const LAYERS_OF_70B: usize = 80;

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    families: &["llama", "mistral"],
    names: &[],
    has_biases: true,
    describe: describe_llama,
};

pub(super) const MISTRAL3: Architecture =
    Architecture { name: "mistral3", families: &["ministral3"], describe: describe_mistral3, ..LLAMA };

pub(super) const PHI3: Architecture = Architecture {
    name: "phi3",
    families: &["phi3"],
    names: &[&[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")]],
    has_biases: false,
    describe: describe_phi3,
};

pub(super) const QWEN2: Architecture =
    Architecture { name: "qwen2", families: &["qwen2"], names: &[], has_biases: true, describe: describe_qwen2 };

pub(super) const QWEN3: Architecture =
    Architecture { name: "qwen3", families: &["qwen3"], names: &[], has_biases: false, describe: describe_qwen3 };

pub(super) const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    families: &["qwen3_moe"],
    names: &[&[("mlp.gate", "ffn_gate_inp")]],
    describe: describe_qwen3_moe,
    ..QWEN3
};

fn describe_llama(description: &mut Description) -> Result<()> {
    let attention = description.first_attention()?.attention;
    description.is_70b = description.spec.layers() == LAYERS_OF_70B && attention.key_value_heads < attention.heads;
    describe_mistral3(description)
}

fn describe_mistral3(description: &mut Description) -> Result<()> {
    add_attention(description, OtherScaling::AnyFrequencies)?;
    // Here llama.cpp's RoPE pairs neighbouring values, where transformers pairs the two halves of a head.
    let head_dim = description.first_attention()?.attention.head_dim;
    let interleaved = Selection::Transposed { first: 0, outer: 2, inner: head_dim / 2, run: 1 };
    for tensor in &mut description.tensors {
        match tensor.name_in_layer() {
            "attn_q.weight" | "attn_k.weight" => tensor.rows = interleaved,
            "attn_q.bias" | "attn_k.bias" => tensor.columns = interleaved,
            _ => {}
        }
    }
    Ok(())
}

fn describe_phi3(description: &mut Description) -> Result<()> {
    description.require_heads_to_fill_hidden_size(description.first_attention()?.attention)?;
    add_attention(description, OtherScaling::LongRope)?;
    // Older releases of llama.cpp require this key, in which zero means no window.
    description.add_count("attention.sliding_window", narrowest_window(description).unwrap_or(0));
    Ok(())
}

fn describe_qwen2(description: &mut Description) -> Result<()> {
    description.is_70b = description.spec.layers() == LAYERS_OF_70B;
    add_attention(description, OtherScaling::None)
}

fn describe_qwen3(description: &mut Description) -> Result<()> {
    add_attention(description, OtherScaling::None)
}

fn describe_qwen3_moe(description: &mut Description) -> Result<()> {
    experts::require_in_every_layer(description)?;
    describe_qwen3(description)
}

/// Describes an attention that is the same in all layers, and for which llama.cpp has no sliding window.
fn add_attention(description: &mut Description, other_scaling: OtherScaling) -> Result<()> {
    let AttentionLayer { attention, rope } = description.first_attention()?;
    description.add_heads(attention);
    description.add_rope(rope, other_scaling)?;
    if let Some(window) = narrowest_window(description) {
        let caveat = format!("llama.cpp has no sliding window for this family, so it differs past {window} tokens");
        description.caveats.push(caveat);
    }
    Ok(())
}

/// Returns the narrowest of the layers' sliding windows, if it is shorter than the context.
fn narrowest_window(description: &Description) -> Option<usize> {
    let windows = description.attention_layers().into_iter().flatten().filter_map(|layer| layer.attention.window);
    windows.min().filter(|window| *window < description.context_len())
}
