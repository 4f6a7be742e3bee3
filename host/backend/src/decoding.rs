//! The operations that sampling adds: each works on a few tokens, with what earlier ones left in a cache.

use crate::{Buf, DType, MAX_HEAD_DIM};

/// The largest vocabulary that every backend draws from.
pub const MAX_SAMPLING_VOCAB: usize = 1 << 18;

/// Attention of one query for each sequence, over keys and values in a cache.
#[derive(Clone, Copy, Debug)]
pub struct CachedAttention {
    pub q: Buf,      // [sequences, heads · dim]
    pub keys: Buf,   // [slots, kv_heads · dim]
    pub values: Buf, // [slots, kv_heads · dim]
    /// The start and end of two runs of slots, which hold a sequence's tokens in order: its prompt, which
    /// others may share, and then its own.
    pub spans: Buf, // [sequences, 4], u32
    pub head_dim: usize,
    /// A query sees at most this many, the last ones.
    pub window: Option<usize>,
}

/// Draws an id for each row of `logits`.
///
/// The weights are softmax(logits / temperature) over the `allowed` ids. Only the `top_k` largest are kept, and then
/// the fewest that hold `top_p` of what is left; equal weights stay together. The id is the first at which their
/// running sum passes `uniform` times their total.
#[derive(Clone, Copy, Debug)]
pub struct SampleTokens {
    pub logits: Buf,   // [sequences, vocab], f32
    pub uniforms: Buf, // [sequences, 1], f32, from 0 to below 1
    /// The ids from here on are only padding.
    pub allowed: usize,
    /// Zero takes the first of the largest logits.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
}

impl CachedAttention {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        (1..=MAX_HEAD_DIM).contains(&self.head_dim)
            && out.shape() == self.q.shape()
            && self.keys.shape() == self.values.shape()
            && self.keys.cols.is_multiple_of(self.head_dim)
            && self.q.cols.is_multiple_of(self.keys.cols)
            && self.spans.is([out.rows, 4], DType::U32)
            && self.window != Some(0)
    }

    pub(crate) fn inputs(&self) -> [Buf; 4] {
        [self.q, self.keys, self.values, self.spans]
    }

    /// The runs of slots that a query with these `spans` sees.
    pub(crate) fn visible_slots(&self, spans: &[u32]) -> [std::ops::Range<usize>; 2] {
        let [start, end, own_start, own_end] = std::array::from_fn(|at| spans[at] as usize);
        let hidden = (end - start + own_end - own_start).saturating_sub(self.window.unwrap_or(usize::MAX));
        [end.min(start + hidden)..end, own_start + hidden.saturating_sub(end - start)..own_end]
    }

    pub(crate) fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }
}

impl SampleTokens {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        self.logits.dtype == DType::F32
            && self.uniforms.is([self.logits.rows, 1], DType::F32)
            && out.is([self.logits.rows, 2], DType::F32)
            && (1..=self.logits.cols).contains(&self.allowed)
            && self.logits.cols <= MAX_SAMPLING_VOCAB
    }

    /// How many ids may stay, if that leaves any out.
    pub(crate) fn effective_top_k(&self) -> Option<usize> {
        self.top_k.filter(|top_k| *top_k < self.allowed)
    }
}
