//! llama.cpp's architectures, and the steps that describe a model as one of them.

mod architecture;
mod experts;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod layer_pattern;
mod lfm2;
mod llama;
mod names;
mod qwen3_5;

use std::collections::BTreeMap;

use fthost_types::{Error, Result};

use self::architecture::Architecture;
use super::description::{Description, REMEDY};
use super::header::GgufValue;
use super::tensor::GgufTensor;
use crate::base::BaseModel;

const ARCHITECTURES: &[Architecture] = &[
    llama::LLAMA,
    llama::MISTRAL3,
    llama::PHI3,
    llama::QWEN2,
    llama::QWEN3,
    llama::QWEN3_MOE,
    qwen3_5::QWEN35,
    qwen3_5::QWEN35_MOE,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    lfm2::LFM2,
];

fn find_architecture(family: &str) -> Result<&'static Architecture> {
    ARCHITECTURES.iter().find(|architecture| architecture.families.contains(&family)).ok_or_else(|| {
        let supported: Vec<_> = ARCHITECTURES.iter().flat_map(|architecture| architecture.families).copied().collect();
        let found = format!("export_gguf: {family} is not supported, only {}", supported.join(", "));
        Error::unsupported(format!("{found}; {REMEDY}"))
    })
}

/// Describes a model in llama.cpp's terms, or refuses one that llama.cpp cannot compute.
pub(super) fn describe(model: &BaseModel) -> Result<Description<'_>> {
    let architecture = find_architecture(&model.spec.model_type)?;
    let mut description = Description::new(&model.spec, architecture.name);
    let mut expert_shapes = BTreeMap::new();
    for (name, shape) in model.contents()? {
        if name.contains(".experts.") {
            expert_shapes.insert(name, shape);
            continue;
        }
        let tensor = names::place(architecture, &model.spec, &name, shape);
        let tensor = tensor.ok_or_else(|| description.unsupported(&format!("the tensor {name}")))?;
        description.tensors.push(tensor);
    }
    add_sizes(&mut description)?;
    experts::add(&mut description, model, &expert_shapes)?;
    (architecture.describe)(&mut description)?;
    Ok(description)
}

/// Adds the metadata that all architectures have alike.
fn add_sizes(description: &mut Description) -> Result<()> {
    let spec = description.spec;
    description.add_count("context_length", description.context_len());
    description.add_count("vocab_size", spec.embedding.vocab_size);
    description.add_count("embedding_length", spec.embedding.hidden_size);
    description.add_count("block_count", spec.layers());
    let down_projections = description.tensors.iter().filter(|tensor| tensor.name_in_layer() == "ffn_down.weight");
    let mlp_widths: Vec<_> = down_projections.map(GgufTensor::cols).collect();
    if !mlp_widths.is_empty() {
        description.add_counts("feed_forward_length", &mlp_widths);
    }
    description.add_count("attention.head_count", description.first_attention()?.attention.heads);
    description.add("attention.layer_norm_rms_epsilon", GgufValue::Float(spec.head.norm.eps));
    Ok(())
}
