//! The engine's calls: scoring, training, evaluating, sampling, saving and loading.

mod groups;
mod predictions;
mod snapshots;

use std::io::{self, Write};

use fthost_backend::Device;
use fthost_model::{BaseModel, Inputs, Model, Noise, RowSeed, Storage, TensorFiles, device_error, write_tensors};
use fthost_types::{AdamWConfig, Completion, Error, F32Bits, Policy, Reason, Result, Strategy};

pub use self::groups::GroupTotals;
pub use self::predictions::{RowPredictions, ScoredRows};
use crate::distributed::ProcessGroup;
use crate::micro_batch::{MicroBatch, Shard};
use crate::objectives::{Objective, Sft};
use crate::optimizer::{SavedOptimizer, StepResult};
use crate::params::Params;
use crate::planner::Plan;
use crate::rows::{RowLogProbs, Rows};
use crate::sampler::{SampleRequest, Sampler, StopCheck};
use crate::train_state::TrainState;
use crate::tuning::TuningMethod;

/// A pass without gradients has no dropout, so its seed has no effect.
const NO_DROPOUT: RowSeed = RowSeed { seed: 0, step: 0, row: 0 };

/// Reads the frozen weights into the device's arena, and makes them read-only. Any number of engines can then use
/// them, one after another.
pub fn load_model(device: &mut Device, base: &BaseModel, storage: Storage) -> Result<Model> {
    base.check_tie()?;
    let model = Model::load(device, base, storage)?;
    device.seal_frozen();
    Ok(model)
}

/// The options of [`Engine::forward_backward`].
#[derive(Clone, Copy, Debug)]
pub struct TrainPass {
    /// Dropout masks are a function of this seed, the step, and each row's number within the step.
    pub seed: u64,
    pub step: u64,
    /// The logits are divided by this.
    pub temperature: f32,
    /// Whether to return the log-probabilities. Reading them makes the host wait for each micro-batch.
    pub returns_log_probs: bool,
}

/// The result of [`Engine::evaluate`], over all ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct EvalTotals {
    /// The objective's loss, before it is divided by its denominator.
    pub loss_sum: f64,
    pub micro_batches: u32,
}

/// A model with its trained tensors and its optimizer, on one rank's device.
///
/// Training is data parallel. Every rank makes the same calls with the same arguments, and works on its own share of
/// the rows. No call takes more memory than the [`Plan`] that the engine was made with.
pub struct Engine<'a> {
    device: &'a mut Device,
    group: &'a ProcessGroup<'a>,
    model: &'a Model,
    state: TrainState<'a>,
    strategy: Strategy,
    sampler: Option<Sampler>,
    /// The randomness of every pass that trains.
    noise: Noise,
    /// The number of rows in the accumulated gradient, over all ranks.
    pending_rows: u64,
}

impl<'a> Engine<'a> {
    /// Pushes the trained tensors, and their gradients and optimizer state if the plan has room for training.
    pub fn new(
        device: &'a mut Device,
        group: &'a ProcessGroup<'a>,
        model: &'a Model,
        tuning: &'a dyn TuningMethod,
        plan: &Plan,
    ) -> Result<Self> {
        let state = TrainState::push(device, model, tuning, plan.trains)?;
        let Plan { strategy, sampler, noise, .. } = *plan;
        Ok(Self { device, group, model, state, strategy, sampler, noise, pending_rows: 0 })
    }

