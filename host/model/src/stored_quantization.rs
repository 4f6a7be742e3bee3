//! Checkpoints whose weights are stored quantized.

use fthost_types::Result;
use serde_json::Value;

use crate::json_settings::JsonSettings;

/// Reads `quantization_config`.
pub(crate) fn read(config: &JsonSettings) -> Result<()> {
    config.expect::<Value>("quantization_config", &[])
}
