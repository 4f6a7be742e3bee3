//! Objectives: the losses that the engine minimizes.
//!
//! An [`Objective`] is linear in the log-probabilities of the labels:
//! `loss = -Σ weight · log p(label) / denominator`.
//! The derivative for each log-probability is then known before the forward pass. So the model's head computes logits,
//! loss and gradient one chunk at a time, and nothing is read back from the device until the optimizer step.
//!
//! A [`GroupObjective`] is any function of the outputs of a few rows, such as a preference pair. The engine runs the
//! forward pass, reads the outputs, asks for the loss and its derivatives, and then runs the backward pass.

mod dpo;
mod group;
mod kto;
mod logistic;
mod metric_sums;
mod policy_gradient;
mod pretraining;
mod reward_model;
mod sft;
mod token_weights;

use std::collections::BTreeMap;

pub use self::dpo::Dpo;
pub use self::group::{GroupLoss, GroupObjective, RowOutputs};
pub use self::kto::Kto;
pub use self::metric_sums::MetricSums;
pub use self::policy_gradient::PolicyGradient;
pub use self::pretraining::Pretraining;
pub use self::reward_model::RewardModel;
pub use self::sft::Sft;
pub use self::token_weights::TokenWeights;

/// Named numbers to log, such as `loss`.
pub type Metrics = BTreeMap<String, f64>;

/// Where a label is in a batch.
#[derive(Clone, Copy, Debug)]
pub struct LabelPosition {
    pub row: usize,
    pub token: usize,
    /// The number of labels in that row.
    pub row_labels: usize,
}

/// The size of a training batch or of all the evaluation data. It is counted over all ranks and micro-batches, so the way
/// in which the rows are split cannot change their loss.
#[derive(Clone, Copy, Debug)]
pub struct BatchSize {
    pub rows: u64,
    pub labels: u64,
}

/// Training and evaluation both compute this loss.
pub trait Objective {
    /// Returns the weight of one label's log-probability.
    fn weight(&self, label: LabelPosition) -> f32;

    /// Returns what the weighted sum is divided by, such as the number of labels for a mean.
    fn denominator(&self, batch: BatchSize) -> u64;

    /// Returns the metrics that follow from the evaluation loss. A run reports them in `eval_results.json`.
    fn metrics(&self, _loss: f64) -> Metrics {
        Metrics::new()
    }
}
