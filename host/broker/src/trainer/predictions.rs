//! A trainer's calls for whole sequences: every token's score with the likeliest ids, soft targets, and rewards.
//!
//! With many ids for each token, one long sequence may be more than a part can hold. It then becomes several rows. Each
//! has all of the sequence's tokens and predicts some of them, so the model sees the same input in each.

use fthost_protocol::{Call, PART_IDS, PART_TOKENS, Reply, TrainerInfo};
use fthost_types::{Bytes, Error, F32Bits, Policy, Reason, Result, ScoredRow, SoftExample, SoftTargets, TokenScores};
use serde::Deserialize;

use super::{TOKENS_PER_ROW, Trainer, split_into_parts};
use crate::arguments::{
    CALL_LIMITS, bad_argument, check_each, check_sequence, check_weights, checked_policy, checked_temperature,
    parse_options, require,
};
use crate::errors::{expect_message, unexpected_message};

/// Some of the predicted tokens of one of a call's sequences.
struct Window {
    /// The sequence's index in the call.
    sequence: usize,
    /// The number of the sequence's tokens that the model reads.
    len: usize,
    positions: Vec<u32>,
}

impl Window {
    /// Cuts a sequence's predicted `positions` into windows that each fit a part, with `ids` for each position.
    fn split(sequence: usize, positions: Vec<u32>, ids: usize) -> Vec<Self> {
        let len = positions.last().map_or(0, |last| *last as usize + 1);
        let window = |positions: &[u32]| Self { sequence, len, positions: positions.to_vec() };
        if positions.is_empty() {
            // A worker must still count the row, since a pending gradient of zero makes a step too.
            return vec![window(&[])];
        }
        // One id for each token is no more than an ordinary example has, and that is never cut.
        positions.chunks(if ids > 1 { PART_IDS / ids } else { usize::MAX }).map(window).collect()
    }

    /// The window's share of a part, in tokens.
    fn size(&self, ids: usize) -> usize {
        TOKENS_PER_ROW + self.len.max((self.positions.len() * ids).div_ceil(PART_IDS / PART_TOKENS))
    }

    fn row(&self, tokens: &[u32]) -> ScoredRow {
        ScoredRow { tokens: tokens[..self.len].to_vec(), positions: self.positions.clone() }
    }

    /// Picks the entries of the window's positions from `all`, which has `per_token` for every token.
    fn gather<T: Copy>(&self, all: &[T], per_token: usize) -> Vec<T> {
        let entries_at = |position: &u32| &all[*position as usize * per_token..][..per_token];
        self.positions.iter().flat_map(entries_at).copied().collect()
    }

    /// Writes `found`, which a worker returned for the window's positions, to their places in `all`.
    fn scatter<T: Copy + Into<U>, U>(&self, all: &mut [U], found: &[T], per_token: usize) -> Result<()> {
        if found.len() != self.positions.len() * per_token {
            return Err(unexpected_message());
        }
        for (index, value) in found.iter().enumerate() {
            let position = self.positions[index / per_token] as usize;
            all[position * per_token + index % per_token] = (*value).into();
        }
        Ok(())
    }
}

fn check_sequences(sequences: &[Vec<u32>], info: &TrainerInfo) -> Result<()> {
    check_each("sequences", sequences, |tokens| check_sequence(tokens, info))
}

fn check_soft_example(example: &SoftExample, info: &TrainerInfo) -> Result<()> {
    let SoftExample { tokens, targets_per_token, targets, weights } = example;
    let limit = CALL_LIMITS.targets_per_token;
    require((1..=limit).contains(targets_per_token), || {
        format!("has {targets_per_token} targets per token; expected 1 to {limit}")
    })?;
    check_sequence(tokens, info)?;
    let expected = tokens.len() * targets_per_token;
    require(targets.len() == expected && weights.len() == expected, || {
        let found = format!("has {} targets and {} weights", targets.len(), weights.len());
        format!("{found}; expected {expected} of each, which is {targets_per_token} for every token, the first too")
    })?;
    if let Some(index) = targets.iter().position(|id| *id as usize >= info.vocab_size) {
        let found = format!("targets[{index}] is {}", targets[index]);
        return Err(bad_argument(format!("{found}; expected an id below {}", info.vocab_size)));
    }
    check_weights(weights, *targets_per_token)
}

/// Returns the indices of the tokens to predict: those with any weight, or with `all_positions` all but the first.
fn predicted_positions(example: &SoftExample, all_positions: bool) -> Vec<u32> {
    let by_token = (0..).zip(example.weights.chunks(example.targets_per_token)).skip(1);
    let predicted = by_token.filter(|(_, weights)| all_positions || weights.iter().any(|weight| *weight != 0.0));
    predicted.map(|(position, _)| position).collect()
}

/// Refuses a call of `score-tokens` whose result would be too large.
fn check_result_size(sequences: &[Vec<u32>], top_k: usize) -> Result<()> {
    let bytes_per_token = size_of::<f32>() + top_k * (size_of::<u32>() + size_of::<f32>());
    let most_tokens = CALL_LIMITS.call_bytes / bytes_per_token;
    let tokens: usize = sequences.iter().map(Vec::len).sum();
    if tokens > most_tokens {
        let limit = Bytes::from(CALL_LIMITS.call_bytes);
        let found = format!("the scores of {tokens} tokens with a top_k of {top_k} would pass the limit of {limit}");
        return Err(Error::invalid(Reason::TooLarge, format!("{found}; lower top_k, or pass {most_tokens} at most")));
    }
    Ok(())
}

