//! Gemma 4: per-layer inputs, keys and values that layers share, wider heads in the full layers, and experts.

#[cfg(test)]
mod tests;
#[cfg(test)]
mod trait_tests;

use std::collections::BTreeMap;

use fthost_backend::{Activation, MAX_HEAD_DIM, MAX_NORM_WIDTH};
use fthost_types::Result;
use serde_json::{Map, Value, json};

use super::experts::{MAX_EXPERT_WIDTH, Routing, read_routing};
use super::family::{Family, MAX_WIDTH, check_heads};
use super::gemma_decoder::{Decoder, Defaults, HIDDEN_ACTS, LayerType, USUAL_PATTERN, read_rope_parameters};
use super::rope::RopeSettings;
use crate::blocks::experts::{RoutedExpertsSpec, RouterSpec};
use crate::blocks::{GemmaExpertsSpec, KvSharing, PerLayerInputsSpec, RopeSpec};
use crate::error::bad_model;
use crate::expert_weights::ExpertLayout;
use crate::json_settings::JsonSettings;
use crate::mixers::{AttentionSpec, ValueNormSpec};
use crate::spec::ModelSpec;

/// The text model of `gemma4_unified` has a wider window by default, and never per-layer inputs or experts.
const UNIFIED: &str = "gemma4_unified_text";
const SHARED_LAYERS: &str = "num_kv_shared_layers";
const PER_LAYER_CONFIG: &str = "per_layer_config";

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4_text",
    aliases: &[UNIFIED],
    hidden_acts: HIDDEN_ACTS,
    context_key: Some("max_position_embeddings"),
    read,
};

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    // With "vision", only the tokens of an image see later ones.
    config.expect("use_bidirectional_attention", &["vision".to_owned()])?;
    config.expect::<Value>("rope_scaling", &[])?;
    let is_unified = config.require::<String>("model_type")? == UNIFIED;
    let sliding_window = if is_unified { 1024 } else { 512 };
    let defaults = Defaults { vocab_size: 262_144, layers: 30, sliding_window, norms_add_one: false };
    let decoder = Decoder::read(config, defaults)?;
    let layer_types = read_layer_types(config, decoder.layer_count)?;
    let attentions = read_attentions(config, &decoder, &layer_types)?;
    let per_layer_inputs = if is_unified { None } else { read_per_layer_inputs(config, &decoder)? };
    let experts = if is_unified { None } else { read_experts(config, &decoder)? };
    let has_double_wide_mlps = config.flag("use_double_wide_mlp", false)?;

    let mut layers = Vec::new();
    for (index, (layer_type, attention)) in layer_types.into_iter().zip(attentions).enumerate() {
        let mut feed_forward = decoder.feed_forward(index);
        feed_forward.experts = experts;
        feed_forward.per_layer_inputs = per_layer_inputs;
        if has_double_wide_mlps && attention.reuses_kv() {
            feed_forward.mlp.intermediate_size *= 2;
        }
        let rope = read_rope(config, layer_type, attention.head_dim)?;
        layers.push(decoder.layer(attention, rope, feed_forward));
    }
    Ok(ModelSpec { per_layer_inputs, layer_scalar_name: Some("layer_scalar"), ..decoder.into_spec(config, layers)? })
}

/// Reads each layer's type. As in transformers, the last layer is a full one whatever the config says.
fn read_layer_types(config: &JsonSettings, layer_count: usize) -> Result<Vec<LayerType>> {
    let mut layer_types = match LayerType::read_all(config, layer_count)? {
        Some(layer_types) => layer_types,
        None => LayerType::pattern(layer_count, USUAL_PATTERN),
    };
    layer_types[layer_count - 1] = LayerType::Full;
    Ok(layer_types)
}

fn read_attentions(config: &JsonSettings, decoder: &Decoder, layer_types: &[LayerType]) -> Result<Vec<AttentionSpec>> {
    let has_keys_as_values = config.flag("attention_k_eq_v", false)?;
    let overrides = read_per_layer_config(config, layer_types.len())?;
    let mut attentions = Vec::new();
    for (index, layer_type) in layer_types.iter().enumerate() {
        let is_full = *layer_type == LayerType::Full;
        let reads_keys = is_full && has_keys_as_values;
        let value_norm = Some(ValueNormSpec { eps: decoder.eps, reads_keys });
        let mut attention = AttentionSpec { scale: 1.0, value_norm, ..decoder.attention(*layer_type) };
        match &overrides {
            Some(overrides) => {
                override_heads(&overrides[index], &mut attention).map_err(|error| error.at(PER_LAYER_CONFIG))?;
            }
            None if is_full => {
                attention.head_dim = config.size("global_head_dim", Some(512), MAX_HEAD_DIM)?;
                if reads_keys {
                    let usual = Some(attention.key_value_heads);
                    attention.key_value_heads = config.size("num_global_key_value_heads", usual, attention.heads)?;
                }
            }
            None => {}
        }
        check_heads(attention.heads, attention.key_value_heads, attention.head_dim, 2)?;
        attentions.push(attention);
    }
    share_keys_and_values(config, layer_types, &mut attentions)?;
    Ok(attentions)
}

