//! Samples completions in the memory that training leaves idle. As many are decoded together as their caches fit in it,
//! and a waiting prompt starts as soon as another completion ends.
//!
//! With longrope, all of a sequence's tokens get other angles once it passes a certain length, which outdates its
//! cache. A completion that gets there waits for the next *round*, which prefills it anew together with its prompt.

mod scheduler;
mod sizing;

use fthost_backend::{Device, Dropout, MAX_SAMPLING_VOCAB};
use fthost_model::{CacheSize, DecodeRow, Generation, Model, ParamBindings, SamplingParams, device_error};
use fthost_types::{Completion, Error, Policy, RankInfo, Reason, Result, Strategy};

use self::scheduler::{Admission, Capacity, PromptGroup, Running, Scheduler};
pub(crate) use self::sizing::MAX_WIDTH;
use self::sizing::WorkingMemory;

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
    working_memory: WorkingMemory,
}

impl Sampler {
    /// Measures sampling's working memory on a dry run.
    pub fn measure(
        dry_run: &mut Device,
        model: &Model,
        bindings: &ParamBindings,
        strategy: Strategy,
        cutoff_len: usize,
    ) -> fthost_backend::Result<Self> {
        let working_memory = WorkingMemory::measure(dry_run, model, bindings, &strategy, cutoff_len)?;
        Ok(Self { strategy, cutoff_len, working_memory })
    }

    /// The memory for sampling this many `sequences` of `cutoff_len` at once, with their cache.
    pub fn bytes(&self, model: &Model, sequences: usize) -> fthost_backend::Result<usize> {
        let cache = CacheSize { token_slots: sequences * self.cutoff_len, sequences };
        self.working_memory.total_bytes(model, Capacity { width: sequences, cache })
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
        let mut unfinished = call.prompts_of_rank(rank_info);
        let first_round = call.groups(&unfinished);
        call.run_round(device, first_round, &mut completions, is_stop)?;
        loop {
            unfinished.retain(|prompt| !call.is_finished(*prompt, &completions[*prompt]));
            if unfinished.is_empty() {
                break;
            }
            let ids_so_far = |prompt: &usize| [&request.prompts[*prompt][..], &completions[*prompt].tokens].concat();
            let sequences: Vec<_> = unfinished.iter().map(ids_so_far).collect();
            let groups = sequences.iter().zip(unfinished.chunks(1)).map(|(ids, prompt)| call.group(ids, prompt));
            call.run_round(device, groups.collect(), &mut completions, is_stop)?;
        }
        Ok(completions)
    }
}

/// One request being served.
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

    fn is_finished(&self, prompt: usize, completion: &Completion) -> bool {
        completion.stopped || completion.tokens.len() == self.max_new_tokens(prompt)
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
    fn groups<'a>(&'a self, sorted_prompts: &'a [usize]) -> Vec<PromptGroup<'a>> {
        let prompts = self.request.prompts;
        let merge = |identical: &'a [usize]| self.group(&prompts[identical[0]], identical);
        sorted_prompts.chunk_by(|a, b| prompts[*a] == prompts[*b]).map(merge).collect()
    }

    /// Makes the group of these identical `prompts`. `ids` are the prompt and all that earlier rounds added to it.
    fn group<'a>(&self, ids: &'a [u32], prompts: &'a [usize]) -> PromptGroup<'a> {
        // The last token is sampled, but never fed back.
        let longest_fed = self.request.prompts[prompts[0]].len() + self.max_new_tokens(prompts[0]) - 1;
        let longest_cached = self.model.longest_with_same_cache(ids.len()).unwrap_or(usize::MAX);
        PromptGroup { ids, prompts, max_fed_tokens: longest_fed.min(longest_cached) - ids.len() }
    }

    /// Returns the tokens at the end of a running completion that the current round has added.
    fn tokens_of_round<'c>(&self, running: &Running, completion: &'c Completion) -> &'c [u32] {
        &completion.tokens[running.prefilled_len() - self.request.prompts[running.prompt].len()..]
    }

    /// The random number in [0, 1) that chooses a completion's token at `position`.
    fn uniform(&self, prompt: usize, position: usize) -> f32 {
        let SampleRequest { seed, call, first_prompt_number, .. } = *self.request;
        let bits = Dropout::seed(&[seed, call, (first_prompt_number + prompt) as u64, position as u64]);
        (bits >> 8) as f32 / 16_777_216.0
    }

    /// Extends the completions of these groups in caches of their own, until each ends or outgrows its cache.
    fn run_round(
        &self,
        device: &mut Device,
        groups: Vec<PromptGroup>,
        completions: &mut [Completion],
        is_stop: StopCheck,
    ) -> Result<()> {
        if groups.is_empty() {
            return Ok(());
        }
        device.scope(|device| self.run_steps(device, groups, completions, is_stop))
    }

    /// Pushes the caches, and takes steps that each give every running sequence one token.
    fn run_steps(
        &self,
        device: &mut Device,
        groups: Vec<PromptGroup>,
        completions: &mut [Completion],
        is_stop: StopCheck,
    ) -> Result<()> {
        let Sampler { strategy, working_memory, .. } = self.sampler;
        let capacity = working_memory.capacity_for(self.model, &groups, device.free_stack_bytes());
        let generation =
            Generation::push(device, self.model, self.bindings, strategy, capacity.cache).map_err(device_error)?;
        let mut scheduler = Scheduler::new(groups, capacity);

        let mut running: Vec<Running> = Vec::new();
        while !scheduler.is_done() {
            let decode_row = |one: &Running| one.decode_row(self.tokens_of_round(one, &completions[one.prompt]));
            let decodes: Vec<_> = running.iter().map(decode_row).collect();
            let admission = scheduler.admit();
            self.forward(device, &generation, &admission, &decodes).map_err(device_error)?;
            running.extend(admission.started);
            if running.is_empty() {
                return Err(Error::failed(Reason::Internal, "a prompt does not fit in the empty KV cache"));
            }

            let sequences: Vec<_> = running.iter().map(|one| one.sequence as u32).collect();
            let uniforms: Vec<_> =
                running.iter().map(|one| self.uniform(one.prompt, completions[one.prompt].tokens.len())).collect();
            let sampled =
                generation.sample(device, &sequences, &uniforms, self.request.params).map_err(device_error)?;
            for (one, (id, log_prob)) in std::mem::take(&mut running).into_iter().zip(sampled) {
                if log_prob.is_nan() {
                    let message = "the model's logits are not finite; load or reset the adapter";
                    return Err(Error::failed(Reason::Diverged, message));
                }
                let completion = &mut completions[one.prompt];
                completion.tokens.push(id);
                completion.log_probs.push(log_prob.into());
                completion.stopped = is_stop(one.prompt, &completion.tokens)?;
                if completion.stopped || self.tokens_of_round(&one, completion).len() > one.max_fed_tokens() {
                    scheduler.finish(one);
                } else {
                    running.push(one);
                }
            }
        }
        Ok(())
    }

    /// Brings every sequence, whether it is new or under way, to where its next token can be sampled.
    fn forward(
        &self,
        device: &mut Device,
        generation: &Generation,
        admission: &Admission,
        decodes: &[DecodeRow],
    ) -> fthost_backend::Result {
        generation.forward(device, &admission.prefills, decodes, self.sampler.cutoff_len)?;
        for fork in &admission.forks {
            generation.fork(device, fork.from, fork.to)?;
        }
        Ok(())
    }
}
