use std::time::Duration;

use fthost_types::{AdamWConfig, Error, Reason, Result};

use super::{MAX_COUNT, Scheduler};
use crate::fields::Fields;

const MAX_BATCH_ROWS: i64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Steps(u64),
    Epochs(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TrainSettings {
    pub do_train: Option<bool>,
    /// `per_device_train_batch_size`. It decides how many rows make a step, never memory.
    pub per_device_batch_size: u64,
    pub gradient_accumulation_steps: u64,
    /// No key, but what the run was given.
    pub devices: u64,
    /// `ddp_timeout`: how long a device waits for the others.
    pub ddp_timeout: Duration,
    pub length: Length,
    /// Pauses the run after this step, without changing its schedule.
    pub stop_at_step: Option<u64>,
    pub seed: u64,
    /// None keeps the rows in file order.
    pub shuffle_seed: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warmup {
    Steps(u64),
    Ratio(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct OptimizerSettings {
    pub learning_rate: f64,
    /// `loraplus_lr_ratio`
    pub loraplus_lr_ratio: Option<f64>,
    pub scheduler: Scheduler,
    pub warmup: Warmup,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    pub max_grad_norm: Option<f64>,
}

impl TrainSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let epochs = fields.non_negative("num_train_epochs")?.unwrap_or(3.0);
        let length = match fields.whole::<i64>("max_steps", -1..=MAX_COUNT)? {
            Some(steps @ 1..) => Length::Steps(steps.unsigned_abs()),
            _ if epochs > 0.0 => Length::Epochs(epochs),
            _ => return Err(Error::invalid(Reason::BadValue, "num_train_epochs: found 0; raise it, or set max_steps")),
        };
        let seeds = 0..=i64::from(u32::MAX);
        let seed = fields.whole("seed", seeds.clone())?.unwrap_or(42);
        let data_seed = fields.whole("data_seed", seeds)?.unwrap_or(seed);
        let settings = Self {
            do_train: fields.switch("do_train")?,
            per_device_batch_size: fields.whole("per_device_train_batch_size", 1..=MAX_BATCH_ROWS)?.unwrap_or(8),
            gradient_accumulation_steps: fields.whole("gradient_accumulation_steps", 1..=MAX_BATCH_ROWS)?.unwrap_or(1),
            devices: 1,
            ddp_timeout: Duration::from_secs(fields.whole("ddp_timeout", 1..=MAX_COUNT)?.unwrap_or(1800)),
            length,
            stop_at_step: fields.whole("stop_at_step", 1..=MAX_COUNT)?,
            seed,
            shuffle_seed: (!fields.flag("disable_shuffling")?).then_some(data_seed),
        };
        if settings.rows_per_step() > MAX_BATCH_ROWS.unsigned_abs() {
            let keys = "per_device_train_batch_size × gradient_accumulation_steps";
            return Err(Error::invalid(
                Reason::BadValue,
                format!("{keys} is more than the limit of {MAX_BATCH_ROWS} rows in a step"),
            ));
        }
        Ok(settings)
    }

    pub fn rows_per_step(&self) -> u64 {
        self.per_device_batch_size * self.gradient_accumulation_steps * self.devices
    }
}

impl OptimizerSettings {
    /// One step, at the rate that the schedule gives it.
    pub fn at(&self, learning_rate: f64) -> AdamWConfig {
        let Self { beta1, beta2, epsilon, weight_decay, max_grad_norm, .. } = *self;
        AdamWConfig { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, max_grad_norm }
    }

    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let paged = [("adamw_torch", false), ("adamw_torch_fused", false), ("paged_adamw_32bit", true)];
        if fields.choice("optim", &paged)? == Some(true) {
            notices.push("optim: paged_adamw_32bit runs as plain AdamW, whose state is in the plan".to_owned());
        }
        let ratio = fields.number("warmup_ratio", "a number from 0 to 1", |ratio| (0.0..=1.0).contains(&ratio))?;
        let steps = fields.non_negative("warmup_steps")?;
        if ratio.is_some() && steps.is_some_and(|steps| steps > 0.0) {
            notices.push("warmup_steps ignored: warmup_ratio overrides it".to_owned());
        }
        let warmup = match (ratio, steps.unwrap_or(0.0)) {
            (Some(ratio), _) | (None, ratio @ ..1.0) => Warmup::Ratio(ratio),
            (None, steps) => Warmup::Steps(steps as u64),
        };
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
