//! Objectives that are not linear in the model's outputs.

use fthost_model::HeadOutput;

/// What a forward pass gives for one row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowOutputs {
    /// The log-probability of each predicted label, or else the row's one reward.
    pub values: Vec<f32>,
    /// The mean of the logits at those positions, if the objective asks for it.
    pub mean_logit: Option<f64>,
}

impl RowOutputs {
    pub fn sum(&self) -> f64 {
        self.values.iter().copied().map(f64::from).sum()
    }

    /// The number of values, for a mean per token. A row without any has a mean of zero.
    pub fn divisor(&self) -> f64 {
        self.values.len().max(1) as f64
    }

    /// Returns the [`GroupLoss::weights`] of this row, for a loss with this `derivative` for [`Self::sum`].
    pub fn weights_for(&self, derivative: f64) -> Vec<f32> {
        vec![-derivative as f32; self.values.len()]
    }
}

/// The loss of one group of rows.
#[derive(Clone, Debug)]
pub struct GroupLoss {
    pub loss: f64,
    /// For each row, the negated derivative of the loss for each of its [`RowOutputs::values`].
    pub weights: Vec<Vec<f32>>,
    /// Each of these is averaged over the groups that report it.
    pub metrics: Vec<(&'static str, f64)>,
}

/// A loss that is a sum over groups of consecutive rows. One rank has all the rows of a group.
pub trait GroupObjective {
    /// The number of rows in each group.
    fn group_size(&self) -> usize;

    fn output(&self) -> HeadOutput {
        HeadOutput::LogProbs
    }

    /// Whether the metrics need [`RowOutputs::mean_logit`].
    fn wants_mean_logits(&self) -> bool {
        false
    }

    /// Returns the loss of the batch's group with this index, whose rows gave these outputs.
    fn loss(&self, group: usize, rows: &[RowOutputs]) -> GroupLoss;
}
