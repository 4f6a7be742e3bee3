//! Extends a model's context at the request of a run's config, as LLaMA-Factory's key `rope_scaling` does.
//! The extension takes the place of any scaling that `config.json` has.

use std::fmt;
use std::num::NonZeroU32;

use fthost_types::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::rope::{MAX_POSITIONS, ORIGINAL_MAX_POSITIONS, PARTIAL_FACTOR, RopeSettings, checked};
use crate::blocks::{Llama3Scaling, RopeScaling, RopeSpec, Yarn};
use crate::json_settings::JsonSettings;
use crate::spec::ModelSpec;
use crate::wrappers::TEXT_CONFIG;

const LOW_FREQ_FACTOR: f32 = 1.0;
const HIGH_FREQ_FACTOR: f32 = 4.0;

/// The parameters in `config.json` that belong to a scaling, and so go when another replaces it.
const SCALING_KEYS: &str = "rope_type type factor original_max_position_embeddings low_freq_factor high_freq_factor
    attention_factor mscale mscale_all_dim beta_fast beta_slow truncate short_factor long_factor";

/// The kinds of RoPE scaling that can extend a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RopeMethod {
    Linear,
    Llama3,
    Yarn,
}

/// A scaling that makes the context `factor` times the model's original one. Saved adapters record it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RopeExtension {
    pub method: RopeMethod,
    pub factor: NonZeroU32,
}

/// What `config.json` says about extending a model whose RoPE can be scaled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExtensionBasis {
    /// The context that the model had before any scaling, if the config says.
    original_len: Option<usize>,
    /// Whether transformers could load the family with a scaling in place of its own.
    is_replaceable: bool,
}

impl RopeMethod {
    fn name(self) -> &'static str {
        match self {
            Self::Linear => "linear",
            Self::Llama3 => "llama3",
            Self::Yarn => "yarn",
        }
    }
}

impl RopeExtension {
    /// The factor of a job that has no length to reach, such as a chat.
    const DEFAULT_FACTOR: NonZeroU32 = NonZeroU32::new(2).unwrap();

    /// Finds the least whole factor that takes `original_len` to `target_len`. A context that is long enough has none.
    pub fn reaching(method: RopeMethod, original_len: usize, target_len: Option<usize>) -> Option<Self> {
        let Some(target_len) = target_len else { return Some(Self { method, factor: Self::DEFAULT_FACTOR }) };
        let factor = u32::try_from(target_len.div_ceil(original_len)).ok().filter(|factor| *factor > 1)?;
        Some(Self { method, factor: NonZeroU32::new(factor)? })
    }

    fn extended_len(self, original_len: usize) -> usize {
        original_len.saturating_mul(self.factor.get() as usize)
    }

    fn scaling(self, original_len: usize) -> RopeScaling {
        let factor = self.factor.get();
        match self.method {
            RopeMethod::Linear => RopeScaling::Linear { factor: factor as f32 },
            RopeMethod::Yarn => RopeScaling::Yarn(Yarn::new(factor.into(), original_len)),
            RopeMethod::Llama3 => RopeScaling::Llama3(Llama3Scaling {
                factor: factor as f32,
                original_len: original_len as f32,
                low_freq_factor: LOW_FREQ_FACTOR,
                high_freq_factor: HIGH_FREQ_FACTOR,
            }),
        }
    }

    /// Writes this scaling among RoPE's `parameters` of `config.json`.
    fn write_parameters(self, parameters: &mut Map<String, Value>, original_len: usize) {
        for key in SCALING_KEYS.split_whitespace() {
            parameters.remove(key);
        }
        let mut insert = |key: &str, value: Value| parameters.insert(key.to_owned(), value);
        insert("rope_type", self.method.name().into());
        insert("factor", f64::from(self.factor.get()).into());
        if self.method != RopeMethod::Linear {
            insert(ORIGINAL_MAX_POSITIONS, original_len.into());
        }
        if self.method == RopeMethod::Llama3 {
            insert("low_freq_factor", LOW_FREQ_FACTOR.into());
            insert("high_freq_factor", HIGH_FREQ_FACTOR.into());
        }
    }
}

impl fmt::Display for RopeExtension {
    /// Checkpoints store this text, and compare it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with factor {}", self.method.name(), self.factor)
    }
}

