//! Samples completions in the memory that training leaves idle: as many at a time as their KV caches fit in it.

use fthost_backend::{Device, Dropout, MAX_SAMPLING_VOCAB};
use fthost_model::{Generation, Model, ParamBindings, Prompt, SamplingParams, device_error};
use fthost_types::{Completion, Error, Policy, RankInfo, Reason, Result, Strategy};

/// Is called after each new token, with the prompt's index and its completion so far. It says whether the completion
/// ends there.
pub type StopCheck<'a> = &'a mut dyn FnMut(usize, &[u32]) -> Result<bool>;

pub struct SampleRequest<'a> {
    pub prompts: &'a [Vec<u32>],
    pub max_new_tokens: usize,
    pub params: SamplingParams,
    pub policy: Policy,
    /// A token's random number is a function of `seed`, `call`, the prompt's number and the token's position alone.
    /// So a completion does not depend on which rank samples it, or on what is sampled beside it.
    pub seed: u64,
    pub call: u64,
    /// The number of `prompts[0]`, which is above zero if a large call was cut into several requests.
    pub first_prompt_number: usize,
}

/// What a plan sets aside for sampling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampler {
    strategy: Strategy,
    cutoff_len: usize,
    /// The most that sampling pushes besides the cache.
    working_bytes: usize,
}

impl Sampler {
    /// Measures sampling's working memory on a dry run, with the largest prefill, decoding step and choice of tokens.
    pub fn measure(
        dry_run: &mut Device,
        model: &Model,
        bindings: &ParamBindings,
        strategy: Strategy,
        cutoff_len: usize,
    ) -> fthost_backend::Result<Self> {
        const SEQUENCES: usize = Generation::MAX_SEQUENCES;
        let stack_before = dry_run.used().stack;
        let prompts = [Prompt { ids: &vec![0; cutoff_len], sequences: SEQUENCES, max_fed_tokens: 1 }];
        dry_run.scope(|device| {
            let mut generation = Generation::prefill(device, model, bindings, &strategy, &prompts, cutoff_len)?;
            let next_tokens: Vec<_> = (0..SEQUENCES).map(|sequence| (sequence, 0)).collect();
            generation.decode(device, &next_tokens)?;
            let params = SamplingParams { vocab_size: 1, temperature: 1.0, top_k: None, top_p: 1.0 };
            generation.sample(device, &[0.0; SEQUENCES], params)
        })?;
        let working_bytes = dry_run.take_peak().stack - stack_before - Generation::cache_bytes(model, &prompts)?;
        Ok(Self { strategy, cutoff_len, working_bytes })
    }

    /// The memory for sampling this many `sequences` of `cutoff_len` at once, with their cache.
    pub fn bytes(&self, model: &Model, sequences: usize) -> fthost_backend::Result<usize> {
        let prompts = [Prompt { ids: &[], sequences, max_fed_tokens: self.cutoff_len }];
        Ok(self.working_bytes + Generation::cache_bytes(model, &prompts)?)
    }

    pub fn sample(
        &self,
        device: &mut Device,
        model: &Model,
        bindings: &ParamBindings,
        request: &SampleRequest,
        rank_info: RankInfo,
        is_stop: StopCheck,
    ) -> Result<Vec<Completion>> {
        if model.vocab_size() > MAX_SAMPLING_VOCAB {
            return Err(Error::unsupported(format!("sampling takes a vocabulary of at most {MAX_SAMPLING_VOCAB}")));
        }
        let call = SampleCall { sampler: self, model, bindings, request };
        let mut completions = vec![Completion::default(); request.prompts.len()];
        let own_prompts = call.prompts_of_rank(rank_info);
        let mut waiting = &own_prompts[..];
        while !waiting.is_empty() {
            let (wave, later) = waiting.split_at(call.wave_len(waiting, device.free_stack_bytes()));
            device.scope(|device| call.sample_wave(device, wave, &mut completions, is_stop))?;
            waiting = later;
        }
        Ok(completions)
    }
}

/// One request being served. A *wave* is a list of prompt indices whose completions are sampled together.
struct SampleCall<'a> {
    sampler: &'a Sampler,
    model: &'a Model,
    bindings: &'a ParamBindings,
    request: &'a SampleRequest<'a>,
}

