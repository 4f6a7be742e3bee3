//! Which of a model's linear layers and routed experts have LoRA, and the names and shapes of their matrices.

use std::collections::BTreeSet;

use fthost_types::{Error, Reason, Result};
use serde_json::{Value, json};

use crate::base::BaseModel;
use crate::error::bad_model;
use crate::loader::LinearInfo;
use crate::model::Model;
use crate::params::LinearId;
use crate::peft::{ALL, EXPERTS, LoraSpec, Targets, lora_a_name, lora_b_name, magnitude_name, names_expert_projection};
use crate::trained_modules::TrainedModules;

/// A trained tensor, under the name that PEFT gives it.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
}

/// A linear layer that has LoRA, or one projection of a layer's routed experts.
#[derive(Clone, Debug)]
pub struct LoraModule {
    pub linear: LinearId,
    /// The full name in transformers of the layer, or of the experts' parameter.
    pub name: String,
    pub a: TensorSpec, // [experts · rank, in]
    pub b: TensorSpec, // [out, rank · experts]
    /// DoRA's magnitudes.
    pub magnitude: Option<TensorSpec>, // [out]
    pub scale: f32,
}

/// The matrices that a [`LoraSpec`] gives a model. It holds no values, and needs no device.
#[derive(Clone, Debug)]
pub struct LoraLayout {
    pub spec: LoraSpec,
    /// The shortest names that select `modules` among the layers that are loaded. Checkpoints compare them.
    pub target_names: BTreeSet<String>,
    /// The layers that have LoRA, in the order of transformers' modules. As in PEFT, routed experts come last.
    pub modules: Vec<LoraModule>,
    /// The tensors that the adapter trains besides LoRA's.
    pub trained_modules: TrainedModules,
    /// All of the layers that may take LoRA.
    candidates: Vec<Candidate>,
    head_name: String,
    /// Whether the whole model has more layers than are loaded, such as those of a vision tower.
    is_multimodal: bool,
}

/// A linear layer that may take LoRA, or one projection of a layer's routed experts.
#[derive(Clone, Debug)]
struct Candidate {
    name: String,
    /// The last part of a layer's name, such as `q_proj`. For experts, it is the whole name within the decoder's layer.
    short_name: String,
    is_experts: bool,
    has_lora: bool,
}

impl Candidate {
    fn new(linear: &LinearInfo) -> Self {
        let name = &linear.name;
        let is_experts = linear.id.experts.is_some();
        let parts: Vec<_> = name.split('.').collect();
        let first_kept = match parts.iter().rposition(|part| part.parse::<usize>().is_ok()) {
            Some(layer_index) if is_experts => layer_index + 1,
            _ => parts.len() - 1,
        };
        Self { name: name.clone(), short_name: parts[first_kept..].join("."), is_experts, has_lora: false }
    }

    fn is_among(&self, targets: &Targets, head_name: &str) -> Result<bool> {
        if self.is_experts { Ok(targets.include_experts(&self.name)) } else { targets.include(&self.name, head_name) }
    }
}

impl LoraModule {
    fn new(linear: &LinearInfo, spec: &LoraSpec) -> Result<Self> {
        let LinearInfo { id, name, shape, .. } = linear;
        let mut stored_as = name.clone();
        let mut total_rank = spec.rank_of(name);
        if let Some(stack) = id.experts
            && let Some(wrapper) = spec.wrapper_of(name)
        {
            if spec.is_dora {
                return Err(Error::unsupported(format!(
                    "use_dora is not supported with LoRA on routed experts, since PEFT has no DoRA for them; set it to \
                     false, or leave `{EXPERTS}` out of lora_target"
                )));
            }
            if spec.dropout > 0.0 {
                return Err(Error::unsupported(format!(
                    "lora_dropout: {} is not supported with LoRA on routed experts, since PEFT could not load the \
                     adapter; set it to 0",
                    spec.dropout
                )));
            }
            spec.targets.check_orientation(&wrapper, *shape, stack.is_transposed)?;
            stored_as = wrapper;
            total_rank *= stack.count;
        }
        let [outputs, inputs] = *shape;
        Ok(Self {
            linear: *id,
            name: name.clone(),
            a: TensorSpec { name: lora_a_name(&stored_as), shape: vec![total_rank, inputs] },
            b: TensorSpec { name: lora_b_name(&stored_as), shape: vec![outputs, total_rank] },
            magnitude: spec.is_dora.then(|| TensorSpec { name: magnitude_name(name), shape: vec![outputs] }),
            scale: spec.scale_of(name),
        })
    }
}

