//! Stage `sft`: supervised fine-tuning.

use super::{BatchSize, LabelPosition, Objective};

/// The mean cross-entropy over a batch's labels, which are usually the tokens of the assistant's replies.
pub struct Sft;

impl Objective for Sft {
    fn weight(&self, _: LabelPosition) -> f32 {
        1.0
    }

    fn denominator(&self, batch: BatchSize) -> u64 {
        batch.labels
    }
}
