//! The token sequences that go to a trainer and come back from it: examples, dataset rows, completions and chats.

use std::fmt;

use serde_json::{Value, json};

use crate::bindings::training;
pub use crate::bindings::training::Example;
use crate::parse_details;

impl Example {
    /// Joins a prompt and a completion. The completion's tokens get weight one and the prompt's get zero, so only the
    /// completion is trained.
    pub fn new(prompt: &[u32], completion: &[u32]) -> Self {
        Self {
            tokens: [prompt, completion].concat(),
            weights: [vec![0.0; prompt.len()], vec![1.0; completion.len()]].concat(),
        }
    }

    /// Returns a copy of the example with every weight multiplied by `factor`.
    #[must_use]
    pub fn scaled(&self, factor: f64) -> Self {
        Self {
            tokens: self.tokens.clone(),
            weights: self.weights.iter().map(|weight| (f64::from(*weight) * factor) as f32).collect(),
        }
    }

    /// Returns Σ weight · log-prob, given one log-probability for each token.
    pub fn score(&self, log_probs: &[f32]) -> f64 {
        self.weights.iter().zip(log_probs).map(|(weight, log_prob)| f64::from(*weight) * f64::from(*log_prob)).sum()
    }
}

/// An example that the host tokenized. Trained tokens have weight one, and the others zero.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// The tokens and their weights. In a `ranking` dataset, this example holds the chosen reply.
    pub example: Example,
    /// The example with the rejected reply, which only a preference pair has.
    pub rejected: Option<Example>,
    /// Whether the reply is desirable, which only a dataset for KTO says.
    pub label: Option<bool>,
    /// Whether the row was cut to fit `cutoff_len`.
    pub truncated: bool,
    /// The columns of a dataset's row, as its file has them.
    pub columns: Value,
}

impl Row {
    /// Returns the chosen and the rejected example, in that order, or `None` unless the dataset has `ranking`.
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
        let label = details["label"].as_bool();
        Self { example, rejected, label, truncated: details["truncated"] == true, columns: details["columns"].take() }
    }
}

/// The model's continuation of one prompt, from [`Trainer::sample`](crate::Trainer::sample).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The sampled tokens, including the stop token if one ended the completion.
    pub tokens: Vec<u32>,
    /// The decoded text, without the stop token or stop text.
    pub text: String,
    /// The log-probability of each token under the model's own distribution, before `temperature`, `top_k` and `top_p`.
    pub log_probs: Vec<f32>,
    /// The reason why sampling ended: `stop` or `length`. Later releases may add reasons.
    pub finish_reason: String,
    /// A JSON object to which later releases may add keys.
    pub details: Value,
}

impl From<training::Completion> for Completion {
    fn from(training::Completion { tokens, text, log_probs, finish_reason, details }: training::Completion) -> Self {
        Self { tokens, text, log_probs, finish_reason, details: parse_details(&details) }
    }
}

/// A conversation in the form of OpenAI's `messages` and `tools`. `Display` gives the JSON that is sent to the host.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Chat {
    messages: Vec<Value>,
    tools: Vec<Value>,
}

impl Chat {
    /// Starts a chat with no messages and no tools.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a system message.
    pub fn system(self, text: &str) -> Self {
        self.message(json!({ "role": "system", "content": text }))
    }

    /// Appends a message from the user.
    pub fn user(self, text: &str) -> Self {
        self.message(json!({ "role": "user", "content": text }))
    }

    /// Appends a reply from the assistant.
    pub fn assistant(self, text: &str) -> Self {
        self.message(json!({ "role": "assistant", "content": text }))
    }

    /// Appends any message, such as one with `tool_calls`.
    pub fn message(mut self, message: Value) -> Self {
        self.messages.push(message);
        self
    }

    /// Offers the model a tool. The model sees the tool's keys in the order in which `tool` holds them.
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
