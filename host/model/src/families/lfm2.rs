//! LFM2 and LFM2.5. Each layer has attention or a short convolution, and then a SwiGLU MLP.
//!
//! Published configs have two names for some settings. As in transformers, Liquid AI's own name takes precedence.

use fthost_backend::{Activation, MAX_HEAD_DIM, MAX_NORM_WIDTH};
use fthost_types::Result;

use super::family::{Family, MAX_CONV_KERNEL, MAX_LAYERS, MAX_WIDTH, SILU, check_heads};
use super::layer_types;
use super::rope;
use super::rope_extension::ExtensionBasis;
use crate::blocks::{FeedForwardSpec, HeadSpec, MlpBlockSpec, MlpNames, MlpSpec, NormSpec};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::mixers::{AttentionNames, AttentionSpec, MixerSpec, QkNormSpec, ShortConvSpec};
use crate::spec::{EmbeddingSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "lfm2", aliases: &[], hidden_acts: SILU, context_key: Some("max_position_embeddings"), read };

const DEFAULT_THETA: f32 = 1e6;

const OWN_TIE_KEY: &str = "tie_embedding";
const USUAL_TIE_KEY: &str = "tie_word_embeddings";

impl ModelSpec {
    /// The key of `config.json` that decides whether the head is tied to the embeddings.
    pub fn tie_key(&self) -> &'static str {
        let has_own_key = self.config_keys.get(OWN_TIE_KEY).is_some_and(|value| !value.is_null());
        if has_own_key { OWN_TIE_KEY } else { USUAL_TIE_KEY }
    }
}

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    for key in ["is_causal", "block_use_swiglu", "use_pos_enc"] {
        config.expect(key, &[true])?;
    }
    let vocab_size = config.size("vocab_size", Some(65_536), MAX_WIDTH)?;
    let hidden_size = config.size("hidden_size", Some(2560), MAX_NORM_WIDTH)?;
    let layer_count = config.size("num_hidden_layers", Some(32), MAX_LAYERS)?;
    let eps = config.get("norm_eps")?.unwrap_or(1e-5);
    let is_tied = match config.get(OWN_TIE_KEY)? {
        Some(is_tied) => is_tied,
        None => config.flag(USUAL_TIE_KEY, true)?,
    };
    let attention = read_attention(config, hidden_size, eps)?;
    let rope = rope::read(config, attention.head_dim, DEFAULT_THETA)?;
    let short_conv = ShortConvSpec {
        name: "conv",
        conv_kernel: config.size("conv_L_cache", Some(3), MAX_CONV_KERNEL)?,
        bias: config.flag("conv_bias", false)?,
    };
    let mlp = MlpSpec {
        activation: Activation::Silu,
        intermediate_size: read_mlp_width(config)?,
        bias: false,
        names: MlpNames { gate_up: &["feed_forward.w1", "feed_forward.w3"], down: "feed_forward.w2" },
    };

    let mut layers = Vec::new();
    for has_attention in read_attention_layers(config, layer_count)? {
        layers.push(LayerSpec {
            mixer_norm: NormSpec::new("operator_norm", eps),
            mixer: if has_attention { MixerSpec::Attention(attention) } else { MixerSpec::ShortConv(short_conv) },
            rope: has_attention.then(|| rope.clone()),
            feed_forward: Some(FeedForwardSpec::Mlp(MlpBlockSpec { norm: NormSpec::new("ffn_norm", eps), mlp })),
        });
    }
    let embedding = EmbeddingSpec { name: "model.embed_tokens", vocab_size, hidden_size };
    // Despite its name, this norm follows the last layer.
    let head = HeadSpec { norm: NormSpec::new("model.embedding_norm", eps), name: "lm_head", is_tied };
    let extension_basis = Some(ExtensionBasis::read(config, &rope, true)?);
    Ok(ModelSpec { extension_basis, ..ModelSpec::new(embedding, "model.layers", layers, head) })
}

fn read_attention(config: &JsonSettings, hidden_size: usize, eps: f32) -> Result<AttentionSpec> {
    let heads = config.size("num_attention_heads", Some(32), MAX_NORM_WIDTH)?;
    let key_value_heads = config.size("num_key_value_heads", Some(8), heads)?;
    let head_dim = config.size("head_dim", Some(hidden_size / heads), MAX_HEAD_DIM)?;
    check_heads(heads, key_value_heads, head_dim, 2)?;
    let qk_norm =
        QkNormSpec { q: NormSpec::new("self_attn.q_layernorm", eps), k: NormSpec::new("self_attn.k_layernorm", eps) };
    let names = AttentionNames {
        qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        output: "self_attn.out_proj",
    };
    Ok(AttentionSpec { qk_norm: Some(qk_norm), ..AttentionSpec::plain(heads, key_value_heads, head_dim, names) })
}

