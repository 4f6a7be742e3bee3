//! Mixers: the part of a layer through which tokens see earlier tokens.
//!
//! A new kind of mixer implements the traits of `interface.rs` in a file of its own, and gets a case in [`MixerSpec`].

mod attention;
mod cache_batch;
mod interface;
mod kv_cache;
mod mamba2;
mod recurrent_state;

pub(crate) use attention::{AttentionNames, AttentionSpec, QkNormSpec};
pub(crate) use cache_batch::{CacheBatch, SlotMappings};
pub use cache_batch::{CacheSize, DecodeRow, PrefillRow};
pub(crate) use interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
pub(crate) use mamba2::Mamba2Spec;

use crate::loader::Loader;

/// The kind of a layer's mixer, with its settings. The kind also decides which cache the layer has for sampling.
#[derive(Clone, Debug)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    Mamba2(Mamba2Spec),
}

impl MixerSpec {
    pub fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<Box<dyn Mixer>> {
        Ok(match self {
            Self::Attention(spec) => Box::new(spec.load(loader, setup)?),
            Self::Mamba2(spec) => Box::new(spec.load(loader, setup)?),
        })
    }
}
