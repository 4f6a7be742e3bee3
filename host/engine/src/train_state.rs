//! All that training changes on a device, and the work on one micro-batch.
//!
//! The engine runs this code on a real device, and the planner runs it on the `DryRun` backend. That is why a plan
//! is exact: whatever pushes a buffer for training must be reached from both.

use std::fs::File;
use std::io::{Read, Seek};

use fthost_backend::{Buf, DType, Device};
use fthost_model::{HeadOutput, Inputs, Model, NamedBuf, ParamBindings, device_error};
use fthost_types::{AdamWConfig, Policy, Result, Strategy};

use crate::optimizer::{Optimizer, StepResult};
use crate::params::Params;
use crate::tuning::TuningMethod;

pub(crate) struct TrainState<'a> {
    tuning: &'a dyn TuningMethod,
    pub params: Params,
    /// The number of tensors in `params` that belong to the adapter. Those of a value head come after them.
    adapter_len: usize,
    pub optimizer: Optimizer,
    /// Two f32 that one read fetches together: [`Self::negated_loss`], and the gradient's squared norm.
    totals: Buf,
    /// The head that the gradient accumulated since the last optimizer step comes from.
    pub trained_head: HeadOutput,
    /// Each file has the bytes that `params.values` had at some time.
    pub snapshots: Vec<File>,
}

impl<'a> TrainState<'a> {
    /// Pushes the trained tensors with their first values. If they are `trainable`, it also pushes their gradients and
    /// the optimizer's state.
    pub fn push(device: &mut Device, model: &Model, tuning: &'a dyn TuningMethod, trainable: bool) -> Result<Self> {
        let mut specs = tuning.param_specs();
        let adapter_len = specs.len();
        if let Some(value_head) = tuning.value_head() {
            specs.extend(value_head.param_specs());
        }
        let params = Params::push(device, specs, trainable).map_err(device_error)?;
        let tensors = params.named_values();
        match tuning.saved_values() {
            Some(saved) => saved.upload(device, &tensors[..adapter_len])?,
            None => tuning.initialize(device, model, &params).map_err(device_error)?,
        }
        if let Some(value_head) = tuning.value_head() {
            value_head.initialize(device, &tensors[adapter_len..])?;
        }
        let optimizer = Optimizer::push(device, &params).map_err(device_error)?;
        let totals = device.push_zeroed([2, 1], DType::F32).map_err(device_error)?;
        Ok(Self {
            tuning,
            params,
            adapter_len,
            optimizer,
            totals,
            trained_head: HeadOutput::LogProbs,
            snapshots: Vec::new(),
        })
    }

    /// Splits the buffer `flat` into the tensors that an adapter's file holds.
    pub fn adapter_tensors(&self, flat: Buf) -> Vec<NamedBuf> {
        let mut tensors = self.params.named_tensors(flat, "");
        tensors.truncate(self.adapter_len);
        tensors
    }

    /// Returns the current tensors of the value head, which are none unless a reward model is trained.
    pub fn value_head_tensors(&self) -> Vec<NamedBuf> {
        self.params.named_values().split_off(self.adapter_len)
    }

    /// The negated loss accumulated since the last optimizer step.
    pub fn negated_loss(&self) -> Buf {
        self.totals.slice(0..1)
    }

    /// Adds one micro-batch's loss and gradient to those accumulated since the last optimizer step.
    pub fn forward_backward(
        &self,
        device: &mut Device,
        model: &Model,
        bindings: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
    ) -> fthost_backend::Result {
        model.forward_backward(device, bindings, inputs, strategy)?;
        device.add_dot(self.negated_loss(), inputs.weights, inputs.log_probs)
    }

    /// Applies the accumulated gradient and clears it. On one rank, only this makes a training step wait for the
    /// device.
    pub fn optimizer_step(&mut self, device: &mut Device, config: AdamWConfig) -> fthost_backend::Result<StepResult> {
        self.optimizer.queue_optimizer_step(
            device,
            &self.params,
            self.totals.slice(1..2),
            config,
            self.trained_head,
        )?;
        let totals = device.read(self.totals)?;
        let negated_loss = f64::from(totals[0]);
        let squared_norm = f64::from(totals[1]);
        if squared_norm.is_finite() {
            self.optimizer.steps += 1;
        }
        self.zero_grad(device)?;
        // Subtracting from zero turns a loss of zero into 0.0, where negating would give -0.0.
        Ok(StepResult { loss: 0.0 - negated_loss, grad_norm: squared_norm.sqrt() })
    }

    pub fn zero_grad(&mut self, device: &mut Device) -> fthost_backend::Result {
        self.trained_head = HeadOutput::LogProbs;
        device.zero(self.params.grads)?;
        device.zero(self.totals)
    }

    /// Runs `work` with the trained tensors that `policy` names, and then frees all that was pushed. The blocks compute
    /// with a copy of those tensors, which is made here once for all of the micro-batches of a call.
    pub fn with_policy<T>(
        &self,
        device: &mut Device,
        model: &Model,
        policy: Policy,
        work: impl FnOnce(&mut Device, &ParamBindings) -> Result<T>,
    ) -> Result<T> {
        device.scope(|device| {
            let values = self.push_values_of(device, policy)?;
            // A new adapter starts as the base model.
            let is_base = policy == Policy::Base || (policy == Policy::Initial && self.tuning.saved_values().is_none());
            let mut bindings = if is_base {
                ParamBindings::default()
            } else {
                self.tuning.bind(device, model, &self.params, values).map_err(device_error)?
            };
            let value_head = self.tuning.value_head();
            bindings.value_head = value_head.map(|head| head.bind(&self.params, self.adapter_len, values));
            work(device, &bindings)
        })
    }

    /// Returns a flat buffer that holds those of the trained tensors that `policy` computes with. It pushes one, unless
    /// the current buffer will do.
    fn push_values_of(&self, device: &mut Device, policy: Policy) -> Result<Buf> {
        let saved = self.tuning.saved_values();
        let value_head = self.tuning.value_head();
        match policy {
            Policy::Initial if saved.is_some() || value_head.is_some() => {
                let values = self.push_second_values(device).map_err(device_error)?;
                let tensors = self.params.named_tensors(values, "");
                if let Some(saved) = saved {
                    saved.upload(device, &tensors[..self.adapter_len])?;
                }
                if let Some(value_head) = value_head {
                    value_head.initialize(device, &tensors[self.adapter_len..])?;
                }
                Ok(values)
            }
            Policy::Snapshot(index) => {
                let values = self.push_second_values(device).map_err(device_error)?;
                let mut file = &self.snapshots[index];
                file.rewind().map_err(|cause| device_error(cause.into()))?;
                device.upload(values, &mut |piece| file.read_exact(piece)).map_err(device_error)?;
                Ok(values)
            }
            Policy::Current | Policy::Initial | Policy::Base => Ok(self.params.values),
        }
    }

    /// Pushes the second flat buffer of values, into which a snapshot or the saved initial adapter is read.
    pub fn push_second_values(&self, device: &mut Device) -> fthost_backend::Result<Buf> {
        device.push_like(self.params.values)
    }

    /// Whether the trained tensors are free of infinities and NaNs, and so are fit to save.
    pub fn is_finite(&self, device: &mut Device) -> fthost_backend::Result<bool> {
        device.scope(|device| {
            let squared_norm = device.push_zeroed([1, 1], DType::F32)?;
            device.add_dot(squared_norm, self.params.values, self.params.values)?;
            Ok(device.read(squared_norm)?[0].is_finite())
        })
    }
}
