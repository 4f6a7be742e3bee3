//! The engine's calls for a [`GroupObjective`], whose derivatives are known only after the forward pass.

use fthost_backend::{DType, Device};
use fthost_model::{HeadOutput, Inputs, Model, Noise, ParamBindings, RowSeed, device_error};
use fthost_types::{Policy, Result, Strategy};

use super::{Engine, NO_DROPOUT, TrainPass, with_inputs};
use crate::micro_batch::{MicroBatch, Shard};
use crate::objectives::{GroupObjective, MetricSums, RewardModel, RowOutputs, Sft};
use crate::rows::{RowLogProbs, Rows};

/// The result of a [`GroupObjective`] on this rank's groups.
#[derive(Debug, Default)]
pub struct GroupTotals {
    /// The sums of the objective's metrics, and of the groups' losses under the name [`Self::LOSS`].
    pub metrics: MetricSums,
    /// The [`RowOutputs::values`] of each of this rank's rows. This is empty unless the call asks for them.
    pub outputs: Vec<RowLogProbs>,
    pub micro_batches: u32,
    loss_sum: f64,
}

impl GroupTotals {
    pub const LOSS: &'static str = "loss";

    /// Adds the whole groups whose rows have these `indices` and `outputs`, and returns each row's weights.
    fn add(&mut self, objective: &dyn GroupObjective, indices: &[usize], outputs: Vec<RowOutputs>) -> Vec<Vec<f32>> {
        let group_size = objective.group_size();
        let mut weights = Vec::new();
        for (indices, outputs) in indices.chunks(group_size).zip(outputs.chunks(group_size)) {
            let group = objective.loss(indices[0] / group_size, outputs);
            self.loss_sum += group.loss;
            self.metrics.add(Self::LOSS, group.loss);
            for (name, value) in group.metrics {
                self.metrics.add(name, value);
            }
            weights.extend(group.weights);
        }
        if !self.outputs.is_empty() {
            for (index, row) in indices.iter().zip(outputs) {
                self.outputs[*index] = Some(row.values);
            }
        }
        weights
    }
}

/// What all the micro-batches of one call share.
struct GroupPass<'a> {
    model: &'a Model,
    bindings: &'a ParamBindings,
    strategy: &'a Strategy,
    shard: &'a Shard<'a>,
    objective: &'a dyn GroupObjective,
    first_row: RowSeed,
    temperature: f32,
    noise: Noise,
}

impl GroupPass<'_> {
    /// Uploads the rows with these `indices`, runs `pass` on them, and frees them.
    fn with_rows<T>(
        &self,
        device: &mut Device,
        indices: &[usize],
        pass: impl FnOnce(&mut Device, &MicroBatch, &Inputs) -> fthost_backend::Result<T>,
    ) -> Result<T> {
        let output = self.objective.output();
        let micro_batch = match output {
            // A backward pass replaces the weights, so any objective will do here.
            HeadOutput::LogProbs => self.shard.read(indices, &Sft, 1.0, self.first_row)?,
            HeadOutput::Rewards => self.shard.read_rewarded(indices, self.first_row)?,
        };
        with_inputs(device, &micro_batch, self.temperature, |device, inputs| {
            inputs.output = output;
            inputs.noise = self.noise;
            if self.objective.wants_mean_logits() {
                inputs.mean_logits = Some(device.push(inputs.log_probs.shape(), DType::F32)?);
            }
            pass(device, &micro_batch, inputs)
        })
    }

    /// Returns the outputs of the rows with these `indices`, without gradients.
    fn forward(&self, device: &mut Device, indices: &[usize]) -> Result<Vec<RowOutputs>> {
        let rows_at_once = if self.shard.fits(indices) { indices.len() } else { 1 };
        let mut outputs = Vec::new();
        for indices in indices.chunks(rows_at_once) {
            outputs.extend(self.with_rows(device, indices, |device, micro_batch, inputs| {
                self.model.forward(device, self.bindings, inputs, self.strategy)?;
                read_outputs(device, micro_batch, inputs)
            })?);
        }
        Ok(outputs)
    }

    /// Accumulates the gradient of the groups whose rows have these `indices`, divided by `denominator`.
    fn forward_backward(
        &self,
        device: &mut Device,
        indices: &[usize],
        denominator: f32,
        totals: &mut GroupTotals,
    ) -> Result<()> {
        let write_weights = |device: &mut Device, inputs: &Inputs, weights: Vec<f32>| {
            let divided: Vec<_> = weights.into_iter().map(|weight| weight / denominator).collect();
            device.write(inputs.weights, &divided)
        };
        if self.shard.fits(indices) {
            return self.with_rows(device, indices, |device, micro_batch, inputs| {
                self.model.forward_loss_backward(device, self.bindings, inputs, self.strategy, |device| {
                    let outputs = read_outputs(device, micro_batch, inputs)?;
                    write_weights(device, inputs, totals.add(self.objective, indices, outputs).concat())
                })
            });
        }
        // The group does not fit. A first pass without gradients finds its weights, under the same dropout and noise.
        // With those the loss is linear, so each row can have a backward pass of its own.
        let weights = totals.add(self.objective, indices, self.forward(device, indices)?);
        for (index, weights) in indices.iter().zip(weights) {
            self.with_rows(device, &[*index], |device, _, inputs| {
                write_weights(device, inputs, weights)?;
                self.model.forward_backward(device, self.bindings, inputs, self.strategy)
            })?;
        }
        Ok(())
    }
}

