//! Samples completions in the room that training leaves idle: as many at a time as their caches fit in it.

use fthost_backend::{Device, Dropout, MAX_SAMPLING_VOCAB};
use fthost_data::Tokenizer;
use fthost_model::{Generation, Model, Prompt, SamplingParams, device_error};
use fthost_protocol::Event;
use fthost_types::{Completion, Error, RankInfo, Reason, Result, SamplingOptions, Strategy};

use crate::link::Outbox;

/// What a plan sets aside for sampling, besides the cache.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    pub strategy: Strategy,
    pub cutoff_len: usize,
    pub working_bytes: usize,
}

/// One part of a guest's call.
pub struct Request<'a> {
    pub prompts: &'a [Vec<u32>],
    pub options: &'a SamplingOptions,
    /// With a prompt's index in the call, these name its random stream.
    pub stream: [u64; 2],
    pub first: usize,
    /// It leaves other workers' completions empty.
    pub rank_info: RankInfo,
    pub outbox: &'a Outbox,
    pub tokenizer: &'a Tokenizer,
    /// The ids that are not padding.
    pub allowed: usize,
}

impl Sampler {
    /// Runs the largest prefill, step and draw, and returns what their cache took.
    pub fn rehearse(&self, device: &mut Device, decoder: &Model) -> fthost_backend::Result<usize> {
        const MOST: usize = Generation::MAX_SEQUENCES;
        let prompts = [Prompt { ids: &vec![0; self.cutoff_len], sequences: MOST, growth: 1 }];
        let mut generation = Generation::start(device, decoder, &self.strategy, &prompts, self.cutoff_len)?;
        generation.feed(device, &(0..MOST).map(|sequence| (sequence, 0)).collect::<Vec<_>>())?;
        generation.draw(
            device,
            &[0.0; MOST],
            SamplingParams { allowed: 1, temperature: 1.0, top_k: None, top_p: 1.0 },
        )?;
        Generation::cache_bytes(decoder, &prompts)
    }

    /// What so many sequences of `cutoff_len` need in all.
    pub fn bytes(&self, decoder: &Model, sequences: usize) -> fthost_backend::Result<usize> {
        let prompts = [Prompt { ids: &[], sequences, growth: self.cutoff_len }];
        Ok(self.working_bytes + Generation::cache_bytes(decoder, &prompts)?)
    }

    fn most_new(&self, request: &Request, index: usize) -> usize {
        request.options.max_new_tokens.min(self.cutoff_len - request.prompts[index].len())
    }

