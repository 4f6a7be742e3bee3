//! The single steps of training, for experiments that write their own loop.

use std::ops::{Bound, RangeBounds};
use std::path::Path;

use serde_json::{Value, json};

use crate::bindings::training;
use crate::error::require;
use crate::{
    Adamw, Chat, Completion, Config, Example, LossReport, Options, Result, Rollout, Row, SoftExample, TokenScores,
    number, parse_details,
};

/// A model with its adapter and its optimizer state.
///
/// All of a trainer's memory is reserved when it opens, and returned when it is dropped. A call that gives
/// [`Error::Invalid`](crate::Error::Invalid) has changed nothing.
#[derive(Debug)]
pub struct Trainer(training::Trainer);

/// A description of a trainer, from [`Trainer::info`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The number of optimizer steps so far.
    pub step: u64,
    /// The most tokens that one sequence may have.
    pub cutoff_len: usize,
    /// The size of the vocabulary.
    pub vocab_size: usize,
    /// The id of the beginning-of-sequence token, if there is one.
    pub bos_token_id: Option<u32>,
    /// The ids of the tokens that end a completion by default.
    pub stop_token_ids: Vec<u32>,
    /// The number of rows in [`Split::Train`].
    pub train_rows: u64,
    /// The number of rows in [`Split::Eval`].
    pub eval_rows: u64,
    /// The memory that is reserved for the trainer.
    pub planned_bytes: u64,
    /// The names of the trainer's snapshots.
    pub snapshots: Vec<String>,
    /// The whole description as JSON, which also has the `device` and the `limits` of one call.
    pub details: Value,
}

/// A part of the config's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// The rows to train on.
    Train,
    /// The rows of `eval_dataset`, or those that `val_size` holds out.
    Eval,
}

fn log_probs(scores: Vec<training::Scores>) -> Vec<Vec<f32>> {
    scores.into_iter().map(|scores| scores.log_probs).collect()
}

fn preference_pairs(pairs: &[[Example; 2]]) -> Vec<training::PreferencePair> {
    pairs.iter().cloned().map(|[chosen, rejected]| training::PreferencePair { chosen, rejected }).collect()
}

impl Trainer {
    /// Loads the model and reserves the trainer's memory. It takes the leanest plan, unless the config has a
    /// `memory_budget`.
    ///
    /// The config needs no dataset. With `do_train: false`, nothing is reserved for gradients.
    pub fn open(config: &Config) -> Result<Self> {
        Ok(Self(training::Trainer::open(&config.to_string())?))
    }

    /// Returns the trainer's step, limits, special tokens and numbers of rows.
    pub fn info(&self) -> Info {
        let details = parse_details(&self.0.info());
        let count = |value: &Value| value.as_u64().unwrap_or_default();
        let id = |id: &Value| id.as_u64().map(|id| id as u32);
        Info {
            step: count(&details["step"]),
            cutoff_len: count(&details["cutoff_len"]) as usize,
            vocab_size: count(&details["vocab_size"]) as usize,
            bos_token_id: id(&details["bos_token_id"]),
            stop_token_ids: details["stop_token_ids"].as_array().into_iter().flatten().filter_map(id).collect(),
            train_rows: count(&details["rows"]["train"]),
            eval_rows: count(&details["rows"]["eval"]),
            planned_bytes: count(&details["planned_bytes"]),
            snapshots: serde_json::from_value(details["snapshots"].clone()).unwrap_or_default(),
            details,
        }
    }

    /// Starts again with a new adapter, seed and dataset, and keeps the loaded model. The config must name the same
    /// model, and fit in the memory that is already reserved.
    pub fn reset(&self, config: &Config) -> Result {
        Ok(self.0.reset(&config.to_string())?)
    }

