use std::io::{self, Write};

use fthost_backend::{AdamW, Buf, DType, Device};
use fthost_config::{OptimizerSettings, Settings};
use fthost_model::{Adapter, Checkpoint, Decoder, Inputs, device_error, write_tensors};
use fthost_protocol::{Result, Strategy};

use crate::Blueprint;
use crate::blueprint::storage;

/// A model, its adapter and its optimizer state, on a device.
///
/// This is the only code that asks a device for memory. The planner runs it too, on `Plan`.
pub struct Learner {
    pub decoder: Decoder,
    pub adapter: Adapter,
    moments: [Buf; 2],
    /// The pending loss, and the squared norm of its gradient.
    totals: Buf,
    /// The updates that the moments have seen.
    pub(crate) steps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepResult {
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
}

impl Learner {
    pub fn load(device: &mut Device, blueprint: &Blueprint, settings: &Settings) -> Result<Self> {
        let mut decoder = Decoder::load(device, &blueprint.model, storage(&settings.model))?;
        let (spec, start) = blueprint.lora(settings);
        let adapter = Adapter::attach(device, &mut decoder, &spec, start, !settings.only_evaluates())?;
        let mut zeroed = |shape| device.push_zeroed(shape, DType::F32).map_err(device_error);
        let moments = [zeroed(adapter.grads.shape())?, zeroed(adapter.grads.shape())?];
        Ok(Self { decoder, adapter, moments, totals: zeroed([2, 1])?, steps: 0 })
    }

    /// Adds a batch's loss and gradient to the pending ones.
    pub fn accumulate(&self, device: &mut Device, inputs: &Inputs, strategy: &Strategy) -> fthost_backend::Result {
        self.decoder.forward_backward(device, inputs, strategy)?;
        device.add_dot(self.totals.slice(0..1), inputs.weights, inputs.log_probs)
    }

    /// Applies and clears the pending gradient. This is the one place where a step waits for the device.
    pub fn update(
        &mut self,
        device: &mut Device,
        settings: &OptimizerSettings,
        learning_rate: f64,
    ) -> fthost_backend::Result<StepResult> {
        let (Adapter { values, grads, .. }, [first_moments, second_moments]) = (&self.adapter, self.moments);
        let squared_norm = self.totals.slice(1..2);
        self.steps += 1;
        device.add_dot(squared_norm, *grads, *grads)?;
        device.adamw(&AdamW {
            values: *values,
            grads: *grads,
            first_moments,
            second_moments,
            squared_norm,
            max_norm: settings.max_grad_norm.map(|norm| norm as f32),
            step: self.steps,
            learning_rate,
            betas: [settings.beta1, settings.beta2],
            epsilon: settings.epsilon,
            weight_decay: settings.weight_decay,
        })?;
        device.zero(*grads)?;
        let totals = device.read(self.totals)?;
        device.zero(self.totals)?;
        Ok(StepResult { loss: 0.0 - f64::from(totals[0]), grad_norm: f64::from(totals[1]).sqrt() })
    }

    /// Under the names that PyTorch gives them.
    fn named_moments(&self) -> Vec<(String, Buf)> {
        let each = self.moments.into_iter().zip([".exp_avg", ".exp_avg_sq"]);
        each.flat_map(|(moments, suffix)| self.adapter.tensors(moments, suffix)).collect()
    }

    pub(crate) fn write_optimizer(&self, device: &mut Device, out: &mut dyn Write) -> io::Result<()> {
        write_tensors(device, &self.named_moments(), out)
    }

    pub(crate) fn restore_optimizer(&mut self, device: &mut Device, moments: &Checkpoint, steps: u64) -> Result<()> {
        self.steps = steps;
        moments.upload(device, &self.named_moments())
    }

    /// Whether the adapter is fit to save.
    pub(crate) fn is_finite(&self, device: &mut Device) -> fthost_backend::Result<bool> {
        device.scope(|device| {
            let total = device.push_zeroed([1, 1], DType::F32)?;
            device.add_dot(total, self.adapter.values, self.adapter.values)?;
            Ok(device.read(total)?[0].is_finite())
        })
    }
}