    /// Identical prompts must be neighbours in `indices`.
    fn grouped<'a>(&self, request: &Request<'a>, indices: &[usize]) -> Vec<Prompt<'a>> {
        let same = indices.chunk_by(|a, b| request.prompts[*a] == request.prompts[*b]);
        // The last token is drawn, but never fed.
        same.map(|same| Prompt {
            ids: &request.prompts[same[0]],
            sequences: same.len(),
            growth: self.most_new(request, same[0]) - 1,
        })
        .collect()
    }

    pub fn sample(&self, device: &mut Device, decoder: &Model, request: &Request) -> Result<Vec<Completion>> {
        if decoder.vocab_size() > MAX_SAMPLING_VOCAB {
            return Err(Error::unsupported(format!("sampling takes a vocabulary of at most {MAX_SAMPLING_VOCAB}")));
        }
        let mut completions = vec![Completion::default(); request.prompts.len()];
        let mut order: Vec<_> = (0..completions.len()).filter(|index| self.most_new(request, *index) > 0).collect();
        order.sort_by_key(|index| &request.prompts[*index]);

        // Identical prompts mostly stay with one worker.
        let [start, end] =
            [0, 1].map(|next| ((request.rank_info.rank + next) * order.len()).div_ceil(request.rank_info.world_size));
        let mut waiting = &order[start..end];
        let room = device.free_stack_bytes();
        while !waiting.is_empty() {
            let fits = |count: &usize| {
                let cache = Generation::cache_bytes(decoder, &self.grouped(request, &waiting[..*count]));
                cache.is_ok_and(|cache| cache + self.working_bytes <= room)
            };
            let most = (2..=waiting.len().min(Generation::MAX_SEQUENCES)).take_while(fits).last().unwrap_or(1);
            // Waves of about one size, since a last small one would be as slow as a full one.
            let (wave, later) = waiting.split_at(waiting.len().div_ceil(waiting.len().div_ceil(most)));
            device.scope(|device| self.grow(device, decoder, request, wave, &mut completions))?;
            waiting = later;
        }
        for (completion, prompt) in completions.iter_mut().zip(request.prompts) {
            let has_stop_token = completion.tokens.last().is_some_and(|last| request.options.stop_ids.contains(last));
            completion.text = request
                .tokenizer
                .decode_after(prompt, &completion.tokens[..completion.tokens.len() - usize::from(has_stop_token)])?;
            completion.text.truncate(first_stop(&completion.text, request.options).unwrap_or(usize::MAX));
        }
        Ok(completions)
    }

    fn grow(
        &self,
        device: &mut Device,
        decoder: &Model,
        request: &Request,
        wave: &[usize],
        all: &mut [Completion],
    ) -> Result<()> {
        let SamplingOptions { temperature, top_k, top_p, .. } = *request.options;
        let sampling = SamplingParams { allowed: request.allowed, temperature, top_k, top_p };
        let prompts = self.grouped(request, wave);
        let mut generation =
            Generation::start(device, decoder, &self.strategy, &prompts, self.cutoff_len).map_err(device_error)?;
        let mut growing: Vec<_> = (0..wave.len()).map(|sequence| (sequence, 0)).collect();
        let mut streamed = 0;
        for position in 0.. {
            let uniform = |(sequence, _): &(usize, u32)| {
                let [seed, call] = request.stream;
                (Dropout::seed(&[seed, call, (request.first + wave[*sequence]) as u64, position]) >> 8) as f32
                    / 16_777_216.0
            };
            let drawn = generation
                .draw(device, &growing.iter().map(uniform).collect::<Vec<_>>(), sampling)
                .map_err(device_error)?;
            for ((sequence, _), (id, log_prob)) in std::mem::take(&mut growing).into_iter().zip(drawn) {
                if log_prob.is_nan() {
                    return Err(Error::failed(
                        Reason::Diverged,
                        "the model's logits are not finite; load or reset the adapter",
                    ));
                }
                let completion = &mut all[wave[sequence]];
                completion.tokens.push(id);
                completion.log_probs.push(log_prob.into());
                completion.stopped = request.options.stop_ids.contains(&id)
                    || ends_in_stop_text(&request.prompts[wave[sequence]], &completion.tokens, request)?;
                if request.options.streams && wave[sequence] == 0 && !completion.stopped {
                    // A character may take several tokens.
                    let text = request.tokenizer.decode_after(&request.prompts[0], &completion.tokens)?;
                    let piece = text.trim_end_matches(char::REPLACEMENT_CHARACTER).get(streamed..).unwrap_or_default();
                    streamed += piece.len();
                    request.outbox.event(Event::Text(piece.to_owned()));
                }
                if !completion.stopped && completion.tokens.len() < self.most_new(request, wave[sequence]) {
                    growing.push((sequence, id));
                }
            }
            if growing.is_empty() {
                break;
            }
            generation.feed(device, &growing).map_err(device_error)?;
        }
        Ok(())
    }
}

fn first_stop(text: &str, options: &SamplingOptions) -> Option<usize> {
    options.stop_texts.iter().filter_map(|stop| text.find(stop.as_str())).min()
}

/// Only the last tokens are decoded, and all of them just to confirm a find, or where the last begin inside a character.
fn ends_in_stop_text(prompt: &[u32], tokens: &[u32], request: &Request) -> Result<bool> {
    let Some(longest) = request.options.stop_texts.iter().map(String::len).max() else { return Ok(false) };
    let has_stop = |text: &str| first_stop(text, request.options).is_some();
    let last = request.tokenizer.decode(&tokens[tokens.len().saturating_sub(longest + 4)..])?;
    let is_likely = tokens.len() <= longest + 4 || has_stop(&last) || last.starts_with(char::REPLACEMENT_CHARACTER);
    Ok(is_likely && has_stop(&request.tokenizer.decode_after(prompt, tokens)?))
}
