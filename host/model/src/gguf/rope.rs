//! Describes a model's RoPE in llama.cpp's terms, or refuses one that llama.cpp cannot compute.

use fthost_types::{Error, Result};

use super::{Architecture, GgufValue};
use crate::blocks::{LongRope, RopeScaling, RopeSpec, Yarn};

/// The parts of a GGUF file that describe RoPE.
#[derive(Default)]
pub(super) struct GgufRope {
    /// The keys lack the architecture's prefix.
    pub metadata: Vec<(&'static str, GgufValue)>,
    /// Named tensors, each of which holds what llama.cpp divides the unscaled frequencies by.
    pub factors: Vec<(&'static str, Vec<f32>)>,
    /// A notice of what llama.cpp will compute differently.
    pub caveat: Option<String>,
}

impl GgufRope {
    pub fn new(rope: &RopeSpec, architecture: Architecture) -> Result<Self> {
        let mut described = Self::default();
        described.add("rope.dimension_count", GgufValue::U32(rope.rotary_dim as u32));
        described.add("rope.freq_base", GgufValue::Float(rope.theta));
        let unsupported = |scaling: &str| {
            let found = format!("export_gguf: llama.cpp's {} architecture has no {scaling}", architecture.name());
            Error::unsupported(format!("{found}; export safetensors instead"))
        };
        let takes_any_frequencies = matches!(architecture, Architecture::Llama | Architecture::Mistral3);

        // This is the part of the attention factor that llama.cpp works out by itself.
        let mut implied_attention_factor = 1.0;
        let mut original_len = None;
        match &rope.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear { factor } => described.add_scaling("linear", *factor),
            RopeScaling::Yarn(yarn) if has_default_frequencies(rope, yarn) => {
                described.add_scaling("yarn", yarn.factor as f32);
                implied_attention_factor = Yarn::attention_factor_for(yarn.factor, 1.0) as f32;
                original_len = Some(yarn.original_len as u32);
            }
            RopeScaling::Yarn(_) | RopeScaling::Llama3(_) if takes_any_frequencies => described.add_frequencies(rope),
            RopeScaling::Yarn(_) => {
                return Err(unsupported("YaRN with this factor, beta_fast, beta_slow and truncate"));
            }
            RopeScaling::Llama3(_) => return Err(unsupported("RoPE scaling llama3")),
            RopeScaling::LongRope(longrope) if architecture == Architecture::Phi3 => {
                described.add_longrope(longrope);
                original_len = Some(longrope.original_len as u32);
            }
            RopeScaling::LongRope(_) => return Err(unsupported("RoPE scaling longrope")),
            RopeScaling::Proportional { .. } => return Err(unsupported("proportional RoPE")),
        }

        if rope.attention_factor() != implied_attention_factor {
            let remaining_factor = rope.attention_factor() / implied_attention_factor;
            described.add("rope.scaling.attn_factor", GgufValue::Float(remaining_factor));
        }
        if let Some(scale) = rope.query_scale {
            // llama.cpp takes the original context as the scale's period, and so does `config.json`.
            described.add("attention.temperature_scale", GgufValue::Float(scale.beta));
            original_len = Some(scale.period);
        }
        if let Some(len) = original_len {
            described.add("rope.scaling.original_context_length", GgufValue::U32(len));
        }
        Ok(described)
    }

    fn add(&mut self, key: &'static str, value: GgufValue) {
        self.metadata.push((key, value));
    }

    fn add_scaling(&mut self, name: &str, factor: f32) {
        self.add("rope.scaling.type", GgufValue::String(name.to_owned()));
        self.add("rope.scaling.factor", GgufValue::Float(factor));
    }

    fn add_frequencies(&mut self, rope: &RopeSpec) {
        let unscaled = rope.unscaled_frequencies();
        let factors = unscaled.iter().zip(rope.frequencies()).map(|(unscaled, scaled)| unscaled / scaled);
        self.factors.push(("rope_freqs.weight", factors.collect()));
    }

    fn add_longrope(&mut self, longrope: &LongRope) {
        self.factors.push(("rope_factors_long.weight", longrope.long_factors.clone()));
        self.factors.push(("rope_factors_short.weight", longrope.short_factors.clone()));
        let len = longrope.original_len;
        self.caveat = Some(format!(
            "llama.cpp picks longrope's factors by the size of its context, and not by a sequence's length, so give \
             it `--ctx-size {len}` for sequences of up to {len} tokens"
        ));
    }
}

/// Whether this YaRN has the frequencies of llama.cpp's own, which reads none of the options from a file.
fn has_default_frequencies(rope: &RopeSpec, yarn: &Yarn) -> bool {
    let with_defaults = RopeSpec { scaling: RopeScaling::Yarn(Yarn::new(yarn.factor, yarn.original_len)), ..*rope };
    // llama.cpp also differs for a factor below 1, and for a context in which no pair completes a rotation.
    let is_ordinary = yarn.factor >= 1.0 && yarn.original_len as f64 > std::f64::consts::TAU;
    is_ordinary && rope.frequencies() == with_defaults.frequencies()
}
