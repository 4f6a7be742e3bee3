//! Reads RoPE's base and scaling from `config.json`, as transformers does.
//!
//! A key that only one kind of scaling depends on is read only for that kind, since checkpoints compare the keys read.

use fthost_backend::RopeStyle;
use fthost_types::Result;
use serde_json::{Map, Value};

use crate::blocks::{Llama3Scaling, LongRope, RopeScaling, RopeSpec, Yarn};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::spec::ModelSpec;

/// RoPE's base in most families, when the config names none.
pub(super) const DEFAULT_THETA: f32 = 10_000.0;

pub(super) const MAX_POSITIONS: &str = "max_position_embeddings";
pub(super) const ORIGINAL_MAX_POSITIONS: &str = "original_max_position_embeddings";
pub(super) const PARTIAL_FACTOR: &str = "partial_rotary_factor";

/// RoPE's settings. They are in an object that transformers 5 renamed from `rope_scaling` to `rope_parameters`, and
/// some of them may stand beside it instead.
pub(super) struct RopeSettings<'a> {
    config: &'a JsonSettings,
    pub parameters: JsonSettings,
}

/// Reads the RoPE of a family that always rotates whole heads, and that takes any kind of scaling.
pub(super) fn read(config: &JsonSettings, head_dim: usize, default_theta: f32) -> Result<RopeSpec> {
    RopeSettings::read(config)?.whole_head_spec(head_dim, default_theta)
}

/// The most tokens in a sequence that the model was made for, given its `max_position_embeddings`.
/// Linear scaling leaves that key at the unscaled length, and so may YaRN.
pub(super) fn context_len(architecture: &ModelSpec, max_positions: f64) -> usize {
    let first_rope = architecture.layers.iter().find_map(|layer| layer.rope.as_ref());
    let positions = match first_rope.map(|rope| &rope.scaling) {
        Some(RopeScaling::Linear { factor }) => max_positions * f64::from(*factor),
        Some(RopeScaling::Yarn(yarn)) => max_positions.max(yarn.original_len as f64 * yarn.factor),
        _ => max_positions,
    };
    positions.round() as usize
}

/// Refuses a RoPE that would give infinities or NaNs, or would not tell positions apart.
pub(super) fn checked(spec: RopeSpec) -> Result<RopeSpec> {
    let is_positive = |value: &f32| value.is_finite() && *value > 0.0;
    let mut frequencies = spec.frequencies();
    if let RopeScaling::Proportional { rotating_pairs, .. } = spec.scaling {
        frequencies.truncate(rotating_pairs);
    }
    if !frequencies.iter().chain(&spec.long_frequencies()).all(is_positive) {
        return Err(bad_model("RoPE's base and scaling give frequencies that are not positive numbers".to_owned()));
    }
    let attention_factor = spec.attention_factor();
    if !is_positive(&attention_factor) {
        return Err(bad_model(format!("RoPE's attention_factor is {attention_factor}; expected a positive number")));
    }
    Ok(spec)
}

/// Reads a count of positions. LLaMA-Factory saves such counts with a decimal point.
pub(super) fn read_len(settings: &JsonSettings, key: &str) -> Result<Option<usize>> {
    let Some(len) = settings.get::<f64>(key)? else { return Ok(None) };
    if len.fract() != 0.0 || !(1.0..=f64::from(u32::MAX)).contains(&len) {
        return Err(bad_model(format!("{key}: found {len}; expected a whole number from 1 to {}", u32::MAX)));
    }
    Ok(Some(len as usize))
}

/// Returns how many values of each head rotate, given the `share` that `partial_rotary_factor` names.
pub(super) fn rotary_dim(head_dim: usize, share: f64) -> Result<usize> {
    let rotary_dim = (head_dim as f64 * share) as usize;
    if !(2..=head_dim).contains(&rotary_dim) || !rotary_dim.is_multiple_of(2) {
        return Err(bad_model(format!(
            "{PARTIAL_FACTOR}: {share} rotates {rotary_dim} of a head's {head_dim} values; expected an even \
             number from 2 to {head_dim}"
        )));
    }
    Ok(rotary_dim)
}

