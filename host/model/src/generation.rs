//! Autoregressive generation over the layers' caches. A pass prefills new prompts, and decodes a token for each of the
//! sequences under way.

use fthost_backend::{Buf, Costs, DType, Device, DryRun, Result, SampleTokens, chunk_ranges};
use fthost_types::Strategy;

use crate::batch::Batch;
use crate::layer::CachedLayer;
use crate::mixers::{CacheBatch, CacheSize, DecodeRow, PrefillRow};
use crate::model::Model;
use crate::params::ParamBindings;

/// How a token is drawn from logits. [`SampleTokens`] has the formula.
#[derive(Clone, Copy)]
pub struct SamplingParams {
    /// The ids from here on only pad the model's vocabulary, and are never drawn.
    pub vocab_size: usize,
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
}

/// The caches of the sequences that are generated together.
///
/// The caller gives out the sequence numbers and the token slots, below the limits in [`CacheSize`]. It may reuse
/// either as soon as it no longer needs the sequence that had them.
pub struct Generation<'a> {
    model: &'a Model,
    params: &'a ParamBindings,
    strategy: &'a Strategy,
    caches: Vec<CachedLayer<'a>>,
    /// The last layer's output for the newest token of each sequence.
    last_hidden: Buf, // [sequences, hidden]
}

/// Counts the leading prompts that fit in one batch of `max_tokens`. The first always counts.
fn prompts_in_batch(prompts: &[PrefillRow], max_tokens: usize) -> usize {
    let mut tokens = 0;
    for (index, prompt) in prompts.iter().enumerate() {
        tokens += prompt.ids.len();
        if tokens > max_tokens {
            return index.max(1);
        }
    }
    prompts.len()
}

impl<'a> Generation<'a> {
    /// The bytes of the stack that the layers' caches take for as long as a generation lasts.
    pub fn cache_bytes(model: &Model, size: CacheSize) -> Result<usize> {
        let mut device = DryRun::device(Costs::CPU);
        model.push_caches(&mut device, size)?;
        Ok(device.used().stack)
    }

    /// Pushes empty caches.
    pub fn push(
        device: &mut Device,
        model: &'a Model,
        params: &'a ParamBindings,
        strategy: &'a Strategy,
        size: CacheSize,
    ) -> Result<Self> {
        let caches = model.push_caches(device, size)?;
        let last_hidden = model.push_residual(device, size.sequences)?;
        Ok(Self { model, params, strategy, caches, last_hidden })
    }

    /// Starts a sequence from each of `prefills`, and adds a token to each of `decodes`.
    ///
    /// The prompts go through the model in batches of up to `max_prompt_tokens`. The decoded tokens join the first
    /// batch, so that starting a sequence does not cost another reading of the weights.
    pub fn forward(
        &self,
        device: &mut Device,
        mut prefills: &[PrefillRow],
        mut decodes: &[DecodeRow],
        max_prompt_tokens: usize,
    ) -> Result {
        while !prefills.is_empty() || !decodes.is_empty() {
            let (now, later) = prefills.split_at(prompts_in_batch(prefills, max_prompt_tokens));
            device.scope(|device| self.forward_batch(device, &CacheBatch { prefills: now, decodes }))?;
            prefills = later;
            decodes = &[];
        }
        Ok(())
    }

    fn forward_batch(&self, device: &mut Device, rows: &CacheBatch) -> Result {
        let mut batch = Batch::default();
        // For each row, these are its sequence and the index in the batch of its last token.
        let mut sequences = Vec::new();
        let mut last_tokens = Vec::new();
        let mut tokens = 0;
        for row in rows.prefills {
            batch.push_unscored(row.ids, 0);
            tokens += row.ids.len() as u32;
            sequences.push(row.sequence as u32);
            last_tokens.push(tokens - 1);
        }
        for row in rows.decodes {
            batch.push_unscored(&[row.id], row.position() as u32);
            tokens += 1;
            sequences.push(row.sequence as u32);
            last_tokens.push(tokens - 1);
        }

        let inputs = batch.upload(device)?;
        let mut hidden = self.model.forward_cached(device, self.params, &inputs, self.strategy, &self.caches, rows)?;
        if !rows.prefills.is_empty() {
            hidden = self.push_rows_of(device, hidden, &last_tokens)?;
        }
        let sequences = device.push_ids(&sequences, 1)?;
        device.scatter(self.last_hidden, hidden, sequences)
    }

    /// Pushes these rows of `hidden`.
    fn push_rows_of(&self, device: &mut Device, hidden: Buf, rows: &[u32]) -> Result<Buf> {
        let picked = self.model.push_residual(device, rows.len())?;
        let rows = device.push_ids(rows, 1)?;
        device.gather(picked, hidden, rows)?;
        Ok(picked)
    }

    /// Makes sequence `to` a copy of sequence `from`, which has only its prompt so far. The two then share the
    /// prompt's token slots.
    pub fn fork(&self, device: &mut Device, from: usize, to: usize) -> Result {
        for layer in &self.caches {
            layer.mixer.fork(device, from, to)?;
        }
        device.copy(self.last_hidden.slice(to..to + 1), self.last_hidden.slice(from..from + 1))
    }

    /// Draws the next token of each of `sequences`, from a uniform number for each.
    /// Returns each id with the model's own log-probability of it, before temperature, top-k and top-p.
    pub fn sample(
        &self,
        device: &mut Device,
        sequences: &[u32],
        uniforms: &[f32],
        sampling: SamplingParams,
    ) -> Result<Vec<(u32, f32)>> {
        let SamplingParams { vocab_size, temperature, top_k, top_p } = sampling;
        let count = sequences.len();
        // The logits of up to 64 sequences take a quarter of the memory that logits take in training, and leave the
        // rest to the caches. More sequences get larger chunks, so that the head's weights are read no more often.
        let chunk_rows = (self.strategy.loss_chunk_tokens / 8).max(16) * count.div_ceil(64).max(1);
        device.scope(|device| {
            let hidden = self.push_rows_of(device, self.last_hidden, sequences)?;
            let all_uniforms = device.push([count, 1], DType::F32)?;
            let drawn = device.push([count, 2], DType::F32)?;
            device.write(all_uniforms, uniforms)?;
            for rows in chunk_ranges(0..count, chunk_rows) {
                device.scope(|device| {
                    let logits = self.model.head.logits(device, self.params, hidden.slice(rows.clone()))?;
                    let uniforms = all_uniforms.slice(rows.clone());
                    let op = SampleTokens { logits, uniforms, allowed: vocab_size, temperature, top_k, top_p };
                    device.sample_tokens(&op, drawn.slice(rows))
                })?;
            }
            let drawn = device.read(drawn)?;
            Ok(drawn.as_chunks().0.iter().map(|[id, log_prob]| (*id as u32, *log_prob)).collect())
        })
    }
}