impl LoraLayout {
    /// Finds the model's linear layers in a dry run. It refuses targets that select none of them.
    pub fn new(base: &BaseModel, spec: &LoraSpec) -> Result<Self> {
        Self::of_model(base, &Model::load_dry(base)?, spec)
    }

    /// `model` is `base` as a dry run loads it.
    pub(crate) fn of_model(base: &BaseModel, model: &Model, spec: &LoraSpec) -> Result<Self> {
        let head_name = model.head_name().to_owned();
        let trained_modules = TrainedModules::of_model(base, model, spec)?;
        let mut candidates = Vec::new();
        let mut modules = Vec::new();
        for linear in &model.linears {
            let mut candidate = Candidate::new(linear);
            candidate.has_lora =
                candidate.is_among(&spec.targets, &head_name)? && !trained_modules.has_copy_of(&linear.name);
            if candidate.has_lora {
                modules.push(LoraModule::new(linear, spec)?);
            }
            candidates.push(candidate);
        }
        modules.sort_by_key(|module| module.linear.experts.is_some());
        check_targets(&spec.targets, &candidates, &head_name)?;
        trained_modules.check_lora(&Vec::from_iter(modules.iter().map(|module| module.name.as_str())))?;
        let target_names = target_names(candidates.iter());
        let is_multimodal = base.spec.is_multimodal();
        Ok(Self { spec: spec.clone(), target_names, modules, trained_modules, candidates, head_name, is_multimodal })
    }