impl<'a> RopeSettings<'a> {
    pub fn read(config: &'a JsonSettings) -> Result<Self> {
        let old_spelling = config.get::<Map<String, Value>>("rope_scaling")?.filter(|object| !object.is_empty());
        let parameters = old_spelling.or(config.get("rope_parameters")?).unwrap_or_default();
        Ok(Self::new(config, parameters))
    }

    /// Takes `parameters` that the caller has found in `config`, such as those of one type of layer.
    pub fn new(config: &'a JsonSettings, parameters: Map<String, Value>) -> Self {
        Self { config, parameters: JsonSettings::new(parameters) }
    }

    pub fn scaling_type(&self) -> Result<String> {
        if let Some((layer_type, _)) = self.parameters.values.iter().find(|(_, value)| value.is_object()) {
            let found = format!("rope_parameters for one type of layer, {layer_type:?}, are not supported");
            self.config.note_unsupported(found);
        }
        let named = self.parameters.get("rope_type")?.or(self.parameters.get("type")?);
        Ok(named.unwrap_or_else(|| "default".to_owned()))
    }

    pub fn theta(&self, default: f32) -> Result<f32> {
        Ok(self.parameters.get("rope_theta")?.or(self.config.get("rope_theta")?).unwrap_or(default))
    }

    /// Reads the RoPE of a family whose code in transformers cannot rotate only a part of each head.
    pub fn whole_head_spec(&self, head_dim: usize, default_theta: f32) -> Result<RopeSpec> {
        let rotated_share = self.parameters.get::<f32>(PARTIAL_FACTOR)?.or(self.config.get(PARTIAL_FACTOR)?);
        if rotated_share.is_some_and(|share| share != 1.0) {
            self.config.note_unsupported(format!("{PARTIAL_FACTOR} is not supported for this model_type"));
        }
        let unscaled = RopeSpec::unscaled(self.theta(default_theta)?, head_dim, RopeStyle::RotateHalf);
        checked(RopeSpec { scaling: self.scaling(head_dim)?, ..unscaled })
    }

    /// Reads proportional RoPE, which has the frequencies of a whole head, and rotates only by the highest of them.
    pub fn proportional_spec(&self, head_dim: usize, theta: f32) -> Result<RopeSpec> {
        let share = self.config.get::<f64>(PARTIAL_FACTOR)?.or(self.parameters.get(PARTIAL_FACTOR)?).unwrap_or(1.0);
        if !(0.0..=1.0).contains(&share) {
            return Err(bad_model(format!("{PARTIAL_FACTOR}: found {share}; expected 0 to 1")));
        }
        let scaling = RopeScaling::Proportional {
            rotating_pairs: (share * head_dim as f64 / 2.0) as usize,
            factor: self.parameters.get("factor")?.unwrap_or(1.0),
        };
        checked(RopeSpec { scaling, ..RopeSpec::unscaled(theta, head_dim, RopeStyle::RotateHalf) })
    }

    /// Reads how many values of each head rotate, in a family that follows `partial_rotary_factor`.
    pub fn partial_rotary_dim(&self, head_dim: usize) -> Result<usize> {
        let share = match (self.parameters.get::<f64>(PARTIAL_FACTOR)?, self.config.get::<f64>(PARTIAL_FACTOR)?) {
            // Which of the two transformers takes depends on the scaling.
            (Some(inner), Some(outer)) if inner != outer => {
                let found = format!("{PARTIAL_FACTOR}: found {outer}, and {inner} among RoPE's parameters");
                return Err(bad_model(format!("{found}; remove one of them")));
            }
            (inner, outer) => inner.or(outer).unwrap_or(1.0),
        };
        rotary_dim(head_dim, share)
    }

