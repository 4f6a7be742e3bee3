//! A trainer's `sample`. The engine samples token ids, and this module adds what needs text: stop strings and streaming.

use std::collections::VecDeque;
use std::rc::Rc;

use fthost_data::Tokenizer;
use fthost_engine::SampleRequest;
use fthost_model::SamplingParams;
use fthost_protocol::{Event, Reply};
use fthost_types::{Completion, Result, SamplingOptions};

use super::Trainer;
use crate::link::unexpected_message;

/// A character has at most this many bytes, and so at most this many tokens.
const MAX_CHAR_BYTES: usize = 4;

/// The vectors of a prompt and of its completion take as much memory as this many tokens, even when they are empty.
const TOKENS_PER_PROMPT: usize = 12;

/// Parts of a guest's call that are sampled together. One part is too small to keep a wide plan's KV cache full.
#[derive(Default)]
pub(super) struct SampleQueue {
    /// The prompts that wait to be sampled.
    prompts: Vec<Vec<u32>>,
    /// The number of prompts in each of the parts that they came in.
    part_lens: Vec<usize>,
    /// The most tokens that those prompts can have with their completions.
    tokens: usize,
    /// The parts that have been sampled, and that the broker has not fetched yet.
    sampled: VecDeque<SampledPart>,
}

/// The completions of one part. They get their text only when they are sent.
struct SampledPart {
    prompts: Vec<Vec<u32>>,
    completions: Vec<Completion>,
    options: Rc<SamplingOptions>,
}

impl Trainer<'_> {
    /// Queues a part, and samples the queue if that is full or if the part `is_last`. `first` is the number of
    /// `prompts[0]` in the guest's call.
    pub(super) fn queue_prompts(
        &mut self,
        prompts: Vec<Vec<u32>>,
        first: usize,
        is_last: bool,
        options: SamplingOptions,
    ) -> Result<Reply> {
        // A call that failed may have left parts behind.
        if first == 0 {
            self.sample_queue = SampleQueue::default();
        }
        let cutoff_len = self.config.settings.data.cutoff_len;
        let queue = &mut self.sample_queue;
        let first_queued = first - queue.prompts.len();
        for prompt in &prompts {
            queue.tokens += (prompt.len() + options.max_new_tokens).min(cutoff_len) + TOKENS_PER_PROMPT;
        }
        queue.part_lens.push(prompts.len());
        queue.prompts.extend(prompts);
        // The worker's own allowance holds the one part by which the queue passes the plan's room for it.
        if !is_last && queue.tokens < self.config.plan.queued_tokens {
            return Ok(Reply::Done);
        }

        let SampleQueue { prompts, part_lens, .. } = std::mem::take(queue);
        let mut completions = self.sample(&prompts, first_queued, &options)?.into_iter();
        let mut prompts = prompts.into_iter();
        let options = Rc::new(options);
        for len in part_lens {
            self.sample_queue.sampled.push_back(SampledPart {
                prompts: prompts.by_ref().take(len).collect(),
                completions: completions.by_ref().take(len).collect(),
                options: Rc::clone(&options),
            });
        }
        self.next_completions()
    }

    /// Hands over the oldest part that has been sampled.
    pub(super) fn next_completions(&mut self) -> Result<Reply> {
        let part = self.sample_queue.sampled.pop_front().ok_or_else(unexpected_message)?;
        let SampledPart { prompts, mut completions, options } = part;
        // A completion's text leaves out the stop token or the stop string that ended it.
        for (completion, prompt) in completions.iter_mut().zip(&prompts) {
            let tokens = &completion.tokens;
            let text_len = tokens.len() - usize::from(ends_with_stop_id(tokens, &options));
            completion.text = self.context.tokenizer.decode_after(prompt, &tokens[..text_len])?;
            if let Some(stop) = find_stop_text(&completion.text, &options) {
                completion.text.truncate(stop);
            }
        }
        Ok(Reply::Completions(completions))
    }

    /// Returns completions without their text. `first` is the number of `prompts[0]` in the guest's call.
    fn sample(&mut self, prompts: &[Vec<u32>], first: usize, options: &SamplingOptions) -> Result<Vec<Completion>> {
        if first == 0 && options.seed.is_none() {
            self.sample_calls += 1;
        }
        let tokenizer = &self.context.tokenizer;
        let outbox = self.context.worker.outbox();
        // A model's embeddings may be padded past the tokenizer's ids, and those rows are never sampled.
        let vocab_size = tokenizer.id_count().min(self.engine.model().vocab_size());
        let SamplingOptions { temperature, top_k, top_p, .. } = *options;
        let request = SampleRequest {
            prompts,
            max_new_tokens: options.max_new_tokens,
            params: SamplingParams { vocab_size, temperature, top_k, top_p },
            policy: options.policy,
            seed: options.seed.unwrap_or(self.seed),
            call: if options.seed.is_some() { 0 } else { self.sample_calls },
            first_prompt_number: first,
        };

        let mut streamed_bytes = 0;
        let mut is_stop = |index: usize, tokens: &[u32]| {
            if ends_with_stop_id(tokens, options) || ends_with_stop_text(tokenizer, &prompts[index], tokens, options)? {
                return Ok(true);
            }
            if options.streams && index == 0 {
                let text = tokenizer.decode_after(&prompts[0], tokens)?;
                // A character may take several tokens, and is held back until it is whole.
                let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
                let new_text = whole.get(streamed_bytes..).unwrap_or_default();
                streamed_bytes += new_text.len();
                outbox.event(Event::Text(new_text.to_owned()));
            }
            Ok(false)
        };
        self.engine.sample(&request, &mut is_stop)
    }
}

fn ends_with_stop_id(tokens: &[u32], options: &SamplingOptions) -> bool {
    tokens.last().is_some_and(|last| options.stop_ids.contains(last))
}

/// Returns the position of the first stop string in `text`.
fn find_stop_text(text: &str, options: &SamplingOptions) -> Option<usize> {
    options.stop_texts.iter().filter_map(|stop| text.find(stop.as_str())).min()
}

/// Decoding the whole completion after every token would take quadratic time. So this decodes only the last tokens, and
/// decodes all of them just to confirm a match, or if the last tokens begin inside a character.
fn ends_with_stop_text(
    tokenizer: &Tokenizer,
    prompt: &[u32],
    tokens: &[u32],
    options: &SamplingOptions,
) -> Result<bool> {
    let Some(longest_stop) = options.stop_texts.iter().map(String::len).max() else { return Ok(false) };
    let has_stop = |text: &str| find_stop_text(text, options).is_some();
    let tail_start = tokens.len().saturating_sub(longest_stop + MAX_CHAR_BYTES);
    let tail = tokenizer.decode(&tokens[tail_start..])?;
    let may_match = tail_start == 0 || has_stop(&tail) || tail.starts_with(char::REPLACEMENT_CHARACTER);
    Ok(may_match && has_stop(&tokenizer.decode_after(prompt, tokens)?))
}
