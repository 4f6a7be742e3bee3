//! The losses that the host computes for a guest in one pass: DPO and the clipped policy gradient.
//!
//! Workers return sums, and this module divides them by what the whole batch has. So neither the parts of a call nor
//! the number of ranks can change a result.

use fthost_protocol::{Call, LossPass, LossSums, Reply, TrainerInfo};
use fthost_types::{
    ClipRange, DpoConfig, Error, LossReport, Policy, PreferenceLoss, Reason, Result, Rollout, WeightedExample,
    WeightedPair,
};
use serde::Deserialize;

use super::{TOKENS_PER_ROW, Trainer, floats, split_into_parts};
use crate::arguments::{
    bad_argument, check_each, check_example, checked_temperature, find_policy, parse_options, require,
};
use crate::errors::expect_message;

/// PPO's usual distance from 1 at which a probability ratio is clipped.
const DEFAULT_CLIP: f64 = 0.2;

/// How the losses of a batch's pairs or tokens are combined.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reduction {
    #[default]
    Mean,
    Sum,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DpoOptions {
    pref_loss: Option<PreferenceLoss>,
    pref_beta: Option<f64>,
    pref_ftx: Option<f64>,
    dpo_label_smoothing: Option<f64>,
    simpo_gamma: Option<f64>,
    reference: Option<String>,
    temperature: Option<f32>,
    reduction: Option<Reduction>,
    forward_only: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyGradientOptions {
    clip: Option<f64>,
    clip_low: Option<f64>,
    clip_high: Option<f64>,
    temperature: Option<f32>,
    reduction: Option<Reduction>,
    forward_only: Option<bool>,
}

/// Returns the option `key`, or its `default`. It may not be negative.
fn not_negative(key: &str, given: Option<f64>, default: f64) -> Result<f64> {
    let value = given.unwrap_or(default);
    require(value >= 0.0, || format!("options: {key} is {value}; expected at least 0"))?;
    Ok(value)
}

impl DpoOptions {
    fn config(&self) -> Result<DpoConfig> {
        let default = DpoConfig::default();
        let config = DpoConfig {
            loss: self.pref_loss.unwrap_or(default.loss),
            beta: self.pref_beta.unwrap_or(default.beta),
            label_smoothing: self.dpo_label_smoothing.unwrap_or(default.label_smoothing),
            sft_weight: not_negative("pref_ftx", self.pref_ftx, default.sft_weight)?,
            simpo_gamma: self.simpo_gamma.unwrap_or(default.simpo_gamma),
        };
        let DpoConfig { loss, beta, label_smoothing, .. } = config;
        require(beta > 0.0, || format!("options: pref_beta is {beta}; expected more than 0"))?;
        require((0.0..1.0).contains(&label_smoothing), || {
            format!("options: dpo_label_smoothing is {label_smoothing}; expected at least 0, and below 1")
        })?;
        let unused = |key: &str| format!("options: pref_loss {} has no use for {key}; remove it", loss.name());
        require(label_smoothing == 0.0 || loss == PreferenceLoss::Sigmoid, || unused("dpo_label_smoothing"))?;
        require(self.simpo_gamma.is_none() || loss == PreferenceLoss::Simpo, || unused("simpo_gamma"))?;
        require(self.reference.is_none() || loss.uses_reference(), || unused("reference"))?;
        Ok(config)
    }
}

fn total_weight(example: &WeightedExample) -> f64 {
    example.weights.iter().copied().map(f64::from).sum()
}

fn check_pair(pair: &WeightedPair, config: &DpoConfig, info: &TrainerInfo) -> Result<()> {
    let check = |side: &str, example: &WeightedExample, is_averaged: bool| {
        check_example(example, info).map_err(|error| error.at(side))?;
        let total = total_weight(example);
        require(!is_averaged || total > 0.0, || {
            format!("{side}: the weights add up to {total}; expected more than 0, since this loss divides by their sum")
        })
    };
    let is_averaged = config.loss.averages_tokens();
    check("chosen", &pair.chosen, is_averaged || config.sft_weight > 0.0)?;
    check("rejected", &pair.rejected, is_averaged)
}

/// Checks the reference log-probabilities that a guest gave for this many `pairs`, and returns them by pair.
fn checked_reference(given: &[f64], pairs: usize, options: &DpoOptions, loss: PreferenceLoss) -> Result<Vec<[f64; 2]>> {
    require(loss.uses_reference(), || {
        format!("pref_loss {} has no reference; leave reference-log-probs empty", loss.name())
    })?;
    require(options.reference.is_none(), || {
        "the call has both reference-log-probs and the option reference; give one of them".to_owned()
    })?;
    require(given.len() == 2 * pairs, || {
        format!("reference-log-probs has {} numbers; expected two for each of the {pairs} pairs, or none", given.len())
    })?;
    if let Some(index) = given.iter().position(|log_prob| !log_prob.is_finite()) {
        let message = format!("reference-log-probs[{index}] is {}; expected a finite number", given[index]);
        return Err(Error { index: Some(index / 2), ..bad_argument(message) });
    }
    Ok(given.as_chunks().0.to_vec())
}

fn check_rollout(rollout: &Rollout, info: &TrainerInfo) -> Result<()> {
    check_example(&rollout.example, info)?;
    let weights = &rollout.example.weights;
    for (name, values) in [("old-log-probs", &rollout.old_log_probs), ("advantages", &rollout.advantages)] {
        require(values.len() == weights.len(), || {
            format!("has {} tokens and {} {name}; expected as many of each", weights.len(), values.len())
        })?;
        if let Some(index) = (0..values.len()).find(|index| weights[*index] != 0.0 && !values[*index].is_finite()) {
            return Err(bad_argument(format!("{name}[{index}] is {}; expected a finite number", values[index])));
        }
    }
    Ok(())
}

/// Zeroes the entries of the tokens that have no weight. They may be anything, but JSON cannot carry a NaN.
fn clear_ignored_entries(Rollout { example, old_log_probs, advantages }: &mut Rollout) {
    for (index, weight) in example.weights.iter().enumerate() {
        if *weight == 0.0 {
            old_log_probs[index] = 0.0;
            advantages[index] = 0.0;
        }
    }
}

impl Trainer {
    fn loss_pass(&self, denominator: f64, temperature: Option<f32>, forward_only: Option<bool>) -> Result<LossPass> {
        let forward_only = forward_only.unwrap_or(false);
        if !forward_only {
            self.check_trainable()?;
        }
        Ok(LossPass { denominator, temperature: checked_temperature(temperature, false)?, forward_only })
    }

    /// Makes the `calls`, one for each part of a batch. The metrics become means over `count` pairs or tokens.
    async fn sum_losses(&self, calls: impl Iterator<Item = Call>, pass: LossPass, count: usize) -> Result<LossReport> {
        let mut totals = LossSums::default();
        let mut report = LossReport::default();
        for call in calls {
            let reply = self.call(call).await?;
            let (sums, scores) = expect_message!(reply, Reply::Loss { sums, scores } => (sums, scores))?;
            totals.add(sums);
            report.scores.extend(scores.into_iter().map(floats));
        }
        report.loss = f64::from(totals.loss) / pass.denominator;
        for (name, sum) in totals.metrics {
            report.metrics.insert(name, f64::from(sum) / count.max(1) as f64);
        }
        Ok(report)
    }

    /// Returns the log-probabilities of each pair's two replies under `policy`.
    async fn reference_log_probs(
        &self,
        pairs: &[WeightedPair],
        policy: Policy,
        temperature: f32,
    ) -> Result<Vec<[f64; 2]>> {
        let replies = || pairs.iter().flat_map(|pair| [&pair.chosen, &pair.rejected]);
        let call = |batch| Call::LogProbs { batch, temperature, policy };
        let scores = self.score(replies().cloned().collect(), call).await?;
        let mut sums = Vec::new();
        for (example, log_probs) in replies().zip(scores) {
            sums.push(example.weighted_sum(log_probs));
        }
        if let Some(index) = sums.iter().position(|sum| !sum.is_finite()) {
            let message = format!("pairs[{}]: the reference's log-probability is {}", index / 2, sums[index]);
            return Err(Error { index: Some(index / 2), ..Error::failed(Reason::Diverged, message) });
        }
        Ok(sums.as_chunks().0.to_vec())
    }

    /// Computes the DPO loss of `pairs`, and adds its gradient. `reference` has two log-probabilities for each pair, or
    /// none if the host is to compute them.
    pub async fn dpo(&self, pairs: Vec<WeightedPair>, reference: Vec<f64>, options: &str) -> Result<LossReport> {
        let options: DpoOptions = parse_options(options)?;
        let config = options.config()?;
        check_each("pairs", &pairs, |pair| check_pair(pair, &config, &self.info))?;
        let count = pairs.len();
        let denominator = match options.reduction.unwrap_or_default() {
            Reduction::Mean => count as f64,
            Reduction::Sum => 1.0,
        };
        let pass = self.loss_pass(denominator, options.temperature, options.forward_only)?;
        let reference = if !reference.is_empty() {
            checked_reference(&reference, count, &options, config.loss)?
        } else if config.loss.uses_reference() {
            let policy = find_policy("reference", options.reference.as_deref().unwrap_or("initial"), &self.info)?;
            self.reference_log_probs(&pairs, policy, pass.temperature).await?
        } else {
            vec![[0.0; 2]; count]
        };

        let mut reference = reference.into_iter();
        let size = |pair: &WeightedPair| 2 * TOKENS_PER_ROW + pair.chosen.tokens.len() + pair.rejected.tokens.len();
        let parts = split_into_parts(pairs, size);
        let calls = parts.map(move |pairs| {
            let reference = reference.by_ref().take(pairs.len()).collect();
            Call::Dpo { pairs, reference, config, pass }
        });
        self.sum_losses(calls, pass, count).await
    }

    /// Computes the clipped loss of PPO and GRPO, and adds its gradient.
    pub async fn policy_gradient(&self, mut batch: Vec<Rollout>, options: &str) -> Result<LossReport> {
        let options: PolicyGradientOptions = parse_options(options)?;
        let both = not_negative("clip", options.clip, DEFAULT_CLIP)?;
        let clip = ClipRange {
            low: not_negative("clip_low", options.clip_low, both)?,
            high: not_negative("clip_high", options.clip_high, both)?,
        };
        check_each("batch", &batch, |rollout| check_rollout(rollout, &self.info))?;
        let denominator = match options.reduction.unwrap_or_default() {
            Reduction::Mean => {
                let total: f64 = batch.iter().map(|rollout| total_weight(&rollout.example)).sum();
                require(total > 0.0, || {
                    format!("the batch's weights add up to {total}; expected more than 0, or the reduction sum")
                })?;
                total
            }
            Reduction::Sum => 1.0,
        };
        let pass = self.loss_pass(denominator, options.temperature, options.forward_only)?;

        batch.iter_mut().for_each(clear_ignored_entries);
        let weights = batch.iter().flat_map(|rollout| &rollout.example.weights);
        let trained_tokens = weights.filter(|weight| **weight != 0.0).count();
        // A rollout has twice the lists of an example.
        let parts = split_into_parts(batch, |rollout| TOKENS_PER_ROW + 2 * rollout.example.tokens.len());
        let calls = parts.map(move |batch| Call::PolicyGradient { batch, clip, pass });
        self.sum_losses(calls, pass, trained_tokens).await
    }
}
