//! Stage `pt`: continued pretraining on documents.

use super::{BatchSize, LabelPosition, Metrics, Objective, Sft};

/// The loss of [`Sft`], on rows in which every token is a label. Its exponential is reported as the perplexity.
pub struct Pretraining;

impl Objective for Pretraining {
    fn weight(&self, label: LabelPosition) -> f32 {
        Sft.weight(label)
    }

    fn denominator(&self, batch: BatchSize) -> u64 {
        Sft.denominator(batch)
    }

    fn metrics(&self, loss: f64) -> Metrics {
        Metrics::from([("perplexity".to_owned(), loss.exp())])
    }
}
