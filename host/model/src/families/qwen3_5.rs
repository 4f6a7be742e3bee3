//! Qwen3.5, and the later models with its `model_type`: three layers of gated DeltaNet to one of gated attention.

use fthost_backend::{Activation, DeltaShape, MAX_DELTA_DIM, MAX_HEAD_DIM, MAX_NORM_WIDTH, RopeStyle};
use fthost_types::Result;

use super::family::{Family, MAX_CONV_KERNEL, MAX_LAYERS, MAX_WIDTH, SILU, check_heads};
use super::layer_types;
use super::rope::{self, DEFAULT_THETA, PARTIAL_FACTOR, RopeSettings};
use super::rope_extension::ExtensionBasis;
use crate::blocks::{FeedForwardSpec, HeadSpec, MlpBlockSpec, MlpNames, MlpSpec, NormSpec, RopeSpec};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::mixers::{AttentionNames, AttentionSpec, GatedDeltaSpec, MixerSpec, QkNormSpec};
use crate::spec::{EmbeddingSpec, ModelSpec};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| DENSE.read(config),
};

const DENSE: Variant =
    Variant { default_hidden_size: 4096, default_layers: 32, default_key_value_heads: 4, feed_forward: read_mlp };

const DEFAULT_ROTARY_SHARE: f64 = 0.25;

/// The settings in which the dense models differ from those with experts.
pub(super) struct Variant {
    pub default_hidden_size: usize,
    pub default_layers: usize,
    pub default_key_value_heads: usize,
    /// Reads the feed-forward block of all layers, given the norm of its input.
    pub feed_forward: fn(&JsonSettings, NormSpec) -> Result<FeedForwardSpec>,
}

/// Describes a norm that multiplies by 1 + weight, as all of Qwen3.5's do but the one inside gated DeltaNet.
fn norm(name: &'static str, eps: f32) -> NormSpec {
    NormSpec { adds_one: true, ..NormSpec::new(name, eps) }
}

impl Variant {
    pub fn read(&self, config: &JsonSettings) -> Result<ModelSpec> {
        config.expect("is_causal", &[true])?;
        // transformers ignores these two keys, but the models' other implementations follow them.
        config.expect("attn_output_gate", &[true])?;
        config.expect("output_gate_type", &Vec::from_iter(SILU.iter().map(ToString::to_string)))?;

        let vocab_size = config.size("vocab_size", Some(248_320), MAX_WIDTH)?;
        let hidden_size = config.size("hidden_size", Some(self.default_hidden_size), MAX_NORM_WIDTH)?;
        let layer_count = config.size("num_hidden_layers", Some(self.default_layers), MAX_LAYERS)?;
        let eps = config.get("rms_norm_eps")?.unwrap_or(1e-6);
        let is_tied = config.flag("tie_word_embeddings", false)?;
        let attention = self.read_attention(config, eps)?;
        let rope = read_rope(config, attention.head_dim)?;
        let delta = read_gated_delta(config, eps)?;
        let feed_forward = (self.feed_forward)(config, norm("post_attention_layernorm", eps))?;

        let mut layers = Vec::new();
        for has_attention in read_attention_layers(config, layer_count)? {
            layers.push(LayerSpec {
                mixer_norm: norm("input_layernorm", eps),
                mixer: if has_attention { MixerSpec::Attention(attention) } else { MixerSpec::GatedDelta(delta) },
                rope: has_attention.then(|| rope.clone()),
                feed_forward: Some(feed_forward),
            });
        }
        let embedding = EmbeddingSpec { name: "model.embed_tokens", vocab_size, hidden_size };
        let head = HeadSpec { norm: norm("model.norm", eps), name: "lm_head", is_tied };
        let extension_basis = Some(ExtensionBasis::read(config, &rope, true)?);
        Ok(ModelSpec { extension_basis, ..ModelSpec::new(embedding, "model.layers", layers, head) })
    }

