//! Objectives: the losses that the engine minimizes.
//!
//! Every objective here is linear in the log-probabilities of the labels: `loss = -Σ weight · log p(label)`.
//! The derivative for each log-probability is then known before the forward pass. So the model's head computes logits,
//! loss and gradient one chunk at a time, and nothing is read back from the device until the optimizer step.

mod pretraining;
mod sft;
mod token_weights;

use std::collections::BTreeMap;

pub use self::pretraining::Pretraining;
pub use self::sft::Sft;
pub use self::token_weights::TokenWeights;

/// Named numbers to log, such as `loss`.
pub type Metrics = BTreeMap<String, f64>;

/// Where a label is in a batch.
#[derive(Clone, Copy, Debug)]
pub struct LabelPosition {
    pub row: usize,
    pub token: usize,
}

pub trait Objective {
    /// Returns `-∂loss/∂log p` for one label. `batch_labels` counts the labels of the whole batch, over all ranks and
    /// micro-batches, so that the way in which a batch is split cannot change its loss.
    fn weight(&self, label: LabelPosition, batch_labels: usize) -> f32;

    /// Returns the metrics that follow from a value of the loss, besides the loss itself.
    fn metrics(&self, _loss: f64) -> Metrics {
        Metrics::new()
    }
}
