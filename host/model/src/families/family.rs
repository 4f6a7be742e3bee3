//! What a family tells the registry, and the limits that all families keep to.

use fthost_types::Result;

use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::spec::ModelSpec;

pub(super) const MAX_LAYERS: usize = 512;
/// The largest vocabulary, and the widest MLP.
pub(super) const MAX_WIDTH: usize = 1 << 22;
/// The most tokens that a mixer's convolution covers.
pub(super) const MAX_CONV_KERNEL: usize = 16;

/// The names that transformers has for SiLU.
pub(super) const SILU: &[&str] = &["silu", "swish"];

pub(super) struct Family {
    /// The family's `model_type` in `config.json`.
    pub model_type: &'static str,
    /// Other values of `model_type` that mean this family.
    pub aliases: &'static [&'static str],
    /// The values that `hidden_act` may have, if `config.json` has that key.
    pub hidden_acts: &'static [&'static str],
    /// The key that holds the model's context length, if the family has one.
    pub context_key: Option<&'static str>,
    /// Reads the architecture from `config.json`.
    pub read: fn(&JsonSettings) -> Result<ModelSpec>,
}

/// Refuses query heads that do not divide evenly among the key-value heads, and a head that RoPE cannot split,
/// for which it needs a multiple of `step` values.
pub(super) fn check_heads(heads: usize, key_value_heads: usize, head_dim: usize, step: usize) -> Result<()> {
    if !heads.is_multiple_of(key_value_heads) || !head_dim.is_multiple_of(step) {
        return Err(bad_model(format!(
            "found {heads} heads of size {head_dim} over {key_value_heads} key-value heads; \
             expected whole groups, and a size that {step} divides"
        )));
    }
    Ok(())
}
