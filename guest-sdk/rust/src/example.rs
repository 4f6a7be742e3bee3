//! Tokens on their way to a trainer, and from it.

use std::fmt;

use serde_json::{Value, json};

use crate::bindings::training;
pub use crate::bindings::training::Example;
use crate::parse_details;

impl Example {
    /// Trains the completion's tokens, and not the prompt's.
    pub fn new(prompt: &[u32], completion: &[u32]) -> Self {
        Self {
            tokens: [prompt, completion].concat(),
            weights: [vec![0.0; prompt.len()], vec![1.0; completion.len()]].concat(),
        }
    }

    /// The same tokens, with every weight multiplied by `factor`.
    #[must_use]
    pub fn scaled(&self, factor: f64) -> Self {
        Self {
            tokens: self.tokens.clone(),
            weights: self.weights.iter().map(|weight| (f64::from(*weight) * factor) as f32).collect(),
        }
    }

    /// Σ weight · log-prob
    pub fn score(&self, log_probs: &[f32]) -> f64 {
        self.weights.iter().zip(log_probs).map(|(weight, log_prob)| f64::from(*weight) * f64::from(*log_prob)).sum()
    }
}

/// An example that the host encoded: trained tokens weigh one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// In a `ranking` dataset, with the chosen reply.
    pub example: Example,
    /// In a `ranking` dataset, with the other reply.
    pub rejected: Option<Example>,
    pub truncated: bool,
    /// A dataset's row, as its file has it.
    pub columns: Value,
}

impl Row {
    /// The chosen and the rejected example, if the dataset has `ranking`.
    pub fn pair(self) -> Option<[Example; 2]> {
        Some([self.example, self.rejected?])
    }
}

impl From<training::Row> for Row {
    fn from(training::Row { example, details }: training::Row) -> Self {
        let mut details = parse_details(&details);
        let mut rejected = |key: &str| details["rejected"][key].take();
        let tokens = serde_json::from_value(rejected("tokens"));
        let weights = serde_json::from_value(rejected("weights"));
        let rejected = tokens.ok().zip(weights.ok()).map(|(tokens, weights)| Example { tokens, weights });
        Self { example, rejected, truncated: details["truncated"] == true, columns: details["columns"].take() }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// With the stop token, if one ended it.
    pub tokens: Vec<u32>,
    /// Without the stop token or text.
    pub text: String,
    /// The model's own, before `temperature`, `top_k` and `top_p`.
    pub log_probs: Vec<f32>,
    /// `stop` or `length`. Later releases may add reasons.
    pub finish_reason: String,
    pub details: Value,
}

impl From<training::Completion> for Completion {
    fn from(training::Completion { tokens, text, log_probs, finish_reason, details }: training::Completion) -> Self {
        Self { tokens, text, log_probs, finish_reason, details: parse_details(&details) }
    }
}

/// OpenAI's `messages` and `tools`. It displays as the JSON that is sent.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Chat {
    messages: Vec<Value>,
    tools: Vec<Value>,
}

impl Chat {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn system(self, text: &str) -> Self {
        self.message(json!({ "role": "system", "content": text }))
    }

    pub fn user(self, text: &str) -> Self {
        self.message(json!({ "role": "user", "content": text }))
    }

    pub fn assistant(self, text: &str) -> Self {
        self.message(json!({ "role": "assistant", "content": text }))
    }

    /// Any message, such as one with `tool_calls`.
    pub fn message(mut self, message: Value) -> Self {
        self.messages.push(message);
        self
    }

    /// Offers the model a tool. Its keys are shown in their order here.
    pub fn tool(mut self, tool: Value) -> Self {
        self.tools.push(tool);
        self
    }
}

impl fmt::Display for Chat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        json!({ "messages": self.messages, "tools": self.tools }).fmt(f)
    }
}
