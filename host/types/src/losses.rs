//! The arguments and results of the losses that the host computes for a guest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::WeightedExample;

/// Two replies to one prompt. A reply's log-probability is `Σ weight · log p(token)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WeightedPair {
    pub chosen: WeightedExample,
    pub rejected: WeightedExample,
}

/// A sampled sequence. Each list has one entry for each token. This is `rollout` in `wit/train.wit`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rollout {
    pub example: WeightedExample,
    /// The log-probabilities under the policy that sampled the tokens.
    pub old_log_probs: Vec<f32>,
    pub advantages: Vec<f32>,
}

/// The clipped policy gradient clamps each token's probability ratio to between `1 - low` and `1 + high`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClipRange {
    pub low: f64,
    pub high: f64,
}

/// The result of a loss that the host computed. This is `loss-report` in `wit/train.wit`.
#[derive(Clone, Debug, Default)]
pub struct LossReport {
    pub loss: f64,
    pub metrics: BTreeMap<String, f64>,
    /// The log-probability of each token of each example. It is zero where the token's weight is zero.
    pub scores: Vec<Vec<f32>>,
}
