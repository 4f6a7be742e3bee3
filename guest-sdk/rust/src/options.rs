//! The settings of a trainer's calls.

use std::fmt;

use serde_json::{Map, Value};

pub use crate::bindings::training::Adamw;
use crate::number;

impl Adamw {
    /// Returns LLaMA-Factory's default settings: no weight decay, and gradients clipped to a norm of one.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weight_decay: 0.0, max_grad_norm: Some(1.0) }
    }
}

/// The adapter under which a call scores or samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// The adapter as it has been trained so far.
    Current,
    /// The adapter as it was when the trainer opened.
    Initial,
    /// The base model, with no adapter.
    Base,
}

/// The options of a call that scores, trains or samples.
///
/// A call refuses any option that it does not take. `Display` gives the JSON that is sent to the host.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Options(Map<String, Value>);

impl Options {
    /// Returns the defaults, which select the model's own distribution under its current adapter.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets any option, including those with no method of their own.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    /// Sets the temperature that divides the logits. In sampling, zero means greedy decoding.
    pub fn temperature(self, value: f64) -> Self {
        self.set("temperature", number(value))
    }

    /// Selects the adapter that scores or samples.
    pub fn policy(self, policy: Policy) -> Self {
        let name = match policy {
            Policy::Current => "current",
            Policy::Initial => "initial",
            Policy::Base => "base",
        };
        self.set("policy", name)
    }

    /// Limits the length of each completion. By default, it may have as many tokens as `cutoff_len` leaves room for.
    pub fn max_new_tokens(self, count: usize) -> Self {
        self.set("max_new_tokens", count)
    }

    /// Samples only from the `count` likeliest tokens.
    pub fn top_k(self, count: usize) -> Self {
        self.set("top_k", count)
    }

    /// Samples only from the likeliest tokens whose probabilities add up to `probability` (nucleus sampling).
    pub fn top_p(self, probability: f64) -> Self {
        self.set("top_p", number(probability))
    }

    /// Seeds the sampling, so that the call can be repeated. Without a seed, each call uses new random numbers.
    pub fn seed(self, seed: u64) -> Self {
        self.set("seed", seed)
    }

    /// Sets the texts or token ids that end a completion. They replace the template's own.
    pub fn stop(self, stops: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.set("stop", Value::from_iter(stops))
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Value::Object(self.0.clone()).fmt(f)
    }
}
