//! Tokenized rows, as a guest sees them.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// One sequence of tokens, with the weight of each token in the loss. This is `example` in `wit/train.wit`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightedExample {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// One weight for each token. `weights[i]` weighs the log-probability of `tokens[i]` given the tokens before it, so
    /// `weights[0]` is zero.
    pub weights: Vec<f32>,
}

impl WeightedExample {
    /// Returns `Σ weight · log-prob`, given a log-probability for each token.
    pub fn weighted_sum(&self, log_probs: impl IntoIterator<Item = f32>) -> f64 {
        self.weights.iter().zip(log_probs).map(|(weight, log_prob)| f64::from(*weight) * f64::from(log_prob)).sum()
    }
}

/// The part of a dataset that is trained on, or the part that is evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Split {
    Train,
    Eval,
}

/// The number of rows in each [`Split`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RowCounts {
    pub train: u64,
    pub eval: u64,
}

/// A dataset row or a chat after the template and the tokenizer. This is `row` in `wit/train.wit`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncodedRow {
    /// The row's tokens. Trained tokens weigh one, and the others zero. In a preference pair, this has the chosen
    /// reply.
    pub example: WeightedExample,
    /// What else is known of the row.
    pub details: RowDetails,
}

impl EncodedRow {
    /// Estimates the memory that this row takes, in bytes.
    pub fn bytes(&self) -> usize {
        // Each token has an id and a weight.
        const BYTES_PER_TOKEN: usize = size_of::<u32>() + size_of::<f32>();

        let mut bytes = size_of::<Self>() + BYTES_PER_TOKEN * self.example.tokens.len();
        if let Some(rejected) = &self.details.rejected {
            bytes += BYTES_PER_TOKEN * rejected.tokens.len();
        }
        if let Some(columns) = &self.details.columns {
            bytes += columns.get().len();
        }
        bytes
    }
}

/// The JSON object that a guest gets as a row's `details`. The field names are its keys, so rename none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RowDetails {
    /// Whether the row was cut to fit `cutoff_len`.
    pub truncated: bool,
    /// The dataset row's own columns, as a JSON object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Box<RawValue>>,
    /// In a preference pair from a `ranking` dataset, the example with the rejected reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected: Option<WeightedExample>,
    /// In a row of KTO's feedback, whether the reply is desirable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<bool>,
}
