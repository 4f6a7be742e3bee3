//! gpt-oss.

use fthost_types::Result;

use super::architecture::{Architecture, Names};
use super::names;
use crate::blocks::RopeScaling;
use crate::gguf::description::{AttentionLayer, Description};
use crate::gguf::rope::OtherScaling;

const NAMES: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.router", "ffn_gate_inp"),
];

pub(super) const GPT_OSS: Architecture =
    Architecture { name: "gpt-oss", families: &["gpt_oss"], names: &[NAMES], has_biases: true, describe };

fn describe(description: &mut Description) -> Result<()> {
    let Some((AttentionLayer { attention, rope }, window)) = description.first_sliding_layer() else {
        return Err(description.unsupported("layer_types without sliding_attention"));
    };
    if !attention.output_bias {
        return Err(description.unsupported("attention_bias: false"));
    }
    description.add_heads(attention);
    description.add_count("attention.sliding_window", window);
    description.add_count("attention.sliding_window_pattern", description.full_attention_period()?);

    // Every published gpt-oss has `truncate: false`, and llama.cpp runs them all as if it were true.
    let mut truncated = rope.clone();
    if let RopeScaling::Yarn(yarn) = &mut truncated.scaling {
        yarn.truncate = true;
    }
    if truncated.frequencies() != rope.frequencies() {
        let caveat = "llama.cpp rounds the bounds of YaRN's ramp, so some of RoPE's frequencies differ a little there, \
                      as they do for any GGUF file of gpt-oss";
        description.caveats.push(caveat.to_owned());
    }
    description.add_rope(&truncated, OtherScaling::None)?;

    // This architecture always has a head of its own, so a tied one is written again.
    let spec = description.spec;
    if description.find("output.weight").is_none() {
        let head = names::place(&GPT_OSS, spec, &spec.head.weight_name(), spec.embedding.shape().to_vec());
        description.tensors.extend(head);
    }
    Ok(())
}
