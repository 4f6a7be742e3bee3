//! The learning-rate schedules of transformers: their keys, their arguments and their formulas.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use fthost_types::{Error, Reason, Result};
use serde_json::Value;

use crate::fields::Fields;
use crate::value::as_number;

/// Each value of `lr_scheduler_type`, with the arguments that it takes in `lr_scheduler_kwargs`. The first is the
/// default.
const SCHEDULES: [(&str, &[&str]); 10] = [
    ("linear", &[]),
    ("cosine", &["num_cycles"]),
    ("constant", &[]),
    ("constant_with_warmup", &[]),
    ("cosine_with_restarts", &["num_cycles"]),
    ("cosine_with_min_lr", &["num_cycles", "min_lr", "min_lr_rate"]),
    ("cosine_warmup_with_min_lr", &["num_cycles", "min_lr", "min_lr_rate", "warmup_lr_rate"]),
    ("polynomial", &["lr_end", "power"]),
    ("inverse_sqrt", &["timescale"]),
    (
        "warmup_stable_decay",
        &["num_stable_steps", "num_decay_steps", "min_lr_ratio", "num_cycles", "warmup_type", "decay_type"],
    ),
];

/// The values of `warmup_type` and `decay_type`.
const CURVES: [&str; 3] = ["linear", "cosine", "1-sqrt"];

/// A learning-rate schedule, which gives each step a factor on the peak learning rate.
#[derive(Clone, Debug, PartialEq)]
pub struct Scheduler {
    /// The name of the schedule (`lr_scheduler_type`, default `linear`).
    pub name: &'static str,
    /// The schedule's arguments by name (`lr_scheduler_kwargs`). Each is a float, or the name of a curve such as
    /// `cosine`. Checkpoints store and compare them in this form.
    pub arguments: BTreeMap<String, Value>,
}

/// Validates one argument of the schedule `name`, which takes the arguments in `known`. The error is a phrase that says
/// what is wrong.
fn read_argument(name: &str, known: &[&str], key: &str, value: &Value) -> Result<Value, String> {
    if !known.contains(&key) {
        let takes = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        Err(format!("{key} is no argument of lr_scheduler_type {name}, which takes {takes}"))
    } else if key.ends_with("_type") {
        let curve = CURVES.into_iter().find(|curve| value == curve);
        curve.map(Value::from).ok_or_else(|| format!("{key} is {value}, and must be one of {}", CURVES.join(", ")))
    } else {
        let number = as_number(value).filter(|number| *number >= 0.0);
        number.map(Value::from).ok_or_else(|| format!("{key} is {value}, and must be a number of at least 0"))
    }
}

/// Returns (1 + cos(2π · turns)) / 2, which falls from 1 to 0 in half a turn, and rises again in the next half.
fn cosine(turns: f64) -> f64 {
    (1.0 + (TAU * turns).cos()) / 2.0
}

/// Maps `factor` linearly from the range 0..1 to the range `floor`..1.
fn with_floor(floor: f64, factor: f64) -> f64 {
    factor * (1.0 - floor) + floor
}

impl Scheduler {
    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let choices = SCHEDULES.map(|(name, known)| (name, (name, known)));
        let (name, known) = fields.choice("lr_scheduler_type", &choices)?.unwrap_or(SCHEDULES[0]);
        let given =
            fields.take("lr_scheduler_kwargs", "a mapping such as {\"num_cycles\": 1}", |value| match value {
                Value::String(json) => serde_json::from_str(json).ok(),
                _ => value.as_object().cloned(),
            })?;

