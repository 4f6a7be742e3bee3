//! Qwen3 MoE: Qwen3 with routed experts in place of the MLP, in all layers or in some.

use fthost_backend::Activation;
use fthost_types::Result;
use serde_json::Value;

use super::experts::{MAX_EXPERT_WIDTH, Routing, experts_key, read_routing, replace_mlp};
use super::family::{Family, SILU};
use super::llama_like::LlamaLike;
use super::qwen3::QWEN3;
use crate::blocks::experts::{RoutedExpertsSpec, RouterSpec};
use crate::expert_weights::ExpertLayout;
use crate::json_settings::JsonSettings;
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
        intermediate_size: config.size("moe_intermediate_size", Some(768), MAX_EXPERT_WIDTH)?,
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