impl SampleCall<'_> {
    /// The most tokens that the completion of this prompt may have.
    fn max_new_tokens(&self, prompt: usize) -> usize {
        self.request.max_new_tokens.min(self.sampler.cutoff_len - self.request.prompts[prompt].len())
    }

    /// Returns this rank's prompts, sorted. Identical prompts are then neighbours, and mostly go to the same rank.
    fn prompts_of_rank(&self, RankInfo { rank, world_size }: RankInfo) -> Vec<usize> {
        let prompts = self.request.prompts;
        let mut sorted: Vec<_> = (0..prompts.len()).filter(|prompt| self.max_new_tokens(*prompt) > 0).collect();
        sorted.sort_by_key(|prompt| &prompts[*prompt]);
        let start_of = |rank: usize| (rank * sorted.len()).div_ceil(world_size);
        sorted[start_of(rank)..start_of(rank + 1)].to_vec()
    }

    /// Merges identical neighbours, which then share one prefill and the prompt's part of the cache.
    fn distinct_prompts(&self, wave: &[usize]) -> Vec<Prompt<'_>> {
        let prompts = self.request.prompts;
        let merge = |identical: &[usize]| Prompt {
            ids: &prompts[identical[0]],
            sequences: identical.len(),
            // The last token is sampled, but never fed back.
            max_fed_tokens: self.max_new_tokens(identical[0]) - 1,
        };
        wave.chunk_by(|a, b| prompts[*a] == prompts[*b]).map(merge).collect()
    }

    /// Returns how many of the `waiting` prompts the next wave takes. The plan always has room for one.
    fn wave_len(&self, waiting: &[usize], free_bytes: usize) -> usize {
        let fits = |len: &usize| {
            let cache_bytes = Generation::cache_bytes(self.model, &self.distinct_prompts(&waiting[..*len]));
            cache_bytes.is_ok_and(|cache_bytes| cache_bytes + self.sampler.working_bytes <= free_bytes)
        };
        let longest = (2..=waiting.len().min(Generation::MAX_SEQUENCES)).take_while(fits).last().unwrap_or(1);
        // Waves are made about equal, since a small last wave would take as long as a full one.
        let waves = waiting.len().div_ceil(longest);
        waiting.len().div_ceil(waves)
    }

    /// The random number in [0, 1) that chooses a completion's token at `position`.
    fn uniform(&self, prompt: usize, position: u64) -> f32 {
        let SampleRequest { seed, call, first_prompt_number, .. } = *self.request;
        let bits = Dropout::seed(&[seed, call, (first_prompt_number + prompt) as u64, position]);
        (bits >> 8) as f32 / 16_777_216.0
    }

    fn sample_wave(
        &self,
        device: &mut Device,
        wave: &[usize],
        completions: &mut [Completion],
        is_stop: StopCheck,
    ) -> Result<()> {
        let Sampler { strategy, cutoff_len, .. } = self.sampler;
        let prompts = self.distinct_prompts(wave);
        let mut generation = Generation::prefill(device, self.model, self.bindings, strategy, &prompts, *cutoff_len)
            .map_err(device_error)?;
        // The sequences that have not ended, as indices into `wave`.
        let mut active: Vec<_> = (0..wave.len()).collect();
        for position in 0.. {
            let uniforms: Vec<_> = active.iter().map(|sequence| self.uniform(wave[*sequence], position)).collect();
            let sampled = generation.sample(device, &uniforms, self.request.params).map_err(device_error)?;
            let mut next_tokens = Vec::new();
            for (sequence, (id, log_prob)) in active.into_iter().zip(sampled) {
                if log_prob.is_nan() {
                    let message = "the model's logits are not finite; load or reset the adapter";
                    return Err(Error::failed(Reason::Diverged, message));
                }
                let prompt = wave[sequence];
                let completion = &mut completions[prompt];
                completion.tokens.push(id);
                completion.log_probs.push(log_prob.into());
                completion.stopped = is_stop(prompt, &completion.tokens)?;
                if !completion.stopped && completion.tokens.len() < self.max_new_tokens(prompt) {
                    next_tokens.push((sequence, id));
                }
            }
            if next_tokens.is_empty() {
                break;
            }
            generation.decode(device, &next_tokens).map_err(device_error)?;
            active = next_tokens.into_iter().map(|(sequence, _)| sequence).collect();
        }
        Ok(())
    }
}