    /// Tokenizes `text`. It adds no special token, and never truncates.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode(text)?)
    }

    /// Turns tokens into text, in which special tokens are spelled out.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.0.decode(tokens)?)
    }

    /// Applies the chat template and tokenizes the result. A chat that ends with the user gives a prompt to sample
    /// from.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Row> {
        Ok(self.0.encode_chat(&chat.to_string())?.into())
    }

    /// Returns a range of rows of the config's dataset, in file order. Pass `..` for all of them. A range that passes
    /// the end of the split gives fewer rows.
    pub fn examples(&self, split: Split, rows: impl RangeBounds<u64>) -> Result<Vec<Row>> {
        let start = match rows.start_bound() {
            Bound::Included(first) => *first,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match rows.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        let split = if split == Split::Train { "train" } else { "eval" };
        let count = end.saturating_sub(start).try_into().unwrap_or(u32::MAX);
        Ok(self.0.examples(split, start, count)?.into_iter().map(Row::from).collect())
    }

    /// Returns the log-probability of each token of each example, and zero where the weight is zero. Dropout is off,
    /// and no gradient is added.
    pub fn log_probs(&self, batch: &[Example]) -> Result<Vec<Vec<f32>>> {
        self.log_probs_with(batch, &Options::new())
    }

    /// Works as [`Self::log_probs`] does, with the options `temperature` and `policy`.
    pub fn log_probs_with(&self, batch: &[Example], options: &Options) -> Result<Vec<Vec<f32>>> {
        Ok(log_probs(self.0.log_probs(batch, &options.to_string())?))
    }

    /// Returns the log-probability of every token of each sequence. With the option `top_k`, it also returns the
    /// likeliest tokens at each position. The other options are `temperature` and `policy`.
    pub fn score_tokens(&self, sequences: &[Vec<u32>], options: &Options) -> Result<Vec<TokenScores>> {
        Ok(self.0.score_tokens(sequences, &options.to_string())?.into_iter().map(TokenScores::from).collect())
    }

    /// Returns the log-probability of each target of each example, and zeros at a token whose weights are all zero.
    /// The options are `all_positions`, `temperature` and `policy`.
    pub fn score_targets(&self, batch: &[SoftExample], options: &Options) -> Result<Vec<Vec<f32>>> {
        Ok(log_probs(self.0.score_targets(batch, &options.to_string())?))
    }

    /// Returns a reward model's score of each sequence, taken at its last token. The trainer's config must say
    /// `stage: rm`. The only option is `policy`.
    pub fn rewards(&self, sequences: &[Vec<u32>], options: &Options) -> Result<Vec<f32>> {
        Ok(self.0.rewards(sequences, &options.to_string())?)
    }

    /// Adds the gradient of -Σ weight · log-prob to the pending gradient, and returns the log-probabilities. Weights
    /// may be negative, and `lora_dropout` applies.
    pub fn forward_backward(&self, batch: &[Example]) -> Result<Vec<Vec<f32>>> {
        self.forward_backward_with(batch, &Options::new())
    }

    /// Works as [`Self::forward_backward`] does, with the option `temperature`.
    pub fn forward_backward_with(&self, batch: &[Example], options: &Options) -> Result<Vec<Vec<f32>>> {
        Ok(log_probs(self.0.forward_backward(batch, &options.to_string())?))
    }

    /// Works as [`Self::forward_backward`] does, with several targets for each token. It returns what
    /// [`Self::score_targets`] does. The options are `all_positions` and `temperature`.
    pub fn forward_backward_targets(&self, batch: &[SoftExample], options: &Options) -> Result<Vec<Vec<f32>>> {
        Ok(log_probs(self.0.forward_backward_targets(batch, &options.to_string())?))
    }

    /// Adds the gradient of the DPO loss of `[chosen, rejected]` pairs. The host scores them under the policy that the
    /// option `reference` names, and `lora_dropout` applies to the trained policy.
    ///
    /// The other options are `pref_loss`, `pref_beta`, `pref_ftx`, `dpo_label_smoothing`, `simpo_gamma`,
    /// `temperature`, `sum_loss` and `forward_only`.
    pub fn dpo(&self, pairs: &[[Example; 2]], options: &Options) -> Result<LossReport> {
        Ok(self.0.dpo(&preference_pairs(pairs), &[], &options.to_string())?.into())
    }

    /// Works as [`Self::dpo`] does, given the reference's log-probabilities of each pair. They may come from another
    /// model, or be kept from an earlier epoch. [`pair_log_probs`](crate::losses::pair_log_probs) computes them.
    pub fn dpo_against(&self, pairs: &[[Example; 2]], reference: &[[f64; 2]], options: &Options) -> Result<LossReport> {
        require(reference.len() == pairs.len(), "dpo_against needs the reference's log-probabilities of each pair")?;
        Ok(self.0.dpo(&preference_pairs(pairs), reference.as_flattened(), &options.to_string())?.into())
    }

    /// Adds the gradient of the clipped loss of PPO and GRPO. The loss is the weighted mean over tokens of
    /// -min(r · A, clamp(r, 1 ± clip) · A), where r = exp(log-prob - old log-prob) and A is the advantage.
    ///
    /// The options are `clip`, `clip_low`, `clip_high`, `temperature`, `sum_loss` and `forward_only`. `lora_dropout`
    /// applies.
    pub fn policy_gradient(&self, batch: &[Rollout], options: &Options) -> Result<LossReport> {
        Ok(self.0.policy_gradient(batch, &options.to_string())?.into())
    }

    /// Applies and clears the pending gradient, and returns its norm before clipping. If no gradient is pending, or its
    /// norm is not finite, no parameter changes.
    pub fn optim_step(&self, settings: Adamw) -> Result<f64> {
        Ok(self.0.optim_step(settings)?)
    }

    /// Clears the pending gradient without applying it.
    pub fn discard_gradient(&self) {
        self.0.discard_gradient();
    }

    /// Samples one completion for each prompt. Equal prompts share their prefill.
    pub fn sample(&self, prompts: &[Vec<u32>], options: &Options) -> Result<Vec<Completion>> {
        Ok(self.0.sample(prompts, &options.to_string())?.into_iter().map(Completion::from).collect())
    }

    /// Keeps a frozen copy of the adapter as it is now, which [`Options::snapshot`] can then select. It replaces a
    /// snapshot of that name. Snapshots outlast [`Self::load`] but not [`Self::reset`], and are not saved.
    pub fn snapshot(&self, name: &str) -> Result {
        Ok(self.0.snapshot(name)?)
    }

    /// Frees the snapshot of this name.
    pub fn drop_snapshot(&self, name: &str) -> Result {
        Ok(self.0.drop_snapshot(name)?)
    }

    /// Adds named metrics to the log, the progress display and the plots of `output_dir`.
    pub fn log<'a>(&self, metrics: impl IntoIterator<Item = (&'a str, f64)>) -> Result {
        let entry: Value = metrics.into_iter().map(|(key, value)| (key, number(value))).collect();
        Ok(self.0.log(&entry.to_string())?)
    }

    /// Works as [`Self::log`] does, with a JSON object whose values are numbers, texts or lists of texts. Only the
    /// numbers are plotted.
    pub fn log_json(&self, entry: &Value) -> Result {
        let mut entry = entry.clone();
        // The host would take a bare text such as "inf" for a number that is not finite.
        for value in entry.as_object_mut().into_iter().flat_map(|entry| entry.values_mut()) {
            if value.is_string() {
                *value = json!({ "text": value.take() });
            }
        }
        Ok(self.0.log(&entry.to_string())?)
    }

    /// Writes a PEFT adapter and its optimizer state to `dir`. The write is all or nothing.
    pub fn save(&self, dir: impl AsRef<Path>) -> Result {
        Ok(self.0.save(&dir.as_ref().to_string_lossy())?)
    }

    /// Restores the adapter and the optimizer state that [`Self::save`] wrote to `dir`.
    pub fn load(&self, dir: impl AsRef<Path>) -> Result {
        Ok(self.0.load(&dir.as_ref().to_string_lossy())?)
    }
}
