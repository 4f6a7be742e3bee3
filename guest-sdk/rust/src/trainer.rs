//! The single steps of training, for experiments that write their own loop.

use std::ops::{Bound, RangeBounds};
use std::path::Path;

use serde_json::Value;

use crate::bindings::training;
use crate::{Adamw, Chat, Completion, Config, Example, Options, Result, Row, number, parse_details};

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

    /// Adds the gradient of -Σ weight · log-prob to the pending gradient, and returns the log-probabilities. Weights
    /// may be negative, and `lora_dropout` applies.
    pub fn forward_backward(&self, batch: &[Example]) -> Result<Vec<Vec<f32>>> {
        self.forward_backward_with(batch, &Options::new())
    }

    /// Works as [`Self::forward_backward`] does, with the option `temperature`.
    pub fn forward_backward_with(&self, batch: &[Example], options: &Options) -> Result<Vec<Vec<f32>>> {
        Ok(log_probs(self.0.forward_backward(batch, &options.to_string())?))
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

    /// Adds named metrics to the log, the progress display and the plots of `output_dir`.
    pub fn log<'a>(&self, metrics: impl IntoIterator<Item = (&'a str, f64)>) -> Result {
        let entry: Value = metrics.into_iter().map(|(key, value)| (key, number(value))).collect();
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
