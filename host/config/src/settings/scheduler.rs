use std::collections::BTreeMap;

use fthost_protocol::{Error, Result};

use crate::fields::{Fields, as_number};

/// Each type, with the arguments that it takes.
const TYPES: [(&str, &[&str]); 9] = [
    ("linear", &[]),
    ("cosine", &["num_cycles"]),
    ("constant", &[]),
    ("constant_with_warmup", &[]),
    ("cosine_with_restarts", &["num_cycles"]),
    ("cosine_with_min_lr", &["num_cycles", "min_lr", "min_lr_rate"]),
    ("polynomial", &["lr_end", "power"]),
    ("inverse_sqrt", &["timescale"]),
    ("warmup_stable_decay", &["num_stable_steps", "num_decay_steps", "min_lr_ratio", "num_cycles"]),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Scheduler {
    pub name: &'static str,
    pub arguments: BTreeMap<String, f64>,
}

impl Scheduler {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let (name, known) = fields.choice("lr_scheduler_type", &TYPES.map(|kind| (kind.0, kind)))?.unwrap_or(TYPES[0]);
        let arguments =
            fields.take("lr_scheduler_kwargs", &format!("numbers of at least 0 for any of {known:?}"), |value| {
                let spelled: Option<serde_json::Value> =
                    value.as_str().and_then(|text| serde_json::from_str(text).ok());
                let given = spelled.as_ref().unwrap_or(value).as_object()?.iter();
                given
                    .map(|(key, value)| {
                        Some((key.clone(), as_number(value).filter(|n| *n >= 0.0 && known.contains(&&key[..]))?))
                    })
                    .collect()
            });
        let arguments: BTreeMap<_, _> = arguments?.unwrap_or_default();
        if name == "cosine_with_min_lr" && arguments.contains_key("min_lr") == arguments.contains_key("min_lr_rate") {
            return Err(Error::invalid(
                "bad-value",
                "lr_scheduler_kwargs: cosine_with_min_lr needs one of min_lr and min_lr_rate",
            ));
        }
        Ok(Self { name, arguments })
    }

    /// The share of `rate` that step `done` of `total` gets, as transformers works it out.
    pub fn factor(&self, rate: f64, done: u64, warmup: u64, total: u64) -> f64 {
        let given = |key: &str, usual: f64| self.arguments.get(key).copied().unwrap_or(usual);
        let (since, rest) = (done.saturating_sub(warmup) as f64, total.saturating_sub(warmup));
        let (progress, share) =
            (since / rest.max(1) as f64, |key, usual| given(key, usual) / rate.max(f64::MIN_POSITIVE));
        let wave = |turns: f64| (1.0 + (std::f64::consts::TAU * turns).cos()) / 2.0;
        let above = |floor: f64, factor: f64| factor * (1.0 - floor) + floor;
        let floor = given("min_lr_ratio", 0.0);
        match self.name {
            "constant" => 1.0,
            _ if done < warmup => above(floor, done as f64 / warmup as f64),
            "linear" => 1.0 - progress,
            "cosine" | "cosine_with_min_lr" => {
                above(given("min_lr_rate", share("min_lr", 0.0)), wave(given("num_cycles", 0.5) * progress))
            }
            "cosine_with_restarts" => wave((given("num_cycles", 1.0) * progress).fract() / 2.0),
            "polynomial" => above(share("lr_end", 1e-7), (1.0 - progress).powf(given("power", 1.0))),
            "inverse_sqrt" => {
                let timescale = given("timescale", if warmup == 0 { 10_000.0 } else { warmup as f64 }).max(1.0);
                (timescale / (since + timescale)).sqrt()
            }
            "warmup_stable_decay" => {
                let (stable, decay) =
                    (given("num_stable_steps", (rest / 3) as f64), given("num_decay_steps", (rest - rest / 3) as f64));
                match since - stable {
                    ..0.0 => 1.0,
                    into if into < decay => above(floor, wave(given("num_cycles", 0.5) * into / decay.max(1.0))),
                    _ => floor,
                }
            }
            _ => 1.0,
        }
    }
}
