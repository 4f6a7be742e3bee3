//! What Gemma 3 and Gemma 4 have in common: scaled embeddings, a norm before and after each block, an MLP gated by
//! GELU, and two types of layer, each with its own RoPE.

use fthost_backend::{Activation, MAX_HEAD_DIM, MAX_NORM_WIDTH};
use fthost_types::Result;
use serde_json::{Map, Value};

use super::family::{MAX_LAYERS, MAX_WIDTH, check_heads};
use super::rope_extension::ExtensionBasis;
use super::sliding_window;
use crate::blocks::{FeedForwardSpec, GemmaFeedForwardSpec, HeadSpec, MlpNames, MlpSpec, NormSpec, RopeSpec};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::mixers::{AttentionNames, AttentionSpec, MixerSpec, QkNormSpec};
use crate::spec::{EmbeddingSpec, ModelSpec};

const GELU_TANH: &str = "gelu_pytorch_tanh";
/// Gemma's activation is in `hidden_activation`. transformers ignores `hidden_act`, which some configs have too.
pub const HIDDEN_ACTS: &[&str] = &[GELU_TANH, "gelu"];
/// Unless the config says otherwise, every sixth layer is a full one.
pub const USUAL_PATTERN: usize = 6;

const ATTENTION_NAMES: AttentionNames =
    AttentionNames { qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], output: "self_attn.o_proj" };
const MLP_NAMES: MlpNames = MlpNames { gate_up: &["mlp.gate_proj", "mlp.up_proj"], down: "mlp.down_proj" };

/// Whether a layer's attention has the sliding window, or sees all earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LayerType {
    Sliding,
    Full,
}

/// The ways in which the generations differ without their configs saying so.
pub struct Defaults {
    pub vocab_size: usize,
    pub layers: usize,
    pub sliding_window: usize,
    pub norms_add_one: bool,
}

/// The settings that both generations read alike.
pub struct Decoder {
    pub vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    pub layer_count: usize,
    heads: usize,
    key_value_heads: usize,
    head_dim: usize,
    attention_bias: bool,
    sliding_window: usize,
    pub eps: f32,
    norms_add_one: bool,
}

impl LayerType {
    /// The name that `layer_types` and `rope_parameters` have for this type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sliding => "sliding_attention",
            Self::Full => "full_attention",
        }
    }

    /// Reads `layer_types`, if the config has that key.
    pub fn read_all(config: &JsonSettings, layer_count: usize) -> Result<Option<Vec<Self>>> {
        let Some(sliding) = sliding_window::read_layer_types(config, layer_count)? else { return Ok(None) };
        Ok(Some(sliding.into_iter().map(|slides| if slides { Self::Sliding } else { Self::Full }).collect()))
    }

    /// Lists the types of layers of which the last in each `period` is a full one.
    pub fn pattern(layer_count: usize, period: usize) -> Vec<Self> {
        (1..=layer_count).map(|number| if number.is_multiple_of(period) { Self::Full } else { Self::Sliding }).collect()
    }
}

/// Reads a number that must be positive, if the config has it.
pub fn positive(config: &JsonSettings, key: &str) -> Result<Option<f32>> {
    match config.get::<f32>(key)? {
        Some(value) if !(value.is_finite() && value > 0.0) => {
            Err(bad_model(format!("{key}: found {value}; expected a positive number")))
        }
        value => Ok(value),
    }
}

/// Reads the entry of `rope_parameters` for one type of layer, if there is one.
pub fn read_rope_parameters(config: &JsonSettings, layer_type: LayerType) -> Result<Option<Map<String, Value>>> {
    let by_type = JsonSettings::new(config.get("rope_parameters")?.unwrap_or_default());
    let [sliding, full] = [LayerType::Sliding, LayerType::Full].map(LayerType::name);
    if let Some(other) = by_type.values.keys().find(|key| *key != sliding && *key != full) {
        return Err(bad_model(format!("rope_parameters: found {other:?}; expected only {sliding} and {full}")));
    }
    by_type.get(layer_type.name()).map_err(|error| error.at("rope_parameters"))
}