    pub fn model(&self) -> &'a Model {
        self.model
    }

    pub fn params(&self) -> &Params {
        &self.state.params
    }

    pub fn device(&mut self) -> &mut Device {
        self.device
    }

    /// The randomness of every pass that trains.
    pub fn noise(&self) -> Noise {
        self.noise
    }

    /// The number of steps that the optimizer's state has seen.
    pub fn optimizer_steps(&self) -> u64 {
        self.state.optimizer.steps
    }

    /// Whether any row has been accumulated since the last optimizer step.
    pub fn has_gradient(&self) -> bool {
        self.pending_rows > 0
    }

    fn shard<'r>(&self, rows: &'r dyn Rows) -> Shard<'r> {
        Shard::new(rows, self.group.rank_info, self.strategy.micro_batch_tokens)
    }

    /// Returns the log-probabilities of the labels of this rank's rows, without dropout or gradients.
    pub fn log_probs(&mut self, rows: &dyn Rows, policy: Policy, temperature: f32) -> Result<Vec<RowLogProbs>> {
        let shard = self.shard(rows);
        let mut by_row = shard.blank_log_probs();
        self.state.with_policy(self.device, self.model, policy, |device, bindings| {
            for indices in &shard.micro_batches {
                // Log-probabilities do not depend on the objective, so any will do.
                let micro_batch = shard.read(indices, &Sft, 1.0, NO_DROPOUT)?;
                let log_probs = with_inputs(device, &micro_batch, temperature, |device, inputs| {
                    self.model.forward(device, bindings, inputs, &self.strategy)?;
                    device.read(inputs.log_probs)
                })?;
                micro_batch.store_log_probs(log_probs, &mut by_row);
            }
            Ok(())
        })?;
        Ok(by_row)
    }

    /// Adds the objective's loss and gradient on this rank's rows to those accumulated since the last optimizer step.
    /// The result is empty unless the pass asks for the log-probabilities.
    pub fn forward_backward(
        &mut self,
        rows: &dyn Rows,
        objective: &dyn Objective,
        pass: TrainPass,
    ) -> Result<Vec<RowLogProbs>> {
        let first_row = RowSeed { seed: pass.seed, step: pass.step, row: self.pending_rows };
        self.pending_rows += rows.count() as u64;
        let shard = self.shard(rows);
        let denominator = objective.denominator(shard.batch_size()) as f32;
        let mut by_row = if pass.returns_log_probs { shard.blank_log_probs() } else { Vec::new() };
        self.state.with_policy(self.device, self.model, Policy::Current, |device, bindings| {
            for indices in &shard.micro_batches {
                let micro_batch = shard.read(indices, objective, denominator, first_row)?;
                with_inputs(device, &micro_batch, pass.temperature, |device, inputs| {
                    inputs.noise = self.noise;
                    self.state.forward_backward(device, self.model, bindings, inputs, &self.strategy)?;
                    if pass.returns_log_probs {
                        micro_batch.store_log_probs(device.read(inputs.log_probs)?, &mut by_row);
                    }
                    Ok(())
                })?;
            }
            Ok(())
        })?;
        Ok(by_row)
    }

    /// Takes one optimizer step: it all-reduces the accumulated gradient, applies it, and clears it.
    pub fn optim_step(&mut self, config: AdamWConfig) -> Result<StepResult> {
        self.pending_rows = 0;
        self.all_reduce_grads()?;
        self.state.optimizer_step(self.device, config).map_err(device_error)
    }

    /// Replaces each rank's accumulated loss and gradient with their sums over all ranks.
    fn all_reduce_grads(&mut self) -> Result<()> {
        if self.group.rank_info.world_size == 1 {
            return Ok(());
        }
        // The loss goes first, and through the relay. So the ranks wait for each other there and not inside NCCL, and
        // the relay can tell which rank is late.
        let own_loss = self.device.read(self.state.negated_loss()).map_err(device_error)?[0];
        let loss: f32 = self.group.all_gather(F32Bits::from(own_loss))?.into_iter().map(f32::from).sum();
        self.device.write(self.state.negated_loss(), &[loss]).map_err(device_error)?;
        self.group.all_reduce(self.device, self.state.params.grads)
    }

    /// Discards the accumulated loss and gradient.
    pub fn zero_grad(&mut self) -> Result<()> {
        self.pending_rows = 0;
        self.state.zero_grad(self.device).map_err(device_error)
    }

    /// Sums the objective's loss over `batches`. Every rank returns `None` if `should_stop` became true on any of them.
    pub fn evaluate<R: Rows>(
        &mut self,
        batches: impl Iterator<Item = Result<R>>,
        objective: &dyn Objective,
        should_stop: impl Fn() -> bool,
    ) -> Result<Option<EvalTotals>> {
        let own = self.evaluate_own_rows(batches, objective, should_stop)?;
        // JSON cannot carry a float that is not finite, so the sum travels as its bits.
        let gathered = self.group.all_gather(own.map(|own| (own.loss_sum.to_bits(), own.micro_batches)))?;
        let mut totals = EvalTotals::default();
        for of_rank in gathered {
            let Some((loss_bits, micro_batches)) = of_rank else { return Ok(None) };
            totals.loss_sum += f64::from_bits(loss_bits);
            totals.micro_batches += micro_batches;
        }
        Ok(Some(totals))
    }

    fn evaluate_own_rows<R: Rows>(
        &mut self,
        batches: impl Iterator<Item = Result<R>>,
        objective: &dyn Objective,
        should_stop: impl Fn() -> bool,
    ) -> Result<Option<EvalTotals>> {
        self.state.with_policy(self.device, self.model, Policy::Current, |device, bindings| {
            let mut totals = EvalTotals::default();
            for rows in batches {
                let rows = rows?;
                let shard = Shard::new(&rows, self.group.rank_info, self.strategy.micro_batch_tokens);
                for indices in &shard.micro_batches {
                    if should_stop() {
                        return Ok(None);
                    }
                    let micro_batch = shard.read(indices, objective, 1.0, NO_DROPOUT)?;
                    totals.loss_sum -= with_inputs(device, &micro_batch, 1.0, |device, inputs| {
                        self.model.forward(device, bindings, inputs, &self.strategy)?;
                        let labels = device.read(inputs.weights)?.into_iter().zip(device.read(inputs.log_probs)?);
                        Ok(labels.map(|(weight, log_prob)| f64::from(weight) * f64::from(log_prob)).sum::<f64>())
                    })?;
                    totals.micro_batches += 1;
                }
            }
            Ok(Some(totals))
        })
    }

    /// Samples a completion for each of this rank's prompts, and leaves those of other ranks empty.
    /// The completions have no text, since the engine knows no tokenizer.
    pub fn sample(&mut self, request: &SampleRequest, is_stop: StopCheck) -> Result<Vec<Completion>> {
        let Some(sampler) = self.sampler else {
            return Err(Error::failed(Reason::Internal, "the plan has no room for sampling"));
        };
        self.state.with_policy(self.device, self.model, request.policy, |device, bindings| {
            sampler.sample(device, self.model, bindings, request, self.group.rank_info, is_stop)
        })
    }

    /// Whether the trained tensors are free of infinities and NaNs, and so are fit to save.
    pub fn is_finite(&mut self) -> Result<bool> {
        self.state.is_finite(self.device).map_err(device_error)
    }

    /// Streams the adapter's tensors out of the arena as a safetensors file. It takes no memory of its own.
    pub fn save_params(&mut self, out: &mut dyn Write) -> io::Result<()> {
        write_tensors(self.device, &self.state.adapter_tensors(self.state.params.values), out)
    }

    pub fn has_value_head(&self) -> bool {
        !self.state.value_head_tensors().is_empty()
    }

    /// Streams the value head out of the arena as a safetensors file. It is no part of the adapter's file.
    pub fn save_value_head(&mut self, out: &mut dyn Write) -> io::Result<()> {
        write_tensors(self.device, &self.state.value_head_tensors(), out)
    }

    /// Refuses `values` that [`Self::load_value_head`] would refuse, and changes nothing.
    pub fn check_value_head(&self, values: &TensorFiles) -> Result<()> {
        values.check(&self.state.value_head_tensors())
    }

    /// Replaces the value head on this rank. Neither [`Self::load`] nor [`Self::load_params`] does.
    pub fn load_value_head(&mut self, values: &TensorFiles) -> Result<()> {
        values.upload(self.device, &self.state.value_head_tensors())
    }

    /// Streams the optimizer's moments out of the arena as a safetensors file.
    pub fn save_optimizer(&mut self, out: &mut dyn Write) -> io::Result<()> {
        write_tensors(self.device, &self.state.optimizer.named_moments(&self.state.params), out)
    }

    /// Replaces the trained tensors and the optimizer's state on this rank, and discards the accumulated gradient.
    /// Without a saved optimizer, the optimizer starts anew. If a tensor is missing or misshapen, nothing changes.
    pub fn load(&mut self, values: &TensorFiles, optimizer: Option<&SavedOptimizer>) -> Result<()> {
        if let Some(saved) = optimizer {
            let moments = self.state.optimizer.named_moments(&self.state.params);
            saved.moments.check(&moments)?;
            self.load_params(values)?;
            saved.moments.upload(self.device, &moments)?;
            self.state.optimizer.steps = saved.steps;
        } else {
            self.load_params(values)?;
            self.state.optimizer.reset(self.device).map_err(device_error)?;
        }
        self.zero_grad()
    }

    /// Replaces the trained tensors on this rank, and leaves the optimizer's state as it is.
    pub fn load_params(&mut self, values: &TensorFiles) -> Result<()> {
        values.upload(self.device, &self.state.adapter_tensors(self.state.params.values))
    }

    /// Gives every rank the trained tensors and the optimizer's state of rank 0.
    pub fn broadcast_state(&mut self) -> Result<()> {
        let optimizer = &mut self.state.optimizer;
        optimizer.steps = self.group.broadcast(optimizer.steps)?;
        for flat in [self.state.params.values, optimizer.first_moments, optimizer.second_moments] {
            self.group.broadcast_buffer(self.device, flat)?;
        }
        Ok(())
    }
}

/// Uploads a micro-batch, runs `pass` on it, and frees it.
fn with_inputs<T>(
    device: &mut Device,
    micro_batch: &MicroBatch,
    temperature: f32,
    pass: impl FnOnce(&mut Device, &mut Inputs) -> fthost_backend::Result<T>,
) -> Result<T> {
    let result = device.scope(|device| {
        let mut inputs = micro_batch.batch.upload(device)?;
        inputs.temperature = temperature;
        pass(device, &mut inputs)
    });
    result.map_err(device_error)
}
