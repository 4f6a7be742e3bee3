//! Sequences that grow together, a token at a time, over a cache of what came before.

use std::ops::Range;

use fthost_backend::{Buf, Costs, DType, Device, DryRun, Result, SampleTokens, chunk_ranges};
use fthost_types::Strategy;

use crate::blocks::SlotMapping;
use crate::{Batch, Model, ParamBindings};

/// One prompt, and the sequences that go on from it.
pub struct Prompt<'a> {
    pub ids: &'a [u32],
    pub sequences: usize,
    /// The most tokens that are fed to each.
    pub max_fed_tokens: usize,
}

/// How logits become a choice, as in [`SampleTokens`].
#[derive(Clone, Copy)]
pub struct SamplingParams {
    pub vocab_size: usize,
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
}

/// The slots that hold a sequence's tokens so far.
struct Sequence {
    prompt: Range<u32>,
    own: Range<u32>,
}

impl Sequence {
    fn len(&self) -> usize {
        self.prompt.len() + self.own.len()
    }
}

/// Sequences are numbered in the order of their prompts.
pub struct Generation<'a> {
    model: &'a Model,
    params: &'a ParamBindings,
    strategy: &'a Strategy,
    /// A part for each layer.
    cache: Vec<[Buf; 2]>,
    /// The last layer's output for the last token of each sequence that was prefilled or fed last.
    hidden: Buf,
    sequences: Vec<Sequence>,
}

impl Prompt<'_> {
    fn slots(&self) -> usize {
        self.ids.len() + self.sequences * self.max_fed_tokens
    }
}

impl<'a> Generation<'a> {
    /// The most sequences at once.
    pub const MAX_SEQUENCES: usize = 64;

    /// The room on the stack that these prompts keep for as long as they grow.
    pub fn cache_bytes(model: &Model, prompts: &[Prompt]) -> Result<usize> {
        let mut device = DryRun::device(Costs::CPU);
        Self::push_cache(model, &mut device, prompts).map(|_| device.used().stack)
    }

    fn push_cache(model: &Model, device: &mut Device, prompts: &[Prompt]) -> Result<Vec<[Buf; 2]>> {
        let slots = prompts.iter().map(Prompt::slots).sum();
        let sequences = prompts.iter().map(|prompt| prompt.sequences).sum();
        model.layers.iter().map(|layer| layer.push_cache(device, slots, sequences)).collect()
    }

    /// Pushes a cache, and runs each prompt once, up to `max_batch_tokens` together.
    pub fn prefill(
        device: &mut Device,
        model: &'a Model,
        params: &'a ParamBindings,
        strategy: &'a Strategy,
        prompts: &[Prompt],
        max_batch_tokens: usize,
    ) -> Result<Self> {
        let mut sequences = Vec::new();
        let mut end = 0;
        for prompt in prompts {
            let shared = end..end + prompt.ids.len() as u32;
            let own = (0..prompt.sequences).map(|index| shared.end + (index * prompt.max_fed_tokens) as u32);
            sequences.extend(own.map(|start| Sequence { prompt: shared.clone(), own: start..start }));
            end += prompt.slots() as u32;
        }
        let cache = Self::push_cache(model, device, prompts)?;
        let hidden = model.push_residual(device, sequences.len())?;
        let generation = Self { model, params, strategy, cache, hidden, sequences };

        let mut rest = prompts;
        let mut first = 0;
        while !rest.is_empty() {
            let totals = rest.iter().scan(0, |tokens, prompt| {
                Some(std::mem::replace(tokens, *tokens + prompt.ids.len()) + prompt.ids.len())
            });
            let (now, later) = rest.split_at(totals.take_while(|tokens| *tokens <= max_batch_tokens).count().max(1));
            rest = later;
            first = device.scope(|device| generation.prefill_batch(device, now, first))?;
        }
        Ok(generation)
    }

    fn taps(&self) -> usize {
        self.model.layers.first().map_or(0, |layer| layer.taps())
    }

    /// Where a convolution's input is kept: each sequence has a ring of its last ones.
    fn ring(&self, sequence: usize, position: usize) -> u32 {
        (sequence * self.taps() + position % self.taps()) as u32
    }

