//! Mamba-2, as transformers stores it. Its layers have no feed-forward block.

use fthost_backend::{MAX_NORM_WIDTH, MAX_SCAN_DIM, ScanShape};
use fthost_types::Result;
use serde_json::Value;

use super::family::{Family, MAX_CONV_KERNEL, MAX_LAYERS, MAX_WIDTH, SILU};
use crate::blocks::{HeadSpec, NormSpec};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::mixers::{Mamba2Spec, MixerSpec};
use crate::spec::{EmbeddingSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "mamba2", aliases: &[], hidden_acts: SILU, context_key: None, read };

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    config.expect("rms_norm", &[true])?;
    let vocab_size = config.size("vocab_size", Some(32_768), MAX_WIDTH)?;
    let hidden_size = config.size("hidden_size", Some(4096), MAX_NORM_WIDTH)?;
    let layer_count = config.size("num_hidden_layers", Some(64), MAX_LAYERS)?;
    let eps = config.get("layer_norm_epsilon")?.unwrap_or(1e-5);
    let residual_in_fp32 = config.flag("residual_in_fp32", true)?;
    let is_tied = config.flag("tie_word_embeddings", false)?;

    let layer = LayerSpec {
        mixer_norm: NormSpec::new("norm", eps),
        mixer: MixerSpec::Mamba2(Mamba2Spec {
            name: "mixer",
            shape: read_scan_shape(config, hidden_size)?,
            conv_kernel: config.size("conv_kernel", Some(4), MAX_CONV_KERNEL)?,
            time_step_limit: read_time_step_limit(config)?,
            gated_norm_eps: eps,
            use_bias: config.flag("use_bias", false)?,
            use_conv_bias: config.flag("use_conv_bias", true)?,
        }),
        rope: None,
        feed_forward: None,
    };
    let embedding = EmbeddingSpec { name: "backbone.embeddings", vocab_size, hidden_size };
    let head = HeadSpec { norm: NormSpec::new("backbone.norm_f", eps), name: "lm_head", is_tied };
    let spec = ModelSpec::new(embedding, "backbone.layers", vec![layer; layer_count], head);
    Ok(ModelSpec { residual_in_fp32, ..spec })
}

fn read_scan_shape(config: &JsonSettings, hidden_size: usize) -> Result<ScanShape> {
    let heads = config.size("num_heads", Some(128), MAX_NORM_WIDTH)?;
    let head_dim = config.size("head_dim", Some(64), MAX_SCAN_DIM)?;
    let groups = config.size("n_groups", Some(8), MAX_NORM_WIDTH)?;
    let state = config.size("state_size", Some(128), MAX_SCAN_DIM)?;
    let shape = ScanShape { heads, head_dim, groups, state };
    let inner = (config.get("expand")?.unwrap_or(2.0) * hidden_size as f64) as usize;
    if shape.inner() != inner || heads % groups != 0 || inner > MAX_NORM_WIDTH {
        return Err(bad_model(format!(
            "found {heads} heads of size {head_dim} in {groups} groups; expected whole groups, \
             and a width of expand × hidden_size, which is {inner} and may be at most {MAX_NORM_WIDTH}"
        )));
    }
    Ok(shape)
}

fn read_time_step_limit(config: &JsonSettings) -> Result<[f32; 2]> {
    let Some(limits) = config.get::<[Value; 2]>("time_step_limit")? else { return Ok([0.0, f32::INFINITY]) };
    if let Some(low) = python_float(&limits[0])
        && let Some(high) = python_float(&limits[1])
        && low <= high
    {
        return Ok([low as f32, high as f32]);
    }
    Err(bad_model(format!("time_step_limit: found {}; expected a low and a high number", Value::from(limits))))
}

/// Reads a number that may be infinite, which is `"Infinity"` or, since transformers 5, `{"__float__": "Infinity"}`.
fn python_float(value: &Value) -> Option<f64> {
    if let Some(number) = value.as_f64() {
        return Some(number);
    }
    value.get("__float__").unwrap_or(value).as_str()?.parse().ok()
}