    fn read_attention(&self, config: &JsonSettings, eps: f32) -> Result<AttentionSpec> {
        let heads = config.size("num_attention_heads", Some(16), MAX_NORM_WIDTH)?;
        let key_value_heads = config.size("num_key_value_heads", Some(self.default_key_value_heads), heads)?;
        let head_dim = config.size("head_dim", Some(256), MAX_HEAD_DIM)?;
        check_heads(heads, key_value_heads, head_dim, 2)?;
        let has_bias = config.flag("attention_bias", false)?;
        let qkv = &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
        Ok(AttentionSpec {
            output_gate: true,
            qkv_bias: has_bias,
            output_bias: has_bias,
            qk_norm: Some(QkNormSpec { q: norm("self_attn.q_norm", eps), k: norm("self_attn.k_norm", eps) }),
            ..AttentionSpec::plain(heads, key_value_heads, head_dim, AttentionNames { qkv, output: "self_attn.o_proj" })
        })
    }
}

/// Reads RoPE, which rotates the front of each head. It has three axes, as in Qwen3-VL, but a token of text has the
/// same position on all three. That makes ordinary RoPE, whatever `mrope_section` says.
fn read_rope(config: &JsonSettings, head_dim: usize) -> Result<RopeSpec> {
    let settings = RopeSettings::read(config)?;
    let rotary_dim = read_rotary_dim(config, &settings, head_dim)?;
    let unscaled = RopeSpec::unscaled(settings.theta(DEFAULT_THETA)?, rotary_dim, RopeStyle::RotateHalf);
    rope::checked(RopeSpec { scaling: settings.scaling(rotary_dim)?, ..unscaled })
}

/// Reads how many values of each head rotate. The share may stand among RoPE's parameters and beside them, where
/// transformers always saves a value. If the two differ, it takes the inner one unless RoPE is scaled.
fn read_rotary_dim(config: &JsonSettings, settings: &RopeSettings, head_dim: usize) -> Result<usize> {
    let outer = config.get(PARTIAL_FACTOR)?.unwrap_or(DEFAULT_ROTARY_SHARE);
    let inner = settings.parameters.get(PARTIAL_FACTOR)?.unwrap_or(outer);
    if inner != outer && settings.scaling_type()? != "default" {
        return Err(bad_model(format!(
            "{PARTIAL_FACTOR}: found {inner} among RoPE's parameters, but with a scaling transformers takes {outer}; \
             give the key one value there and beside them"
        )));
    }
    rope::rotary_dim(head_dim, inner)
}

fn read_gated_delta(config: &JsonSettings, eps: f32) -> Result<GatedDeltaSpec> {
    let key_heads = config.size("linear_num_key_heads", Some(16), MAX_NORM_WIDTH)?;
    let value_heads = config.size("linear_num_value_heads", Some(32), MAX_NORM_WIDTH)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(bad_model(format!(
            "linear_num_value_heads: found {value_heads}; expected a multiple of linear_num_key_heads, which is \
             {key_heads}"
        )));
    }
    let key_dim = config.size("linear_key_head_dim", Some(128), MAX_DELTA_DIM)?;
    let value_dim = config.size("linear_value_head_dim", Some(128), MAX_DELTA_DIM)?;
    Ok(GatedDeltaSpec {
        name: "linear_attn",
        shape: DeltaShape { key_heads, value_heads, key_dim, value_dim },
        conv_kernel: config.size("linear_conv_kernel_dim", Some(4), MAX_CONV_KERNEL)?,
        head_norm_eps: eps,
    })
}

/// Reads whether each layer has attention, and not gated DeltaNet.
fn read_attention_layers(config: &JsonSettings, layer_count: usize) -> Result<Vec<bool>> {
    if let Some(listed) = layer_types::read_are_full(config, layer_count, "linear_attention")? {
        return Ok(listed);
    }
    let interval = config.size("full_attention_interval", Some(4), usize::MAX)?;
    Ok((1..=layer_count).map(|number| number.is_multiple_of(interval)).collect())
}

