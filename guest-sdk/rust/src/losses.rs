//! Cross-entropy, DPO and the clipped policy gradient. Each loss adds its gradient to the trainer's pending gradient,
//! which [`Trainer::optim_step`] applies. [`Trainer::dpo`] and [`Trainer::policy_gradient`] have more options.
//!
//! You can write any other loss over log-probabilities in the same way: score the batch, and pass the loss's negated
//! derivative to [`Trainer::forward_backward`] as the weights.

use crate::error::require;
use crate::{Error, Example, LossReport, Options, Policy, Result, Rollout, SoftExample, Trainer};

/// Sums a batch's weights. The losses divide by this sum, so it must be finite and positive.
fn total_weight<'a>(weights: impl Iterator<Item = &'a f32>) -> Result<f64> {
    let total: f64 = weights.copied().map(f64::from).sum();
    require(total.is_finite() && total > 0.0, "the batch's weights must be finite, and add up to more than 0")?;
    Ok(total)
}

/// Adds the gradient of the cross-entropy loss, -Σ weight · log-prob / Σ weight, and returns the loss.
pub fn cross_entropy(trainer: &Trainer, batch: &[Example]) -> Result<f64> {
    let total = total_weight(batch.iter().flat_map(|example| &example.weights))?;
    let scaled: Vec<_> = batch.iter().map(|example| example.scaled(1.0 / total)).collect();
    let log_probs = trainer.forward_backward(&scaled)?;
    Ok(-batch.iter().zip(&log_probs).map(|(example, log_probs)| example.score(log_probs)).sum::<f64>() / total)
}

/// Works as [`cross_entropy`] does, with several targets for each token. With the targets of
/// [`SoftExample::from_teacher`], this is the loss of distillation.
pub fn soft_cross_entropy(trainer: &Trainer, batch: &[SoftExample]) -> Result<f64> {
    let total = total_weight(batch.iter().flat_map(|example| &example.weights))?;
    let scaled: Vec<_> = batch.iter().map(|example| example.scaled(1.0 / total)).collect();
    let log_probs = trainer.forward_backward_targets(&scaled, &Options::new())?;
    Ok(-batch.iter().zip(&log_probs).map(|(example, log_probs)| example.score(log_probs)).sum::<f64>() / total)
}

/// Returns `[log p(chosen), log p(rejected)]` for each pair, with the options `temperature` and `policy`. It adds no
/// gradient.
pub fn pair_log_probs(trainer: &Trainer, pairs: &[[Example; 2]], options: &Options) -> Result<Vec<[f64; 2]>> {
    Ok(sum_over_tokens(pairs, &trainer.log_probs_with(pairs.as_flattened(), options)?))
}

/// Returns Σ weight · log-prob of both sides of each pair, given the tokens' log-probabilities in the same order.
fn sum_over_tokens(pairs: &[[Example; 2]], log_probs: &[Vec<f32>]) -> Vec<[f64; 2]> {
    let sums = |([chosen, rejected], scores): (&[Example; 2], &[Vec<f32>])| {
        [chosen.score(&scores[0]), rejected.score(&scores[1])]
    };
    pairs.iter().zip(log_probs.chunks(2)).map(sums).collect()
}

/// Returns log p(chosen) - log p(rejected) under `policy` for each `[chosen, rejected]` pair. It adds no gradient.
pub fn margins(trainer: &Trainer, pairs: &[[Example; 2]], policy: Policy) -> Result<Vec<f64>> {
    let log_probs = pair_log_probs(trainer, pairs, &Options::new().policy(policy))?;
    Ok(log_probs.iter().map(|[chosen, rejected]| chosen - rejected).collect())
}

