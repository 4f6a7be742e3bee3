use std::f32::consts::TAU;

use fthost_types::{Error, Result};

use crate::bad_model;
use crate::json_settings::JsonSettings;

/// The angle per position of each pair among `dim` values, computed in f32 as transformers does.
pub(crate) fn plain(theta: f32, dim: usize) -> impl Iterator<Item = f32> {
    (0..dim / 2).map(move |i| 1.0 / theta.powf((2 * i) as f32 / dim as f32))
}

fn parameters(config: &JsonSettings) -> Result<JsonSettings> {
    Ok(JsonSettings::new(config.get("rope_scaling")?.or(config.get("rope_parameters")?).unwrap_or_default()))
}

pub(crate) fn theta(config: &JsonSettings) -> Result<f32> {
    Ok(parameters(config)?.get("rope_theta")?.or(config.get("rope_theta")?).unwrap_or(10_000.0))
}

/// How many times `max_position_embeddings` the context is. Linear scaling leaves that key at the unscaled length.
pub(super) fn context_factor(config: &JsonSettings) -> Result<f64> {
    let rope = parameters(config)?;
    let is_linear = rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() == Some("linear");
    if is_linear { rope.require("factor") } else { Ok(1.0) }
}

/// The angles of [`plain`], with the base and the scaling that a config names.
pub(super) fn frequencies(config: &JsonSettings, head_dim: usize) -> Result<Vec<f32>> {
    let rope = parameters(config)?;
    let either = |key: &str| Ok::<_, Error>(rope.get::<f32>(key)?.or(config.get(key)?));
    if either("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        config.note_unsupported("partial_rotary_factor is not supported".to_owned());
    }
    let plain = plain(theta(config)?, head_dim);

    let frequencies: Vec<f32> = match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => plain.collect(),
        Some("linear") => {
            let factor: f32 = rope.require("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        // Pairs that turn often in the original context stay, those that turn seldom slow down
        // by `factor`, and those between are blended.
        Some("llama3") => {
            let (factor, context): (f32, f32) =
                (rope.require("factor")?, rope.require("original_max_position_embeddings")?);
            let (low, high): (f32, f32) = (rope.require("low_freq_factor")?, rope.require("high_freq_factor")?);
            let blend = |frequency: f32| {
                let kept = ((context / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            plain.map(blend).collect()
        }
        Some(other) => {
            config.note_unsupported(format!("RoPE scaling {other:?} is not supported; linear and llama3 are"));
            plain.collect()
        }
    };
    checked(frequencies)
}

pub(super) fn checked(frequencies: Vec<f32>) -> Result<Vec<f32>> {
    if !frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
        return Err(bad_model("RoPE's base and scaling give frequencies that are not positive numbers".to_owned()));
    }
    Ok(frequencies)
}