        let mut arguments = BTreeMap::new();
        let mut problems = Vec::new();
        for (key, value) in given.unwrap_or_default() {
            let is_default = value.is_null() || (key == "last_epoch" && value == -1);
            if is_default {
                continue;
            }
            match read_argument(name, known, &key, &value) {
                Ok(argument) => {
                    arguments.insert(key, argument);
                }
                Err(problem) => problems.push(problem),
            }
        }
        let has = |key: &str| arguments.contains_key(key);
        if problems.is_empty() && known.contains(&"min_lr") && has("min_lr") == has("min_lr_rate") {
            problems.push(format!("{name} needs one of min_lr and min_lr_rate"));
        }
        if !problems.is_empty() {
            return Err(Error::invalid(Reason::BadValue, format!("lr_scheduler_kwargs: {}", problems.join("; "))));
        }
        if has("num_decay_steps") && !has("num_stable_steps") {
            notices.push(
                "the learning rate decays in the last num_decay_steps steps, as in transformers. LLaMA-Factory would \
                 start the decay after a third of the steps that follow warm-up; num_stable_steps decides it for both"
                    .to_owned(),
            );
        }
        Ok(Self { name, arguments })
    }

    /// Returns the numeric argument `key`, if the config gave it.
    fn number(&self, key: &str) -> Option<f64> {
        self.arguments.get(key).and_then(Value::as_f64)
    }

    /// Returns the argument `key` that names one of the [`CURVES`], if the config gave it.
    fn curve(&self, key: &str) -> Option<&str> {
        self.arguments.get(key).and_then(Value::as_str)
    }

    /// Returns the factor on `peak_lr` that gives the learning rate of one step.
    ///
    /// `step` counts from 0, so it is the number of steps that are already done. `total_steps` includes the warm-up.
    pub fn factor(&self, peak_lr: f64, step: u64, warmup_steps: u64, total_steps: u64) -> f64 {
        let since_warmup = step.saturating_sub(warmup_steps) as f64;
        let decay_steps = total_steps.saturating_sub(warmup_steps).max(1) as f64;
        let progress = since_warmup / decay_steps;
        // The arguments `min_lr` and `lr_end` are learning rates, and the formulas need them as factors.
        let ratio_to_peak =
            |key: &str, default: f64| self.number(key).unwrap_or(default) / peak_lr.max(f64::MIN_POSITIVE);
        let floor = self.number("min_lr_rate").unwrap_or(ratio_to_peak("min_lr", 0.0));
        let cycles = self.number("num_cycles");
        match self.name {
            "constant" => 1.0,
            "warmup_stable_decay" => self.warmup_stable_decay(step, warmup_steps, total_steps),
            // This schedule counts steps from 1, so that its first step has a rate above 0.
            "cosine_warmup_with_min_lr" if step < warmup_steps => match self.number("warmup_lr_rate") {
                Some(initial) => with_floor(initial, step as f64 / (warmup_steps - 1).max(1) as f64),
                None => (step + 1) as f64 / warmup_steps as f64,
            },
            "cosine_warmup_with_min_lr" => {
                with_floor(floor, cosine(cycles.unwrap_or(0.5) * (since_warmup + 1.0) / decay_steps))
            }
            // All other schedules warm up linearly from 0.
            _ if step < warmup_steps => step as f64 / warmup_steps as f64,
            "linear" => 1.0 - progress,
            "cosine" | "cosine_with_min_lr" => with_floor(floor, cosine(cycles.unwrap_or(0.5) * progress)),
            "cosine_with_restarts" => cosine((cycles.unwrap_or(1.0) * progress).fract() / 2.0),
            "polynomial" => {
                with_floor(ratio_to_peak("lr_end", 1e-7), (1.0 - progress).powf(self.number("power").unwrap_or(1.0)))
            }
            "inverse_sqrt" => {
                let default = if warmup_steps == 0 { 10_000.0 } else { warmup_steps as f64 };
                let timescale = self.number("timescale").unwrap_or(default).max(1.0);
                (timescale / (since_warmup + timescale)).sqrt()
            }
            // Only `constant_with_warmup` is left.
            _ => 1.0,
        }
    }

    /// Returns the factor of the schedule that warms up, stays at the peak, and then decays to `min_lr_ratio`.
    fn warmup_stable_decay(&self, step: u64, warmup_steps: u64, total_steps: u64) -> f64 {
        let floor = self.number("min_lr_ratio").unwrap_or(0.0);
        if step < warmup_steps {
            let progress = step as f64 / warmup_steps as f64;
            let factor = match self.curve("warmup_type") {
                Some("cosine") => 1.0 - cosine(progress / 2.0),
                Some("1-sqrt") => 1.0 - (1.0 - progress).sqrt(),
                _ => progress,
            };
            return with_floor(floor, factor);
        }

        // transformers requires `num_decay_steps`. Without it, LLaMA-Factory decays for two thirds of the rest.
        let after_warmup = total_steps.saturating_sub(warmup_steps);
        let decay_steps = self.number("num_decay_steps").unwrap_or((after_warmup - after_warmup / 3) as f64);
        let stable_steps = self.number("num_stable_steps").unwrap_or(after_warmup as f64 - decay_steps);
        let since_decay_start = (step - warmup_steps) as f64 - stable_steps;
        if since_decay_start < 0.0 {
            return 1.0;
        }
        if since_decay_start >= decay_steps {
            return floor;
        }
        let progress = since_decay_start / decay_steps.max(1.0);
        let factor = match self.curve("decay_type") {
            Some("linear") => 1.0 - progress,
            Some("1-sqrt") => 1.0 - progress.sqrt(),
            _ => cosine(self.number("num_cycles").unwrap_or(0.5) * progress),
        };
        with_floor(floor, factor)
    }
}
