//! Mixers: the part of a layer through which tokens see earlier tokens.
//!
//! A new kind of mixer implements the traits of `interface.rs` in a file of its own, and gets a case in [`MixerSpec`].

mod attention;
mod attention_spec;
mod cache_batch;
mod gated_delta;
mod input_projection;
mod interface;
mod kv_cache;
mod mamba2;
mod output_gate;
mod qk_norms;
mod recurrent_state;
mod short_conv;
mod value_norm;

pub(crate) use attention_spec::{AttentionNames, AttentionSpec, QkNormSpec};
pub(crate) use cache_batch::{CacheBatch, SlotMappings};
pub use cache_batch::{CacheSize, DecodeRow, PrefillRow};
pub(crate) use gated_delta::GatedDeltaSpec;
pub(crate) use interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
pub(crate) use mamba2::Mamba2Spec;
pub(crate) use short_conv::ShortConvSpec;
pub(crate) use value_norm::ValueNormSpec;

use crate::loader::Loader;

/// The kind of a layer's mixer, with its settings. The kind also decides which cache the layer has for sampling.
#[derive(Clone, Debug)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    Mamba2(Mamba2Spec),
    GatedDelta(GatedDeltaSpec),
    ShortConv(ShortConvSpec),
}

impl MixerSpec {
    pub fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<Box<dyn Mixer>> {
        Ok(match self {
            Self::Attention(spec) => Box::new(spec.load(loader, setup)?),
            Self::Mamba2(spec) => Box::new(spec.load(loader, setup)?),
            Self::GatedDelta(spec) => spec.load(loader, setup)?,
            Self::ShortConv(spec) => spec.load(loader, setup)?,
        })
    }
}