    pub fn scaling(&self, rotary_dim: usize) -> Result<RopeScaling> {
        let parameters = &self.parameters;
        Ok(match self.scaling_type()?.as_str() {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: parameters.require("factor")? },
            "llama3" => RopeScaling::Llama3(Llama3Scaling {
                factor: parameters.require("factor")?,
                original_len: parameters.require(ORIGINAL_MAX_POSITIONS)?,
                low_freq_factor: parameters.require("low_freq_factor")?,
                high_freq_factor: parameters.require("high_freq_factor")?,
            }),
            "yarn" => RopeScaling::Yarn(self.yarn()?),
            "longrope" => RopeScaling::LongRope(self.longrope(rotary_dim, self.original_len()?)?),
            other => {
                let supported = "linear, llama3, yarn and longrope are";
                self.config.note_unsupported(format!("RoPE scaling {other:?} is not supported; {supported}"));
                RopeScaling::None
            }
        })
    }

    fn max_positions(&self) -> Result<usize> {
        read_len(self.config, MAX_POSITIONS)?.ok_or_else(|| bad_model(format!("{MAX_POSITIONS} is missing")))
    }

    /// Reads the context that the model had before YaRN or longrope. A key beside the parameters overrides theirs.
    pub fn original_len(&self) -> Result<usize> {
        match read_len(self.config, ORIGINAL_MAX_POSITIONS)?.or(read_len(&self.parameters, ORIGINAL_MAX_POSITIONS)?) {
            Some(len) => Ok(len),
            None => self.max_positions(),
        }
    }

    /// Reads how many times longer the context is than `original_len`. A null or absent factor follows from the two.
    fn factor(&self, original_len: usize) -> Result<f64> {
        match self.parameters.get::<f64>("factor")? {
            Some(factor) if factor > 0.0 => Ok(factor),
            Some(factor) => Err(bad_model(format!("RoPE's factor is {factor}; expected a positive number"))),
            None => Ok(self.max_positions()? as f64 / original_len as f64),
        }
    }

    fn yarn(&self) -> Result<Yarn> {
        let parameters = &self.parameters;
        // transformers tests these options for truth, so zero counts as absent.
        let option = |key: &str| match parameters.get::<f64>(key)? {
            Some(value) if value < 0.0 => Err(bad_model(format!("{key}: found {value}; expected a positive number"))),
            value => Ok(value.filter(|value| *value != 0.0)),
        };
        let original_len = self.original_len()?;
        let defaults = Yarn::new(self.factor(original_len)?, original_len);
        let with_mscale = |mscale| Yarn::attention_factor_for(defaults.factor, mscale);
        let derived_attention_factor = match (option("mscale")?, option("mscale_all_dim")?) {
            (Some(mscale), Some(mscale_all_dim)) => with_mscale(mscale) / with_mscale(mscale_all_dim),
            _ => defaults.attention_factor,
        };
        Ok(Yarn {
            beta_fast: option("beta_fast")?.unwrap_or(defaults.beta_fast),
            beta_slow: option("beta_slow")?.unwrap_or(defaults.beta_slow),
            // For this key, null differs from absent: it means false.
            truncate: parameters.flag("truncate", !parameters.values.contains_key("truncate"))?,
            attention_factor: parameters.get("attention_factor")?.unwrap_or(derived_attention_factor),
            ..defaults
        })
    }

    pub fn longrope(&self, rotary_dim: usize, original_len: usize) -> Result<LongRope> {
        let read_factors = |key: &str| {
            let factors: Vec<f32> = self.parameters.require(key)?;
            let pairs = rotary_dim / 2;
            if factors.len() != pairs {
                return Err(bad_model(format!("{key}: found {} entries for {pairs} rotating pairs", factors.len())));
            }
            Ok(factors)
        };
        let short_factors = read_factors("short_factor")?;
        let long_factors = read_factors("long_factor")?;
        let attention_factor = match self.parameters.get("attention_factor")? {
            Some(attention_factor) => attention_factor,
            None => (1.0 + self.factor(original_len)?.max(1.0).ln() / (original_len as f64).ln()).sqrt(),
        };
        Ok(LongRope { short_factors, long_factors, original_len, attention_factor })
    }
}
