//! Autoregressive generation: a prefill of the prompts, then one decode step for each token, over the layers' caches.

use std::ops::Range;

use fthost_backend::{Buf, Costs, DType, Device, DryRun, Result, SampleTokens, chunk_ranges};
use fthost_types::Strategy;

use crate::batch::Batch;
use crate::layer::CachedLayer;
use crate::mixers::{CacheBatch, CacheSize, DecodeRow, MAX_SEQUENCES, PrefillRow};
use crate::model::Model;
use crate::params::ParamBindings;

/// One prompt, and the number of sequences that continue it. They share the prompt's part of the KV cache.
pub struct Prompt<'a> {
    pub ids: &'a [u32],
    pub sequences: usize,
    /// The most tokens that [`Generation::decode`] adds to each of the sequences.
    pub max_fed_tokens: usize,
}

impl Prompt<'_> {
    fn token_slots(&self) -> usize {
        self.ids.len() + self.sequences * self.max_fed_tokens
    }
}

/// How a token is drawn from logits. [`SampleTokens`] has the formula.
#[derive(Clone, Copy)]
pub struct SamplingParams {
    /// The ids from here on only pad the model's vocabulary, and are never drawn.
    pub vocab_size: usize,
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
}

/// The token slots that one sequence has filled so far.
struct Sequence {
    prompt_slots: Range<u32>,
    generated_slots: Range<u32>,
}

/// Sequences that are generated together. They are numbered in the order of their prompts.
pub struct Generation<'a> {
    model: &'a Model,
    params: &'a ParamBindings,
    strategy: &'a Strategy,
    caches: Vec<CachedLayer<'a>>,
    /// The last layer's output for the newest token of each sequence in the last prefill or decode step.
    last_hidden: Buf, // [sequences, hidden]
    sequences: Vec<Sequence>,
}

fn cache_size(prompts: &[Prompt]) -> CacheSize {
    CacheSize {
        token_slots: prompts.iter().map(Prompt::token_slots).sum(),
        sequences: prompts.iter().map(|prompt| prompt.sequences).sum(),
    }
}

/// Gives out the token slots: those of a prompt, then those of each of its sequences, then those of the next prompt.
fn assign_slots(prompts: &[Prompt]) -> Vec<Sequence> {
    let mut sequences = Vec::new();
    let mut next_slot = 0;
    for prompt in prompts {
        let prompt_slots = next_slot..next_slot + prompt.ids.len() as u32;
        next_slot = prompt_slots.end;
        for _ in 0..prompt.sequences {
            sequences.push(Sequence { prompt_slots: prompt_slots.clone(), generated_slots: next_slot..next_slot });
            next_slot += prompt.max_fed_tokens as u32;
        }
    }
    sequences
}

