//! Reads which attention layers have a sliding window, and how wide it is.

use fthost_types::Result;
use serde_json::Value;

use super::layer_types;
use crate::json_settings::JsonSettings;

/// Reads from `layer_types` whether each layer has a sliding window, if the config has that key.
pub(super) fn read_layer_types(config: &JsonSettings, layer_count: usize) -> Result<Option<Vec<bool>>> {
    let are_full = layer_types::read_are_full(config, layer_count, "sliding_attention")?;
    Ok(are_full.map(|are_full| are_full.into_iter().map(|is_full| !is_full).collect()))
}

/// Reads each layer's window. Unless `layer_types` says otherwise, the layers from `first_sliding` on have one.
pub(super) fn from_layer(
    config: &JsonSettings,
    layer_count: usize,
    first_sliding: usize,
) -> Result<Vec<Option<usize>>> {
    // For this key, null differs from absent: it switches the window off.
    let window = match config.values.get("sliding_window") {
        Some(Value::Null) => config.get("sliding_window")?,
        _ => Some(config.size("sliding_window", Some(4096), usize::MAX)?),
    };
    let sliding = match read_layer_types(config, layer_count)? {
        Some(sliding) => sliding,
        None => (0..layer_count).map(|layer| layer >= first_sliding).collect(),
    };
    Ok(sliding.into_iter().map(|slides| if slides { window } else { None }).collect())
}

/// Reads the window of a family that has none by default, and that gives it to all layers whatever `layer_types` says.
pub(super) fn in_every_layer(config: &JsonSettings, layer_count: usize) -> Result<Vec<Option<usize>>> {
    if config.get::<usize>("sliding_window")?.is_none() {
        return Ok(vec![None; layer_count]);
    }
    Ok(vec![Some(config.size("sliding_window", None, usize::MAX)?); layer_count])
}

/// Reads each layer's window as Qwen does: `use_sliding_window` gives one to the layers from `max_window_layers` on.
pub(super) fn from_max_window_layers(config: &JsonSettings, layer_count: usize) -> Result<Vec<Option<usize>>> {
    if !config.flag("use_sliding_window", false)? {
        return Ok(vec![None; layer_count]);
    }
    from_layer(config, layer_count, config.get("max_window_layers")?.unwrap_or(28))
}
