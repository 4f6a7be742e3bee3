//! Gemma 3: norms that multiply by 1 + weight, and a scale of the scores that the config names.

use fthost_types::Result;
use serde_json::{Map, Value};

use super::family::Family;
use super::gemma_decoder::{Decoder, Defaults, HIDDEN_ACTS, LayerType, USUAL_PATTERN, positive, read_rope_parameters};
use super::rope::{DEFAULT_THETA, RopeSettings};
use crate::blocks::RopeSpec;
use crate::json_settings::JsonSettings;
use crate::mixers::AttentionSpec;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    aliases: &[],
    hidden_acts: HIDDEN_ACTS,
    context_key: Some("max_position_embeddings"),
    read,
};

const DEFAULTS: Defaults = Defaults { vocab_size: 262_208, layers: 26, sliding_window: 4096, norms_add_one: true };

/// `attn_logit_softcapping` is not read, since transformers never passes it on to the attention.
fn read(config: &JsonSettings) -> Result<ModelSpec> {
    config.expect("use_bidirectional_attention", &[false])?;
    let decoder = Decoder::read(config, DEFAULTS)?;
    let layer_types = match LayerType::read_all(config, decoder.layer_count)? {
        Some(layer_types) => layer_types,
        None => {
            let period = config.size("sliding_window_pattern", Some(USUAL_PATTERN), usize::MAX)?;
            LayerType::pattern(decoder.layer_count, period)
        }
    };
    let scale = positive(config, "query_pre_attn_scalar")?.unwrap_or(256.0).powf(-0.5);

    let mut layers = Vec::new();
    for (index, layer_type) in layer_types.into_iter().enumerate() {
        let attention = AttentionSpec { scale, ..decoder.attention(layer_type) };
        let rope = read_rope(config, layer_type, attention.head_dim)?;
        layers.push(decoder.layer(attention, rope, decoder.feed_forward(index)));
    }
    decoder.into_spec(config, layers)
}

/// Reads the RoPE of one type of layer. Older configs have a key for each base, and a `rope_scaling` that touches only
/// the full layers.
fn read_rope(config: &JsonSettings, layer_type: LayerType, head_dim: usize) -> Result<RopeSpec> {
    let mut parameters = match read_rope_parameters(config, layer_type)? {
        Some(parameters) => parameters,
        None => Map::from_iter([("rope_type".to_owned(), "default".into())]),
    };
    let (theta_key, default_theta) = match layer_type {
        LayerType::Sliding => ("rope_local_base_freq", DEFAULT_THETA),
        LayerType::Full => ("rope_theta", 1e6),
    };
    if layer_type == LayerType::Full
        && let Some(scaling) = config.get::<Map<String, Value>>("rope_scaling")?
    {
        // Here transformers would overlook the older spelling, and leave RoPE unscaled.
        if scaling.contains_key("type") && !scaling.contains_key("rope_type") {
            config.note_unsupported("rope_scaling: `type` is not supported for Gemma; call it `rope_type`".to_owned());
        }
        parameters.extend(scaling);
    }
    let theta = config.get(theta_key)?.unwrap_or(default_theta);
    parameters.entry("rope_theta").or_insert(theta.into());
    RopeSettings::new(config, parameters).whole_head_spec(head_dim, theta)
}
