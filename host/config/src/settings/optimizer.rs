//! The keys for the AdamW optimizer and for the warm-up of its learning rate.

use fthost_types::{AdamWConfig, Result};

use super::scheduler::Scheduler;
use crate::fields::Fields;

/// The length of the warm-up, in which the learning rate rises to its peak. No warm-up is `Ratio(0.0)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warmup {
    /// The warm-up has this number of optimizer steps (`warmup_steps`).
    Steps(u64),
    /// The warm-up is this fraction of the run's total steps, rounded up (`warmup_ratio`, or a `warmup_steps` below 1).
    Ratio(f64),
}

/// AdamW's hyperparameters, and the schedule of its learning rate.
#[derive(Clone, Debug, PartialEq)]
pub struct OptimizerSettings {
    /// The peak learning rate, which the schedule scales (`learning_rate`, default 5e-5).
    pub learning_rate: f64,
    /// The factor on the learning rate of LoRA's B matrices, as in LoRA+ (`loraplus_lr_ratio`).
    pub loraplus_lr_ratio: Option<f64>,
    /// The learning-rate schedule (`lr_scheduler_type` and `lr_scheduler_kwargs`).
    pub scheduler: Scheduler,
    /// The length of the warm-up (`warmup_ratio` or `warmup_steps`, default none).
    pub warmup: Warmup,
    /// The decay rate of the gradient's first moment (`adam_beta1`, default 0.9).
    pub beta1: f64,
    /// The decay rate of the gradient's second moment (`adam_beta2`, default 0.999).
    pub beta2: f64,
    /// The term that is added to the denominator of the update (`adam_epsilon`, default 1e-8).
    pub epsilon: f64,
    /// The coefficient of decoupled weight decay (`weight_decay`, default 0).
    pub weight_decay: f64,
    /// The global L2 norm that gradients are clipped to (`max_grad_norm`, default 1). A value of 0 gives `None`, which
    /// switches clipping off.
    pub max_grad_norm: Option<f64>,
}

impl Warmup {
    fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let ratio = fields.number("warmup_ratio", "a number from 0 to 1", |ratio| (0.0..=1.0).contains(&ratio))?;
        let steps = fields.non_negative("warmup_steps")?.unwrap_or(0.0);
        if let Some(ratio) = ratio {
            if steps > 0.0 {
                notices.push("warmup_steps ignored: warmup_ratio overrides it".to_owned());
            }
            return Ok(Self::Ratio(ratio));
        }
        Ok(if steps < 1.0 { Self::Ratio(steps) } else { Self::Steps(steps as u64) })
    }
}

impl OptimizerSettings {
    /// Returns the hyperparameters of one optimizer step, given the `learning_rate` that the schedule has for it.
    pub fn adamw_config(&self, learning_rate: f64) -> AdamWConfig {
        let Self { beta1, beta2, epsilon, weight_decay, max_grad_norm, .. } = *self;
        AdamWConfig { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, max_grad_norm }
    }

    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let optimizers = [("adamw_torch", false), ("adamw_torch_fused", false), ("paged_adamw_32bit", true)];
        let is_paged = fields.choice("optim", &optimizers)?.unwrap_or(false);
        if is_paged {
            notices.push("optim: paged_adamw_32bit runs as plain AdamW, whose state is in the plan".to_owned());
        }
        let warmup = Warmup::read(fields, notices)?;
        let scheduler = Scheduler::read(fields, notices)?;
        if scheduler.name == "constant" && warmup != Warmup::Ratio(0.0) {
            notices.push("warm-up ignored: lr_scheduler_type is constant, not constant_with_warmup".to_owned());
        }
        Ok(Self {
            learning_rate: fields.non_negative("learning_rate")?.unwrap_or(5e-5),
            loraplus_lr_ratio: fields.positive("loraplus_lr_ratio")?,
            scheduler,
            warmup,
            beta1: fields.fraction("adam_beta1")?.unwrap_or(0.9),
            beta2: fields.fraction("adam_beta2")?.unwrap_or(0.999),
            epsilon: fields.positive("adam_epsilon")?.unwrap_or(1e-8),
            weight_decay: fields.non_negative("weight_decay")?.unwrap_or(0.0),
            max_grad_norm: Some(fields.non_negative("max_grad_norm")?.unwrap_or(1.0)).filter(|norm| *norm > 0.0),
        })
    }
}
