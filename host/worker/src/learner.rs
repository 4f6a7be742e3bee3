use std::io::{self, Write};

use fthost_backend::{AdamW, Buf, DType, Device};
use fthost_config::Settings;
use fthost_model::{Adapter, Inputs, Model, TensorFiles, device_error, write_tensors};
use fthost_types::{AdamWConfig, Policy, Result, Strategy};

use crate::ModelFiles;
use crate::blueprint::storage;

/// A model, its adapter and its optimizer state, on a device.
///
/// This is the only code that asks a device for memory. The planner runs it too, on `DryRun`.
pub struct TrainState {
    pub decoder: Model,
    pub adapter: Adapter,
    moments: [Buf; 2],
    /// The pending loss, and the squared norm of its gradient.
    totals: Buf,
    loraplus_lr_ratio: Option<f64>,
    /// The updates that the moments have seen.
    pub(crate) steps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepResult {
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
}

impl TrainState {
    pub fn load(device: &mut Device, blueprint: &ModelFiles, settings: &Settings) -> Result<Self> {
        let decoder = Model::load(device, &blueprint.model, storage(&settings.model))?;
        Self::new(device, decoder, blueprint, settings)
    }

    /// Pushes all but the model, which is loaded already.
    pub(crate) fn new(
        device: &mut Device,
        mut decoder: Model,
        blueprint: &ModelFiles,
        settings: &Settings,
    ) -> Result<Self> {
        let (spec, start) = blueprint.lora(settings);
        let adapter = Adapter::attach(device, &mut decoder, &spec, start, settings.trains())?;
        let mut zeroed = |shape| device.push_zeroed(shape, DType::F32).map_err(device_error);
        let moments = [zeroed(adapter.grads.shape())?, zeroed(adapter.grads.shape())?];
        Ok(Self {
            decoder,
            adapter,
            moments,
            totals: zeroed([2, 1])?,
            loraplus_lr_ratio: settings.optimizer.loraplus_lr_ratio,
            steps: 0,
        })
    }

    /// With the opposite sign.
    pub(crate) fn pending_loss(&self) -> Buf {
        self.totals.slice(0..1)
    }

    /// All that a step changes.
    pub(crate) fn state(&self) -> [Buf; 3] {
        [self.adapter.values, self.moments[0], self.moments[1]]
    }

    /// Adds a batch's loss and gradient to the pending ones.
    pub fn accumulate(&self, device: &mut Device, inputs: &Inputs, strategy: &Strategy) -> fthost_backend::Result {
        self.decoder.forward_backward(device, inputs, strategy)?;
        device.add_dot(self.pending_loss(), inputs.weights, inputs.log_probs)
    }

    /// Applies and clears the pending gradient. This is the one place where a step waits for the device.
    /// If the gradient is not finite, nothing else changes.
    pub fn update(&mut self, device: &mut Device, update: AdamWConfig) -> fthost_backend::Result<StepResult> {
        let AdamWConfig { learning_rate, betas, epsilon, weight_decay, max_grad_norm } = update;
        let Adapter { values, grads, .. } = &self.adapter;
        let squared_norm = self.totals.slice(1..2);
        device.add_dot(squared_norm, *grads, *grads)?;
        let groups = match self.loraplus_lr_ratio {
            Some(ratio) => self.adapter.spans().map(|(rows, is_b)| (rows, if is_b { ratio } else { 1.0 })).collect(),
            None => vec![(0..values.rows(), 1.0)],
        };
        for (rows, ratio) in groups {
            let [values, grads, first_moments, second_moments] =
                [*values, *grads, self.moments[0], self.moments[1]].map(|column| column.slice(rows.clone()));
            device.adamw(&AdamW {
                values,
                grads,
                first_moments,
                second_moments,
                squared_norm,
                max_norm: max_grad_norm.map(|norm| norm as f32),
                step: self.steps + 1,
                learning_rate: learning_rate * ratio,
                betas,
                epsilon,
                weight_decay,
            })?;
        }
        let totals = device.read(self.totals)?;
        self.steps += u64::from(totals[1].is_finite());
        self.discard_gradient(device)?;
        Ok(StepResult { loss: 0.0 - f64::from(totals[0]), grad_norm: f64::from(totals[1]).sqrt() })
    }

    pub(crate) fn discard_gradient(&self, device: &mut Device) -> fthost_backend::Result {
        device.zero(self.adapter.grads).and_then(|()| device.zero(self.totals))
    }

    /// Runs `work` with the adapter that `policy` names. The initial one is read again into idle
    /// room, or is no adapter at all if it was new.
    pub(crate) fn under<T>(
        &mut self,
        device: &mut Device,
        blueprint: &ModelFiles,
        policy: Policy,
        work: impl FnOnce(&mut Device, &Model) -> Result<T>,
    ) -> Result<T> {
        device.scope(|device| {
            let column = match policy {
                Policy::Current => return work(device, &self.decoder),
                Policy::Initial => {
                    // Taken for a new adapter too, so that its trainer has the room to be reset to a saved one.
                    let column = device.push_like(self.adapter.values).map_err(device_error)?;
                    blueprint
                        .adapter
                        .as_ref()
                        .map(|saved| saved.upload(device, &self.adapter, column).map(|()| column))
                        .transpose()?
                }
                Policy::Base => None,
            };
            self.adapter.bind(&mut self.decoder, column);
            let result = work(device, &self.decoder);
            self.adapter.bind(&mut self.decoder, Some(self.adapter.values));
            result
        })
    }

    /// Under the names that PyTorch gives them.
    pub(crate) fn named_moments(&self) -> Vec<(String, Buf)> {
        let each = self.moments.into_iter().zip([".exp_avg", ".exp_avg_sq"]);
        each.flat_map(|(moments, suffix)| self.adapter.tensors(moments, suffix)).collect()
    }

    pub(crate) fn write_optimizer(&self, device: &mut Device, out: &mut dyn Write) -> io::Result<()> {
        write_tensors(device, &self.named_moments(), out)
    }

    /// Takes saved moments with their count of steps, or else starts anew.
    pub(crate) fn restore_optimizer(&mut self, device: &mut Device, saved: Option<(&TensorFiles, u64)>) -> Result<()> {
        self.steps = saved.map_or(0, |(_, steps)| steps);
        match saved {
            Some((moments, _)) => moments.upload(device, &self.named_moments()),
            None => self.moments.into_iter().try_for_each(|moments| device.zero(moments)).map_err(device_error),
        }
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
