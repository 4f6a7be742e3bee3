//! Describes a model's RoPE in llama.cpp's terms, or refuses one that llama.cpp cannot compute.

use fthost_types::Result;

use super::description::Description;
use super::header::GgufValue;
use crate::blocks::{LongRope, RopeScaling, RopeSpec, Yarn};

/// The scaling that an architecture has beside linear scaling and YaRN with its default options.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OtherScaling {
    None,
    /// A tensor gives the frequency of each pair.
    AnyFrequencies,
    LongRope,
}

impl Description<'_> {
    pub fn add_rope(&mut self, rope: &RopeSpec, other_scaling: OtherScaling) -> Result<()> {
        self.add_count("rope.dimension_count", rope.rotary_dim);
        self.add("rope.freq_base", GgufValue::Float(rope.theta));

        // This is the part of the attention factor that llama.cpp works out by itself.
        let mut implied_attention_factor = 1.0;
        let mut original_len = None;
        match &rope.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear { factor } => self.add_scaling("linear", *factor),
            RopeScaling::Yarn(yarn) if has_default_frequencies(rope, yarn) => {
                self.add_scaling("yarn", yarn.factor as f32);
                implied_attention_factor = Yarn::attention_factor_for(yarn.factor, 1.0) as f32;
                original_len = Some(yarn.original_len);
            }
            RopeScaling::LongRope(longrope) if other_scaling == OtherScaling::LongRope => {
                self.add_longrope(longrope);
                original_len = Some(longrope.original_len);
            }
            RopeScaling::LongRope(_) => return Err(self.unsupported("RoPE scaling longrope")),
            _ if other_scaling == OtherScaling::AnyFrequencies => self.add_frequencies(rope),
            RopeScaling::Yarn(_) => {
                return Err(self.unsupported("YaRN with this factor, beta_fast, beta_slow and truncate"));
            }
            RopeScaling::Llama3(_) => return Err(self.unsupported("RoPE scaling llama3")),
            RopeScaling::Proportional { .. } => return Err(self.unsupported("proportional RoPE")),
        }

        if rope.attention_factor() != implied_attention_factor {
            let remaining_factor = rope.attention_factor() / implied_attention_factor;
            self.add("rope.scaling.attn_factor", GgufValue::Float(remaining_factor));
        }
        if let Some(scale) = rope.query_scale {
            // llama.cpp takes the original context as the scale's period, and so does `config.json`.
            self.add("attention.temperature_scale", GgufValue::Float(scale.beta));
            original_len = Some(scale.period as usize);
        }
        if let Some(len) = original_len {
            self.add_count("rope.scaling.original_context_length", len);
        }
        Ok(())
    }

    fn add_scaling(&mut self, name: &str, factor: f32) {
        self.add("rope.scaling.type", GgufValue::String(name.to_owned()));
        self.add("rope.scaling.factor", GgufValue::Float(factor));
    }

    /// Adds the tensor that holds what llama.cpp divides each unscaled frequency by.
    pub fn add_frequencies(&mut self, rope: &RopeSpec) {
        // A pair that does not rotate gets this factor, which is finite and yet leaves no angle.
        const LARGEST_FACTOR: f32 = 1e30;
        let pairs = rope.unscaled_frequencies().into_iter().zip(rope.frequencies());
        let factors = pairs.map(|(unscaled, scaled)| f32::min(unscaled / scaled, LARGEST_FACTOR));
        self.add_vector("rope_freqs.weight", factors.collect());
    }

    fn add_longrope(&mut self, longrope: &LongRope) {
        self.add_vector("rope_factors_long.weight", longrope.long_factors.clone());
        self.add_vector("rope_factors_short.weight", longrope.short_factors.clone());
        let len = longrope.original_len;
        self.caveats.push(format!(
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
