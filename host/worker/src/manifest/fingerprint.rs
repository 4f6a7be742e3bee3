//! What makes two runs the same run. A checkpoint stores its run's fingerprint, and resuming compares it with the new one.
//!
//! **Every name in a fingerprint is a stored key**, including those that read as English. Only the names that both
//! sides have are compared, so that a later release can add more. Rewording a name would therefore switch its check
//! off for older checkpoints, in silence. The test `a_released_checkpoint_has_no_fingerprint_key_that_goes_unchecked`
//! guards against that.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hasher;

use fthost_config::{Precision, QuantizationBits, Settings, Stage};
use fthost_data::{Datasets, Totals};
use fthost_engine::ValueHeadSpec;
use fthost_model::{BaseModel, LoraLayout, Model, ModelSpec};
use fthost_types::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twox_hash::XxHash3_64;

use super::HashWriter;
use crate::model_files::AdapterOrigin;

const ROWS_PER_STEP: &str = "the count of rows in a step";
const TRAINING_DATA: &str = "the training data";
const EVALUATION_DATA: &str = "the evaluation data";
/// Each key of `config.json` is stored with this before it.
const MODEL_CONFIG_PREFIX: &str = "the model's";
const ROPE_SCALING: &str = "rope_scaling";
const NEFTUNE: &str = "neftune_noise_alpha";
const USE_DORA: &str = "use_dora";
const ADDITIONAL_TARGET: &str = "additional_target";
const TRAINABLE_TOKENS: &str = "trainable_tokens";
const PADDING_TOKEN: &str = "the model's padding token";
const NEW_TOKENS: &str = "the list of added tokens";
const VOCABULARY_GROWTH: &str = "the growth of the vocabulary";
const WORLD_SIZE: &str = "the count of devices";

/// Values under the names that messages show to users.
type NamedValues = BTreeMap<String, Value>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunFingerprint {
    /// A run cannot resume if one of these has changed.
    fixed: NamedValues,
    /// A run can resume if one of these has changed, and the user is told.
    adjustable: NamedValues,
    /// These settings are shown only to explain a change in the fixed values.
    sources: NamedValues,
}

