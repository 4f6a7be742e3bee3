//! The arguments and results of the calls that look at more than one token of the vocabulary at each position.

use serde::{Deserialize, Serialize};

use crate::F32Bits;

/// A sequence with several weighted targets in the place of each token. This is `soft-example` in `wit/train.wit`.
#[derive(Clone, Debug)]
pub struct SoftExample {
    pub tokens: Vec<u32>,
    pub targets_per_token: usize,
    pub targets: Vec<u32>, // [tokens, targets_per_token]
    pub weights: Vec<f32>, // [tokens, targets_per_token]
}

/// A sequence of which only some tokens are predicted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScoredRow {
    pub tokens: Vec<u32>,
    /// The indices of the predicted tokens, in rising order. None is zero.
    pub positions: Vec<u32>,
}

/// The weighted targets of some predicted tokens. Each token has equally many.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SoftTargets {
    pub ids: Vec<u32>,     // [predicted tokens, k]
    pub weights: Vec<f32>, // [predicted tokens, k]
}

/// What the model predicted for some tokens of one sequence.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TokenScores {
    /// The log-probability of each token.
    pub log_probs: Vec<F32Bits>,
    /// The k likeliest ids in the place of each token, the likeliest first.
    pub top_ids: Vec<u32>, // [tokens, k]
    pub top_log_probs: Vec<F32Bits>, // [tokens, k]
}