    /// Returns the number of the sequence after those of `prompts`, which begin with `first`.
    fn prefill_batch(&self, device: &mut Device, prompts: &[Prompt], first: usize) -> Result<usize> {
        let mut batch = Batch::default();
        let mut copies = Vec::new();
        let [mut slots, mut tails, mut tail_slots, mut runs, mut lasts] = [(); 5].map(|()| Vec::new());
        for Prompt { ids, sequences, .. } in prompts {
            let start = slots.len();
            let leader = first + lasts.len();
            batch.push_unscored(ids, 0);
            slots.extend(self.sequences[leader].prompt.clone());
            runs.extend([start, slots.len(), leader].map(|number| number as u32));
            copies.extend((leader + 1..leader + sequences).map(|other| [leader, other]));
            for sequence in leader..leader + sequences {
                lasts.push(slots.len() as u32 - 1);
                for position in ids.len().saturating_sub(self.taps())..ids.len() {
                    tails.push((start + position) as u32);
                    tail_slots.push(self.ring(sequence, position));
                }
            }
        }
        // Room for the most runs, so that one long prompt is the worst case.
        let all_runs = device.push([Self::MAX_SEQUENCES, 3], DType::U32)?.slice(0..prompts.len());
        device.write(all_runs, &runs)?;
        let slots = device.push_ids(&slots, 1)?;
        let tails = [device.push_ids(&tails, 1)?, device.push_ids(&tail_slots, 1)?];
        let x = self.run(
            device,
            &batch,
            &SlotMapping { slots, spans: None, tails, windows: None, runs: all_runs, copies },
        )?;
        let end = first + lasts.len();
        let lasts = device.push_ids(&lasts, 1)?;
        device.gather(self.hidden.slice(first..end), x, lasts).map(|()| end)
    }

    fn run(&self, device: &mut Device, batch: &Batch, slot_mapping: &SlotMapping) -> Result<Buf> {
        let inputs = batch.upload(device)?;
        self.model.hidden(device, self.params, &inputs, self.strategy, Some((&self.cache, slot_mapping)))
    }

    /// Adds a token to each of some sequences. The next draw is for these, in this order.
    pub fn decode(&mut self, device: &mut Device, tokens: &[(usize, u32)]) -> Result {
        let mut batch = Batch::default();
        let taps = self.taps();
        let [mut slots, mut spans, mut runs, mut tail_slots, mut windows] = [(); 5].map(|()| Vec::new());
        for (row, (sequence, id)) in (0..).zip(tokens.iter().copied()) {
            let position = self.sequences[sequence].len();
            self.sequences[sequence].own.end += 1;
            let Sequence { prompt, own } = &self.sequences[sequence];
            batch.push_unscored(&[id], position as u32);
            slots.push(own.end - 1);
            spans.extend([prompt.start, prompt.end, own.start, own.end]);
            runs.extend([row, row + 1, sequence as u32]);
            tail_slots.extend((taps > 0).then(|| self.ring(sequence, position)));
            windows.extend((1..=taps).map(|ahead| self.ring(sequence, position + ahead)));
        }
        let rows: Vec<_> = (0..tail_slots.len() as u32).collect();
        let places: Vec<_> = rows.iter().flat_map(|_| 0..taps as u32).collect();
        let lasts: Vec<_> = rows.iter().map(|row| (row + 1) * taps as u32 - 1).collect();
        device.scope(|device| {
            let mut ids = |values: &[u32], cols| device.push_ids(values, cols);
            let slot_mapping = SlotMapping {
                slots: ids(&slots, 1)?,
                spans: Some(ids(&spans, 4)?),
                tails: [ids(&rows, 1)?, ids(&tail_slots, 1)?],
                windows: Some([ids(&windows, 1)?, ids(&places, 1)?, ids(&lasts, 1)?]),
                runs: ids(&runs, 3)?,
                copies: Vec::new(),
            };
            let x = self.run(device, &batch, &slot_mapping)?;
            device.copy(self.hidden.slice(0..tokens.len()), x)
        })
    }

    /// The next id of each sequence that was prefilled or fed last, with the model's own log-probability of it.
    pub fn sample(&self, device: &mut Device, uniforms: &[f32], sampling: SamplingParams) -> Result<Vec<(u32, f32)>> {
        let SamplingParams { vocab_size, temperature, top_k, top_p } = sampling;
        let rows = uniforms.len();
        device.scope(|device| {
            let given = device.push([rows, 1], DType::F32)?;
            let out = device.push([rows, 2], DType::F32)?;
            device.write(given, uniforms)?;
            // The logits take a quarter of their room in training, and leave the rest to the cache.
            for rows in chunk_ranges(0..rows, (self.strategy.loss_chunk_tokens / 8).max(16)) {
                device.scope(|device| {
                    let logits = self.model.head.logits(device, self.params, self.hidden.slice(rows.clone()))?;
                    let uniforms = given.slice(rows.clone());
                    device.sample_tokens(
                        &SampleTokens { logits, uniforms, allowed: vocab_size, temperature, top_k, top_p },
                        out.slice(rows),
                    )
                })?;
            }
            Ok(device.read(out)?.as_chunks().0.iter().map(|[id, log_prob]| (*id as u32, *log_prob)).collect())
        })
    }
}
