//! Dropout masks and uniform noise, which are computed from seeds and never stored.

use crate::Buf;

/// A dropout mask. It is a function of its fields, so it can be computed again instead of stored.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub rate: f32,
    pub seeds: Buf, // [tokens, 1], u32
    /// A number that tells apart the modules that share `seeds`.
    pub salt: u32,
}

impl Dropout {
    /// Hashes `parts` into a seed, which depends on all of them and on their order.
    pub fn seed(parts: &[u64]) -> u32 {
        parts.iter().fold(1, |seed, &part| {
            murmur_mix(murmur_mix(seed ^ part as u32).wrapping_add((part >> 32) as u32) ^ GOLDEN_RATIO)
        })
    }

    /// Returns what `feature` of the token with `seed` is multiplied by: zero, or `1 / (1 - rate)`.
    #[inline(always)]
    pub(crate) fn multiplier(&self, seed: u32, feature: u32) -> f32 {
        if random_bits(seed, self.salt, feature) >= self.threshold() { self.kept_scale() } else { 0.0 }
    }

    /// Returns the random number below which a value is dropped.
    #[inline(always)]
    pub(crate) fn threshold(&self) -> u32 {
        (f64::from(self.rate) * 4_294_967_296.0) as u32
    }

    #[inline(always)]
    pub(crate) fn kept_scale(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }
}

/// Noise that is uniform within ±`bound`. Like a [`Dropout`] mask, it is a function of its fields.
#[derive(Clone, Copy, Debug)]
pub struct UniformNoise {
    pub bound: f32,
    pub seeds: Buf, // [tokens, 1], u32
    /// A number that tells the noise apart from the dropout masks that share `seeds`.
    pub salt: u32,
}

impl UniformNoise {
    /// Returns what is added to `feature` of the token with `seed`.
    #[inline(always)]
    pub(crate) fn value(&self, seed: u32, feature: u32) -> f32 {
        // The top 24 bits are exact in f32, and give a number in [-1, 1).
        let top_bits = random_bits(seed, self.salt, feature) >> 8;
        (top_bits as f32 / 8_388_608.0 - 1.0) * self.bound
    }
}

const GOLDEN_RATIO: u32 = 0x9e37_79b9;

#[inline(always)]
fn random_bits(seed: u32, salt: u32, feature: u32) -> u32 {
    murmur_mix(murmur_mix(seed ^ murmur_mix(salt)).wrapping_add(feature.wrapping_mul(GOLDEN_RATIO)))
}

/// Scrambles `x` with MurmurHash3's finalizer.
#[inline(always)]
fn murmur_mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}
