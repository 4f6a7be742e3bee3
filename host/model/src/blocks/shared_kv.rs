//! Keys and values that later attention layers take from an earlier one, as in Gemma 4.
//!
//! They lie in buffers that last for the whole pass, so any layer can be recomputed or offloaded. In the backward, the
//! layers that reuse them come first and sum their gradients. The layer that computed them then takes the total.

use std::collections::BTreeMap;

use fthost_backend::{Buf, DType, Device, Qkv, Result};

/// A layer's part in sharing. The number is the index of the layer that computes the keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KvSharing {
    None,
    /// The layer stores its keys and values for later layers.
    Stores(usize),
    /// The layer projects only queries. In sampling, it has no KV cache of its own.
    Reuses(usize),
}

/// The shared keys and values of one pass, by the layer that stores them.
pub(crate) struct SharedKv {
    /// Keys and values lie side by side, as attention reads them: after their norms and RoPE.
    stored: BTreeMap<usize, Buf>, // [tokens, 2 · kv_width]
    /// The sums of their gradients. Only a pass with a backward has any.
    grads: BTreeMap<usize, Buf>, // [tokens, 2 · kv_width], f32
}

impl SharedKv {
    /// Pushes the buffers, given the width of the keys of each layer that stores them.
    pub fn push(device: &mut Device, kv_widths: &BTreeMap<usize, usize>, tokens: usize, dtype: DType) -> Result<Self> {
        let mut stored = BTreeMap::new();
        for (layer, kv_width) in kv_widths {
            stored.insert(*layer, device.push([tokens, 2 * kv_width], dtype)?);
        }
        Ok(Self { stored, grads: BTreeMap::new() })
    }

    /// Pushes the sums of the gradients, which start at zero.
    pub fn push_grads(&mut self, device: &mut Device) -> Result {
        for (layer, stored) in &self.stored {
            self.grads.insert(*layer, device.push_zeroed(stored.shape(), DType::F32)?);
        }
        Ok(())
    }

    /// Returns the queries `q` together with the keys and values that `layer` stores.
    pub fn with_queries(&self, layer: usize, q: Buf) -> Qkv {
        let stored = self.stored[&layer];
        let [k, v] = stored.split_columns([stored.cols() / 2; 2]);
        Qkv { q, k, v }
    }

    /// Stores the keys and values of `layer`.
    pub fn store(&self, device: &mut Device, layer: usize, heads: Qkv) -> Result {
        let stored = self.with_queries(layer, heads.q);
        device.copy(stored.k, heads.k)?;
        device.copy(stored.v, heads.v)
    }

    /// Adds `d_kv`, a layer's own gradient for the keys and values, to their sum. In the layer that stores them, it
    /// then replaces `d_kv` with that sum. `d_kv` may be strided.
    pub fn backward(&self, device: &mut Device, sharing: KvSharing, d_kv: Buf) -> Result {
        let (KvSharing::Stores(layer) | KvSharing::Reuses(layer)) = sharing else { return Ok(()) };
        let sum = self.grads[&layer];
        device.scope(|device| {
            let contiguous = device.push_like(d_kv)?;
            device.copy(contiguous, d_kv)?;
            device.add(sum, contiguous)
        })?;
        if sharing == KvSharing::Stores(layer) {
            device.copy(d_kv, sum)?;
        }
        Ok(())
    }
}
