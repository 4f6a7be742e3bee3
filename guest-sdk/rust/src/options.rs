//! The settings of a trainer's calls.

use std::fmt;

use serde_json::{Map, Value};

pub use crate::bindings::training::Adamw;
use crate::number;

impl Adamw {
    /// With LLaMA-Factory's defaults: no weight decay, and gradients clipped to a norm of one.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weight_decay: 0.0, max_grad_norm: Some(1.0) }
    }
}

/// Which adapter scores or samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    Current,
    /// The adapter as it was opened.
    Initial,
    /// No adapter.
    Base,
}

/// A call refuses any that it does not take. It displays as the JSON that is sent.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Options(Map<String, Value>);

impl Options {
    /// The model's own distribution, under its current adapter.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets any option.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    /// In sampling, zero is greedy.
    pub fn temperature(self, value: f64) -> Self {
        self.set("temperature", number(value))
    }

    pub fn policy(self, policy: Policy) -> Self {
        let name = match policy {
            Policy::Current => "current",
            Policy::Initial => "initial",
            Policy::Base => "base",
        };
        self.set("policy", name)
    }

    /// By default, as many as `cutoff_len` leaves room for.
    pub fn max_new_tokens(self, count: usize) -> Self {
        self.set("max_new_tokens", count)
    }

    pub fn top_k(self, count: usize) -> Self {
        self.set("top_k", count)
    }

    pub fn top_p(self, probability: f64) -> Self {
        self.set("top_p", number(probability))
    }

    /// Without one, each call draws anew.
    pub fn seed(self, seed: u64) -> Self {
        self.set("seed", seed)
    }

    /// Texts or token ids that end a completion, in place of the template's.
    pub fn stop(self, stops: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.set("stop", Value::from_iter(stops))
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Value::Object(self.0.clone()).fmt(f)
    }
}