/// Finds a length. This does not count as reading a key, since without an extension such lengths change nothing.
fn peek(settings: &JsonSettings, key: &str) -> Option<usize> {
    Some(settings.values.get(key)?.as_f64()? as usize)
}

impl ExtensionBasis {
    /// Describes a family whose layers differ in their RoPE, so that no one scaling can take its place.
    pub(super) fn fixed(config: &JsonSettings) -> Self {
        Self { original_len: peek(config, MAX_POSITIONS).filter(|len| *len > 0), is_replaceable: false }
    }

    /// `rope` is the RoPE that `config` describes.
    pub(super) fn read(config: &JsonSettings, rope: &RopeSpec, is_replaceable: bool) -> Result<Self> {
        let original_len = match &rope.scaling {
            RopeScaling::Yarn(yarn) => Some(yarn.original_len),
            RopeScaling::LongRope(longrope) => Some(longrope.original_len),
            _ => peek(&RopeSettings::read(config)?.parameters, ORIGINAL_MAX_POSITIONS).or(peek(config, MAX_POSITIONS)),
        };
        Ok(Self { original_len: original_len.filter(|len| *len > 0), is_replaceable })
    }
}

impl ModelSpec {
    /// The context that an extension multiplies. It is `None` for a family that has no RoPE scaling.
    pub fn original_context_len(&self) -> Result<Option<usize>> {
        let Some(basis) = self.extension_basis else { return Ok(None) };
        let message = format!("rope_scaling needs the model's context; add {MAX_POSITIONS} to its config.json");
        basis.original_len.map(Some).ok_or_else(|| Error::unsupported(message))
    }

    /// Whether any layer's RoPE is scaled.
    pub fn has_rope_scaling(&self) -> bool {
        self.layers.iter().filter_map(|layer| layer.rope.as_ref()).any(|rope| rope.scaling != RopeScaling::None)
    }

    /// Gives every layer with RoPE this scaling, and returns the new context.
    pub fn extend_rope(&mut self, extension: RopeExtension) -> Result<usize> {
        let is_replaceable = self.extension_basis.is_some_and(|basis| basis.is_replaceable);
        let Some(original_len) = self.original_context_len()?.filter(|_| is_replaceable) else {
            return Err(Error::unsupported(format!(
                "rope_scaling is not supported for {}, which takes only the scaling in its config.json; remove the key",
                self.model_type
            )));
        };
        for rope in self.layers.iter_mut().filter_map(|layer| layer.rope.as_mut()) {
            *rope = checked(RopeSpec { scaling: extension.scaling(original_len), ..*rope })?;
        }
        let context_len = extension.extended_len(original_len);
        self.context_len = Some(context_len);
        self.rope_extension = Some(extension);
        Ok(context_len)
    }

    /// Makes the model's `config.json` describe the extension, if there is one. It keeps the file's own spelling.
    pub fn write_rope_extension(&self, config: &mut Map<String, Value>) {
        let original_len = self.extension_basis.and_then(|basis| basis.original_len);
        let (Some(extension), Some(original_len)) = (self.rope_extension, original_len) else { return };
        if let Some(Value::Object(text_config)) = config.get_mut(TEXT_CONFIG).filter(|_| self.is_multimodal()) {
            return self.write_rope_extension(text_config);
        }
        let parameters_at = |key: &str| config.get(key).and_then(Value::as_object).filter(|found| !found.is_empty());
        let is_new_spelling = parameters_at("rope_scaling").is_none() && parameters_at("rope_parameters").is_some();
        let key = if is_new_spelling { "rope_parameters" } else { "rope_scaling" };
        let mut parameters = parameters_at(key).cloned().unwrap_or_default();
        extension.write_parameters(&mut parameters, original_len);
        // Once RoPE is scaled, transformers takes the share that stands beside the parameters, or else its default.
        if let Some(share) = parameters.get(PARTIAL_FACTOR) {
            config.insert(PARTIAL_FACTOR.to_owned(), share.clone());
        }
        config.insert(key.to_owned(), parameters.into());
        // This key would override the one among the parameters.
        config.remove(ORIGINAL_MAX_POSITIONS);
        // With linear scaling, readers multiply the context by the factor themselves.
        let is_linear = extension.method == RopeMethod::Linear;
        let max_positions = if is_linear { original_len } else { extension.extended_len(original_len) };
        config.insert(MAX_POSITIONS.to_owned(), max_positions.into());
    }
}
