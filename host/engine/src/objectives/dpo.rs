//! Stage `dpo`: direct preference optimization, and its variants.

use fthost_types::{DpoConfig, PreferenceLoss};

use super::group::{GroupLoss, GroupObjective, RowOutputs};
use super::logistic::{LossAt, logistic_loss};

/// The loss of pairs of rows: a chosen reply, and then a rejected one.
///
/// Let c and r be the replies' log-probabilities, summed or averaged as [`PreferenceLoss::averages_tokens`] says.
/// The margin h is c - r, minus the same difference under the reference model if the loss has one.
///
/// | Loss | Formula |
/// |---|---|
/// | sigmoid | -(1 - ε) · log σ(βh) - ε · log σ(-βh), with the label smoothing ε |
/// | hinge | max(0, 1 - βh) |
/// | IPO | (h - 1 / 2β)² |
/// | SimPO | -log σ(βh - γ) |
/// | ORPO | -c - β · log σ(odds(c) - odds(r)), with odds(x) = x - log(1 - eˣ) |
pub struct Dpo<'a> {
    pub config: DpoConfig,
    /// The summed log-probability of each row under the reference model. A loss without a reference does not read it.
    pub reference: &'a [f64],
    /// Whether to report `logits/chosen` and `logits/rejected`, which costs a little time.
    pub logs_logits: bool,
    /// For each row, the weight of each label in its reply's sum and length. Without these, every label counts once.
    pub label_weights: Option<&'a [Vec<f32>]>,
}

/// One reply of a pair.
struct Reply {
    label_weights: Vec<f32>,
    /// The sum of the labels' weights.
    length: f64,
    /// The weighted mean of the labels' log-probabilities.
    mean_log_prob: f64,
    /// c or r.
    log_prob: f64,
    /// The same, minus the reference's.
    log_ratio: f64,
    /// What the summed log-probability was divided by to give `log_prob`.
    divisor: f64,
}

impl Reply {
    /// Returns the [`GroupLoss::weights`] of this row, for a loss with this `derivative` for the reply's weighted sum.
    fn weights_for(&self, derivative: f64) -> Vec<f32> {
        self.label_weights.iter().map(|weight| -derivative as f32 * weight).collect()
    }
}

/// A pair's loss, with its derivatives for c and for r.
struct PairLoss {
    loss: f64,
    d_chosen: f64,
    d_rejected: f64,
}

impl Dpo<'_> {
    fn reply(&self, row: usize, outputs: &RowOutputs) -> Reply {
        let label_weights = match self.label_weights {
            Some(of_rows) => of_rows[row].clone(),
            None => vec![1.0; outputs.values.len()],
        };
        let mut sum = 0.0;
        let mut length = 0.0;
        for (&weight, &log_prob) in label_weights.iter().zip(&outputs.values) {
            sum += f64::from(weight) * f64::from(log_prob);
            length += f64::from(weight);
        }
        if length == 0.0 {
            // A reply without labels has a mean of zero.
            length = 1.0;
        }
        let divisor = if self.config.loss.averages_tokens() { length } else { 1.0 };
        let reference = if self.config.loss.uses_reference() { self.reference[row] } else { 0.0 };
        Reply {
            label_weights,
            length,
            mean_log_prob: sum / length,
            log_prob: sum / divisor,
            log_ratio: (sum - reference) / divisor,
            divisor,
        }
    }

    fn pair_loss(&self, chosen: &Reply, rejected: &Reply) -> PairLoss {
        let DpoConfig { beta, label_smoothing, simpo_gamma, .. } = self.config;
        let margin = chosen.log_ratio - rejected.log_ratio;
        let LossAt { loss, derivative } = match self.config.loss {
            PreferenceLoss::Sigmoid => {
                let as_labelled = logistic_loss(beta * margin);
                let swapped = logistic_loss(-beta * margin);
                let confidence = 1.0 - label_smoothing;
                LossAt {
                    loss: confidence * as_labelled.loss + label_smoothing * swapped.loss,
                    derivative: beta * (confidence * as_labelled.derivative - label_smoothing * swapped.derivative),
                }
            }
            PreferenceLoss::Hinge if beta * margin >= 1.0 => LossAt { loss: 0.0, derivative: 0.0 },
            PreferenceLoss::Hinge => LossAt { loss: 1.0 - beta * margin, derivative: -beta },
            PreferenceLoss::Ipo => {
                let excess = margin - 0.5 / beta;
                LossAt { loss: excess * excess, derivative: 2.0 * excess }
            }
            PreferenceLoss::Simpo => {
                let LossAt { loss, derivative } = logistic_loss(beta * margin - simpo_gamma);
                LossAt { loss, derivative: beta * derivative }
            }
            PreferenceLoss::Orpo => return orpo_loss(beta, chosen.log_prob, rejected.log_prob),
        };
        PairLoss { loss, d_chosen: derivative, d_rejected: -derivative }
    }
}

fn orpo_loss(beta: f64, chosen: f64, rejected: f64) -> PairLoss {
    // A reply that is certain within f32's precision would have infinite odds.
    let improbability = |log_prob: f64| (-log_prob.exp_m1()).max(f64::from(f32::EPSILON));
    let log_odds = |log_prob: f64| log_prob - improbability(log_prob).ln();
    let LossAt { loss, derivative } = logistic_loss(log_odds(chosen) - log_odds(rejected));
    // The derivative of odds(x) is 1 / (1 - eˣ).
    PairLoss {
        loss: beta * loss - chosen,
        d_chosen: beta * derivative / improbability(chosen) - 1.0,
        d_rejected: -beta * derivative / improbability(rejected),
    }
}

impl GroupObjective for Dpo<'_> {
    fn group_size(&self) -> usize {
        2
    }

    fn wants_mean_logits(&self) -> bool {
        self.logs_logits
    }

    fn loss(&self, group: usize, rows: &[RowOutputs]) -> GroupLoss {
        let DpoConfig { beta, sft_weight, .. } = self.config;
        let chosen_row = &rows[0];
        let rejected_row = &rows[1];
        let chosen = self.reply(2 * group, chosen_row);
        let rejected = self.reply(2 * group + 1, rejected_row);
        let pair = self.pair_loss(&chosen, &rejected);
        let sft_loss = -chosen.mean_log_prob;
        let loss = pair.loss + sft_weight * sft_loss;
        let weights = vec![
            chosen.weights_for(pair.d_chosen / chosen.divisor - sft_weight / chosen.length),
            rejected.weights_for(pair.d_rejected / rejected.divisor),
        ];

        let chosen_reward = beta * chosen.log_ratio;
        let rejected_reward = beta * rejected.log_ratio;
        let mut metrics = vec![
            ("rewards/chosen", chosen_reward),
            ("rewards/rejected", rejected_reward),
            ("rewards/accuracies", f64::from(chosen_reward > rejected_reward)),
            ("rewards/margins", chosen_reward - rejected_reward),
            ("logps/chosen", chosen.log_prob),
            ("logps/rejected", rejected.log_prob),
        ];
        metrics.extend(chosen_row.mean_logit.map(|mean| ("logits/chosen", mean)));
        metrics.extend(rejected_row.mean_logit.map(|mean| ("logits/rejected", mean)));
        if self.config.loss == PreferenceLoss::Orpo {
            metrics.push(("sft_loss", sft_loss));
            // As in LLaMA-Factory, this includes the term of `pref_ftx`.
            metrics.push(("odds_ratio_loss", (loss - sft_loss) / beta));
        }
        GroupLoss { loss, weights, metrics }
    }
}
