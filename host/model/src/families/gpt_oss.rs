//! gpt-oss: routed experts with biases and a clamped activation, attention sinks, and a window in every second layer.

use fthost_backend::{Activation, CLAMPED_SWIGLU_LIMIT};
use fthost_types::Result;
use serde_json::json;

use super::experts::{MAX_EXPERT_WIDTH, Routing, experts_key, read_routing, replace_mlp};
use super::family::{Family, SILU};
use super::llama_like::{Bias, LlamaLike};
use super::rope::{ORIGINAL_MAX_POSITIONS, RopeSettings};
use super::sliding_window;
use crate::blocks::RopeSpec;
use crate::blocks::experts::{RoutedExpertsSpec, RouterSpec};
use crate::expert_weights::ExpertLayout;
use crate::json_settings::JsonSettings;
use crate::mixers::MixerSpec;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_oss",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read,
};

const GPT_OSS: LlamaLike = LlamaLike {
    default_key_value_heads: Some(8),
    default_head_dim: Some(64),
    default_rms_norm_eps: 1e-5,
    windows: read_windows,
    own_rope: Some(read_rope),
    ..LlamaLike::PLAIN
};

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    config.expect("swiglu_alpha", &[1.702])?;
    config.expect("swiglu_limit", &[CLAMPED_SWIGLU_LIMIT])?;
    let Routing { experts, top_k } =
        read_routing(config, experts_key(config)?, Some(128), "num_experts_per_tok", Some(4))?;
    let routed = RoutedExpertsSpec {
        experts,
        top_k,
        intermediate_size: config.size("intermediate_size", None, MAX_EXPERT_WIDTH)?,
        activation: Activation::ClampedSwiglu,
        renormalize: true,
        bias: true,
        layout: ExpertLayout::Interleaved,
        router: RouterSpec { name: "mlp.router", is_linear: false, expert_scales: None },
        name: "mlp.experts",
    };

    let bias = if config.flag("attention_bias", true)? { Bias::Always } else { Bias::Never };
    let mut spec = LlamaLike { qkv_bias: bias, output_bias: bias, ..GPT_OSS }.read(config)?;
    for layer in &mut spec.layers {
        replace_mlp(layer, routed);
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.sinks = Some("self_attn.sinks");
        }
    }
    Ok(spec)
}

/// Unless `layer_types` says otherwise, the first layer and every second one after it have the window.
fn read_windows(config: &JsonSettings, layer_count: usize) -> Result<Vec<Option<usize>>> {
    let window = config.size("sliding_window", Some(128), usize::MAX)?;
    let sliding = match sliding_window::read_layer_types(config, layer_count)? {
        Some(sliding) => sliding,
        None => (0..layer_count).map(|layer| layer.is_multiple_of(2)).collect(),
    };
    Ok(sliding.into_iter().map(|slides| slides.then_some(window)).collect())
}

fn read_rope(config: &JsonSettings, head_dim: usize) -> Result<RopeSpec> {
    let mut settings = RopeSettings::read(config)?;
    if settings.parameters.values.is_empty() {
        let defaults = [
            ("rope_type", json!("yarn")),
            ("factor", json!(32)),
            ("truncate", json!(false)),
            (ORIGINAL_MAX_POSITIONS, json!(4096)),
        ];
        settings.parameters.values.extend(defaults.map(|(key, value)| (key.to_owned(), value)));
    }
    settings.whole_head_spec(head_dim, 150_000.0)
}
