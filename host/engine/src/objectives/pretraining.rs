//! Stage `pt`: continued pretraining on documents.

use super::{BatchSize, LabelPosition, Metrics, Objective};

/// The mean cross-entropy over all the tokens of a batch. Its exponential is reported as the perplexity.
pub struct Pretraining;

impl Objective for Pretraining {
    fn weight(&self, _: LabelPosition) -> f32 {
        1.0
    }

    fn denominator(&self, batch: BatchSize) -> u64 {
        batch.labels
    }

    fn metrics(&self, loss: f64) -> Metrics {
        Metrics::from([("perplexity".to_owned(), loss.exp())])
    }
}
