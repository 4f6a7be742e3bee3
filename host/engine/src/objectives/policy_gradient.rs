//! The clipped policy gradient of PPO and GRPO.

use fthost_types::{ClipRange, Rollout};

use super::group::{GroupLoss, GroupObjective, RowOutputs};

/// `loss = -Σ weight · min(r · A, clamp(r, 1 - low, 1 + high) · A)` over the tokens of a rollout, where
/// r = exp(log-prob - old log-prob) and A is the advantage. A token is a label if its weight is not zero.
///
/// The metrics are sums over a row's labels, which the caller divides by the number of labels in the batch:
///
/// | Metric | For each label |
/// |---|---|
/// | `clip_fraction` | 1 if the clamp took its gradient away |
/// | `approx_kl` | r - 1 - log r, an estimate of the KL divergence of the policy from the old one |
/// | `mean_ratio` | r |
pub struct PolicyGradient<'a> {
    pub rollouts: &'a [Rollout],
    pub clip: ClipRange,
}

impl GroupObjective for PolicyGradient<'_> {
    fn group_size(&self) -> usize {
        1
    }

    fn loss(&self, group: usize, rows: &[RowOutputs]) -> GroupLoss {
        let Rollout { example, old_log_probs, advantages } = &self.rollouts[group];
        let labels = (0..example.weights.len()).filter(|token| example.weights[*token] != 0.0);
        let mut loss = 0.0;
        let mut weights = Vec::new();
        let mut clipped_labels = 0.0;
        let mut kl_sum = 0.0;
        let mut ratio_sum = 0.0;
        for (token, log_prob) in labels.zip(&rows[0].values) {
            let weight = f64::from(example.weights[token]);
            let advantage = f64::from(advantages[token]);
            let log_ratio = f64::from(*log_prob) - f64::from(old_log_probs[token]);
            let ratio = log_ratio.exp();
            let unclipped = ratio * advantage;
            let clipped = ratio.clamp(1.0 - self.clip.low, 1.0 + self.clip.high) * advantage;
            if clipped < unclipped {
                // The loss is constant here, so the token has no gradient.
                loss -= weight * clipped;
                weights.push(0.0);
                clipped_labels += 1.0;
            } else {
                // The ratio is its own derivative for the log-probability.
                loss -= weight * unclipped;
                weights.push((weight * unclipped) as f32);
            }
            kl_sum += log_ratio.exp_m1() - log_ratio;
            ratio_sum += ratio;
        }
        let metrics = vec![("clip_fraction", clipped_labels), ("approx_kl", kl_sum), ("mean_ratio", ratio_sum)];
        GroupLoss { loss, weights: vec![weights], metrics }
    }
}
