//! Which of a model's linear layers have LoRA, and the names and shapes of their matrices.

use std::collections::{BTreeMap, BTreeSet};

use fthost_types::{Error, Reason, Result};

use crate::peft::factor_names;
use crate::targets::is_named;
use crate::{BaseModel, LinearId, Model, Targets, bad_model};

/// The settings of a LoRA adapter.
#[derive(Clone, Debug)]
pub struct LoraSpec {
    pub rank: usize,
    pub alpha: f64,
    /// The modules that have another rank than `rank`, by their full names.
    pub rank_pattern: BTreeMap<String, usize>,
    /// The modules that have another alpha than `alpha`, by their full names.
    pub alpha_pattern: BTreeMap<String, f64>,
    pub dropout: f64,
    pub rank_stabilized: bool,
    pub targets: Targets,
}

impl LoraSpec {
    pub(crate) fn rank_of(&self, module: &str) -> usize {
        self.rank_pattern.get(module).copied().unwrap_or(self.rank)
    }

    /// alpha / rank, or alpha / √rank for rsLoRA.
    pub(crate) fn scale_of(&self, module: &str) -> f32 {
        let alpha = self.alpha_pattern.get(module).copied().unwrap_or(self.alpha);
        let rank = self.rank_of(module) as f64;
        (alpha / if self.rank_stabilized { rank.sqrt() } else { rank }) as f32
    }
}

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
    /// `target_modules` for PEFT.
    pub target_names: BTreeSet<String>,
    /// The layers that have LoRA, in the order of transformers' modules.
    pub modules: Vec<LoraModule>,
    /// All of the layers that may take LoRA, in the same order.
    candidates: Vec<Candidate>,
    head_name: String,
}

#[derive(Clone, Debug)]
struct Candidate {
    name: String,
    has_lora: bool,
}

impl LoraLayout {
    /// Finds the model's linear layers in a dry run. It refuses targets that select none of them.
    pub fn new(base: &BaseModel, spec: &LoraSpec) -> Result<Self> {
        Self::of_model(&base.check(&[])?, spec)
    }

    pub(crate) fn of_model(model: &Model, spec: &LoraSpec) -> Result<Self> {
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
            let [a_name, b_name] = factor_names(&linear.name);
            modules.push(LoraModule {
                linear: linear.id,
                name: linear.name.clone(),
                a: TensorSpec { name: a_name, shape: [rank, inputs] },
                b: TensorSpec { name: b_name, shape: [outputs, rank] },
                scale: spec.scale_of(&linear.name),
            });
        }
        let target_names = target_names(&spec.targets, &candidates)?;
        Ok(Self { spec: spec.clone(), target_names, modules, candidates, head_name })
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
}

/// The shortest names that select the modules with LoRA and no others. It refuses `targets` that select nothing.
fn target_names(targets: &Targets, modules: &[Candidate]) -> Result<BTreeSet<String>> {
    let (chosen, others): (Vec<_>, Vec<_>) = modules.iter().partition(|module| module.has_lora);
    let leaves = |modules: &[&Candidate]| -> BTreeSet<String> {
        modules.iter().filter_map(|module| module.name.rsplit('.').next()).map(String::from).collect()
    };
    let chosen_leaves = leaves(&chosen);
    let other_leaves = leaves(&others);
    let known = || chosen_leaves.union(&other_leaves).map(String::as_str).collect::<Vec<_>>().join(", ");
    match targets {
        Targets::Named(names) => {
            let is_unmatched = |name: &&String| !chosen.iter().any(|module| is_named(&module.name, name));
            let unmatched: Vec<_> = names.iter().filter(is_unmatched).map(|name| format!("{name:?}")).collect();
            if !unmatched.is_empty() {
                let message = format!(
                    "lora_target: this model has no layer {} that takes LoRA; set `all`, or some of {}",
                    unmatched.join(" or "),
                    known()
                );
                return Err(Error::invalid(Reason::BadValue, message));
            }
        }
        Targets::Saved(_) if chosen.is_empty() => {
            return Err(bad_model(format!(
                "the adapter's target_modules select no layer of this model that takes LoRA; those are {}",
                known()
            )));
        }
        _ => {}
    }
    if chosen_leaves.is_disjoint(&other_leaves) {
        return Ok(chosen_leaves);
    }
    Ok(chosen.iter().map(|module| module.name.clone()).collect())
}
