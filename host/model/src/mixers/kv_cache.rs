//! The KV cache: the keys and values that one attention layer keeps of earlier tokens while sampling.

use fthost_backend::{Attention, Buf, CachedAttention, DType, Device, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};

/// Every KV cache has a row for each token slot, so one slot mapping serves them all.
const MAPPING_KEY: usize = 0;

pub(super) struct KvCache {
    keys: Buf,   // [token slots, kv_heads · head_dim]
    values: Buf, // [token slots, kv_heads · head_dim]
}

/// Where one batch's tokens go in a KV cache, and which rows of it they attend to.
struct KvSlotMapping {
    slots: Buf, // [tokens, 1], u32
    /// [`CachedAttention::spans`], when decoding. In a prefill, tokens attend only to their own batch.
    spans: Option<Buf>, // [tokens, 4], u32
}

impl KvSlotMapping {
    fn push(device: &mut Device, batch: &CacheBatch) -> Result<Self> {
        match batch {
            CacheBatch::Prefill(rows) => {
                let slots: Vec<u32> = rows.iter().flat_map(|row| row.prompt_slots.clone()).collect();
                Ok(Self { slots: device.push_ids(&slots, 1)?, spans: None })
            }
            CacheBatch::Decode(rows) => {
                let mut slots = Vec::new();
                let mut spans = Vec::new();
                for row in rows {
                    slots.push(row.generated_slots.end - 1);
                    spans.extend([row.prompt_slots.start, row.prompt_slots.end]);
                    spans.extend([row.generated_slots.start, row.generated_slots.end]);
                }
                Ok(Self { slots: device.push_ids(&slots, 1)?, spans: Some(device.push_ids(&spans, 4)?) })
            }
        }
    }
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
        device.scatter(self.keys, op.heads.k, mapping.slots)?;
        device.scatter(self.values, op.heads.v, mapping.slots)?;
        let Some(spans) = mapping.spans else { return device.attention(op) };
        let cached = CachedAttention {
            q: op.heads.q,
            keys: self.keys,
            values: self.values,
            spans,
            head_dim: op.head_dim,
            window: op.window,
        };
        device.attend_cached(&cached, op.out)
    }
}