fn read_outputs(
    device: &mut Device,
    micro_batch: &MicroBatch,
    inputs: &Inputs,
) -> fthost_backend::Result<Vec<RowOutputs>> {
    let by_row = micro_batch.split_by_row(device.read(inputs.log_probs)?);
    let mut outputs: Vec<_> = by_row.into_iter().map(|values| RowOutputs { values, mean_logit: None }).collect();
    if let Some(mean_logits) = inputs.mean_logits {
        for (row, means) in outputs.iter_mut().zip(micro_batch.split_by_row(device.read(mean_logits)?)) {
            row.mean_logit = Some(means.into_iter().map(f64::from).sum::<f64>() / row.divisor());
        }
    }
    Ok(outputs)
}

impl Engine<'_> {
    /// Adds the objective's loss and gradient on this rank's groups, divided by `denominator`, to those accumulated
    /// since the last optimizer step. No row may be empty. The plan must be for [`Workload::group_output`], or
    /// for a workload that samples if the objective reads only log-probabilities.
    ///
    /// [`Workload::group_output`]: crate::Workload::group_output
    pub fn forward_backward_groups(
        &mut self,
        rows: &dyn Rows,
        objective: &dyn GroupObjective,
        denominator: f64,
        pass: TrainPass,
    ) -> Result<GroupTotals> {
        let first_row = RowSeed { seed: pass.seed, step: pass.step, row: self.pending_rows };
        self.pending_rows += rows.count() as u64;
        self.state.trained_head = objective.output();
        let shard = &self.shard_of_groups(rows, objective);
        let outputs = if pass.returns_log_probs { shard.blank_log_probs() } else { Vec::new() };
        let mut totals = GroupTotals { outputs, ..GroupTotals::default() };
        self.state.with_policy(self.device, self.model, Policy::Current, |device, bindings| {
            let pass = GroupPass {
                model: self.model,
                bindings,
                strategy: &self.strategy,
                shard,
                objective,
                first_row,
                temperature: pass.temperature,
                noise: self.noise,
            };
            for indices in &shard.micro_batches {
                pass.forward_backward(device, indices, denominator as f32, &mut totals)?;
                totals.micro_batches += 1;
            }
            Ok(())
        })?;
        self.add_to_loss(totals.loss_sum / denominator).map_err(device_error)?;
        Ok(totals)
    }

    /// Returns the objective's losses, metrics and outputs on this rank's groups, without dropout or gradients.
    /// The logits are divided by `temperature`.
    pub fn evaluate_groups(
        &mut self,
        rows: &dyn Rows,
        objective: &dyn GroupObjective,
        temperature: f32,
    ) -> Result<GroupTotals> {
        let shard = self.shard_of_groups(rows, objective);
        let mut totals = GroupTotals { outputs: shard.blank_log_probs(), ..GroupTotals::default() };
        self.forward_groups(&shard, objective, Policy::Current, temperature, |indices, outputs| {
            totals.add(objective, indices, outputs);
            totals.micro_batches += 1;
        })?;
        Ok(totals)
    }

    /// Returns the reward for each of this rank's rows, and `None` for the others, with the adapter and the value head
    /// of `policy`. No row may be empty.
    pub fn rewards_under(&mut self, rows: &dyn Rows, policy: Policy) -> Result<Vec<Option<f32>>> {
        let mut rewards = vec![None; rows.count()];
        self.forward_groups(&self.shard(rows), &RewardModel, policy, 1.0, |indices, outputs| {
            for (index, row) in indices.iter().zip(outputs) {
                rewards[*index] = row.values.first().copied();
            }
        })?;
        Ok(rewards)
    }

    /// Returns the summed log-probability of each row's labels. Every rank gets those of all the rows.
    pub fn summed_log_probs(&mut self, rows: &dyn Rows, policy: Policy) -> Result<Vec<f64>> {
        let mut own = Vec::new();
        for (index, values) in self.log_probs(rows, policy, 1.0)?.into_iter().enumerate() {
            if let Some(values) = values {
                // JSON cannot carry a float that is not finite, so a sum travels as its bits.
                own.push((index, RowOutputs { values, mean_logit: None }.sum().to_bits()));
            }
        }
        let mut sums = vec![0.0; rows.count()];
        for (index, bits) in self.group.all_gather(own)?.into_iter().flatten() {
            sums[index] = f64::from_bits(bits);
        }
        Ok(sums)
    }

    /// Calls `on_outputs` with the indices and the outputs of each micro-batch's rows.
    fn forward_groups(
        &mut self,
        shard: &Shard,
        objective: &dyn GroupObjective,
        policy: Policy,
        temperature: f32,
        mut on_outputs: impl FnMut(&[usize], Vec<RowOutputs>),
    ) -> Result<()> {
        self.state.with_policy(self.device, self.model, policy, |device, bindings| {
            let pass = GroupPass {
                model: self.model,
                bindings,
                strategy: &self.strategy,
                shard,
                objective,
                first_row: NO_DROPOUT,
                temperature,
                noise: Noise::NONE,
            };
            for indices in &shard.micro_batches {
                on_outputs(indices, pass.forward(device, indices)?);
            }
            Ok(())
        })
    }

    fn shard_of_groups<'r>(&self, rows: &'r dyn Rows, objective: &dyn GroupObjective) -> Shard<'r> {
        Shard::of_groups(rows, objective.group_size(), self.group.rank_info, self.strategy.micro_batch_tokens)
    }

    /// Adds a loss that the host computed to the one that the next optimizer step reports.
    fn add_to_loss(&mut self, loss: f64) -> fthost_backend::Result {
        let negated_loss = self.state.negated_loss();
        let earlier = self.device.read(negated_loss)?[0];
        self.device.write(negated_loss, &[earlier - loss as f32])
    }
}
