//! The architecture of a model: an embedding, a list of layers and a head. `families` reads it from `config.json`.

use std::collections::BTreeMap;

use fthost_backend::DType;
use serde_json::{Map, Value};

use crate::blocks::{HeadSpec, KvSharing, PerLayerEmbedding, PerLayerInputsSpec};
use crate::families::rope_extension::{ExtensionBasis, RopeExtension};
use crate::layer::LayerSpec;
use crate::mixers::{AttentionSpec, MixerSpec};
use crate::wrappers::{Wrapper, inside};

/// What a model computes, and what its tensors are called. It holds no weights.
#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub(crate) embedding: EmbeddingSpec,
    /// The factor on the embeddings, before it is rounded to the type that the model computes in.
    pub(crate) embedding_scale: Option<f32>,
    /// The token whose lookups give the embeddings no gradient.
    pub(crate) padding_id: Option<u32>,
    pub(crate) per_layer_inputs: Option<PerLayerInputsSpec>,
    /// The name of the list of layers, such as `model.layers`.
    pub(crate) layers_name: &'static str,
    pub(crate) layers: Vec<LayerSpec>,
    /// The name of a tensor in each layer, whose one value multiplies the stream after that layer.
    pub(crate) layer_scalar_name: Option<&'static str>,
    pub(crate) head: HeadSpec,
    /// With a soft cap of c, each logit x becomes c · tanh(x / c).
    pub(crate) logit_soft_cap: Option<f32>,
    /// Whether the residual stream is f32 even when the other activations are bf16.
    pub(crate) residual_in_fp32: bool,
    /// The multimodal model that this is the text model of, if there is one.
    pub(crate) wrapper: Option<&'static Wrapper>,
    /// Whether the head is the embeddings if the weight files hold no head, even though `head` is not tied.
    ///
    /// Some wrappers tie the head by default, and transformers unties it again when it finds one in the files, as it
    /// does for Mistral Small 3.1. Without files, `head` follows `text_config`, so that a plan counts that head.
    pub(crate) ties_missing_head: bool,

    /// The family's `model_type`. For a multimodal model, it is that of the family that computes its text model.
    pub model_type: String,
    /// The keys of `config.json` that decide what the model computes, with their values. Checkpoints compare them.
    pub config_keys: Map<String, Value>,
    /// The most tokens in a sequence that the model was made for, if the config says.
    pub(crate) context_len: Option<usize>,
    /// What an extension of the context starts from, if the family has RoPE scaling.
    pub(crate) extension_basis: Option<ExtensionBasis>,
    /// The scaling that [`Self::extend_rope`] has put in place of that of `config.json`.
    pub rope_extension: Option<RopeExtension>,
    /// The type in which the config says that the weights are stored, for planning without them.
    pub(crate) dtype: DType,
}

/// The table of token embeddings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EmbeddingSpec {
    pub name: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
}

impl EmbeddingSpec {
    pub fn weight_name(&self) -> String {
        format!("{}.weight", self.name)
    }

    /// The shape of the table, which is also that of the head's matrix.
    pub fn shape(&self) -> [usize; 2] {
        [self.vocab_size, self.hidden_size]
    }
}

impl ModelSpec {
    /// Makes the spec of an architecture. [`Self::read`] adds what all families read alike from `config.json`.
    pub(crate) fn new(
        embedding: EmbeddingSpec,
        layers_name: &'static str,
        layers: Vec<LayerSpec>,
        head: HeadSpec,
    ) -> Self {
        Self {
            embedding,
            embedding_scale: None,
            padding_id: None,
            per_layer_inputs: None,
            layers_name,
            layers,
            layer_scalar_name: None,
            head,
            logit_soft_cap: None,
            residual_in_fp32: false,
            wrapper: None,
            ties_missing_head: false,
            model_type: String::new(),
            config_keys: Map::new(),
            context_len: None,
            extension_basis: None,
            rope_extension: None,
            dtype: DType::F32,
        }
    }

    /// Whether this is the text model inside a multimodal model.
    pub fn is_multimodal(&self) -> bool {
        self.wrapper.is_some()
    }

    /// Whether text never passes through the tensor or module `name`, which is therefore not loaded.
    pub(crate) fn skips(&self, name: &str) -> bool {
        self.wrapper.is_some_and(|wrapper| wrapper.skips(name)) || self.is_unused_kv(name)
    }

    /// Whether the tensor or module `name` would compute keys or values in a layer that reuses those of another.
    /// Google's files of Gemma 4 hold such tensors, and transformers ignores them.
    pub(crate) fn is_unused_kv(&self, name: &str) -> bool {
        let in_layers = name.strip_prefix(self.layers_name).and_then(|rest| rest.strip_prefix('.'));
        let Some((index, in_layer)) = in_layers.and_then(|rest| rest.split_once('.')) else { return false };
        let attention = index.parse().ok().and_then(|index| self.attention_of(index));
        let Some(attention) = attention.filter(|attention| attention.reuses_kv()) else { return false };
        let key_norm = attention.qk_norm.map(|norms| norms.k.name);
        let mut modules = attention.names.qkv.iter().copied().skip(1).chain(key_norm);
        modules.any(|module| inside(in_layer, module).is_some())
    }

    /// The settings of the attention in layer `index`, if there is such a layer and it has attention.
    fn attention_of(&self, index: usize) -> Option<&AttentionSpec> {
        if let MixerSpec::Attention(attention) = &self.layers.get(index)?.mixer { Some(attention) } else { None }
    }

    /// The width of the keys of each layer that stores them for later layers.
    pub(crate) fn shared_kv_widths(&self) -> BTreeMap<usize, usize> {
        let mut widths = BTreeMap::new();
        for attention in (0..self.layers()).filter_map(|index| self.attention_of(index)) {
            if let KvSharing::Stores(layer) = attention.kv_sharing {
                widths.insert(layer, attention.kv_width());
            }
        }
        widths
    }

    /// The name of the module that holds the list of layers, such as `model`.
    pub(crate) fn text_model_name(&self) -> &'static str {
        self.layers_name.rsplit_once('.').map_or("", |(parent, _)| parent)
    }

    /// The name that Gemma 4's table of per-layer inputs has, or would have in this model.
    pub(crate) fn per_layer_table_module(&self) -> String {
        let [table, ..] = PerLayerEmbedding::MODULES;
        format!("{}.{table}", self.text_model_name())
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    pub fn hidden_size(&self) -> usize {
        self.embedding.hidden_size
    }

    pub fn vocab_size(&self) -> usize {
        self.embedding.vocab_size
    }

    /// Warns of a `cutoff_len` that allows rows longer than the model's context.
    pub fn context_warning(&self, cutoff_len: usize) -> Option<String> {
        let context = self.context_len.filter(|context| cutoff_len > *context)?;
        Some(format!(
            "cutoff_len {cutoff_len} is past the model's context of {context} tokens, so longer rows would reach \
             positions that it was not trained on; set `cutoff_len: {context}` unless you mean to extend the context"
        ))
    }
}
