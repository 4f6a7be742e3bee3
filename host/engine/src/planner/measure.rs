//! Measures one strategy's memory and work, by dry-running every call that the workload can make.

use fthost_backend::{DType, Device};
use fthost_model::{HeadOutput, Inputs, Model, ParamBindings, device_error};
use fthost_types::{AdamWConfig, Bytes, DeviceKind, Offer, Policy, Result, Strategy};

use super::{Plan, Planner, Workload};
use crate::memory_breakdown::{Environment, MemoryBreakdown};
use crate::train_state::TrainState;

/// A plan for wider sampling has room on the host for this many times its width in sequences, so that prompts are
/// waiting when others end.
const QUEUE_DEPTH: usize = 4;
/// The host memory for each of those sequences' tokens: an id and a log-probability, in vectors that grow.
const BYTES_PER_QUEUED_TOKEN: usize = 24;
/// No plan has room on the host for more tokens than this.
const MAX_QUEUED_TOKENS: usize = 1 << 24;

/// A dry run does no arithmetic, so these values have no effect.
const DRY_RUN_STEP: AdamWConfig =
    AdamWConfig { learning_rate: 0.0, betas: [0.0; 2], epsilon: 0.0, weight_decay: 0.0, max_grad_norm: None };

impl Planner<'_> {
    /// Returns [`Plan::queued_tokens`] for a sampling width. Every rank holds the prompts of all ranks.
    fn queued_tokens(&self, sampled_sequences: usize) -> usize {
        if sampled_sequences == 1 {
            return 0;
        }
        let sequences = QUEUE_DEPTH * sampled_sequences * self.environment.world_size as usize;
        (sequences * self.workload.sampled_len()).min(MAX_QUEUED_TOKENS)
    }

    /// Dry-runs every call that the workload can make, on the fullest micro-batch. A workload that samples also gets
    /// room for `sampled_sequences` of full length.
    pub(super) fn measure(&mut self, strategy: Strategy, sampled_sequences: usize) -> Result<Plan> {
        let Self { device, model, state, workload, .. } = self;
        let tokens = strategy.micro_batch_tokens;

        device.take_work();
        let stack_under_policy = device.scope(|device| {
            // A guest may reset its trainer to a saved adapter at any time, and then ask for `Policy::Initial`.
            if workload.samples {
                state.push_second_values(device).map_err(device_error)?;
            }
            state.with_policy(device, model, Policy::Current, |device, bindings| {
                let stack = device.used().stack;
                let inputs = push_fullest_inputs(device, workload, &strategy).map_err(device_error)?;
                model.forward(device, bindings, &inputs, &strategy).map_err(device_error)?;
                Ok(stack)
            })
        })?;
        // A plan's cost is the work of its forward pass, or of its forward and backward pass if it trains.
        let mut work = device.take_work();
        if workload.trains {
            state.with_policy(device, model, Policy::Current, |device, bindings| {
                let mut inputs = push_fullest_inputs(device, workload, &strategy).map_err(device_error)?;
                inputs.noise = workload.noise;
                state.forward_backward(device, model, bindings, &inputs, &strategy).map_err(device_error)
            })?;
            work = device.take_work();
            state.optimizer_step(device, DRY_RUN_STEP).map_err(device_error)?;
        }
        if let Some(output) = workload.group_output {
            state.with_policy(device, model, Policy::Current, |device, bindings| {
                dry_run_groups(device, model, bindings, workload, &strategy, output).map_err(device_error)
            })?;
        }
        if workload.samples {
            dry_run_guest_passes(device, model, state, workload, &strategy)?;
        }
        state.is_finite(device).map_err(device_error)?;

        let mut layout = device.take_peak();
        if let Some(sampler) = self.sampler {
            let sampling_bytes = sampler.bytes(model, sampled_sequences).map_err(device_error)?;
            layout.stack = layout.stack.max(stack_under_policy + sampling_bytes);
        }
        let queued_tokens = self.queued_tokens(sampled_sequences);
        let data_bytes = self.environment.data_bytes + Bytes::from(queued_tokens * BYTES_PER_QUEUED_TOKEN);
        let environment = Environment { data_bytes, ..self.environment };
        let reference = self.reference.as_mut().map(|planner| planner.measure(strategy, 1)).transpose()?;
        let mut reference_excess = 0;
        if let Some(reference) = &reference {
            reference_excess = reference.layout.total().saturating_sub(layout.total());
            layout.offload = layout.offload.max(reference.layout.offload);
        }
        let params = &self.state.params;
        let memory = MemoryBreakdown::new(&environment, layout, self.resident, reference_excess, params, tokens);
        layout.stack += reference_excess;
        // The CPU offloads to a file, and a GPU to the host's memory.
        let disk_bytes = if self.environment.device_kind == DeviceKind::Cpu { layout.offload } else { 0 };
        let offer = Offer {
            bytes: memory.device_bytes(),
            host_bytes: memory.host_bytes,
            disk_bytes: Bytes::from(disk_bytes),
            cost: work / tokens as f64,
        };
        Ok(Plan {
            strategy,
            layout,
            offer,
            queued_tokens,
            reference: reference.map(Box::new),
            trains: self.workload.trains,
            noise: self.workload.noise,
            sampler: self.sampler,
            parts: memory.parts,
        })
    }
}

