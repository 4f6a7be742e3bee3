//! What one layer's RoPE computes: its base, its scaling, and the frequencies that follow from them.
//! Frequencies are computed in f32, as transformers computes them.

use std::f32::consts::TAU;

use fthost_backend::RopeStyle;

/// The RoPE of one layer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    /// The base of the frequencies.
    pub theta: f32,
    /// The number of values at the front of each head that rotate.
    pub rotary_dim: usize,
    pub style: RopeStyle,
    pub scaling: RopeScaling,
    pub query_scale: Option<QueryScaleSpec>,
}

/// A factor of 1 + beta · ln(1 + ⌊position / period⌋) on the queries, which Llama 4 introduced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QueryScaleSpec {
    pub beta: f32,
    pub period: u32,
}

/// How RoPE slows down to reach past the context that the model was first trained on, which is its `original_len`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RopeScaling {
    None,
    /// Every pair slows down by `factor`.
    Linear {
        factor: f32,
    },
    Llama3(Llama3Scaling),
    Yarn(Yarn),
    LongRope(LongRope),
    /// Only the first `rotating_pairs` rotate, slowed down by `factor`. The others have a frequency of zero.
    Proportional {
        rotating_pairs: usize,
        factor: f32,
    },
}

/// Pairs that rotate more than `high_freq_factor` times within the original context keep their frequency. Those that
/// rotate less than `low_freq_factor` times slow down by `factor`, and those in between are blended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Llama3Scaling {
    pub factor: f32,
    pub original_len: f32,
    pub low_freq_factor: f32,
    pub high_freq_factor: f32,
}

/// YaRN is like [`Llama3Scaling`] with the bounds `beta_fast` and `beta_slow`, but it blends by a pair's index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub factor: f64,
    pub original_len: usize,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the blended range is widened to whole indices.
    pub truncate: bool,
    pub attention_factor: f64,
}

/// Each pair slows down by a factor of its own. A sequence longer than `original_len` takes the long factors at all of
/// its positions, and any other takes the short ones.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LongRope {
    pub short_factors: Vec<f32>,
    pub long_factors: Vec<f32>,
    pub original_len: usize,
    pub attention_factor: f64,
}

impl RopeSpec {
    pub fn unscaled(theta: f32, rotary_dim: usize, style: RopeStyle) -> Self {
        Self { theta, rotary_dim, style, scaling: RopeScaling::None, query_scale: None }
    }

    /// The angle per position of each pair before any scaling: frequency[i] = theta^(-2i / rotary_dim).
    pub fn unscaled_frequencies(&self) -> Vec<f32> {
        let dim = self.rotary_dim;
        (0..dim / 2).map(|pair| 1.0 / self.theta.powf((2 * pair) as f32 / dim as f32)).collect()
    }

    /// The angle per position of each pair. With longrope, these are the frequencies of short sequences.
    pub fn frequencies(&self) -> Vec<f32> {
        let scale = |(pair, frequency): (usize, f32)| match &self.scaling {
            RopeScaling::None => frequency,
            RopeScaling::Linear { factor } => frequency / factor,
            RopeScaling::Llama3(llama3) => blend(frequency, llama3.factor, llama3.kept_share(frequency)),
            RopeScaling::Yarn(yarn) => blend(frequency, yarn.factor as f32, yarn.kept_share(pair, self)),
            RopeScaling::LongRope(longrope) => frequency / longrope.short_factors[pair],
            RopeScaling::Proportional { rotating_pairs, factor } if pair < *rotating_pairs => frequency / factor,
            RopeScaling::Proportional { .. } => 0.0,
        };
        self.unscaled_frequencies().into_iter().enumerate().map(scale).collect()
    }

    /// The frequencies of the sequences that are longer than [`Self::longest_short_sequence`]. Only longrope has any.
    pub fn long_frequencies(&self) -> Vec<f32> {
        let RopeScaling::LongRope(longrope) = &self.scaling else { return Vec::new() };
        let unscaled = self.unscaled_frequencies();
        unscaled.iter().zip(&longrope.long_factors).map(|(frequency, factor)| frequency / factor).collect()
    }

    /// The length past which a sequence takes other frequencies, if there is one.
    pub fn longest_short_sequence(&self) -> Option<usize> {
        if let RopeScaling::LongRope(longrope) = &self.scaling { Some(longrope.original_len) } else { None }
    }

    /// The factor on the values that rotate, in both the queries and the keys.
    pub fn attention_factor(&self) -> f32 {
        match &self.scaling {
            RopeScaling::Yarn(yarn) => yarn.attention_factor as f32,
            RopeScaling::LongRope(longrope) => longrope.attention_factor as f32,
            RopeScaling::None
            | RopeScaling::Linear { .. }
            | RopeScaling::Llama3(_)
            | RopeScaling::Proportional { .. } => 1.0,
        }
    }
}

/// Mixes `kept_share` of a frequency as it is with the rest slowed down by `factor`.
fn blend(frequency: f32, factor: f32, kept_share: f32) -> f32 {
    (1.0 - kept_share) * frequency / factor + kept_share * frequency
}

impl Llama3Scaling {
    fn kept_share(&self, frequency: f32) -> f32 {
        let rotations = self.original_len / (TAU / frequency);
        ((rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0)
    }
}

impl Yarn {
    /// YaRN with every option at transformers' default.
    pub fn new(factor: f64, original_len: usize) -> Self {
        let attention_factor = Self::attention_factor_for(factor, 1.0);
        Self { factor, original_len, beta_fast: 32.0, beta_slow: 1.0, truncate: true, attention_factor }
    }

    /// The attention factor that YaRN's paper recommends is this with an `mscale` of 1.
    pub fn attention_factor_for(factor: f64, mscale: f64) -> f64 {
        if factor <= 1.0 { 1.0 } else { 0.1 * mscale * factor.ln() + 1.0 }
    }

    fn kept_share(&self, pair: usize, rope: &RopeSpec) -> f32 {
        let dim = rope.rotary_dim as f64;
        // This is the fractional index of the pair that rotates so often within the original context.
        let index_of = |rotations: f64| {
            let positions_per_radian = self.original_len as f64 / (rotations * std::f64::consts::TAU);
            dim * positions_per_radian.ln() / (2.0 * f64::from(rope.theta).ln())
        };
        let mut last_kept = index_of(self.beta_fast);
        let mut first_slowed = index_of(self.beta_slow);
        if self.truncate {
            last_kept = last_kept.floor();
            first_slowed = first_slowed.ceil();
        }
        last_kept = last_kept.max(0.0);
        first_slowed = first_slowed.min(dim - 1.0);
        if last_kept == first_slowed {
            first_slowed += 0.001;
        }
        let slowed_share = (pair as f32 - last_kept as f32) / (first_slowed - last_kept) as f32;
        1.0 - slowed_share.clamp(0.0, 1.0)
    }
}