    /// Lists A, B and any magnitudes of each module.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorSpec> {
        self.modules.iter().flat_map(|module| [&module.a, &module.b].into_iter().chain(&module.magnitude))
    }

    /// Whether the module of this full name is the language-model head.
    pub fn is_head(&self, module: &str) -> bool {
        module == self.head_name
    }

    /// Whether `targets` selects exactly the modules that have LoRA.
    pub fn has_targets(&self, targets: &Targets) -> bool {
        let agrees = |layer: &Candidate| layer.is_among(targets, &self.head_name) == Ok(layer.has_lora);
        self.candidates.iter().filter(|layer| !self.trained_modules.has_copy_of(&layer.name)).all(agrees)
    }

    /// Whether `other` gives each module that has LoRA the rank and the scale that it has here.
    pub fn has_ranks_and_scales(&self, other: &LoraSpec) -> bool {
        self.modules.iter().all(|LoraModule { name, .. }| {
            self.spec.rank_of(name) == other.rank_of(name) && self.spec.scale_of(name) == other.scale_of(name)
        })
    }

    /// Whether the model has routed experts, with or without LoRA.
    pub fn has_routed_experts(&self) -> bool {
        self.candidates.iter().any(|layer| layer.is_experts)
    }

    /// Whether the adapter has LoRA on experts whose A and B would be swapped in PEFT 0.18.
    pub fn needs_newer_peft(&self) -> bool {
        self.modules.iter().any(|module| module.linear.experts.is_some_and(|stack| !stack.is_transposed))
    }

    /// Says that the routed experts get no LoRA, if `lora_target` reads as if they might.
    pub fn frozen_experts_notice(&self) -> Option<String> {
        let asked = match &self.spec.targets {
            Targets::All => ALL.to_owned(),
            Targets::Named(names) if names.iter().any(|name| name == ALL || names_expert_projection(name)) => {
                names.join(",")
            }
            _ => return None,
        };
        if !self.has_routed_experts() || self.modules.iter().any(|module| module.linear.experts.is_some()) {
            return None;
        }
        let without_dora = if self.spec.is_dora { " and `use_dora: false`" } else { "" };
        Some(format!(
            "lora_target: {asked} leaves out the routed experts, as in LLaMA-Factory; to train them too, set \
             `lora_target: {asked},{EXPERTS}`{without_dora}"
        ))
    }

    /// The value of `target_modules` in PEFT's config. The names are in full wherever short ones could select more: a
    /// tower may have the same ones as the text model, and PEFT takes `down_proj` to mean the routed experts too.
    fn target_modules(&self) -> Vec<String> {
        let linears = self.candidates.iter().filter(|layer| !layer.is_experts);
        let chosen = linears.clone().filter(|layer| layer.has_lora);
        let could_mean_experts =
            self.has_routed_experts() && chosen.clone().any(|layer| names_expert_projection(&layer.name));
        if self.is_multimodal || could_mean_experts {
            return chosen.map(|layer| layer.name.clone()).collect();
        }
        Vec::from_iter(target_names(linears))
    }

    /// The contents of the adapter's `adapter_config.json`.
    pub fn peft_config(&self, base_model: &str, revision: Option<&str>) -> Value {
        let LoraSpec { rank, alpha, dropout, rank_stabilized, is_dora, .. } = self.spec;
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
            "use_dora": is_dora,
            "modules_to_save": null,
        });
        self.trained_modules.add_to_peft_config(&mut config);
        let target_parameters = target_names(self.candidates.iter().filter(|layer| layer.is_experts));
        if !target_parameters.is_empty() {
            config["target_parameters"] = json!(target_parameters);
        }
        if !self.spec.rank_pattern.is_empty() {
            config["rank_pattern"] = json!(self.spec.rank_pattern);
        }
        if !self.spec.alpha_pattern.is_empty() {
            config["alpha_pattern"] = json!(self.spec.alpha_pattern);
        }
        config
    }
}

/// Refuses a name in `lora_target` that selects no layer, and a saved adapter that selects none at all.
fn check_targets(targets: &Targets, candidates: &[Candidate], head_name: &str) -> Result<()> {
    let known = || {
        let names = candidates.iter().map(|layer| if layer.is_experts { EXPERTS } else { layer.short_name.as_str() });
        Vec::from_iter(names.collect::<BTreeSet<_>>()).join(", ")
    };
    match targets {
        Targets::Named(names) => {
            let is_unmatched = |name: &&String| {
                let alone = Targets::Named(vec![(*name).clone()]);
                !candidates.iter().any(|layer| layer.is_among(&alone, head_name) == Ok(true))
            };
            let unmatched: Vec<_> = names.iter().filter(is_unmatched).collect();
            if unmatched.is_empty() {
                return Ok(());
            }
            let quoted: Vec<_> = unmatched.iter().map(|name| format!("{name:?}")).collect();
            let mut message = format!(
                "lora_target: this model has no layer {} that takes LoRA; set `all`, or some of {}",
                quoted.join(" or "),
                known()
            );
            let has_experts = candidates.iter().any(|layer| layer.is_experts);
            if has_experts && unmatched.iter().any(|name| names_expert_projection(name)) {
                message += &format!(". The projections of the routed experts are trained together, as `{EXPERTS}`");
            }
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
fn target_names<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> BTreeSet<String> {
    let (chosen, others): (Vec<_>, Vec<_>) = candidates.partition(|layer| layer.has_lora);
    let short_names: BTreeSet<_> = chosen.iter().map(|layer| layer.short_name.clone()).collect();
    if others.iter().any(|layer| short_names.contains(&layer.short_name)) {
        return chosen.iter().map(|layer| layer.name.clone()).collect();
    }
    short_names
}
