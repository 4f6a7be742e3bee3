//! Which of a model's linear layers have LoRA, and the names and shapes of their matrices.

use std::collections::BTreeSet;

use fthost_types::{Error, Reason, Result};
use serde_json::{Value, json};

use crate::base::BaseModel;
use crate::error::bad_model;
use crate::model::Model;
use crate::params::LinearId;
use crate::peft::{LoraSpec, Targets, is_named, lora_a_name, lora_b_name};

/// A trained matrix, under the name that PEFT gives it.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    pub shape: [usize; 2],
}

/// A linear layer that has LoRA.
#[derive(Clone, Debug)]
pub struct LoraModule {
    pub linear: LinearId,
    /// The layer's full name in transformers.
    pub name: String,
    pub a: TensorSpec, // [rank, in]
    pub b: TensorSpec, // [out, rank]
    pub scale: f32,
}

/// The matrices that a [`LoraSpec`] gives a model. It holds no values, and needs no device.
#[derive(Clone, Debug)]
pub struct LoraLayout {
    pub spec: LoraSpec,
    /// The shortest names that select `modules` among the layers that are loaded. Checkpoints compare them.
    pub target_names: BTreeSet<String>,
    /// The layers that have LoRA, in the order of transformers' modules.
    pub modules: Vec<LoraModule>,
    /// All of the layers that may take LoRA, in the same order.
    candidates: Vec<Candidate>,
    head_name: String,
    /// Whether the whole model has more layers than are loaded, such as those of a vision tower.
    is_multimodal: bool,
}

/// A linear layer that may take LoRA.
#[derive(Clone, Debug)]
struct Candidate {
    name: String,
    has_lora: bool,
}

impl LoraLayout {
    /// Finds the model's linear layers in a dry run. It refuses targets that select none of them.
    pub fn new(base: &BaseModel, spec: &LoraSpec) -> Result<Self> {
        Self::of_model(base, &Model::load_dry(base)?, spec)
    }

    /// `model` is `base` as a dry run loads it.
    pub(crate) fn of_model(base: &BaseModel, model: &Model, spec: &LoraSpec) -> Result<Self> {
        let head_name = model.head_name().to_owned();
        let mut candidates = Vec::new();
        let mut modules = Vec::new();
        for linear in &model.linears {
            let has_lora = spec.targets.include(&linear.name, &head_name)?;
            candidates.push(Candidate { name: linear.name.clone(), has_lora });
            if !has_lora {
                continue;
            }
            let [outputs, inputs] = linear.shape;
            let rank = spec.rank_of(&linear.name);
            modules.push(LoraModule {
                linear: linear.id,
                name: linear.name.clone(),
                a: TensorSpec { name: lora_a_name(&linear.name), shape: [rank, inputs] },
                b: TensorSpec { name: lora_b_name(&linear.name), shape: [outputs, rank] },
                scale: spec.scale_of(&linear.name),
            });
        }
        check_targets(&spec.targets, &candidates)?;
        let target_names = target_names(&candidates);
        let is_multimodal = base.spec.is_multimodal();
        Ok(Self { spec: spec.clone(), target_names, modules, candidates, head_name, is_multimodal })
    }

    /// Lists A and then B of each module.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &TensorSpec> {
        self.modules.iter().flat_map(|module| [&module.a, &module.b])
    }

    /// Whether `targets` selects exactly the modules that have LoRA.
    pub fn has_targets(&self, targets: &Targets) -> bool {
        let agrees = |layer: &Candidate| targets.include(&layer.name, &self.head_name) == Ok(layer.has_lora);
        self.candidates.iter().all(agrees)
    }

    /// Whether `other` gives each module that has LoRA the rank and the scale that it has here.
    pub fn has_ranks_and_scales(&self, other: &LoraSpec) -> bool {
        self.modules.iter().all(|LoraModule { name, .. }| {
            self.spec.rank_of(name) == other.rank_of(name) && self.spec.scale_of(name) == other.scale_of(name)
        })
    }

    /// The value of `target_modules` in PEFT's config. A tower may have layers with the same short names as those of
    /// the text model, so a multimodal model's are named in full.
    fn target_modules(&self) -> Vec<&String> {
        if self.is_multimodal {
            return self.modules.iter().map(|module| &module.name).collect();
        }
        self.target_names.iter().collect()
    }

    /// The contents of the adapter's `adapter_config.json`.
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
            "target_modules": self.target_modules(),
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

/// The last part of a module's name, such as `q_proj`.
fn short_name(module: &str) -> String {
    module.rsplit('.').next().unwrap_or(module).to_owned()
}

/// Refuses a name in `lora_target` that selects no layer, and a saved adapter that selects none at all.
fn check_targets(targets: &Targets, candidates: &[Candidate]) -> Result<()> {
    let known = || {
        let short_names: BTreeSet<_> = candidates.iter().map(|layer| short_name(&layer.name)).collect();
        Vec::from_iter(short_names).join(", ")
    };
    match targets {
        Targets::Named(names) => {
            let is_unmatched = |name: &&String| !candidates.iter().any(|layer| is_named(&layer.name, name));
            let unmatched: Vec<_> = names.iter().filter(is_unmatched).map(|name| format!("{name:?}")).collect();
            if unmatched.is_empty() {
                return Ok(());
            }
            let message = format!(
                "lora_target: this model has no layer {} that takes LoRA; set `all`, or some of {}",
                unmatched.join(" or "),
                known()
            );
            Err(Error::invalid(Reason::BadValue, message))
        }
        Targets::Saved(_) if !candidates.iter().any(|layer| layer.has_lora) => Err(bad_model(format!(
            "the adapter's target_modules select no layer of this model that takes LoRA; those are {}",
            known()
        ))),
        _ => Ok(()),
    }
}

/// Names the layers that have LoRA: by their short names if those select no other layer, and otherwise in full.
fn target_names(candidates: &[Candidate]) -> BTreeSet<String> {
    let (chosen, others): (Vec<_>, Vec<_>) = candidates.iter().partition(|layer| layer.has_lora);
    let short_names: BTreeSet<_> = chosen.iter().map(|layer| short_name(&layer.name)).collect();
    if others.iter().any(|layer| short_names.contains(&short_name(&layer.name))) {
        return chosen.iter().map(|layer| layer.name.clone()).collect();
    }
    short_names
}
