//! Adapters on disk, in PEFT's format.

use std::collections::BTreeSet;

use fthost_files::{Folder, InputFile};
use fthost_types::{Error, Result};
use serde_json::{Value, json};

use crate::peft_config::PeftConfig;
use crate::{BaseModel, LoraLayout, LoraSpec, TensorFiles, bad_model};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The file in which fthost records how an adapter was trained. PEFT ignores it.
pub const MANIFEST: &str = "fthost.json";
/// An adapter's weights, in the formats that are read.
pub const ADAPTER_FILES: [&str; 2] = [ADAPTER_WEIGHTS, "adapter_model.bin"];

/// The names of a module's A and B.
pub(crate) fn factor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|side| format!("base_model.model.{module}.lora_{side}.weight"))
}

/// The module whose A matrix has this name.
fn module_of(tensor: &str) -> Option<&str> {
    tensor.strip_prefix("base_model.model.")?.strip_suffix(".lora_A.weight")
}

/// An adapter to train further.
pub struct SavedAdapter {
    pub spec: LoraSpec,
    /// Whether PEFT would train only its A matrices, as for MiCA.
    pub freezes_b: bool,
    pub tensors: TensorFiles,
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
        let [usual, older] = ADAPTER_FILES;
        let weights = match folder.open(usual) {
            Err(absent) if absent.is_not_found() => folder.open_if_present(older)?.ok_or(absent)?,
            opened => opened?,
        };
        let tensors = TensorFiles::of_file(hold(weights)?)?;
        let modules: Vec<_> = tensors.names().filter_map(module_of).collect();
        let PeftConfig { spec, freezes_b } = PeftConfig::read(&config, &modules)?;
        Ok(Self { spec, freezes_b, tensors })
    }

    /// Refuses tensors that `layout` has no place for, unless they repeat the base model's:
    /// PEFT stores the whole `lm_head` beside its LoRA. It reads weights, so it is no part of planning.
    pub fn check_extras(&self, layout: &LoraLayout, model: &BaseModel) -> Result<()> {
        let taken: BTreeSet<_> = layout.tensors().map(|tensor| tensor.name.as_str()).collect();
        for name in self.tensors.names().filter(|name| !taken.contains(*name)) {
            if name.contains(".lora_embedding_") {
                return Err(Error::unsupported(format!(
                    "{}: tensor {name} is LoRA on the embeddings, which is not supported; merge this adapter with \
                     PEFT, and name the result as model_name_or_path",
                    self.tensors.name
                )));
            }
            let in_base = name.trim_start_matches("base_model.model.").replace(".base_layer", "");
            let in_base =
                model.tie().filter(|[head, _]| *head == in_base).map_or(in_base, |[_, embeddings]| embeddings);
            let repeats = match model.checkpoint.as_ref().and_then(|base| Some((base, base.shape(&in_base)?))) {
                Some((base, shape)) => self.tensors.tensor(name, shape)?.equals(&base.tensor(&in_base, shape)?)?,
                None => false,
            };
            if !repeats {
                let found = "is neither LoRA for its target_modules nor a copy of this model's weights";
                return Err(bad_model(format!(
                    "{}: tensor {name} {found}; was it made for another model, or another lora_target?",
                    self.tensors.name
                )));
            }
        }
        Ok(())
    }
}

impl LoraLayout {
    /// The contents of [`ADAPTER_CONFIG`].
    pub fn peft_config(&self, base_model: &str, revision: Option<&str>) -> Value {
        let LoraSpec { rank, alpha, dropout, rank_stabilized, .. } = self.spec;
        let mut config = json!({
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
        });
        if !self.spec.rank_pattern.is_empty() {
            config["rank_pattern"] = json!(self.spec.rank_pattern);
        }
        if !self.spec.alpha_pattern.is_empty() {
            config["alpha_pattern"] = json!(self.spec.alpha_pattern);
        }
        config
    }
}
