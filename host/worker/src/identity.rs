//! What makes a run the same run, under the names that users know. Checkpoints hold it, and only
//! names that both sides have are compared, so a later release may add more.

use std::collections::BTreeMap;
use std::fmt;

use fthost_config::{Bits, Precision, Settings};
use fthost_data::{Datasets, Totals};
use fthost_model::ModelSpec;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::TrainState;
use crate::schedule::Schedule;

const STEP_ROWS: &str = "the count of rows in a step";
const TRAINING_DATA: &str = "the training data";
const EVALUATION_DATA: &str = "the evaluation data";
/// Starts the name of each key of `config.json`.
const MODEL: &str = "the model's";
const DEVICES: &str = "the count of devices";

type Facts = BTreeMap<String, Value>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunFingerprint {
    /// A run cannot go on if one of these has changed.
    fixed: Facts,
    /// These may change, and the user is told.
    adjustable: Facts,
    /// These only explain a change in the others.
    sources: Facts,
}

/// The differences between two runs in what must stay the same. Each is a sentence, "X was A and is B".
pub struct Conflicts {
    /// In the tokens of the training or evaluation data.
    pub data: Vec<String>,
    pub others: Vec<String>,
    /// In the settings that may explain them.
    sources: Vec<String>,
    pub in_evaluation_data: bool,
    pub in_model_config: bool,
}

impl Conflicts {
    pub fn is_empty(&self) -> bool {
        self.data.is_empty() && self.others.is_empty()
    }
}

impl fmt::Display for Conflicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&[&self.sources[..], &self.data, &self.others].concat().join("; "))
    }
}

fn facts(object: Value) -> Facts {
    serde_json::from_value(object).unwrap_or_default()
}

/// Checkpoints hold this text, and [`RunFingerprint::training_rows`] reads its first word.
fn described(totals: Totals) -> String {
    format!("{} rows of {} tokens, with hash {:016x}", totals.rows, totals.tokens, totals.hash)
}

fn differences(earlier: &Facts, now: &Facts) -> Vec<String> {
    let same = |a: &Value, b: &Value| a == b || a.as_f64().is_some_and(|a| b.as_f64() == Some(a));
    let differ = |(name, was): (&String, &Value)| {
        now.get(name).filter(|is| !same(was, is)).map(|is| format!("{name} was {was} and is {is}"))
    };
    earlier.iter().filter_map(differ).collect()
}

impl RunFingerprint {
    /// All that is known before the weights are read.
    pub fn new(settings: &Settings, config: &ModelSpec, data: &Datasets, schedule: &Schedule) -> Self {
        let Settings { model, train, optimizer, .. } = settings;
        let mut fixed = facts(json!({
            TRAINING_DATA: described(data.train.totals),
            STEP_ROWS: train.rows_per_step(),
            "the seed of the rows' order": train.shuffle_seed,
            "quantization_bit": model.bits.map(|bits| bits as u8),
        }));
        if model.bits == Some(Bits::Four) {
            fixed.insert("double_quantization".to_owned(), model.double_quantization.into());
        }
        if data.eval.rows() > 0 {
            fixed.insert(EVALUATION_DATA.to_owned(), described(data.eval.totals).into());
        }
        fixed.extend(config.facts.iter().map(|(key, value)| (format!("{MODEL} {key}"), value.clone())));

        let adjustable = facts(json!({
            STEP_ROWS: train.rows_per_step(),
            "the count of steps": schedule.total_steps,
            "the count of warm-up steps": schedule.warmup_steps(),
            "learning_rate": optimizer.learning_rate,
            "lr_scheduler_type": optimizer.scheduler.name,
            "lr_scheduler_kwargs": optimizer.scheduler.arguments,
            "loraplus_lr_ratio": optimizer.loraplus_lr_ratio,
            "adam_beta1": optimizer.beta1,
            "adam_beta2": optimizer.beta2,
            "adam_epsilon": optimizer.epsilon,
            "weight_decay": optimizer.weight_decay,
            "max_grad_norm": optimizer.max_grad_norm,
            "bf16": model.precision == Precision::Bf16,
            "neat_packing": settings.data.packing.is_some_and(|packing| packing.neat),
            "load_best_model_at_end": settings.evaluation.load_best,
            "adapter_name_or_path": model.adapter.as_ref().map(|path| path.display().to_string()),
            "seed": train.seed,
        }));
        let sources = facts(json!({
            "model_name_or_path": model.name_or_path,
            DEVICES: train.devices,
            "dataset": settings.data.datasets.join(","),
            "eval_dataset": settings.data.eval_datasets.join(","),
            "template": settings.data.template,
            "default_system": settings.data.default_system,
            "enable_thinking": settings.data.thinking.asked(),
            "preserve_thinking": settings.data.preserve_thinking,
            "train_on_prompt": settings.data.train_on_prompt,
            "mask_history": settings.data.mask_history,
            "cutoff_len": settings.data.cutoff_len,
            "max_samples": settings.data.max_samples,
            "packing": settings.data.packing.is_some(),
        }));
        Self { fixed, adjustable, sources }
    }

    pub fn add_loaded(&mut self, learner: &TrainState) {
        let spec = &learner.adapter.spec;
        let targets = &learner.adapter.target_names;
        self.fixed.extend(facts(json!({
            "the hash of the model's weights": format!("{:016x}", learner.decoder.weights_hash),
            "lora_rank": spec.rank,
            "lora_alpha": spec.alpha,
            "the adapter's rank_pattern": spec.rank_pattern,
            "the adapter's alpha_pattern": spec.alpha_pattern,
            "use_rslora": spec.rank_stabilized,
            "lora_target": targets.iter().map(String::as_str).collect::<Vec<_>>().join(","),
        })));
        self.adjustable.insert("lora_dropout".to_owned(), spec.dropout.into());
    }

    /// The number of rows in the training data.
    pub fn training_rows(&self) -> Option<u64> {
        self.fixed.get(TRAINING_DATA)?.as_str()?.split(' ').next()?.parse().ok()
    }

    /// How this run differs from `earlier` in what must stay the same.
    pub fn conflicts(&self, earlier: &Self) -> Conflicts {
        let mut fixed = self.fixed.clone();
        if self.sources.get(DEVICES) != earlier.sources.get(DEVICES) {
            fixed.remove(STEP_ROWS);
        }
        let (data, others): (Facts, Facts) =
            fixed.into_iter().partition(|(name, _)| name == TRAINING_DATA || name == EVALUATION_DATA);
        let data = differences(&earlier.fixed, &data);
        let others = differences(&earlier.fixed, &others);
        Conflicts {
            in_evaluation_data: data.iter().any(|found| found.starts_with(EVALUATION_DATA)),
            in_model_config: others.iter().any(|found| found.starts_with(MODEL)),
            sources: differences(&earlier.sources, &self.sources),
            data,
            others,
        }
    }

    pub fn adjustments(&self, earlier: &Self) -> Option<String> {
        Some(differences(&earlier.adjustable, &self.adjustable).join("; ")).filter(|found| !found.is_empty())
    }
}
