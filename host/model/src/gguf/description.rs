//! A model in llama.cpp's terms, while an architecture puts it together.

use fthost_types::{Error, Result};

use super::header::GgufValue;
use super::tensor::{GgufTensor, Source};
use crate::blocks::RopeSpec;
use crate::mixers::{AttentionSpec, MixerSpec};
use crate::spec::ModelSpec;

pub(super) const REMEDY: &str = "export safetensors instead, without export_gguf";

pub(super) struct Description<'a> {
    pub spec: &'a ModelSpec,
    /// The name of llama.cpp's architecture.
    pub architecture: &'static str,
    /// The keys lack the architecture's prefix.
    pub metadata: Vec<(&'static str, GgufValue)>,
    /// The tensors. Those of one kind are in the order of their layers.
    pub tensors: Vec<GgufTensor>,
    /// Notices of what llama.cpp will compute differently.
    pub caveats: Vec<String>,
    /// Whether llama.cpp takes this for a model of 70B parameters, which it quantizes differently.
    pub is_70b: bool,
}

/// A layer whose mixer is attention with RoPE.
#[derive(Clone, Copy)]
pub(super) struct AttentionLayer<'a> {
    pub attention: &'a AttentionSpec,
    pub rope: &'a RopeSpec,
}

impl<'a> Description<'a> {
    pub fn new(spec: &'a ModelSpec, architecture: &'static str) -> Self {
        Self { spec, architecture, metadata: Vec::new(), tensors: Vec::new(), caveats: Vec::new(), is_70b: false }
    }

    /// Makes the error for a model that has `what`, which the architecture cannot compute.
    pub fn unsupported(&self, what: &str) -> Error {
        let found = format!("export_gguf: llama.cpp's {} architecture does not support {what}", self.architecture);
        Error::unsupported(format!("{found}; {REMEDY}"))
    }

    pub fn context_len(&self) -> usize {
        self.spec.context_len.unwrap_or(2048)
    }

    /// Returns the attention of each layer that has it.
    pub fn attention_layers(&self) -> Vec<Option<AttentionLayer<'a>>> {
        let layers = self.spec.layers.iter().map(|layer| match (&layer.mixer, &layer.rope) {
            (MixerSpec::Attention(attention), Some(rope)) => Some(AttentionLayer { attention, rope }),
            _ => None,
        });
        layers.collect()
    }

    pub fn first_attention(&self) -> Result<AttentionLayer<'a>> {
        self.attention_layers()
            .into_iter()
            .flatten()
            .next()
            .ok_or_else(|| self.unsupported("a model without attention"))
    }

    /// Refuses an attention whose heads together are not as wide as the residual stream.
    pub fn require_heads_to_fill_hidden_size(&self, attention: &AttentionSpec) -> Result<()> {
        if attention.heads * attention.head_dim != self.spec.embedding.hidden_size {
            return Err(self.unsupported("a head_dim other than hidden_size over the number of heads"));
        }
        Ok(())
    }

    pub fn add(&mut self, key: &'static str, value: GgufValue) {
        self.metadata.push((key, value));
    }

    pub fn add_count(&mut self, key: &'static str, count: usize) {
        self.add(key, GgufValue::U32(count.try_into().unwrap_or(u32::MAX)));
    }

    /// Adds a count for each layer, or a single one if all are the same.
    pub fn add_counts(&mut self, key: &'static str, counts: &[usize]) {
        match counts {
            [first, rest @ ..] if rest.iter().all(|count| count == first) => self.add_count(key, *first),
            _ => self.add(key, GgufValue::I32s(counts.iter().map(|count| *count as i32).collect())),
        }
    }

    /// Adds the sizes of an attention that is the same in all layers which have one.
    pub fn add_heads(&mut self, attention: &AttentionSpec) {
        self.add_count("attention.head_count_kv", attention.key_value_heads);
        self.add_head_dim(attention.head_dim);
    }

    pub fn add_head_dim(&mut self, head_dim: usize) {
        self.add_count("attention.key_length", head_dim);
        self.add_count("attention.value_length", head_dim);
    }

    /// Adds a tensor that the model's files do not hold.
    pub fn add_vector(&mut self, name: &str, values: Vec<f32>) {
        self.tensors.push(GgufTensor::new(name.to_owned(), vec![values.len()], Source::Computed(values)));
    }

    /// Finds the first tensor of a name, in any layer.
    pub fn find(&self, name_in_layer: &str) -> Option<&GgufTensor> {
        self.tensors.iter().find(|tensor| tensor.name_in_layer() == name_in_layer)
    }
}
