//! Log-probabilities, gradients and steps.

use fthost_backend::Device;
use fthost_data::deal;
use fthost_model::{Batch, Inputs, device_error};
use fthost_types::pack;
use fthost_types::{AdamWConfig, F32Bits, Policy, RankInfo, Result, Strategy, WeightedExample};

use super::Session;

/// Runs `pass` on each micro-batch of this worker's share, and returns a score for each of its tokens. Dropout is a
/// function of the seed, the step and the first row's number in `identity`.
fn score(
    device: &mut Device,
    (strategy, rank_info): (&Strategy, RankInfo),
    (batch, temperature): (&[WeightedExample], f32),
    [seed, step, first_row]: [u64; 3],
    pass: impl Fn(&mut Device, &Inputs) -> fthost_backend::Result,
) -> Result<Vec<Vec<F32Bits>>> {
    // Nothing after the last weighted token matters.
    let needed = |example: &WeightedExample| {
        example.weights.iter().rposition(|weight| *weight != 0.0).map_or(0, |last| last + 1)
    };
    let own = deal(batch.iter().map(needed), rank_info);
    let blank = |(example, own): (&WeightedExample, &Option<_>)| {
        vec![F32Bits::default(); own.map_or(0, |_| example.tokens.len())]
    };
    let mut scores: Vec<_> = batch.iter().zip(&own).map(blank).collect();
    for members in pack(own.into_iter().map(Option::unwrap_or_default), strategy.micro_batch_tokens) {
        let mut rows = Batch::default();
        for &index in &members {
            let example = &batch[index];
            rows.push_weighted(
                &example.tokens[..needed(example)],
                &example.weights,
                [seed, step, first_row + index as u64],
            );
        }
        let run = |device: &mut Device| {
            let mut inputs = rows.upload(device)?;
            inputs.temperature = temperature;
            pass(device, &inputs).and_then(|()| device.read(inputs.log_probs))
        };
        let mut log_probs = device.scope(run).map_err(device_error)?.into_iter();
        for index in members {
            let weighted = scores[index].iter_mut().zip(&batch[index].weights).filter(|(_, weight)| **weight != 0.0);
            weighted.zip(&mut log_probs).for_each(|((score, _), log_prob)| *score = log_prob.into());
        }
    }
    Ok(scores)
}

impl Session<'_> {
    pub(super) fn log_probs(
        &mut self,
        device: &mut Device,
        batch: &[WeightedExample],
        temperature: f32,
        policy: Policy,
    ) -> Result<Vec<Vec<F32Bits>>> {
        let strategy = &self.opening.candidate.strategy;
        self.learner.under(device, &self.opening.blueprint, policy, |device, decoder| {
            score(device, (strategy, self.host.team.rank_info), (batch, temperature), [0; 3], |device, inputs| {
                decoder.forward(device, inputs, strategy)
            })
        })
    }

    pub(super) fn forward_backward(
        &mut self,
        device: &mut Device,
        batch: &[WeightedExample],
        temperature: f32,
    ) -> Result<Vec<Vec<F32Bits>>> {
        let strategy = &self.opening.candidate.strategy;
        let identity = [self.opening.settings.train.seed, self.step, self.pending_rows];
        self.pending_rows += batch.len() as u64;
        score(device, (strategy, self.host.team.rank_info), (batch, temperature), identity, |device, inputs| {
            self.learner.accumulate(device, inputs, strategy)
        })
    }

    /// Returns the gradient's norm before clipping.
    pub(super) fn optim_step(&mut self, device: &mut Device, update: AdamWConfig) -> Result<f32> {
        if std::mem::take(&mut self.pending_rows) == 0 {
            return Ok(0.0);
        }
        self.host.team.all_reduce_grads(device, &self.learner)?;
        let norm = self.learner.update(device, update).map_err(device_error)?.grad_norm;
        self.step += u64::from(norm.is_finite());
        Ok(norm as f32)
    }

    pub(super) fn discard_gradient(&mut self, device: &mut Device) -> Result<()> {
        self.pending_rows = 0;
        self.learner.discard_gradient(device).map_err(device_error)
    }
}