/// Has the host compute a loss in one pass. Returns `None`, with nothing changed, if the loss needs two passes.
///
/// [`dpo`] and [`clipped_policy_gradient`] take their loss without dropout or NEFTune's noise, so a trainer with either
/// needs a separate pass for it. They also accept arguments that the host refuses, such as a negative `beta`.
fn try_one_pass(trainer: &Trainer, loss: impl FnOnce() -> Result<LossReport>) -> Result<Option<LossReport>> {
    let info = trainer.info().details;
    if info["dropout"] != 0.0 || !info["neftune_noise_alpha"].is_null() {
        return Ok(None);
    }
    match loss() {
        Err(Error::Invalid(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// The metrics of one call to [`dpo`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dpo {
    /// The mean loss over the pairs.
    pub loss: f64,
    /// The fraction of pairs whose margin is above their reference margin.
    pub accuracy: f64,
}

/// Adds the gradient of the DPO loss, which is the mean of -log σ(beta · (margin - reference)).
///
/// `reference` holds the pairs' [`margins`] under the reference policy. The loss is taken without dropout, so a trainer
/// with `lora_dropout` makes two passes.
pub fn dpo(trainer: &Trainer, pairs: &[[Example; 2]], reference: &[f64], beta: f64) -> Result<Dpo> {
    require(reference.len() == pairs.len(), "dpo needs one reference margin for each pair")?;
    // The loss depends only on the difference of a pair's two reference log-probabilities.
    let reference_log_probs: Vec<_> = reference.iter().map(|margin| [*margin, 0.0]).collect();
    let options = Options::new().pref_beta(beta);
    let Some(report) = try_one_pass(trainer, || trainer.dpo_against(pairs, &reference_log_probs, &options))? else {
        return dpo_in_two_passes(trainer, pairs, reference, beta);
    };
    let current = sum_over_tokens(pairs, &report.log_probs);
    let wins = current.iter().zip(reference).filter(|([chosen, rejected], reference)| chosen - rejected > **reference);
    Ok(Dpo { loss: report.loss, accuracy: wins.count() as f64 / pairs.len() as f64 })
}

fn dpo_in_two_passes(trainer: &Trainer, pairs: &[[Example; 2]], reference: &[f64], beta: f64) -> Result<Dpo> {
    let mut batch = Vec::new();
    let mut result = Dpo { loss: 0.0, accuracy: 0.0 };
    let count = pairs.len() as f64;
    let current = margins(trainer, pairs, Policy::Current)?;
    for (([chosen, rejected], margin), reference) in pairs.iter().zip(current).zip(reference) {
        let reward = beta * (margin - reference);
        // This form of -log σ(reward) cannot overflow.
        result.loss += ((-reward).max(0.0) + (-reward.abs()).exp().ln_1p()) / count;
        result.accuracy += f64::from(margin > *reference) / count;
        // The slope is the loss's negated derivative with respect to the margin.
        let slope = beta / (1.0 + reward.exp()) / count;
        batch.extend([chosen.scaled(slope), rejected.scaled(-slope)]);
    }
    trainer.forward_backward(&batch)?;
    Ok(result)
}

/// Adds the gradient of the clipped loss of PPO and GRPO, and returns the loss. The loss is the weighted mean over
/// tokens of -min(r · A, clamp(r, 1 ± clip) · A), where r = exp(log-prob - old log-prob) and A is the advantage.
///
/// Each example needs one advantage, and one old log-probability for each token whose weight is not zero. The
/// `log_probs` of a [`Completion`](crate::Completion) have that form. The loss is taken without dropout, so a trainer
/// with `lora_dropout` makes two passes.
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

    let rollouts: Vec<_> = (0..batch.len())
        .map(|index| Rollout::from_example(batch[index].clone(), &old_log_probs[index], advantages[index]))
        .collect();
    match try_one_pass(trainer, || trainer.policy_gradient(&rollouts, &Options::new().clip(clip)))? {
        Some(report) => Ok(report.loss),
        None => policy_gradient_in_two_passes(trainer, batch, old_log_probs, advantages, clip),
    }
}

fn policy_gradient_in_two_passes(
    trainer: &Trainer,
    batch: &[Example],
    old_log_probs: &[Vec<f32>],
    advantages: &[f64],
    clip: f64,
) -> Result<f64> {
    let log_probs = trainer.log_probs(batch)?;
    let total = total_weight(batch.iter().flat_map(|example| &example.weights))?;
    let mut weighted = batch.to_vec();
    let mut loss = 0.0;
    for (index, example) in weighted.iter_mut().enumerate() {
        let tokens = example.weights.iter_mut().zip(&log_probs[index]).filter(|(weight, _)| **weight != 0.0);
        for ((weight, new), old) in tokens.zip(&old_log_probs[index]) {
            let ratio = f64::from(new - old).exp();
            let share = f64::from(*weight) / total;
            let unclipped = ratio * advantages[index];
            let clipped = ratio.clamp(1.0 - clip, 1.0 + clip) * advantages[index];
            loss -= share * unclipped.min(clipped);
            // Where the clipped term is the minimum, the loss is constant and the token has no gradient.
            *weight = if clipped < unclipped { 0.0 } else { (share * unclipped) as f32 };
        }
    }
    trainer.forward_backward(&weighted)?;
    Ok(loss)
}
