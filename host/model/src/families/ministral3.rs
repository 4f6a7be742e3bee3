//! The text model of Ministral 3: Llama with YaRN, whose queries grow with their position.

use fthost_types::Result;
use serde_json::json;

use super::family::{Family, SILU};
use super::llama_like::LlamaLike;
use super::rope::{DEFAULT_THETA, ORIGINAL_MAX_POSITIONS, RopeSettings};
use super::sliding_window;
use crate::blocks::{QueryScaleSpec, RopeSpec};
use crate::json_settings::JsonSettings;

pub(super) const FAMILY: Family = Family {
    model_type: "ministral3",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| MINISTRAL3.read(config),
};

const MINISTRAL3: LlamaLike = LlamaLike {
    default_key_value_heads: Some(8),
    default_head_dim: Some(128),
    default_rms_norm_eps: 1e-5,
    windows: sliding_window::in_every_layer,
    own_rope: Some(read_rope),
    ..LlamaLike::PLAIN
};

const BETA: &str = "llama_4_scaling_beta";

fn read_rope(config: &JsonSettings, head_dim: usize) -> Result<RopeSpec> {
    let mut settings = RopeSettings::read(config)?;
    if settings.parameters.values.is_empty() {
        let defaults = [
            ("rope_type", json!("yarn")),
            ("rope_theta", json!(1e6)),
            ("factor", json!(16)),
            (ORIGINAL_MAX_POSITIONS, json!(16_384)),
            ("mscale", json!(1)),
            ("mscale_all_dim", json!(1)),
            (BETA, json!(0.1)),
        ];
        settings.parameters.values.extend(defaults.map(|(key, value)| (key.to_owned(), value)));
    }
    let spec = settings.whole_head_spec(head_dim, DEFAULT_THETA)?;
    let beta = settings.parameters.require(BETA)?;
    let period = settings.original_len()? as u32;
    Ok(RopeSpec { query_scale: Some(QueryScaleSpec { beta, period }), ..spec })
}
