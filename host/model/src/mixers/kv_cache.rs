//! The KV cache: the keys and values that one attention layer keeps of earlier tokens while sampling.

use std::ops::Range;

use fthost_backend::{Attention, Buf, CachedAttention, DType, Device, NewestKv, Qkv, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use crate::blocks::KvSharing;

/// Every KV cache has a row for each token slot, so one slot mapping serves them all.
const MAPPING_KEY: usize = 0;

#[derive(Clone, Copy)]
pub(super) struct KvCache {
    keys: Buf,   // [token slots, kv_heads · head_dim]
    values: Buf, // [token slots, kv_heads · head_dim]
}

/// The KV cache that one attention layer reads.
pub(super) enum LayerCache {
    Own(KvCache),
    /// Later layers read the cache too, and find it among the slot mappings under the index of this `layer`.
    Shared {
        cache: KvCache,
        layer: usize,
    },
    /// The cache is that of an earlier `layer`.
    Reused {
        layer: usize,
    },
}

/// Where one batch's tokens go in a KV cache, and which rows of it they attend to.
struct KvSlotMapping {
    /// The number of rows that are prompts.
    prompts: usize,
    /// The slot of each of those prompts' tokens.
    prompt_slots: Buf, // [prompt tokens, 1], u32
    /// [`CachedAttention::spans`] of the decoded tokens.
    spans: Buf, // [decoded tokens, 4], u32
    /// [`CachedAttention::longest`].
    longest: usize,
}

impl KvSlotMapping {
    fn push(device: &mut Device, batch: &CacheBatch) -> Result<Self> {
        let prompt_slots: Vec<u32> = batch.prefills.iter().flat_map(|row| row.slots()).collect();
        let mut spans = Vec::new();
        let mut longest = 0;
        for row in batch.decodes {
            spans.extend([row.prompt_slots.start, row.prompt_slots.end]);
            spans.extend([row.generated_slots.start, row.generated_slots.end]);
            longest = longest.max(row.position() + 1);
        }
        Ok(Self {
            prompts: batch.prefills.len(),
            prompt_slots: device.push_ids(&prompt_slots, 1)?,
            spans: device.push_ids(&spans, 4)?,
            longest,
        })
    }
}

/// Returns the queries, keys and values of a range of tokens.
fn heads_of(heads: Qkv, tokens: Range<usize>) -> Qkv {
    Qkv { q: heads.q.slice(tokens.clone()), k: heads.k.slice(tokens.clone()), v: heads.v.slice(tokens) }
}

impl LayerCache {
    /// Pushes an empty cache, unless the layer reuses another's.
    pub fn push(device: &mut Device, size: CacheSize, sharing: KvSharing, width: usize, dtype: DType) -> Result<Self> {
        Ok(match sharing {
            KvSharing::None => Self::Own(KvCache::push(device, size, width, dtype)?),
            KvSharing::Stores(layer) => Self::Shared { cache: KvCache::push(device, size, width, dtype)?, layer },
            KvSharing::Reuses(layer) => Self::Reused { layer },
        })
    }

    pub fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        if let Self::Shared { cache, layer } = *self {
            mappings.add(layer, || Ok(cache))?;
        }
        mappings.add(MAPPING_KEY, || KvSlotMapping::push(device, batch))
    }

    /// Stores the batch's keys and values unless an earlier layer has, and writes `op.out` from all that its sequences
    /// hold so far.
    pub fn attend(&self, device: &mut Device, mappings: &SlotMappings, op: &Attention) -> Result {
        let mapping: &KvSlotMapping = mappings.get(MAPPING_KEY);
        match *self {
            Self::Own(cache) | Self::Shared { cache, .. } => {
                cache.store_prompts(device, mapping, op.heads)?;
                cache.attend(device, mapping, op, true)
            }
            Self::Reused { layer } => mappings.get::<KvCache>(layer).attend(device, mapping, op, false),
        }
    }
}

impl KvCache {
    fn push(device: &mut Device, size: CacheSize, width: usize, dtype: DType) -> Result<Self> {
        let keys = device.push([size.token_slots, width], dtype)?;
        let values = device.push_like(keys)?;
        Ok(Self { keys, values })
    }

    /// Stores the keys and values of the batch's prompts.
    fn store_prompts(&self, device: &mut Device, mapping: &KvSlotMapping, heads: Qkv) -> Result {
        let prompt_tokens = 0..mapping.prompt_slots.rows();
        if prompt_tokens.is_empty() {
            return Ok(());
        }
        let heads = heads_of(heads, prompt_tokens);
        device.scatter(self.keys, heads.k, mapping.prompt_slots)?;
        device.scatter(self.values, heads.v, mapping.prompt_slots)
    }

    /// Writes `op.out` for all tokens. If `stores_decoded`, it first stores the decoded tokens' keys and values.
    fn attend(&self, device: &mut Device, mapping: &KvSlotMapping, op: &Attention, stores_decoded: bool) -> Result {
        let prompt_tokens = 0..mapping.prompt_slots.rows();
        let decoded_tokens = prompt_tokens.end..op.out.rows();

        // A prompt's tokens attend only to each other, and so need nothing from the cache.
        if !prompt_tokens.is_empty() {
            device.attention(&Attention {
                heads: heads_of(op.heads, prompt_tokens.clone()),
                out: op.out.slice(prompt_tokens.clone()),
                lse: op.lse.slice(prompt_tokens.clone()),
                row_lens: &op.row_lens[..mapping.prompts],
                positions: op.positions.slice(prompt_tokens),
                ..*op
            })?;
        }
        if !decoded_tokens.is_empty() {
            let Qkv { q, k, v } = heads_of(op.heads, decoded_tokens.clone());
            let cached = CachedAttention {
                q,
                newest: stores_decoded.then_some(NewestKv { k, v }),
                keys: self.keys,
                values: self.values,
                spans: mapping.spans,
                longest: mapping.longest,
                head_dim: op.head_dim,
                scale: op.scale,
                sinks: op.sinks,
                window: op.window,
            };
            device.attend_cached(&cached, op.out.slice(decoded_tokens))?;
        }
        Ok(())
    }
}
