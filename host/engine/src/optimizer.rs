//! The optimizer step: AdamW with gradient clipping, as in PyTorch.

use fthost_backend::{AdamW, Buf, DType, Device, Result};
use fthost_model::{HeadOutput, NamedBuf, TensorFiles};
use fthost_types::AdamWConfig;

use crate::params::Params;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepResult {
    /// The loss that was accumulated for the step, over all ranks.
    pub loss: f64,
    /// The gradient's norm before clipping. If it is not finite, the step changed nothing.
    pub grad_norm: f64,
}

/// The optimizer's state as a checkpoint holds it.
pub struct SavedOptimizer {
    pub moments: TensorFiles,
    pub steps: u64,
}

/// AdamW's state. The moments are flat buffers like the gradients.
pub(crate) struct Optimizer {
    pub first_moments: Buf,
    pub second_moments: Buf,
    /// The number of steps that the moments have seen, for the bias correction.
    pub steps: u64,
}

impl Optimizer {
    pub fn push(device: &mut Device, params: &Params) -> Result<Self> {
        let first_moments = device.push_zeroed(params.grads.shape(), DType::F32)?;
        let second_moments = device.push_zeroed(params.grads.shape(), DType::F32)?;
        Ok(Self { first_moments, second_moments, steps: 0 })
    }

    /// Queues the optimizer step, and leaves the gradient's squared norm in `squared_norm`, which must be zero.
    ///
    /// The device itself skips the update if that norm is not finite. So the caller counts the step in
    /// [`steps`](Self::steps) only after it has read the norm.
    pub fn queue_optimizer_step(
        &self,
        device: &mut Device,
        params: &Params,
        squared_norm: Buf,
        config: AdamWConfig,
        trained_head: HeadOutput,
    ) -> Result {
        device.add_dot(squared_norm, params.grads, params.grads)?;
        for group in params.groups() {
            let part = |flat: Buf| flat.slice(group.range.clone());
            device.adamw(&AdamW {
                values: part(params.values),
                grads: part(params.grads),
                first_moments: part(self.first_moments),
                second_moments: part(self.second_moments),
                squared_norm,
                max_norm: config.max_grad_norm.map(|norm| norm as f32),
                step: self.steps + 1,
                learning_rate: config.learning_rate * group.hyperparameters.lr_ratio,
                betas: config.betas,
                epsilon: config.epsilon,
                weight_decay: if group.hyperparameters.is_decayed(trained_head) { config.weight_decay } else { 0.0 },
            })?;
        }
        Ok(())
    }

    pub fn reset(&mut self, device: &mut Device) -> Result {
        self.steps = 0;
        device.zero(self.first_moments)?;
        device.zero(self.second_moments)
    }

    /// Returns the moments of each tensor, under the names that PyTorch gives them.
    pub fn named_moments(&self, params: &Params) -> Vec<NamedBuf> {
        let mut named = params.named_tensors(self.first_moments, ".exp_avg");
        named.extend(params.named_tensors(self.second_moments, ".exp_avg_sq"));
        named
    }
}