/// The differences between two runs in what must stay the same. Each is a sentence, "X was A and is B".
pub struct Conflicts {
    /// The differences in the tokens of the training or evaluation data.
    pub data: Vec<String>,
    pub others: Vec<String>,
    /// The differences in the settings that may explain the rest.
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

fn named_values(object: Value) -> NamedValues {
    serde_json::from_value(object).unwrap_or_default()
}

/// Checkpoints store this text, and [`RunFingerprint::training_rows`] reads its first word.
fn describe_data(totals: Totals) -> String {
    format!("{} rows of {} tokens, with hash {:016x}", totals.rows, totals.tokens, totals.hash)
}

/// The settings of DPO's or KTO's loss. Those that the stage does not read have their defaults.
fn preference_values(settings: &Settings) -> NamedValues {
    let preference = &settings.preference;
    let ref_model = preference.ref_model.as_ref();
    named_values(json!({
        "pref_loss": preference.dpo.loss.name(),
        "pref_beta": preference.dpo.beta,
        "pref_ftx": preference.dpo.sft_weight,
        "dpo_label_smoothing": preference.dpo.label_smoothing,
        "simpo_gamma": preference.dpo.simpo_gamma,
        "kto_chosen_weight": preference.kto_chosen_weight,
        "kto_rejected_weight": preference.kto_rejected_weight,
        "the use of a ref_model": ref_model.is_some(),
        "ref_model_quantization_bit": ref_model.and_then(|model| model.bits).map(|bits| bits as u8),
    }))
}

/// Returns the fixed values of a run from a release that lacked their features, and so does not record them.
fn values_before_their_features() -> NamedValues {
    named_values(json!({
        ROPE_SCALING: null,
        NEFTUNE: null,
        USE_DORA: false,
        ADDITIONAL_TARGET: null,
        TRAINABLE_TOKENS: null,
        PADDING_TOKEN: null,
        NEW_TOKENS: null,
        VOCABULARY_GROWTH: null,
    }))
}

fn differences(earlier: &NamedValues, now: &NamedValues) -> Vec<String> {
    let mut sentences = Vec::new();
    for (name, was) in earlier {
        let Some(is) = now.get(name) else { continue };
        // JSON tells 1 from 1.0, but they are the same setting.
        let is_same = was == is || was.as_f64().is_some_and(|was| is.as_f64() == Some(was));
        if !is_same {
            sentences.push(format!("{name} was {was} and is {is}"));
        }
    }
    sentences
}

impl RunFingerprint {
    /// Records all that is known before the weights are read.
    pub fn new(settings: &Settings, spec: &ModelSpec, data: &Datasets, total_steps: u64, warmup_steps: u64) -> Self {
        let Settings { model, train, optimizer, .. } = settings;
        let mut fixed = named_values(json!({
            TRAINING_DATA: describe_data(data.train.totals),
            ROWS_PER_STEP: train.global_batch_size(),
            "the seed of the rows' order": train.shuffle_seed,
            "stage": settings.data.stage.name(),
            "quantization_bit": model.bits.map(|bits| bits as u8),
            ROPE_SCALING: spec.rope_extension.map(|extension| extension.to_string()),
            NEFTUNE: train.neftune_noise_alpha,
        }));
        let ref_model = settings.preference.ref_model.as_ref();
        if [model.bits, ref_model.and_then(|model| model.bits)].contains(&Some(QuantizationBits::Four)) {
            fixed.insert("double_quantization".to_owned(), model.double_quantization.into());
        }
        if matches!(settings.data.stage, Stage::Dpo | Stage::Kto) {
            fixed.extend(preference_values(settings));
        }
        if data.eval.rows() > 0 {
            fixed.insert(EVALUATION_DATA.to_owned(), describe_data(data.eval.totals).into());
        }
        for (key, value) in &spec.config_keys {
            fixed.insert(format!("{MODEL_CONFIG_PREFIX} {key}"), value.clone());
        }

        let mut adjustable = named_values(json!({
            ROWS_PER_STEP: train.global_batch_size(),
            "the count of steps": total_steps,
            "the count of warm-up steps": warmup_steps,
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
        if settings.evaluation.generates_in_evaluations {
            let sampling = &settings.chat;
            adjustable.extend(named_values(json!({
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k,
                "max_new_tokens": sampling.max_new_tokens,
            })));
        }
        let sources = named_values(json!({
            "ref_model": ref_model.map(|model| &model.name_or_path),
            "ref_model_adapters": ref_model.map(|model| &model.adapters),
            "model_name_or_path": model.name_or_path,
            WORLD_SIZE: train.world_size,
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

    /// Adds the tokens that the job adds, and the rows that the model gains for them.
    pub fn add_vocabulary(&mut self, origin: &AdapterOrigin) {
        self.fixed.extend(named_values(json!({
            NEW_TOKENS: origin.vocabulary.describe_tokens(),
            VOCABULARY_GROWTH: origin.vocabulary.describe_growth(),
        })));
    }

    /// Adds the hash of the loaded weights, and the shape of the adapter.
    pub fn add_model(&mut self, model: &Model, lora: &LoraLayout) {
        let spec = &lora.spec;
        self.fixed.extend(named_values(json!({
            "the hash of the model's weights": format!("{:016x}", model.weights_hash),
            "lora_rank": spec.rank,
            "lora_alpha": spec.alpha,
            "the adapter's rank_pattern": spec.rank_pattern,
            "the adapter's alpha_pattern": spec.alpha_pattern,
            "use_rslora": spec.rank_stabilized,
            USE_DORA: spec.is_dora,
            ADDITIONAL_TARGET: lora.trained_modules.describe_copies(),
            TRAINABLE_TOKENS: lora.trained_modules.describe_token_rows(),
            PADDING_TOKEN: lora.trained_modules.padding_id,
            "lora_target": lora.target_names.iter().map(String::as_str).collect::<Vec<_>>().join(","),
        })));
        self.adjustable.insert("lora_dropout".to_owned(), spec.dropout.into());
    }

    /// Adds the hash of the adapters that are merged into the weights, which is null if there are none.
    pub fn add_merged_adapters(&mut self, base: &BaseModel) -> Result<()> {
        let mut hash = HashWriter(XxHash3_64::new());
        base.write_merged_adapters(&mut hash)?;
        let hash = (!base.merged.is_empty()).then(|| format!("{:016x}", hash.0.finish()));
        self.fixed.insert("the hash of the merged adapters".to_owned(), hash.into());
        Ok(())
    }

    pub fn add_value_head(&mut self, head: &ValueHeadSpec) {
        self.adjustable.insert("summary_dropout_prob".to_owned(), head.dropout.to_string().into());
    }

    /// Adds the config of `ref_model`, and the `hash` of its weights and adapters.
    pub fn add_ref_model(&mut self, spec: &ModelSpec, hash: u64) {
        for (key, value) in &spec.config_keys {
            self.fixed.insert(format!("ref_model's {key}"), value.clone());
        }
        self.fixed.insert("the hash of ref_model's weights".to_owned(), format!("{hash:016x}").into());
    }

    /// The number of rows in the training data.
    pub fn training_rows(&self) -> Option<u64> {
        self.fixed.get(TRAINING_DATA)?.as_str()?.split(' ').next()?.parse().ok()
    }

    /// Says how this run differs from `earlier` in what must stay the same.
    pub fn conflicts(&self, earlier: &Self) -> Conflicts {
        let mut fixed = self.fixed.clone();
        // A run may resume on another number of devices, which changes the rows in a step.
        if self.sources.get(WORLD_SIZE) != earlier.sources.get(WORLD_SIZE) {
            fixed.remove(ROWS_PER_STEP);
        }
        let (data, others): (NamedValues, NamedValues) =
            fixed.into_iter().partition(|(name, _)| name == TRAINING_DATA || name == EVALUATION_DATA);
        let data = differences(&earlier.fixed, &data);
        let mut earlier_fixed = values_before_their_features();
        earlier_fixed.extend(earlier.fixed.clone());
        let others = differences(&earlier_fixed, &others);
        Conflicts {
            in_evaluation_data: data.iter().any(|sentence| sentence.starts_with(EVALUATION_DATA)),
            in_model_config: others.iter().any(|sentence| sentence.starts_with(MODEL_CONFIG_PREFIX)),
            sources: differences(&earlier.sources, &self.sources),
            data,
            others,
        }
    }

    /// Says how this run differs from `earlier` in what may change, if it differs.
    pub fn adjustments(&self, earlier: &Self) -> Option<String> {
        let sentences = differences(&earlier.adjustable, &self.adjustable);
        (!sentences.is_empty()).then(|| sentences.join("; "))
    }
}
