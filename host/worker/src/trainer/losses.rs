//! A trainer's `dpo` and `policy-gradient`, on one part of a guest's batch.

use fthost_engine::{Dpo, GroupObjective, GroupTotals, PolicyGradient, ScoredRows, TokenWeights};
use fthost_protocol::{LossPass, LossSums, Reply};
use fthost_types::{ClipRange, DpoConfig, Result, Rollout, ScoredRow, WeightedExample, WeightedPair};

use super::Trainer;

/// Returns the example up to its last weighted token. A group objective takes no empty row, so the first token stays.
fn scored_row(WeightedExample { tokens, weights }: &WeightedExample) -> ScoredRow {
    let weighted = (0..).zip(weights).filter(|(_, weight)| **weight != 0.0);
    let positions: Vec<u32> = weighted.map(|(position, _)| position).collect();
    let last = positions.last().map_or(0, |last| *last as usize);
    ScoredRow { tokens: tokens[..=last].to_vec(), positions }
}

fn label_weights(example: &WeightedExample) -> Vec<f32> {
    example.weights.iter().copied().filter(|weight| *weight != 0.0).collect()
}

impl Trainer<'_> {
    pub(super) fn dpo(
        &mut self,
        pairs: Vec<WeightedPair>,
        reference: &[[f64; 2]],
        config: DpoConfig,
        pass: LossPass,
    ) -> Result<Reply> {
        let examples: Vec<_> = pairs.into_iter().flat_map(|pair| [pair.chosen, pair.rejected]).collect();
        let weights: Vec<_> = examples.iter().map(label_weights).collect();
        let reference = reference.as_flattened();
        let objective = Dpo { config, reference, logs_logits: false, label_weights: Some(&weights) };
        self.apply_loss(&examples, &objective, pass)
    }

    pub(super) fn policy_gradient(&mut self, rollouts: &[Rollout], clip: ClipRange, pass: LossPass) -> Result<Reply> {
        let examples: Vec<_> = rollouts.iter().map(|rollout| rollout.example.clone()).collect();
        self.apply_loss(&examples, &PolicyGradient { rollouts, clip }, pass)
    }

    /// Returns the sums of the loss and the metrics over this rank's groups.
    fn apply_loss(
        &mut self,
        examples: &[WeightedExample],
        objective: &dyn GroupObjective,
        pass: LossPass,
    ) -> Result<Reply> {
        let rows: Vec<_> = examples.iter().map(scored_row).collect();
        let rows = &ScoredRows(&rows);
        let totals = if pass.forward_only {
            self.engine.evaluate_groups(rows, objective, pass.temperature)?
        } else {
            self.engine.forward_backward_groups(rows, objective, pass.denominator, self.train_pass(pass.temperature))?
        };
        let mut sums = LossSums::default();
        for (name, sum, _) in totals.metrics.iter() {
            if name == GroupTotals::LOSS {
                sums.loss = sum.into();
            } else {
                sums.metrics.insert(name.to_owned(), sum.into());
            }
        }
        Ok(Reply::Loss { sums, scores: TokenWeights(examples).per_token(totals.outputs) })
    }
}
