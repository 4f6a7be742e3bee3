//! Stage `pt`: continued pretraining on documents.

use super::{LabelPosition, Metrics, Objective};

/// The mean cross-entropy over all the tokens of a batch. Its exponential is reported as the perplexity.
pub struct Pretraining;

impl Objective for Pretraining {
    fn weight(&self, _: LabelPosition, batch_labels: usize) -> f32 {
        1.0 / batch_labels as f32
    }

    fn metrics(&self, loss: f64) -> Metrics {
        Metrics::from([("perplexity".to_owned(), loss.exp())])
    }
}
