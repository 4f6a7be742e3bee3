//! Qwen3.5 MoE: Qwen3.5 with routed experts and a shared expert in place of each MLP.

use fthost_backend::Activation;
use fthost_types::Result;

use super::experts::{MAX_EXPERT_WIDTH, Routing, read_routing};
use super::family::{Family, MAX_WIDTH, SILU};
use super::qwen3_5::Variant;
use crate::blocks::experts::{ExpertsSpec, RoutedExpertsSpec, RouterSpec, SharedExpertSpec};
use crate::blocks::{FeedForwardSpec, MlpNames, MlpSpec, NormSpec};
use crate::expert_weights::ExpertLayout;
use crate::json_settings::JsonSettings;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| MOE.read(config),
};

const MOE: Variant =
    Variant { default_hidden_size: 2048, default_layers: 40, default_key_value_heads: 2, feed_forward: read_experts };

fn read_experts(config: &JsonSettings, norm: NormSpec) -> Result<FeedForwardSpec> {
    // transformers follows these keys for Qwen3 MoE. For this family it ignores them, and acts as if they had these
    // values.
    config.expect("norm_topk_prob", &[true])?;
    config.expect("decoder_sparse_step", &[1])?;
    config.expect::<Vec<i64>>("mlp_only_layers", &[Vec::new()])?;

    let Routing { experts, top_k } = read_routing(config, "num_experts", Some(256), "num_experts_per_tok", Some(8))?;
    let routed = RoutedExpertsSpec {
        experts,
        top_k,
        intermediate_size: config.size("moe_intermediate_size", Some(512), MAX_EXPERT_WIDTH)?,
        activation: Activation::Silu,
        renormalize: true,
        bias: false,
        layout: ExpertLayout::Fused,
        router: RouterSpec { name: "mlp.gate", is_linear: false, expert_scales: None },
        name: "mlp.experts",
    };
    let gate_up = &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"];
    let mlp = MlpSpec {
        activation: Activation::Silu,
        intermediate_size: config.size("shared_expert_intermediate_size", Some(512), MAX_WIDTH)?,
        bias: false,
        names: MlpNames { gate_up, down: "mlp.shared_expert.down_proj" },
    };
    let shared = Some(SharedExpertSpec { mlp, gate: "mlp.shared_expert_gate" });
    Ok(FeedForwardSpec::Experts(ExpertsSpec { norm, routed, shared }))
}