impl Trainer {
    /// Scores every token of each sequence, and finds the likeliest ids in its place. The first token gets zeros.
    pub async fn score_tokens(&self, sequences: Vec<Vec<u32>>, options: &str) -> Result<Vec<TokenScores>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Options {
            temperature: Option<f32>,
            policy: Option<String>,
            top_k: Option<usize>,
        }
        let given: Options = parse_options(options)?;
        let temperature = checked_temperature(given.temperature, false)?;
        let policy = checked_policy(given.policy, &self.info)?;
        let top_k = given.top_k.unwrap_or(0);
        let limit = CALL_LIMITS.top_k.min(self.info.vocab_size);
        require(top_k <= limit, || format!("options: top_k is {top_k}; expected 0 to {limit}"))?;
        check_sequences(&sequences, &self.info)?;
        check_result_size(&sequences, top_k)?;

        let mut results = Vec::new();
        let mut windows = Vec::new();
        for (index, tokens) in sequences.iter().enumerate() {
            results.push(TokenScores {
                log_probs: vec![F32Bits::default(); tokens.len()],
                top_ids: vec![0; tokens.len() * top_k],
                top_log_probs: vec![F32Bits::default(); tokens.len() * top_k],
            });
            windows.extend(Window::split(index, (1..tokens.len() as u32).collect(), top_k));
        }
        for part in split_into_parts(windows, |window| window.size(top_k)) {
            let rows = part.iter().map(|window| window.row(&sequences[window.sequence])).collect();
            let reply = self.call(Call::ScoreTokens { rows, top_k, temperature, policy }).await?;
            for (window, found) in part.iter().zip(expect_message!(reply, Reply::TokenScores(scores) => scores)?) {
                let result = &mut results[window.sequence];
                window.scatter(&mut result.log_probs, &found.log_probs, 1)?;
                window.scatter(&mut result.top_ids, &found.top_ids, top_k)?;
                window.scatter(&mut result.top_log_probs, &found.top_log_probs, top_k)?;
            }
        }
        Ok(results)
    }

    /// Returns the log-probability of each target of each example.
    pub async fn score_targets(&self, batch: Vec<SoftExample>, options: &str) -> Result<Vec<Vec<f32>>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Options {
            temperature: Option<f32>,
            policy: Option<String>,
            all_positions: Option<bool>,
        }
        let given: Options = parse_options(options)?;
        let temperature = checked_temperature(given.temperature, false)?;
        let policy = checked_policy(given.policy, &self.info)?;
        let call = |rows, targets| Call::ScoreTargets { rows, targets, temperature, policy };
        self.call_with_targets(&batch, given.all_positions.unwrap_or(false), call).await
    }

    /// Adds the gradient of the targets' weighted cross-entropy, and returns the log-probability of each target.
    pub async fn forward_backward_targets(&self, batch: Vec<SoftExample>, options: &str) -> Result<Vec<Vec<f32>>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Options {
            temperature: Option<f32>,
            all_positions: Option<bool>,
        }
        self.check_trainable()?;
        let given: Options = parse_options(options)?;
        let temperature = checked_temperature(given.temperature, false)?;
        let call = |rows, targets| Call::ForwardBackwardTargets { rows, targets, temperature };
        self.call_with_targets(&batch, given.all_positions.unwrap_or(false), call).await
    }

    /// Makes one `call` for each part of `batch`. The examples of a part have equally many targets for each token.
    async fn call_with_targets(
        &self,
        batch: &[SoftExample],
        all_positions: bool,
        call: impl Fn(Vec<ScoredRow>, Vec<SoftTargets>) -> Call,
    ) -> Result<Vec<Vec<f32>>> {
        check_each("batch", batch, |example| check_soft_example(example, &self.info))?;
        let mut results: Vec<_> = batch.iter().map(|example| vec![0.0; example.targets.len()]).collect();
        for per_token in 1..=CALL_LIMITS.targets_per_token {
            let mut windows = Vec::new();
            for (index, example) in batch.iter().enumerate() {
                if example.targets_per_token == per_token {
                    windows.extend(Window::split(index, predicted_positions(example, all_positions), per_token));
                }
            }
            for part in split_into_parts(windows, |window| window.size(per_token)) {
                let mut rows = Vec::new();
                let mut targets = Vec::new();
                for window in &part {
                    let example = &batch[window.sequence];
                    rows.push(window.row(&example.tokens));
                    targets.push(SoftTargets {
                        ids: window.gather(&example.targets, per_token),
                        weights: window.gather(&example.weights, per_token),
                    });
                }
                let reply = self.call(call(rows, targets)).await?;
                for (window, found) in part.iter().zip(expect_message!(reply, Reply::Scores(scores) => scores)?) {
                    window.scatter(&mut results[window.sequence], &found, per_token)?;
                }
            }
        }
        Ok(results)
    }

    /// Returns a reward model's score of each sequence.
    pub async fn rewards(&self, sequences: Vec<Vec<u32>>, options: &str) -> Result<Vec<f32>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Options {
            policy: Option<String>,
        }
        require(self.info.reward_model, || {
            let remedy = "open a trainer with `stage: rm`, and the reward model as its `adapter_name_or_path`";
            format!("the trainer has no value head to compute rewards with; {remedy}")
        })?;
        let given: Options = parse_options(options)?;
        let policy = checked_policy(given.policy, &self.info)?;
        require(policy != Policy::Base, || {
            "options: policy is base, which has no value head; expected current, initial or a snapshot".to_owned()
        })?;
        check_sequences(&sequences, &self.info)?;

        let mut rewards = Vec::new();
        for sequences in split_into_parts(sequences, |tokens| TOKENS_PER_ROW + tokens.len()) {
            let reply = self.call(Call::Rewards { sequences, policy }).await?;
            let scores = expect_message!(reply, Reply::Scores(scores) => scores)?;
            rewards.extend(scores.into_iter().flatten().map(f32::from));
        }
        Ok(rewards)
    }
}
