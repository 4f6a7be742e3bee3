//! Reads the keys that all mixtures of experts have in common.

use fthost_backend::{MAX_EXPERTS, MAX_TOP_K};
use fthost_types::Result;

use crate::blocks::FeedForwardSpec;
use crate::blocks::experts::{ExpertsSpec, RoutedExpertsSpec};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;

/// The widest routed expert. Loading lists an expert's rows before it has seen any tensor, so this bounds that list.
pub(super) const MAX_EXPERT_WIDTH: usize = 1 << 16;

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