/// Reads the settings of each layer, which newer releases of transformers save in place of `global_head_dim` and
/// `num_global_key_value_heads`.
fn read_per_layer_config(config: &JsonSettings, layer_count: usize) -> Result<Option<Vec<JsonSettings>>> {
    let Some(by_layer) = config.get::<BTreeMap<String, Map<String, Value>>>(PER_LAYER_CONFIG)? else { return Ok(None) };
    let mut overrides: Vec<_> = (0..layer_count).map(|_| JsonSettings::new(Map::new())).collect();
    for (index, settings) in by_layer {
        for key in settings.keys().filter(|key| !["head_dim", "num_key_value_heads"].contains(&key.as_str())) {
            config.note_unsupported(format!("{PER_LAYER_CONFIG}: {key} of layer {index} is not supported"));
        }
        let Some(of_layer) = index.parse().ok().and_then(|index: usize| overrides.get_mut(index)) else {
            return Err(bad_model(format!("{PER_LAYER_CONFIG}: found layer {index:?} among {layer_count} layers")));
        };
        of_layer.values = settings;
    }
    Ok(Some(overrides))
}

fn override_heads(settings: &JsonSettings, attention: &mut AttentionSpec) -> Result<()> {
    attention.head_dim = settings.size("head_dim", Some(attention.head_dim), MAX_HEAD_DIM)?;
    attention.key_value_heads =
        settings.size("num_key_value_heads", Some(attention.key_value_heads), attention.heads)?;
    Ok(())
}

/// Gives each of the last `num_kv_shared_layers` the keys and values of the last layer of its type before those.
fn share_keys_and_values(config: &JsonSettings, types: &[LayerType], attentions: &mut [AttentionSpec]) -> Result<()> {
    let shared_layers = config.get::<usize>(SHARED_LAYERS)?.unwrap_or(0);
    let first_sharing = types.len().saturating_sub(shared_layers);
    let shape_of = |attention: &AttentionSpec| [attention.key_value_heads, attention.head_dim];
    for index in first_sharing..types.len() {
        let source = types[..first_sharing].iter().rposition(|layer_type| *layer_type == types[index]);
        let Some(source) = source.filter(|source| shape_of(&attentions[*source]) == shape_of(&attentions[index]))
        else {
            return Err(bad_model(format!(
                "{SHARED_LAYERS}: with {shared_layers} of {} layers sharing, layer {index} has no earlier {} layer \
                 whose keys and values it could take; lower the number",
                types.len(),
                types[index].name()
            )));
        };
        attentions[source].kv_sharing = KvSharing::Stores(source);
        attentions[index].kv_sharing = KvSharing::Reuses(source);
    }
    Ok(())
}

fn read_per_layer_inputs(config: &JsonSettings, decoder: &Decoder) -> Result<Option<PerLayerInputsSpec>> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    const VOCAB_SIZE: &str = "vocab_size_per_layer_input";
    if config.get::<usize>(WIDTH)? == Some(0) {
        return Ok(None);
    }
    let width = config.size(WIDTH, Some(256), MAX_NORM_WIDTH.min(MAX_WIDTH / decoder.layer_count))?;
    let vocab_size = config.size(VOCAB_SIZE, Some(262_144), MAX_WIDTH)?;
    if vocab_size < decoder.vocab_size {
        return Err(bad_model(format!(
            "{VOCAB_SIZE}: found {vocab_size}; expected at least vocab_size, which is {}, so that every token has \
             per-layer inputs",
            decoder.vocab_size
        )));
    }
    Ok(Some(PerLayerInputsSpec { vocab_size, width, eps: decoder.eps }))
}

fn read_experts(config: &JsonSettings, decoder: &Decoder) -> Result<Option<GemmaExpertsSpec>> {
    if !config.flag("enable_moe_block", false)? {
        return Ok(None);
    }
    let Routing { experts, top_k } = read_routing(config, "num_experts", None, "top_k_experts", None)?;
    let routed = RoutedExpertsSpec {
        experts,
        top_k,
        intermediate_size: config.size("moe_intermediate_size", None, MAX_EXPERT_WIDTH)?,
        activation: Activation::GeluTanh,
        renormalize: true,
        bias: false,
        layout: ExpertLayout::Fused,
        router: RouterSpec { name: "router.proj", is_linear: true, expert_scales: Some("router.per_expert_scale") },
        name: "experts",
    };
    Ok(Some(GemmaExpertsSpec { routed, eps: decoder.eps }))
}

/// The defaults hold only for a config without `rope_parameters`. One that has them must name each base.
fn read_rope(config: &JsonSettings, layer_type: LayerType, head_dim: usize) -> Result<RopeSpec> {
    let parameters = if config.get::<Value>("rope_parameters")?.is_some() {
        read_rope_parameters(config, layer_type)?
    } else {
        let defaults = match layer_type {
            LayerType::Sliding => json!({ "rope_theta": 1e4 }),
            LayerType::Full => json!({ "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 }),
        };
        defaults.as_object().cloned()
    };
    let settings = RopeSettings::new(config, parameters.unwrap_or_default());
    let Some(theta) = settings.parameters.get("rope_theta")?.or(config.get("rope_theta")?) else {
        return Err(bad_model(format!("rope_parameters: the rope_theta of {} is missing", layer_type.name())));
    };
    if settings.scaling_type()? == "proportional" {
        return settings.proportional_spec(head_dim, theta);
    }
    settings.whole_head_spec(head_dim, theta)
}