/// Reads whether each layer has attention. If the config lists neither their types nor their indices, all have.
fn read_attention_layers(config: &JsonSettings, layer_count: usize) -> Result<Vec<bool>> {
    if let Some(listed) = layer_types::read_are_full(config, layer_count, "conv")? {
        return Ok(listed);
    }
    let indices = config.get::<Vec<usize>>("full_attn_idxs")?;
    let has_attention = |layer| indices.as_ref().is_none_or(|indices| indices.contains(&layer));
    Ok((0..layer_count).map(has_attention).collect())
}

/// Reads the width of the MLP. With `block_auto_adjust_ff_dim`, it is two thirds of the stated width, times
/// `block_ffn_dim_multiplier`, and rounded up to a multiple of `block_multiple_of`.
fn read_mlp_width(config: &JsonSettings) -> Result<usize> {
    const MULTIPLIER: &str = "block_ffn_dim_multiplier";
    let key = if config.get::<usize>("block_ff_dim")?.is_some() { "block_ff_dim" } else { "intermediate_size" };
    let stated = config.size(key, Some(12_288), MAX_WIDTH)?;
    if !config.flag("block_auto_adjust_ff_dim", true)? {
        return Ok(stated);
    }
    let mut width = 2 * stated / 3;
    let multiplier = config.get::<f64>(MULTIPLIER)?;
    // A multiplier that is null, and not just absent, also switches the rounding off.
    if multiplier.is_some() || !config.values.contains_key(MULTIPLIER) {
        let multiple = config.size("block_multiple_of", Some(256), MAX_WIDTH)?;
        let multiplied = (multiplier.unwrap_or(1.0) * width as f64) as usize;
        width = multiplied.div_ceil(multiple).saturating_mul(multiple);
    }
    if !(1..=MAX_WIDTH).contains(&width) {
        return Err(bad_model(format!(
            "{key} and {MULTIPLIER} give the MLP a width of {width}; expected 1 to {MAX_WIDTH}"
        )));
    }
    Ok(width)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec_with(keys: &Value) -> Result<ModelSpec> {
        let mut config = json!({ "model_type": "lfm2", "num_hidden_layers": 3 }).as_object().unwrap().clone();
        config.extend(keys.as_object().unwrap().clone());
        ModelSpec::from_config(&JsonSettings::new(config))
    }

    #[test]
    fn the_mlp_has_the_width_that_transformers_gives_it() {
        for (keys, width) in [
            (json!({}), 8192),
            // The next two are LFM2-350M's and LFM2-2.6B's.
            (json!({ "block_ff_dim": 6656, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256 }), 4608),
            (json!({ "block_ff_dim": 10_752, "block_auto_adjust_ff_dim": false }), 10_752),
            (json!({ "intermediate_size": 6656 }), 4608),
            (json!({ "intermediate_size": 4608, "block_ff_dim": 6656 }), 4608),
            (json!({ "block_ff_dim": 100, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 5 }), 85),
            (json!({ "block_ff_dim": 100, "block_ffn_dim_multiplier": null }), 66),
        ] {
            let Some(FeedForwardSpec::Mlp(block)) = spec_with(&keys).unwrap().layers[0].feed_forward else {
                panic!("{keys}")
            };
            assert_eq!(block.mlp.intermediate_size, width, "{keys}");
        }
    }

    #[test]
    fn layer_types_take_precedence_over_the_indices_of_attention() {
        for (keys, expected) in [
            (json!({}), [true; 3]),
            (json!({ "full_attn_idxs": [1, 5] }), [false, true, false]),
            (json!({ "full_attn_idxs": [1], "layer_types": ["full_attention", "conv", "conv"] }), [true, false, false]),
        ] {
            let layers = spec_with(&keys).unwrap().layers;
            let found: Vec<_> = layers.iter().map(|layer| matches!(layer.mixer, MixerSpec::Attention(_))).collect();
            assert_eq!(found, expected, "{keys}");
        }
    }

    #[test]
    fn the_familys_own_key_decides_the_tie() {
        for (keys, is_tied, key) in [
            (json!({}), true, USUAL_TIE_KEY),
            (json!({ "tie_word_embeddings": false }), false, USUAL_TIE_KEY),
            (json!({ "tie_word_embeddings": false, "tie_embedding": true }), true, OWN_TIE_KEY),
            (json!({ "tie_embedding": false }), false, OWN_TIE_KEY),
        ] {
            let spec = spec_with(&keys).unwrap();
            assert_eq!((spec.head.is_tied, spec.tie_key()), (is_tied, key), "{keys}");
        }
    }

    #[test]
    fn bad_settings_are_refused_by_name() {
        for (key, value) in [
            ("block_use_swiglu", json!(false)),
            ("use_pos_enc", json!(false)),
            ("is_causal", json!(false)),
            ("partial_rotary_factor", json!(0.5)),
            ("layer_types", json!(["conv", "sliding_attention", "conv"])),
            ("layer_types", json!(["conv"])),
            ("conv_L_cache", json!(0)),
            ("block_multiple_of", json!(0)),
            ("block_ffn_dim_multiplier", json!(-1)),
            ("block_ffn_dim_multiplier", json!(1e30)),
        ] {
            let message = spec_with(&json!({ key: value })).unwrap_err().message;
            assert!(message.contains(key), "{key}: {message}");
        }
    }
}
