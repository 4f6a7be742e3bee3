//! Adapters on disk, in PEFT's format.

use std::collections::BTreeSet;
use std::io::{self, Write};

use fthost_backend::{Buf, Device};
use fthost_files::{Folder, InputFile};
use fthost_protocol::{Error, Result};
use regex::Regex;
use serde_json::{Value, json};

use crate::keys::Keys;
use crate::{Adapter, BaseModel, Checkpoint, LoraSpec, Targets, bad_model, write_tensors};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// An adapter's weights, in the formats that are read.
pub const ADAPTER_FILES: [&str; 2] = [ADAPTER_WEIGHTS, "adapter_model.bin"];

const MAX_RANK: usize = 4096;

/// Settings that would change what an adapter computes, unless they are null, false or empty.
const VARIANTS: &str = "use_dora use_qalora lora_bias fan_in_fan_out modules_to_save rank_pattern alpha_pattern \
    layers_to_transform layer_replication exclude_modules target_parameters trainable_token_indices \
    alora_invocation_tokens arrow_config";

/// The names of a module's A and B.
pub(crate) fn factor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|side| format!("base_model.model.{module}.lora_{side}.weight"))
}

/// An adapter to train further.
pub struct SavedAdapter {
    pub spec: LoraSpec,
    pub(crate) checkpoint: Checkpoint,
}

impl SavedAdapter {
    pub fn open(folder: &Folder) -> Result<Self> {
        Self::read(folder, Ok)
    }

    /// For one that is read again later.
    pub fn snapshot(folder: &Folder) -> Result<Self> {
        Self::read(folder, InputFile::snapshot)
    }

    fn read(folder: &Folder, hold: fn(InputFile) -> Result<InputFile>) -> Result<Self> {
        let config = folder.open(ADAPTER_CONFIG)?;
        let spec = read_spec(&Keys::read(&config)?).map_err(|error| error.at(&config.name))?;
        let [usual, older] = ADAPTER_FILES;
        let weights = folder.open(usual).or_else(|error| folder.open_if_present(older)?.ok_or(error))?;
        Ok(Self { spec, checkpoint: Checkpoint::of_file(hold(weights)?)? })
    }

    /// Fills a column like the values of `adapter`.
    pub fn upload(&self, device: &mut Device, adapter: &Adapter, column: Buf) -> Result<()> {
        self.checkpoint.upload(device, &adapter.tensors(column, ""))
    }

    /// Refuses tensors that `adapter` did not take, unless they repeat the base model's:
    /// PEFT stores the whole `lm_head` beside its LoRA. It reads weights, so it is no part of planning.
    pub fn check_extras(&self, adapter: &Adapter, model: &BaseModel) -> Result<()> {
        let taken: BTreeSet<_> = adapter.tensors(adapter.values, "").into_iter().map(|(name, _)| name).collect();
        for name in self.checkpoint.names().filter(|name| !taken.contains(*name)) {
            let in_base = name.trim_start_matches("base_model.model.").replace(".base_layer", "");
            let in_base =
                model.tie().filter(|[head, _]| *head == in_base).map_or(in_base, |[_, embeddings]| embeddings);
            let repeats = match model.checkpoint.as_ref().and_then(|base| Some((base, base.shape(&in_base)?))) {
                Some((base, shape)) => self.checkpoint.tensor(name, shape)?.equals(&base.tensor(&in_base, shape)?)?,
                None => false,
            };
            if !repeats {
                let found = "is neither LoRA for its target_modules nor a copy of this model's weights";
                return Err(bad_model(format!(
                    "{}: tensor {name} {found}; was it made for another model, or another lora_target?",
                    self.checkpoint.name
                )));
            }
        }
        Ok(())
    }
}

fn read_spec(keys: &Keys) -> Result<LoraSpec> {
    let is_set = |value: &Value| ![json!(null), json!(false), json!([]), json!({})].contains(value);
    let variant = VARIANTS.split_whitespace().find(|key| keys.values.get(*key).is_some_and(is_set));
    // These initialisations change the base model's weights too.
    let rewrites_base = |init: &str| ["pissa", "olora", "corda", "loftq"].iter().any(|name| init.starts_with(name));
    let unsupported = [
        ("peft_type", keys.require::<String>("peft_type")? != "LORA"),
        ("bias", keys.get::<String>("bias")?.is_some_and(|bias| bias != "none")),
        ("init_lora_weights", keys.values.get("init_lora_weights").and_then(Value::as_str).is_some_and(rewrites_base)),
    ];
    if let Some(key) = unsupported.into_iter().find_map(|(key, found)| found.then_some(key)).or(variant) {
        return Err(Error::unsupported(format!("{key}: {} is not supported; only plain LoRA is", keys.values[key])));
    }

    let targets = match keys.require("target_modules")? {
        Value::String(all) if all == "all-linear" => Targets::All,
        Value::String(pattern) => Targets::Pattern(
            Regex::new(&format!("^(?:{pattern})$")).map_err(|cause| bad_model(format!("target_modules: {cause}")))?,
        ),
        _ => Targets::Named(keys.require("target_modules")?),
    };
    let spec = LoraSpec {
        rank: keys.require("r")?,
        alpha: keys.require("lora_alpha")?,
        dropout: keys.get("lora_dropout")?.unwrap_or(0.0),
        rank_stabilized: keys.get("use_rslora")?.unwrap_or(false),
        targets,
    };
    let no_targets = matches!(&spec.targets, Targets::Named(names) if names.is_empty());
    if no_targets || !(1..=MAX_RANK).contains(&spec.rank) || !(0.0..1.0).contains(&spec.dropout) {
        return Err(bad_model(format!(
            "expected some target_modules, r from 1 to {MAX_RANK}, and lora_dropout from 0 to below 1"
        )));
    }
    Ok(spec)
}

impl Adapter {
    /// The contents of [`ADAPTER_CONFIG`].
    pub fn peft_config(&self, base_model: &str, revision: Option<&str>) -> Value {
        let LoraSpec { rank, alpha, dropout, rank_stabilized, .. } = self.spec;
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": revision,
            "r": rank,
            "lora_alpha": if alpha == f64::from(alpha as u32) { json!(alpha as u32) } else { json!(alpha) },
            "lora_dropout": dropout,
            "target_modules": self.target_names,
            "bias": "none",
            "fan_in_fan_out": false,
            "inference_mode": true,
            "use_rslora": rank_stabilized,
            "use_dora": false,
            "modules_to_save": null,
        })
    }

    /// Streams the contents of [`ADAPTER_WEIGHTS`] out of the arena.
    pub fn write_weights(&self, device: &mut Device, out: &mut dyn Write) -> io::Result<()> {
        write_tensors(device, &self.tensors(self.values, ""), out)
    }
}
