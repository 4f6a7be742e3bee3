//! The arguments and the result of the losses that the host computes: DPO and the clipped policy gradient.

use serde_json::Value;

use crate::bindings::training;
pub use crate::bindings::training::Rollout;
use crate::{Completion, Example, Metrics, parse_details};

impl Rollout {
    /// Joins a prompt and a completion that was sampled from it. Only the completion's tokens are trained, and each of
    /// them gets `advantage`.
    pub fn new(prompt: &[u32], completion: &Completion, advantage: f64) -> Self {
        Self::from_example(Example::new(prompt, &completion.tokens), &completion.log_probs, advantage)
    }

    /// Takes one old log-probability for each token of `example` whose weight is not zero.
    pub(crate) fn from_example(example: Example, trained_log_probs: &[f32], advantage: f64) -> Self {
        let mut old_log_probs = vec![0.0; example.weights.len()];
        let trained = old_log_probs.iter_mut().zip(&example.weights).filter(|(_, weight)| **weight != 0.0);
        for ((old, _), log_prob) in trained.zip(trained_log_probs) {
            *old = *log_prob;
        }
        let advantages = vec![advantage as f32; example.weights.len()];
        Self { example, old_log_probs, advantages }
    }
}

/// The result of [`Trainer::dpo`](crate::Trainer::dpo), or of
/// [`Trainer::policy_gradient`](crate::Trainer::policy_gradient).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LossReport {
    /// The loss of the whole batch.
    pub loss: f64,
    /// The loss's own metrics, such as DPO's `rewards/accuracies`.
    pub metrics: Metrics,
    /// The log-probability of each token of each example, and zero where the weight is zero. A pair has two examples,
    /// of which the chosen one comes first.
    pub log_probs: Vec<Vec<f32>>,
    /// A JSON object to which later releases may add keys.
    pub details: Value,
}

impl From<training::LossReport> for LossReport {
    fn from(training::LossReport { loss, metrics, scores, details }: training::LossReport) -> Self {
        Self {
            loss,
            metrics: Metrics::from_json(&parse_details(&metrics)),
            log_probs: scores.into_iter().map(|scores| scores.log_probs).collect(),
            details: parse_details(&details),
        }
    }
}
