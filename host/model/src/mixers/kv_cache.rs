//! The KV cache: the keys and values that one attention layer keeps of earlier tokens while sampling.

use std::ops::Range;

use fthost_backend::{Attention, Buf, CachedAttention, DType, Device, NewestKv, Qkv, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};

/// Every KV cache has a row for each token slot, so one slot mapping serves them all.
const MAPPING_KEY: usize = 0;

pub(super) struct KvCache {
    keys: Buf,   // [token slots, kv_heads · head_dim]
    values: Buf, // [token slots, kv_heads · head_dim]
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

impl KvCache {
    pub fn push(device: &mut Device, size: CacheSize, width: usize, dtype: DType) -> Result<Self> {
        let keys = device.push([size.token_slots, width], dtype)?;
        let values = device.push_like(keys)?;
        Ok(Self { keys, values })
    }

    pub fn push_slot_mapping(device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        mappings.add(MAPPING_KEY, || KvSlotMapping::push(device, batch))
    }

    /// Stores the batch's keys and values, and writes `op.out` from all that its sequences hold so far.
    pub fn append_and_attend(&self, device: &mut Device, mappings: &SlotMappings, op: &Attention) -> Result {
        let mapping: &KvSlotMapping = mappings.get(MAPPING_KEY);
        let prompt_tokens = 0..mapping.prompt_slots.rows();
        let decoded_tokens = prompt_tokens.end..op.out.rows();

        // A prompt's tokens attend only to each other, and so need nothing from the cache.
        if !prompt_tokens.is_empty() {
            let heads = heads_of(op.heads, prompt_tokens.clone());
            device.scatter(self.keys, heads.k, mapping.prompt_slots)?;
            device.scatter(self.values, heads.v, mapping.prompt_slots)?;
            device.attention(&Attention {
                heads,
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
                newest: Some(NewestKv { k, v }),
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
