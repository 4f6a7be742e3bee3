//! Stage `kto`: Kahneman-Tversky optimization, on single replies that are marked as desirable or not.

use super::group::{GroupLoss, GroupObjective, RowOutputs};
use super::logistic::sigmoid;

/// Let ρ be a reply's summed log-probability, minus the reference model's. The loss of a desirable reply is
/// `desirable_weight · (1 - σ(β(ρ - kl)))`, and that of an undesirable one `undesirable_weight · (1 - σ(β(kl - ρ)))`.
pub struct Kto<'a> {
    pub beta: f64,
    pub desirable_weight: f64,
    pub undesirable_weight: f64,
    /// The weight of each desirable reply's mean cross-entropy, which is added to its loss.
    /// [`Self::sft_weight_of_row`] finds it for a batch.
    pub sft_weight: f64,
    /// The estimate of the KL divergence from the reference model, from [`Self::estimate_kl`]. It has no gradient.
    pub kl: f64,
    /// Whether each row's reply is desirable.
    pub is_desirable: &'a [bool],
    /// The summed log-probability of each row under the reference model.
    pub reference: &'a [f64],
}

impl Kto<'_> {
    /// The estimate is the mean log-ratio of the policy to the reference on mismatched replies, and at least zero.
    /// `log_ratio_sum` is the sum over that many `rows`.
    pub fn estimate_kl(log_ratio_sum: f64, rows: u64) -> f64 {
        let mean = log_ratio_sum / rows.max(1) as f64;
        // Unlike `max`, this keeps a NaN, by which a run notices that it has diverged.
        if mean < 0.0 { 0.0 } else { mean }
    }

    /// LLaMA-Factory adds `pref_ftx` times the desirable rows' mean loss, times the rows over the desirable rows. The
    /// batch's loss is a mean over all rows, so that ratio enters each desirable row's weight twice.
    pub fn sft_weight_of_row(pref_ftx: f64, rows: u64, desirable_rows: u64) -> f64 {
        let ratio = rows as f64 / desirable_rows.max(1) as f64;
        pref_ftx * ratio * ratio
    }
}

impl GroupObjective for Kto<'_> {
    fn group_size(&self) -> usize {
        1
    }

    fn wants_mean_logits(&self) -> bool {
        true
    }

    fn loss(&self, group: usize, rows: &[RowOutputs]) -> GroupLoss {
        let row = &rows[0];
        let is_desirable = self.is_desirable[group];
        let log_ratio = row.sum() - self.reference[group];
        let weight = if is_desirable { self.desirable_weight } else { self.undesirable_weight };
        let slope = if is_desirable { self.beta } else { -self.beta };
        let shortfall = sigmoid(slope * (self.kl - log_ratio));
        let mut loss = weight * shortfall;
        let mut derivative = -weight * slope * shortfall * (1.0 - shortfall);
        if is_desirable {
            loss -= self.sft_weight * row.sum() / row.divisor();
            derivative -= self.sft_weight / row.divisor();
        }

        let [rewards, logps, logits] = if is_desirable {
            ["rewards/chosen", "logps/chosen", "logits/chosen"]
        } else {
            ["rewards/rejected", "logps/rejected", "logits/rejected"]
        };
        let mut metrics = vec![(rewards, self.beta * log_ratio), (logps, row.sum())];
        metrics.extend(row.mean_logit.map(|mean| (logits, mean)));
        GroupLoss { loss, weights: vec![row.weights_for(derivative)], metrics }
    }
}
