//! Reads `layer_types`, the key that gives each layer full attention or the family's other kind of mixer.

use fthost_types::Result;

use crate::error::bad_model;
use crate::json_settings::JsonSettings;

const FULL: &str = "full_attention";

/// Reads whether each layer has full attention, if the config has the key. `other` names the family's other type.
pub(super) fn read_are_full(config: &JsonSettings, layer_count: usize, other: &str) -> Result<Option<Vec<bool>>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    if types.len() != layer_count {
        return Err(bad_model(format!("layer_types: found {} entries for {layer_count} layers", types.len())));
    }
    if let Some(unknown) = types.iter().find(|name| ![FULL, other].contains(&name.as_str())) {
        config.note_unsupported(format!("layer_types: {unknown:?} is not supported; {FULL} and {other} are"));
    }
    Ok(Some(types.iter().map(|name| name != other).collect()))
}
