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

/// The adapter under which a call scores or samples. [`Options::snapshot`] selects a snapshot instead.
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

impl Policy {
    fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Initial => "initial",
            Self::Base => "base",
        }
    }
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
        self.set("policy", policy.name())
    }

    /// Selects a snapshot to score or sample with. [`Trainer::snapshot`](crate::Trainer::snapshot) gave it `name`.
    pub fn snapshot(self, name: &str) -> Self {
        self.set("policy", name)
    }

    /// Limits the length of each completion. By default, it may have as many tokens as `cutoff_len` leaves room for.
    pub fn max_new_tokens(self, count: usize) -> Self {
        self.set("max_new_tokens", count)
    }

    /// Samples only from the `count` likeliest tokens. In [`Trainer::score_tokens`](crate::Trainer::score_tokens), it
    /// asks for that many of the likeliest tokens at each position.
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

    /// Scores the targets of every token, including those of a token whose weights are all zero.
    pub fn all_positions(self) -> Self {
        self.set("all_positions", true)
    }

    /// Selects DPO's reference policy, which is [`Policy::Initial`] by default.
    pub fn reference(self, policy: Policy) -> Self {
        self.set("reference", policy.name())
    }

    /// Selects a snapshot as DPO's reference policy.
    pub fn reference_snapshot(self, name: &str) -> Self {
        self.set("reference", name)
    }

    /// Selects DPO's loss: `sigmoid` (the default), `hinge`, `ipo`, `orpo` or `simpo`.
    pub fn pref_loss(self, name: &str) -> Self {
        self.set("pref_loss", name)
    }

    /// Sets DPO's β, which is 0.1 by default.
    pub fn pref_beta(self, beta: f64) -> Self {
        self.set("pref_beta", number(beta))
    }

    /// Adds the chosen reply's mean negative log-probability to DPO's loss, with this weight.
    pub fn pref_ftx(self, weight: f64) -> Self {
        self.set("pref_ftx", number(weight))
    }

    /// Sets the probability that a pair's preference is wrong, for the `sigmoid` loss.
    pub fn dpo_label_smoothing(self, probability: f64) -> Self {
        self.set("dpo_label_smoothing", number(probability))
    }

    /// Sets the margin that the `simpo` loss aims for.
    pub fn simpo_gamma(self, margin: f64) -> Self {
        self.set("simpo_gamma", number(margin))
    }

    /// Clips the policy gradient's ratio to 1 ± `range`. The default is 0.2.
    pub fn clip(self, range: f64) -> Self {
        self.set("clip", number(range))
    }

    /// Clips the policy gradient's ratio from below at 1 - `range`, in place of [`Self::clip`].
    pub fn clip_low(self, range: f64) -> Self {
        self.set("clip_low", number(range))
    }

    /// Clips the policy gradient's ratio from above at 1 + `range`, in place of [`Self::clip`].
    pub fn clip_high(self, range: f64) -> Self {
        self.set("clip_high", number(range))
    }

    /// Makes DPO or the policy gradient sum its loss over the batch, instead of taking the mean.
    pub fn sum_loss(self) -> Self {
        self.set("reduction", "sum")
    }

    /// Makes DPO or the policy gradient report its loss without adding a gradient. Dropout is then off.
    pub fn forward_only(self) -> Self {
        self.set("forward_only", true)
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Value::Object(self.0.clone()).fmt(f)
    }
}
