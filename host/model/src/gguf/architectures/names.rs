//! Gives the tensors of a model the names that llama.cpp has for them.

use super::architecture::{Architecture, Names};
use crate::gguf::tensor::{GgufTensor, ModelTensors, Reading, Source, matrix_shape};
use crate::spec::ModelSpec;

/// The names of modules. A module's tensors keep their `.weight` or `.bias`. An architecture's own tables may also hold
/// the whole names of tensors.
const USUAL_NAMES: Names = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// Describes the model's tensor `name` as it is, if the architecture has a place for it.
pub(super) fn place(
    architecture: &Architecture,
    spec: &ModelSpec,
    name: &str,
    shape: Vec<usize>,
) -> Option<GgufTensor> {
    // The text model of a multimodal one is exported as if it stood alone.
    let text_model = spec.layers_name.strip_suffix("layers")?;
    let in_text_model = name.strip_prefix(text_model).unwrap_or(name);
    let new_name = match in_text_model.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, in_layer)) => format!("blk.{layer}.{}", translate(architecture, in_layer)?),
        None => translate(architecture, in_text_model)?,
    };
    let new_shape = match shape[..] {
        // llama.cpp has no middle axis in the weight of a depthwise convolution.
        [channels, 1, kernel] => vec![channels, kernel],
        // The gate of a shared expert is a vector there.
        [1, cols] if new_name.ends_with("ffn_gate_inp_shexp.weight") => vec![cols],
        _ => shape.clone(),
    };
    let matrix = matrix_shape(&new_shape);
    let source = ModelTensors { names: vec![name.to_owned()], shape, matrix, reading: Reading::AsStored };
    Some(GgufTensor::new(new_name, new_shape, Source::Model(source)))
}

fn translate(architecture: &Architecture, name: &str) -> Option<String> {
    let mut pairs = architecture.names.iter().copied().flatten().chain(USUAL_NAMES);
    pairs.find_map(|(in_transformers, in_llama_cpp)| {
        let suffix = name.strip_prefix(in_transformers)?;
        let is_known = matches!(suffix, "" | ".weight") || (suffix == ".bias" && architecture.has_biases);
        is_known.then(|| format!("{in_llama_cpp}{suffix}"))
    })
}