/// Pushes the fullest micro-batch that `strategy` allows: rows of `cutoff_len` in which every token is a label.
fn push_fullest_inputs(
    device: &mut Device,
    workload: &Workload,
    strategy: &Strategy,
) -> fthost_backend::Result<Inputs> {
    let tokens = strategy.micro_batch_tokens;
    Inputs::push(device, vec![workload.cutoff_len; tokens / workload.cutoff_len], tokens)
}

/// Dry-runs the passes of a group objective. It needs room for no more rows than any other, since a group that does not
/// fit is run one row at a time.
fn dry_run_groups(
    device: &mut Device,
    model: &Model,
    bindings: &ParamBindings,
    workload: &Workload,
    strategy: &Strategy,
    output: HeadOutput,
) -> fthost_backend::Result {
    let mut inputs = push_fullest_inputs(device, workload, strategy)?;
    inputs.output = output;
    inputs.mean_logits = Some(device.push(inputs.log_probs.shape(), DType::F32)?);
    model.forward(device, bindings, &inputs, strategy)?;
    if workload.trains {
        inputs.noise = workload.noise;
        model.forward(device, bindings, &inputs, strategy)?;
        model.forward_loss_backward(device, bindings, &inputs, strategy, |_| Ok(()))?;
    }
    Ok(())
}

/// Dry-runs the passes that only a workload that samples may make. It may score under any policy, and so with a second
/// flat buffer on the stack, but it trains only the current one.
fn dry_run_guest_passes(
    device: &mut Device,
    model: &Model,
    state: &TrainState,
    workload: &Workload,
    strategy: &Strategy,
) -> Result<()> {
    device.scope(|device| {
        state.push_second_values(device).map_err(device_error)?;
        state.with_policy(device, model, Policy::Current, |device, bindings| {
            let mut inputs = push_fullest_inputs(device, workload, strategy).map_err(device_error)?;
            if bindings.value_head.is_some() {
                inputs.output = HeadOutput::Rewards;
                model.forward(device, bindings, &inputs, strategy).map_err(device_error)?;
            }
            model.dry_run_predictions(device, bindings, inputs, strategy, false).map_err(device_error)
        })
    })?;
    if workload.trains {
        state.with_policy(device, model, Policy::Current, |device, bindings| {
            let mut inputs = push_fullest_inputs(device, workload, strategy).map_err(device_error)?;
            inputs.noise = workload.noise;
            // A group objective's first pass has the noise of training.
            model.forward(device, bindings, &inputs, strategy).map_err(device_error)?;
            model.dry_run_predictions(device, bindings, inputs, strategy, true).map_err(device_error)
        })?;
    }
    Ok(())
}
