//! The arguments of the operations that generation adds: attention over a KV cache, and token sampling.

use std::ops::Range;

use crate::attention::sinks_are_valid;
use crate::{Buf, DType, MAX_HEAD_DIM};

/// The largest vocabulary that every backend can sample from.
pub const MAX_SAMPLING_VOCAB: usize = 1 << 20;

/// The key and the value of each sequence's newest token. Each may be strided, with a stride of its own.
#[derive(Clone, Copy, Debug)]
pub struct NewestKv {
    pub k: Buf, // [sequences, kv_heads · dim]
    pub v: Buf, // [sequences, kv_heads · dim]
}

/// Appends each sequence's newest token to a KV cache, and attends from that token over the sequence.
#[derive(Clone, Copy, Debug)]
pub struct CachedAttention {
    /// The query of each sequence's newest token. It may be strided.
    pub q: Buf, // [sequences, heads · dim]
    /// What to append. A layer that reuses another layer's cache has nothing, since that layer has appended it already.
    pub newest: Option<NewestKv>,
    pub keys: Buf,   // [slots, kv_heads · dim]
    pub values: Buf, // [slots, kv_heads · dim]
    /// The start and the end of two spans of KV cache slots, which hold a sequence's tokens in order: first its prompt,
    /// which other sequences may share, and then the tokens that it has generated. The last of those is the newest
    /// token, whose slot is written. No other sequence may have that slot.
    pub spans: Buf, // [sequences, 4], u32
    /// No sequence has more tokens than this in its two spans.
    pub longest: usize,
    pub head_dim: usize,
    /// The positive factor of the scores, which is usually [`usual_attention_scale`](crate::usual_attention_scale).
    pub scale: f32,
    /// A sink is one more score in each of a head's softmaxes, as in [`Attention`](crate::Attention).
    pub sinks: Option<Buf>, // [1, heads], f32
    /// The sliding window: a query sees at most this many tokens, the latest ones.
    pub window: Option<usize>,
}

/// Samples a token id for each row of `logits`.
///
/// The weights are softmax(logits / temperature) over the `allowed` ids. Only the `top_k` largest are kept, and then
/// the fewest that hold `top_p` of what is left; equal weights stay together. The sampled id is the first at which
/// their running sum passes the row's entry of `uniforms` times their total.
#[derive(Clone, Copy, Debug)]
pub struct SampleTokens {
    pub logits: Buf,   // [sequences, vocab], f32
    pub uniforms: Buf, // [sequences, 1], f32, from 0 to below 1
    /// The number of ids that may be sampled. The ids from here on are only padding.
    pub allowed: usize,
    /// A temperature of zero is greedy decoding, which takes the first of the largest logits.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
}

impl CachedAttention {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        let q = self.q;
        let fits_cache = |newest: Buf| newest.is([q.rows, self.keys.cols], q.dtype);
        (1..=MAX_HEAD_DIM).contains(&self.head_dim)
            && matches!(q.dtype, DType::F32 | DType::Bf16)
            && out.is(q.shape(), q.dtype)
            && self.newest.is_none_or(|NewestKv { k, v }| fits_cache(k) && fits_cache(v))
            && [self.keys, self.values].iter().all(|cache| cache.is(self.keys.shape(), q.dtype))
            && [out, self.keys, self.values, self.spans].iter().all(|buf| buf.is_contiguous())
            && q.cols > 0
            && self.keys.cols.is_multiple_of(self.head_dim)
            && q.cols.is_multiple_of(self.keys.cols)
            && self.spans.is([out.rows, 4], DType::U32)
            && self.longest > 0
            && self.scale > 0.0
            && sinks_are_valid(self.sinks, q.cols / self.head_dim)
            && self.window != Some(0)
    }

    /// Lists the buffers that the operation reads, besides the cache.
    pub(crate) fn inputs(&self) -> Vec<Buf> {
        let mut inputs = vec![self.q, self.spans];
        if let Some(NewestKv { k, v }) = self.newest {
            inputs.extend([k, v]);
        }
        inputs.extend(self.sinks);
        inputs
    }

    /// Returns the KV cache slot of a sequence's newest token, given its row of `spans`.
    pub(crate) fn newest_slot(spans: &[u32]) -> usize {
        spans[3] as usize - 1
    }

    /// Returns the KV cache slots that a query sees through the window, given its row of `spans`.
    pub(crate) fn visible_slots(&self, spans: &[u32]) -> [Range<usize>; 2] {
        let prompt = spans[0] as usize..spans[1] as usize;
        let generated = spans[2] as usize..spans[3] as usize;
        let hidden = (prompt.len() + generated.len()).saturating_sub(self.window.unwrap_or(usize::MAX));
        let hidden_in_prompt = hidden.min(prompt.len());
        [prompt.start + hidden_in_prompt..prompt.end, generated.start + (hidden - hidden_in_prompt)..generated.end]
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

    /// Returns `top_k`, unless it is too large to leave any id out.
    pub(crate) fn effective_top_k(&self) -> Option<usize> {
        self.top_k.filter(|top_k| *top_k < self.allowed)
    }
}
