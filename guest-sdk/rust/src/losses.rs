//! The common losses. Each adds its gradient to the trainer's pending one, for [`Trainer::optim_step`] to apply.
//!
//! Any other loss over log-probabilities is written like these: score the batch, and pass the loss's
//! negated derivative to [`Trainer::forward_backward`] as the weights.

use crate::{Error, Example, Options, Policy, Result, Trainer};

fn require(condition: bool, message: &str) -> Result {
    if condition { Ok(()) } else { Err(Error::invalid("bad-argument", message.to_owned())) }
}

fn total_weight(batch: &[Example]) -> Result<f64> {
    let total: f64 = batch.iter().flat_map(|example| &example.weights).copied().map(f64::from).sum();
    require(total.is_finite() && total > 0.0, "the batch's weights must be finite, and add up to more than 0")?;
    Ok(total)
}

/// -Σ weight · log-prob / Σ weight
pub fn cross_entropy(trainer: &Trainer, batch: &[Example]) -> Result<f64> {
    let total = total_weight(batch)?;
    let scaled: Vec<_> = batch.iter().map(|example| example.scaled(1.0 / total)).collect();
    let log_probs = trainer.forward_backward(&scaled)?;
    Ok(-batch.iter().zip(&log_probs).map(|(example, log_probs)| example.score(log_probs)).sum::<f64>() / total)
}

/// For each pair, log p(chosen) - log p(rejected). It adds no gradient.
pub fn margins(trainer: &Trainer, pairs: &[[Example; 2]], policy: Policy) -> Result<Vec<f64>> {
    let log_probs = trainer.log_probs_with(pairs.as_flattened(), &Options::new().policy(policy))?;
    let margin = |([chosen, rejected], scores): (&[Example; 2], &[Vec<f32>])| {
        chosen.score(&scores[0]) - rejected.score(&scores[1])
    };
    Ok(pairs.iter().zip(log_probs.chunks(2)).map(margin).collect())
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dpo {
    pub loss: f64,
    /// The share of pairs whose margin is above the reference's.
    pub accuracy: f64,
}

/// The mean of -log σ(beta · (margin - reference)), where `reference` holds the pairs' [`margins`] under the reference policy.
pub fn dpo(trainer: &Trainer, pairs: &[[Example; 2]], reference: &[f64], beta: f64) -> Result<Dpo> {
    require(reference.len() == pairs.len(), "dpo needs one reference margin for each pair")?;
    let mut batch = Vec::new();
    let mut result = Dpo { loss: 0.0, accuracy: 0.0 };
    let count = pairs.len() as f64;
    for ((pair, margin), reference) in pairs.iter().zip(margins(trainer, pairs, Policy::Current)?).zip(reference) {
        let reward = beta * (margin - reference);
        result.loss += ((-reward).max(0.0) + (-reward.abs()).exp().ln_1p()) / count;
        result.accuracy += f64::from(margin > *reference) / count;
        let slope = beta / (1.0 + reward.exp()) / count;
        batch.extend([pair[0].scaled(slope), pair[1].scaled(-slope)]);
    }
    trainer.forward_backward(&batch).map(|_| result)
}

/// The weighted mean over tokens of -min(r · A, clamp(r, 1 ± clip) · A), where r = exp(log-prob - old log-prob).
///
/// Each example has one advantage, and one old log-probability for each token whose weight is not zero, as a
/// [`Completion`](crate::Completion) has.
pub fn clipped_policy_gradient(
    trainer: &Trainer,
    batch: &[Example],
    old_log_probs: &[Vec<f32>],
    advantages: &[f64],
    clip: f64,
) -> Result<f64> {
    let trained = |example: &Example| example.weights.iter().filter(|weight| **weight != 0.0).count();
    require(advantages.len() == batch.len(), "clipped_policy_gradient needs one advantage for each example")?;
    let matches = batch.iter().map(trained).eq(old_log_probs.iter().map(Vec::len));
    require(matches, "clipped_policy_gradient needs one old log-probability for each token whose weight is not 0")?;
    require(clip >= 0.0, "clip must be at least 0")?;

    let log_probs = trainer.log_probs(batch)?;
    let total = total_weight(batch)?;
    let mut weighted = batch.to_vec();
    let mut loss = 0.0;
    for (index, example) in weighted.iter_mut().enumerate() {
        let tokens = example.weights.iter_mut().zip(&log_probs[index]).filter(|(weight, _)| **weight != 0.0);
        for ((weight, new), old) in tokens.zip(&old_log_probs[index]) {
            let ratio = f64::from(new - old).exp();
            let share = f64::from(*weight) / total;
            let [unclipped, clipped] =
                [ratio, ratio.clamp(1.0 - clip, 1.0 + clip)].map(|ratio| ratio * advantages[index]);
            loss -= share * unclipped.min(clipped);
            *weight = if clipped < unclipped { 0.0 } else { (share * unclipped) as f32 };
        }
    }
    trainer.forward_backward(&weighted).map(|_| loss)
}