impl Decoder {
    pub fn read(config: &JsonSettings, defaults: Defaults) -> Result<Self> {
        config.expect("hidden_activation", &[GELU_TANH.to_owned()])?;
        config.expect("is_causal", &[true])?;
        if config.values.get("sliding_window") == Some(&Value::Null) {
            return Err(bad_model("sliding_window: found null; expected the window of the sliding layers".to_owned()));
        }
        let heads = config.size("num_attention_heads", Some(8), MAX_NORM_WIDTH)?;
        let key_value_heads = config.size("num_key_value_heads", Some(4), heads)?;
        let head_dim = config.size("head_dim", Some(256), MAX_HEAD_DIM)?;
        check_heads(heads, key_value_heads, head_dim, 2)?;
        Ok(Self {
            vocab_size: config.size("vocab_size", Some(defaults.vocab_size), MAX_WIDTH)?,
            hidden_size: config.size("hidden_size", Some(2304), MAX_NORM_WIDTH)?,
            intermediate_size: config.size("intermediate_size", Some(9216), MAX_WIDTH)?,
            layer_count: config.size("num_hidden_layers", Some(defaults.layers), MAX_LAYERS)?,
            heads,
            key_value_heads,
            head_dim,
            attention_bias: config.flag("attention_bias", false)?,
            sliding_window: config.size("sliding_window", Some(defaults.sliding_window), usize::MAX)?,
            eps: config.get("rms_norm_eps")?.unwrap_or(1e-6),
            norms_add_one: defaults.norms_add_one,
        })
    }

    fn norm(&self, name: &'static str) -> NormSpec {
        NormSpec { adds_one: self.norms_add_one, ..NormSpec::new(name, self.eps) }
    }

    /// Describes the attention of a layer, with the usual scale.
    pub fn attention(&self, layer_type: LayerType) -> AttentionSpec {
        AttentionSpec {
            window: (layer_type == LayerType::Sliding).then_some(self.sliding_window),
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            qk_norm: Some(QkNormSpec { q: self.norm("self_attn.q_norm"), k: self.norm("self_attn.k_norm") }),
            output_norm: Some(self.norm("post_attention_layernorm")),
            ..AttentionSpec::plain(self.heads, self.key_value_heads, self.head_dim, ATTENTION_NAMES)
        }
    }

    /// Describes a feed-forward block that has only its MLP.
    pub fn feed_forward(&self, layer_index: usize) -> GemmaFeedForwardSpec {
        let intermediate_size = self.intermediate_size;
        GemmaFeedForwardSpec {
            layer_index,
            input_norm: self.norm("pre_feedforward_layernorm"),
            mlp: MlpSpec { activation: Activation::GeluTanh, intermediate_size, bias: false, names: MLP_NAMES },
            output_norm: self.norm("post_feedforward_layernorm"),
            experts: None,
            per_layer_inputs: None,
        }
    }

    pub fn layer(&self, attention: AttentionSpec, rope: RopeSpec, feed_forward: GemmaFeedForwardSpec) -> LayerSpec {
        LayerSpec {
            mixer_norm: self.norm("input_layernorm"),
            mixer: MixerSpec::Attention(attention),
            rope: Some(rope),
            feed_forward: Some(FeedForwardSpec::Gemma(feed_forward)),
        }
    }

    /// Puts the embeddings and the head around `layers`.
    pub fn into_spec(self, config: &JsonSettings, layers: Vec<LayerSpec>) -> Result<ModelSpec> {
        let Self { vocab_size, hidden_size, .. } = self;
        let embedding = EmbeddingSpec { name: "model.embed_tokens", vocab_size, hidden_size };
        let is_tied = config.flag("tie_word_embeddings", true)?;
        let head = HeadSpec { norm: self.norm("model.norm"), name: "lm_head", is_tied };
        Ok(ModelSpec {
            embedding_scale: Some((hidden_size as f32).sqrt()),
            logit_soft_cap: positive(config, "final_logit_softcapping")?,
            extension_basis: Some(ExtensionBasis::fixed(config)),
            ..ModelSpec::new(embedding, "model.layers", layers, head)
        })
    }
}
