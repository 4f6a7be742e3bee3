//! The two halves of distillation: a teacher's likeliest tokens, and a student's weighted targets.

use serde_json::Value;

use crate::bindings::training;
pub use crate::bindings::training::SoftExample;
use crate::error::require;
use crate::{Example, Result, parse_details};

/// What a model predicted for each token of a sequence, from [`Trainer::score_tokens`](crate::Trainer::score_tokens).
///
/// Nothing predicts the first token, so its entries are zero.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenScores {
    /// The log-probability of each token, given the tokens before it.
    pub log_probs: Vec<f32>,
    /// The number of entries that `top_tokens` and `top_log_probs` have for each token.
    pub top_k: usize,
    /// The likeliest ids in the place of each token, with the likeliest first. Its shape is `[tokens, top_k]`.
    pub top_tokens: Vec<u32>,
    /// The log-probability of each of `top_tokens`.
    pub top_log_probs: Vec<f32>,
    /// A JSON object to which later releases may add keys.
    pub details: Value,
}

impl TokenScores {
    /// Returns the likeliest ids in the place of the token at `position`, each with its log-probability. A position
    /// past the end has none.
    pub fn top(&self, position: usize) -> impl Iterator<Item = (u32, f32)> {
        let entries = self.top_tokens.iter().copied().zip(self.top_log_probs.iter().copied());
        entries.skip(position.saturating_mul(self.top_k)).take(self.top_k)
    }
}

impl From<training::TokenScores> for TokenScores {
    fn from(scores: training::TokenScores) -> Self {
        let training::TokenScores { log_probs, top_tokens, top_log_probs, details } = scores;
        let top_k = top_tokens.len().checked_div(log_probs.len()).unwrap_or(0);
        Self { log_probs, top_k, top_tokens, top_log_probs, details: parse_details(&details) }
    }
}

impl SoftExample {
    /// Makes a teacher's top k into a student's targets. `teacher` holds the scores of `example.tokens`.
    ///
    /// Each token's weight is shared among its k targets in proportion to the teacher's probabilities. So the teacher's
    /// distribution is renormalized over its top k, and a prompt's tokens stay untrained.
    pub fn from_teacher(example: &Example, teacher: &TokenScores) -> Result<Self> {
        require(teacher.top_k > 0, "the teacher's scores have no top tokens; give score_tokens a top_k of at least 1")?;
        let matches = teacher.log_probs.len() == example.weights.len();
        require(matches, "the teacher's scores are of another length than the example; score the example's tokens")?;

        let mut weights = Vec::with_capacity(teacher.top_tokens.len());
        for (weight, log_probs) in example.weights.iter().zip(teacher.top_log_probs.chunks(teacher.top_k)) {
            let probabilities = log_probs.iter().map(|log_prob| f64::from(*log_prob).exp());
            let mass: f64 = probabilities.clone().sum();
            weights.extend(probabilities.map(|probability| (f64::from(*weight) * probability / mass) as f32));
        }
        Ok(Self {
            tokens: example.tokens.clone(),
            targets_per_token: teacher.top_k as u32,
            targets: teacher.top_tokens.clone(),
            weights,
        })
    }

    /// Returns a copy of the example with every weight multiplied by `factor`.
    #[must_use]
    pub fn scaled(&self, factor: f64) -> Self {
        let mut scaled = self.clone();
        for weight in &mut scaled.weights {
            *weight = (f64::from(*weight) * factor) as f32;
        }
        scaled
    }

    /// Returns Σ weight · log-prob, given one log-probability for each target.
    pub fn score(&self, log_probs: &[f32]) -> f64 {
        self.weights.iter().zip(log_probs).map(|(weight, log_prob)| f64::from(*weight) * f64::from(*log_prob)).sum()
    }
}
