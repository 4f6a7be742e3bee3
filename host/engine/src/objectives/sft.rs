//! Stage `sft`: supervised fine-tuning.

use super::{LabelPosition, Objective};

/// The mean cross-entropy over a batch's labels, which are usually the tokens of the assistant's replies.
pub struct Sft;

impl Objective for Sft {
    fn weight(&self, _: LabelPosition, batch_labels: usize) -> f32 {
        1.0 / batch_labels as f32
    }
}