fn read_mlp(config: &JsonSettings, norm: NormSpec) -> Result<FeedForwardSpec> {
    let mlp = MlpSpec {
        activation: Activation::Silu,
        intermediate_size: config.size("intermediate_size", Some(12_288), MAX_WIDTH)?,
        bias: false,
        names: MlpNames { gate_up: &["mlp.gate_proj", "mlp.up_proj"], down: "mlp.down_proj" },
    };
    Ok(FeedForwardSpec::Mlp(MlpBlockSpec { norm, mlp }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(model_type: &str, keys: &str) -> Result<ModelSpec> {
        let text = format!(r#"{{"model_type": "{model_type}", "text_config": {{{keys}}}}}"#);
        ModelSpec::from_config(&JsonSettings::new(serde_json::from_str(&text).unwrap()))
    }

    fn layers_with_attention(keys: &str) -> Vec<usize> {
        let layers = read("qwen3_5", keys).unwrap().layers;
        (0..layers.len()).filter(|index| matches!(layers[*index].mixer, MixerSpec::Attention(_))).collect()
    }

    #[test]
    fn layer_types_decide_which_layers_have_attention_and_else_the_interval_does() {
        assert_eq!(layers_with_attention(r#""num_hidden_layers": 9"#), [3, 7]);
        assert_eq!(layers_with_attention(r#""num_hidden_layers": 7, "full_attention_interval": 3"#), [2, 5]);
        let listed = r#""num_hidden_layers": 2, "full_attention_interval": 2,
            "layer_types": ["full_attention", "linear_attention"]"#;
        assert_eq!(layers_with_attention(listed), [0]);
    }

    #[test]
    fn the_share_of_a_head_that_rotates_is_the_one_that_transformers_takes() {
        let rotary_dim = |keys: &str| {
            read("qwen3_5", keys).map(|mut spec| 2 * spec.layers.remove(3).rope.unwrap().frequencies().len())
        };
        assert_eq!(rotary_dim("").unwrap(), 64);
        assert_eq!(rotary_dim(r#""partial_rotary_factor": 0.5"#).unwrap(), 128);
        let both = r#""partial_rotary_factor": 0.25, "rope_parameters": {"partial_rotary_factor": 0.5}"#;
        assert_eq!(rotary_dim(both).unwrap(), 128);
        let scaled = r#""rope_parameters": {"partial_rotary_factor": 0.5, "rope_type": "linear", "factor": 2}"#;
        assert!(rotary_dim(scaled).unwrap_err().message.contains("transformers takes 0.25"));
        assert_eq!(rotary_dim(&format!(r#"{scaled}, "partial_rotary_factor": 0.5"#)).unwrap(), 128);
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        for (model_type, key, value) in [
            ("qwen3_5", "attn_output_gate", "false"),
            ("qwen3_5", "output_gate_type", r#""sigmoid""#),
            ("qwen3_5", "hidden_act", r#""gelu""#),
            ("qwen3_5", "is_causal", "false"),
            ("qwen3_5", "layer_types", r#"["sliding_attention"]"#),
            ("qwen3_5", "layer_types", "[]"),
            ("qwen3_5", "full_attention_interval", "0"),
            ("qwen3_5", "linear_key_head_dim", "129"),
            ("qwen3_5", "linear_value_head_dim", "256"),
            ("qwen3_5", "linear_num_value_heads", "24"),
            ("qwen3_5_moe", "moe_intermediate_size", "4000000"),
            ("qwen3_5_moe", "norm_topk_prob", "false"),
            ("qwen3_5_moe", "mlp_only_layers", "[0]"),
            ("qwen3_5_moe", "decoder_sparse_step", "2"),
            ("qwen3_5_moe", "output_router_logits", "true"),
        ] {
            let error = read(model_type, &format!(r#""num_hidden_layers": 1, "{key}": {value}"#)).unwrap_err();
            assert!(error.message.contains(&format!("{key}: ")), "{key}: {error}");
        }
    }
}
