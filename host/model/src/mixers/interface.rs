//! What a layer needs from its mixer, whatever its kind.

use fthost_backend::{Buf, Device, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use crate::blocks::{Pass, Residual, RmsNorm, Rope};

/// What a layer gives its mixer at loading.
pub(crate) struct MixerSetup<'a> {
    /// The layer's full name, such as `model.layers.3`.
    pub layer: &'a str,
    pub hidden_size: usize,
    /// The norm of the mixer's input. The mixer applies it, so that it can free the result early.
    pub norm: RmsNorm,
    pub rope: Option<Rope>,
}

/// A block that computes y = mix(norm(x)), in which each token sees the earlier tokens of its row.
pub(crate) trait Mixer: Send {
    /// Completes `x`, writes `y`, and leaves the activations that the backward needs on the stack.
    /// A caller that only wants the activations gives no `y`, which saves the output projection.
    fn forward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Residual,
        y: Option<Buf>,
    ) -> Result<Box<dyn MixerActivations + 'a>>;

    /// Pushes an empty cache for sampling.
    fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<Box<dyn CachedMixer + '_>>;
}

/// A mixer together with the activations of one forward.
pub(crate) trait MixerActivations {
    /// Reads the gradient for y from `dx`, and adds to the gradients of the trained weights. If `propagate`, it also
    /// adds the mixer's share to `dx`. It may overwrite the activations.
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, propagate: bool) -> Result;
}

/// A mixer together with its cache for sampling.
pub(crate) trait CachedMixer {
    /// Copies what the cache holds for sequence `from` to sequence `to`. What it holds in token slots is shared
    /// instead, so a KV cache has nothing to do.
    fn fork(&self, _device: &mut Device, _from: usize, _to: usize) -> Result {
        Ok(())
    }

    /// Adds to `mappings` what [`Self::forward`] will need in order to place the tokens of `batch` in the cache.
    fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result;

    /// Writes `y` for tokens that continue what the cache holds, and adds them to it. The caller frees what it pushes.
    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Residual, y: Buf) -> Result;
}
