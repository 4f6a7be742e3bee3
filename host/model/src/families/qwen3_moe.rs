//! Qwen3 MoE: Qwen3 with routed experts in place of the MLP, in all layers or in some.
//!
//! This module also reads the keys that all mixtures of experts have in common.

use fthost_backend::{Activation, MAX_EXPERTS, MAX_TOP_K};
use fthost_types::Result;
use serde_json::Value;

use super::family::{Family, MAX_WIDTH, SILU};
use super::llama_like::LlamaLike;
use super::qwen3::QWEN3;
use crate::blocks::FeedForwardSpec;
use crate::blocks::experts::{ExpertsSpec, RoutedExpertsSpec, RouterSpec};
use crate::error::bad_model;
use crate::expert_weights::ExpertLayout;
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read,
};

const QWEN3_MOE: LlamaLike =
    LlamaLike { default_key_value_heads: Some(4), default_head_dim: None, windows: read_windows, ..QWEN3 };

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    let Routing { experts, top_k } =
        read_routing(config, experts_key(config)?, Some(128), "num_experts_per_tok", Some(8))?;
    let routed = RoutedExpertsSpec {
        experts,
        top_k,
        intermediate_size: config.size("moe_intermediate_size", Some(768), MAX_WIDTH)?,
        activation: Activation::Silu,
        renormalize: config.flag("norm_topk_prob", false)?,
        bias: false,
        layout: ExpertLayout::Separate,
        router: RouterSpec { name: "mlp.gate", is_linear: false, expert_scales: None },
        name: "mlp.experts",
    };
    let dense_layers: Vec<i64> = config.get("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.size("decoder_sparse_step", Some(1), usize::MAX)?;

    let mut spec = QWEN3_MOE.read(config)?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if !dense_layers.contains(&(index as i64)) && (index + 1).is_multiple_of(sparse_step) {
            replace_mlp(layer, routed);
        }
    }
    Ok(spec)
}

/// Unlike Qwen3, this family gives its window to all layers.
fn read_windows(config: &JsonSettings, layer_count: usize) -> Result<Vec<Option<usize>>> {
    let mut window = None;
    if config.flag("use_sliding_window", false)? && config.values.get("sliding_window") != Some(&Value::Null) {
        window = Some(config.size("sliding_window", Some(4096), usize::MAX)?);
    }
    Ok(vec![window; layer_count])
}

/// Puts routed experts in place of a layer's MLP, behind the same norm.
pub(super) fn replace_mlp(layer: &mut LayerSpec, routed: RoutedExpertsSpec) {
    if let Some(FeedForwardSpec::Mlp(block)) = layer.feed_forward {
        layer.feed_forward = Some(FeedForwardSpec::Experts(ExpertsSpec { norm: block.norm, routed, shared: None }));
    }
}

/// Returns the key that holds the number of experts, in a family for which transformers takes two spellings.
pub(super) fn experts_key(config: &JsonSettings) -> Result<&'static str> {
    match (config.get::<usize>("num_experts")?, config.get::<usize>("num_local_experts")?) {
        (Some(count), Some(local)) if count != local => {
            Err(bad_model(format!("num_experts is {count}, and num_local_experts is {local}; remove the wrong one")))
        }
        (_, Some(_)) => Ok("num_local_experts"),
        (_, None) => Ok("num_experts"),
    }
}

/// How many routed experts a layer has, and how many of them each token passes through.
pub(super) struct Routing {
    pub experts: usize,
    pub top_k: usize,
}

/// Reads the two counts, and refuses a config that asks for the load-balancing loss.
pub(super) fn read_routing(
    config: &JsonSettings,
    experts_key: &str,
    default_experts: Option<usize>,
    top_k_key: &str,
    default_top_k: Option<usize>,
) -> Result<Routing> {
    if config.flag("output_router_logits", false)? {
        config.note_unsupported(
            "output_router_logits: true adds a load-balancing loss, which is not supported; set it to false".to_owned(),
        );
    }
    let experts = config.size(experts_key, default_experts, MAX_EXPERTS)?;
    let top_k = config.size(top_k_key, default_top_k, experts.min(MAX_TOP_K))?;
    Ok(Routing { experts, top_k })
}
