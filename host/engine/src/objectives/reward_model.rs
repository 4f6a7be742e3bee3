//! Stage `rm`: a reward model, trained on preference pairs.

use fthost_model::HeadOutput;

use super::group::{GroupLoss, GroupObjective, RowOutputs};
use super::logistic::{LossAt, logistic_loss};

/// The Bradley-Terry loss of a chosen row and then a rejected one: `-log σ(chosen reward - rejected reward)`.
pub struct RewardModel;

impl GroupObjective for RewardModel {
    fn group_size(&self) -> usize {
        2
    }

    fn output(&self) -> HeadOutput {
        HeadOutput::Rewards
    }

    fn loss(&self, _: usize, rows: &[RowOutputs]) -> GroupLoss {
        let chosen = &rows[0];
        let rejected = &rows[1];
        let margin = chosen.sum() - rejected.sum();
        let LossAt { loss, derivative } = logistic_loss(margin);
        GroupLoss {
            loss,
            weights: vec![chosen.weights_for(derivative), rejected.weights_for(-derivative)],
            metrics: vec![("accuracy", f64::from(margin > 0.0))],
        }
    }
}
