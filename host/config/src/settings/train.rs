//! The keys for the training loop: the batch size, the length of the run and the seeds.

use std::time::Duration;

use fthost_types::{Error, Reason, Result};

use super::MAX_COUNT;
use crate::fields::Fields;

/// The most rows that one device may have in one optimizer step.
const MAX_BATCH_ROWS: i64 = 1 << 20;

/// How long a run trains.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    /// The run has this number of optimizer steps (`max_steps`, which overrides `num_train_epochs`).
    Steps(u64),
    /// The run makes this number of passes over the dataset (`num_train_epochs`, default 3). It may have a fraction.
    Epochs(f64),
}

/// The batch size, the length and the seeds of a training run.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainSettings {
    /// The value of `do_train`, or `None` if the key is absent. [`Settings::trains`](super::Settings::trains) says what
    /// follows from it.
    pub do_train: Option<bool>,
    /// The number of rows in each device's batch (`per_device_train_batch_size`, default 8). It decides how many rows
    /// make a step. It does not decide the memory, since the planner sizes the micro-batches itself.
    pub per_device_batch_size: u64,
    /// The number of such batches in one optimizer step (`gradient_accumulation_steps`, default 1).
    pub gradient_accumulation_steps: u64,
    /// The data parallel world size. No key sets it; it is 1 until
    /// [`Settings::with_world_size`](super::Settings::on_devices) sets it.
    pub world_size: u64,
    /// How long a rank may keep the others waiting (`ddp_timeout`, in seconds, default 1800). It also
    /// bounds the start of NCCL.
    pub ddp_timeout: Duration,
    /// The length of the run (`max_steps` or `num_train_epochs`).
    pub length: Length,
    /// The step after which the run pauses, without any change to its schedule (`stop_at_step`).
    pub stop_at_step: Option<u64>,
    /// The seed for a new adapter's weights, for dropout and for the choice of held-out rows (`seed`, default 42).
    pub seed: u64,
    /// The seed for the order of the rows (`data_seed`, default `seed`). It is `None` under `disable_shuffling`, which
    /// keeps the rows in file order.
    pub shuffle_seed: Option<u64>,
    /// The weight of a load-balancing loss for routed experts (`moe_aux_loss_coef`), unless it is absent or zero. No
    /// such loss exists, and the model decides whether that is an error.
    pub moe_aux_loss_coef: Option<f64>,
    /// The strength of the noise that NEFTune adds to the embeddings (`neftune_noise_alpha`), unless it is absent or
    /// zero.
    pub neftune_noise_alpha: Option<f64>,
}

impl TrainSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let epochs = fields.non_negative("num_train_epochs")?.unwrap_or(3.0);
        let length = match fields.whole::<i64>("max_steps", -1..=MAX_COUNT)? {
            Some(steps @ 1..) => Length::Steps(steps.unsigned_abs()),
            _ if epochs > 0.0 => Length::Epochs(epochs),
            _ => return Err(Error::invalid(Reason::BadValue, "num_train_epochs: found 0; raise it, or set max_steps")),
        };
        let seed_range = 0..=i64::from(u32::MAX);
        let seed = fields.whole("seed", seed_range.clone())?.unwrap_or(42);
        let data_seed = fields.whole("data_seed", seed_range)?.unwrap_or(seed);
        let settings = Self {
            do_train: fields.switch("do_train")?,
            per_device_batch_size: fields.whole("per_device_train_batch_size", 1..=MAX_BATCH_ROWS)?.unwrap_or(8),
            gradient_accumulation_steps: fields.whole("gradient_accumulation_steps", 1..=MAX_BATCH_ROWS)?.unwrap_or(1),
            world_size: 1,
            ddp_timeout: Duration::from_secs(fields.whole("ddp_timeout", 1..=MAX_COUNT)?.unwrap_or(1800)),
            length,
            stop_at_step: fields.whole("stop_at_step", 1..=MAX_COUNT)?,
            seed,
            shuffle_seed: if fields.flag("disable_shuffling")? { None } else { Some(data_seed) },
            moe_aux_loss_coef: fields.number("moe_aux_loss_coef", "a number", |_| true)?.filter(|coef| *coef != 0.0),
            neftune_noise_alpha: fields.non_negative("neftune_noise_alpha")?.filter(|alpha| *alpha > 0.0),
        };
        if settings.global_batch_size() > MAX_BATCH_ROWS.unsigned_abs() {
            let keys = "per_device_train_batch_size × gradient_accumulation_steps";
            let message = format!("{keys} is more than the limit of {MAX_BATCH_ROWS} rows in a step");
            return Err(Error::invalid(Reason::BadValue, message));
        }
        Ok(settings)
    }

    /// Returns the global batch size: the number of rows in one optimizer step, over all devices.
    pub fn global_batch_size(&self) -> u64 {
        self.per_device_batch_size * self.gradient_accumulation_steps * self.world_size
    }
}
