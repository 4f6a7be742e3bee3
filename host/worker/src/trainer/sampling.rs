//! A trainer's `sample`. The engine samples token ids, and this module adds what needs text: stop strings and streaming.

use fthost_data::Tokenizer;
use fthost_engine::SampleRequest;
use fthost_model::SamplingParams;
use fthost_protocol::Event;
use fthost_types::{Completion, Result, SamplingOptions};

use super::Trainer;

/// A character has at most this many bytes, and so at most this many tokens.
const MAX_CHAR_BYTES: usize = 4;

impl Trainer<'_> {
    /// `first` is the number of `prompts[0]` in the guest's call, which the broker may have cut into parts.
    pub(super) fn sample(
        &mut self,
        prompts: &[Vec<u32>],
        first: usize,
        options: &SamplingOptions,
    ) -> Result<Vec<Completion>> {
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
        let mut completions = self.engine.sample(&request, &mut is_stop)?;

        // A completion's text leaves out the stop token or the stop string that ended it.
        for (completion, prompt) in completions.iter_mut().zip(prompts) {
            let tokens = &completion.tokens;
            let text_len = tokens.len() - usize::from(ends_with_stop_id(tokens, options));
            completion.text = tokenizer.decode_after(prompt, &tokens[..text_len])?;
            if let Some(stop) = find_stop_text(&completion.text, options) {
                completion.text.truncate(stop);
            }
        }
        Ok(completions)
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
