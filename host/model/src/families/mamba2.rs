//! Mamba-2, as transformers stores it.

use fthost_backend::{MAX_NORM_WIDTH, MAX_SCAN_DIM, ScanShape};
use fthost_types::Result;
use serde_json::Value;

use super::{Body, MAX_LAYERS, MAX_WIDTH, Mamba2Spec, Trunk, TrunkNames};
use crate::bad_model;
use crate::json_settings::JsonSettings;

const MAX_CONV_KERNEL: usize = 16;

const TRUNK: TrunkNames = TrunkNames {
    embeddings: "backbone.embeddings",
    layers: "backbone.layers",
    norm: "backbone.norm_f",
    head: "lm_head",
};

pub fn read(keys: &JsonSettings) -> Result<(Trunk, Body)> {
    keys.expect("rms_norm", &[true])?;
    let trunk = Trunk {
        vocab_size: keys.size("vocab_size", Some(32_768), MAX_WIDTH)?,
        hidden_size: keys.size("hidden_size", Some(4096), MAX_NORM_WIDTH)?,
        layers: keys.size("num_hidden_layers", Some(64), MAX_LAYERS)?,
        norm_eps: keys.get("layer_norm_epsilon")?.unwrap_or(1e-5),
        residual_in_fp32: keys.flag("residual_in_fp32", true)?,
        tie_word_embeddings: keys.flag("tie_word_embeddings", false)?,
        names: TRUNK,
    };
    let shape @ ScanShape { heads, head_dim, groups, .. } = ScanShape {
        heads: keys.size("num_heads", Some(128), MAX_NORM_WIDTH)?,
        head_dim: keys.size("head_dim", Some(64), MAX_SCAN_DIM)?,
        groups: keys.size("n_groups", Some(8), MAX_NORM_WIDTH)?,
        state: keys.size("state_size", Some(128), MAX_SCAN_DIM)?,
    };
    let inner = (keys.get("expand")?.unwrap_or(2.0) * trunk.hidden_size as f64) as usize;
    if shape.inner() != inner || heads % groups != 0 || inner > MAX_NORM_WIDTH {
        return Err(bad_model(format!(
            "found {heads} heads of size {head_dim} in {groups} groups; expected whole groups, \
             and a width of expand × hidden_size, which is {inner} and may be at most {MAX_NORM_WIDTH}"
        )));
    }
    let body = Mamba2Spec {
        shape,
        conv_kernel: keys.size("conv_kernel", Some(4), MAX_CONV_KERNEL)?,
        time_step_limit: time_step_limit(keys)?,
        use_bias: keys.flag("use_bias", false)?,
        use_conv_bias: keys.flag("use_conv_bias", true)?,
    };
    Ok((trunk, Body::Mamba2(body)))
}

fn time_step_limit(keys: &JsonSettings) -> Result<[f32; 2]> {
    let Some(limits) = keys.get::<[Value; 2]>("time_step_limit")? else { return Ok([0.0, f32::INFINITY]) };
    // transformers 5 saves infinity as {"__float__": "Infinity"}.
    let number =
        |limit: &Value| limit.as_f64().or_else(|| limit.get("__float__").unwrap_or(limit).as_str()?.parse().ok());
    match limits.each_ref().map(number) {
        [Some(low), Some(high)] if low <= high => Ok([low as f32, high as f32]),
        _ => {
            Err(bad_model(format!("time_step_limit: found {}; expected a low and a high number", Value::from(limits))))
        }
    }
}