/// Counts the leading prompts that fit in one batch of `max_tokens`. The first always counts.
fn prompts_in_batch(prompts: &[Prompt], max_tokens: usize) -> usize {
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
    /// The most sequences in one generation.
    pub const MAX_SEQUENCES: usize = MAX_SEQUENCES;

    /// The bytes of the stack that the caches of these prompts take for as long as the generation lasts.
    pub fn cache_bytes(model: &Model, prompts: &[Prompt]) -> Result<usize> {
        let mut device = DryRun::device(Costs::CPU);
        model.push_caches(&mut device, cache_size(prompts))?;
        Ok(device.used().stack)
    }

    /// Pushes the caches, and runs each prompt through the model once, in batches of up to `max_batch_tokens`.
    pub fn prefill(
        device: &mut Device,
        model: &'a Model,
        params: &'a ParamBindings,
        strategy: &'a Strategy,
        prompts: &[Prompt],
        max_batch_tokens: usize,
    ) -> Result<Self> {
        let sequences = assign_slots(prompts);
        let caches = model.push_caches(device, cache_size(prompts))?;
        let last_hidden = model.push_residual(device, sequences.len())?;
        let generation = Self { model, params, strategy, caches, last_hidden, sequences };

        let mut waiting = prompts;
        let mut first_sequence = 0;
        while !waiting.is_empty() {
            let (batch, later) = waiting.split_at(prompts_in_batch(waiting, max_batch_tokens));
            device.scope(|device| generation.prefill_batch(device, batch, first_sequence))?;
            first_sequence += cache_size(batch).sequences;
            waiting = later;
        }
        Ok(generation)
    }

    /// Runs some of the prompts as one batch. Their sequences are numbered from `first_sequence` on.
    fn prefill_batch(&self, device: &mut Device, prompts: &[Prompt], first_sequence: usize) -> Result {
        let mut batch = Batch::default();
        let mut rows = Vec::new();
        // For each sequence, this is the index in the batch of its prompt's last token.
        let mut last_tokens = Vec::new();
        let mut tokens = 0;
        let mut next_sequence = first_sequence;
        for prompt in prompts {
            batch.push_unscored(prompt.ids, 0);
            tokens += prompt.ids.len() as u32;
            last_tokens.extend(std::iter::repeat_n(tokens - 1, prompt.sequences));
            rows.push(PrefillRow {
                prompt_slots: self.sequences[next_sequence].prompt_slots.clone(),
                sequences: next_sequence..next_sequence + prompt.sequences,
            });
            next_sequence += prompt.sequences;
        }
        let hidden = self.push_hidden_states(device, &batch, &CacheBatch::Prefill(rows))?;
        let last_tokens = device.push_ids(&last_tokens, 1)?;
        device.gather(self.last_hidden.slice(first_sequence..next_sequence), hidden, last_tokens)
    }

    /// Adds a token to some of the sequences. Each item is a sequence's number and the token's id.
    /// The next [`Self::sample`] is for these sequences, in this order.
    pub fn decode(&mut self, device: &mut Device, tokens: &[(usize, u32)]) -> Result {
        let mut batch = Batch::default();
        let mut rows = Vec::new();
        for &(sequence, id) in tokens {
            let Sequence { prompt_slots, generated_slots } = &mut self.sequences[sequence];
            generated_slots.end += 1;
            let row =
                DecodeRow { sequence, prompt_slots: prompt_slots.clone(), generated_slots: generated_slots.clone() };
            batch.push_unscored(&[id], row.position() as u32);
            rows.push(row);
        }
        device.scope(|device| {
            let hidden = self.push_hidden_states(device, &batch, &CacheBatch::Decode(rows))?;
            device.copy(self.last_hidden.slice(0..tokens.len()), hidden)
        })
    }

    fn push_hidden_states(&self, device: &mut Device, batch: &Batch, rows: &CacheBatch) -> Result<Buf> {
        let inputs = batch.upload(device)?;
        self.model.forward_cached(device, self.params, &inputs, self.strategy, &self.caches, rows)
    }

    /// Draws the next token of each sequence in the last prefill or decode step, from a uniform number for each.
    /// Returns each id with the model's own log-probability of it, before temperature, top-k and top-p.
    pub fn sample(&self, device: &mut Device, uniforms: &[f32], sampling: SamplingParams) -> Result<Vec<(u32, f32)>> {
        let SamplingParams { vocab_size, temperature, top_k, top_p } = sampling;
        let count = uniforms.len();
        // The logits take a quarter of the memory that they take in training, and leave the rest to the caches.
        let chunk_rows = (self.strategy.loss_chunk_tokens / 8).max(16);
        device.scope(|device| {
            let all_uniforms = device.push([count, 1], DType::F32)?;
            let drawn = device.push([count, 2], DType::F32)?;
            device.write(all_uniforms, uniforms)?;
            for rows in chunk_ranges(0..count, chunk_rows) {
                device.scope(|device| {
                    let logits = self.model.head.logits(device, self.params, self.last_hidden.slice(rows.clone()))?;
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
