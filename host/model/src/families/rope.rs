//! Reads RoPE's base and scaling from `config.json`, and computes its frequencies in f32, as transformers does.

use std::f32::consts::TAU;

use fthost_types::Result;

use crate::error::bad_model;
use crate::json_settings::JsonSettings;

/// RoPE's base in most families, when the config names none.
pub(crate) const DEFAULT_THETA: f32 = 10_000.0;

/// The angle per position of each pair among `dim` values: frequency[i] = theta^(-2i / dim).
pub(crate) fn unscaled_frequencies(theta: f32, dim: usize) -> Vec<f32> {
    (0..dim / 2).map(|i| 1.0 / theta.powf((2 * i) as f32 / dim as f32)).collect()
}

/// Reads the object that holds RoPE's settings. transformers 5 renamed it from `rope_scaling` to `rope_parameters`.
fn read_parameters(config: &JsonSettings) -> Result<JsonSettings> {
    Ok(JsonSettings::new(config.get("rope_scaling")?.or(config.get("rope_parameters")?).unwrap_or_default()))
}

fn read_scaling_type(parameters: &JsonSettings) -> Result<Option<String>> {
    Ok(parameters.get("rope_type")?.or(parameters.get("type")?))
}

pub(crate) fn read_theta(config: &JsonSettings, default: f32) -> Result<f32> {
    Ok(read_parameters(config)?.get("rope_theta")?.or(config.get("rope_theta")?).unwrap_or(default))
}

/// The ratio of the context length to `max_position_embeddings`, which linear scaling leaves at the unscaled length.
pub(super) fn context_factor(config: &JsonSettings) -> Result<f64> {
    let parameters = read_parameters(config)?;
    if read_scaling_type(&parameters)?.as_deref() == Some("linear") { parameters.require("factor") } else { Ok(1.0) }
}

/// Computes the frequencies of a whole head, with the base and the scaling that the config names.
pub(super) fn read_frequencies(config: &JsonSettings, head_dim: usize, default_theta: f32) -> Result<Vec<f32>> {
    let parameters = read_parameters(config)?;
    let rotated_share = parameters.get::<f32>("partial_rotary_factor")?.or(config.get("partial_rotary_factor")?);
    if rotated_share.is_some_and(|share| share != 1.0) {
        config.note_unsupported("partial_rotary_factor is not supported".to_owned());
    }

    let mut frequencies = unscaled_frequencies(read_theta(config, default_theta)?, head_dim);
    match read_scaling_type(&parameters)?.as_deref() {
        None | Some("default") => {}
        Some("linear") => {
            let factor: f32 = parameters.require("factor")?;
            for frequency in &mut frequencies {
                *frequency /= factor;
            }
        }
        Some("llama3") => scale_like_llama3(&parameters, &mut frequencies)?,
        Some(other) => {
            config.note_unsupported(format!("RoPE scaling {other:?} is not supported; linear and llama3 are"));
        }
    }
    check_frequencies(&frequencies)?;
    Ok(frequencies)
}

/// Pairs that rotate often within the original context keep their frequency, those that rotate seldom slow down by
/// `factor`, and those in between are blended.
fn scale_like_llama3(parameters: &JsonSettings, frequencies: &mut [f32]) -> Result<()> {
    let factor: f32 = parameters.require("factor")?;
    let original_context: f32 = parameters.require("original_max_position_embeddings")?;
    let low: f32 = parameters.require("low_freq_factor")?;
    let high: f32 = parameters.require("high_freq_factor")?;
    for frequency in frequencies {
        let rotations = original_context / (TAU / *frequency);
        let kept = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
        *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
    }
    Ok(())
}

pub(super) fn check_frequencies(frequencies: &[f32]) -> Result<()> {
    if !frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
        return Err(bad_model("RoPE's base and scaling give frequencies that are not positive numbers".to_owned()));
    }
    Ok(())
}
