//! Finds the modules and the rows that a spec selects in a model, and refuses those that cannot be trained.

use std::collections::{BTreeMap, BTreeSet};

use fthost_types::{Error, Reason, Result};

use super::{TrainedModules, TrainedTensor};
use crate::base::BaseModel;
use crate::error::bad_model;
use crate::model::Model;
use crate::peft::{
    LoraSpec, SavedAdapter, Targets, TrainableTokens, TrainedModulesSpec, copy_name, selects, token_rows_name,
};
use crate::replacements::{ModuleId, ModuleKind, ReplaceableModule};
use crate::spec::ModelSpec;

const MERGE_REMEDY: &str = "merge this adapter with PEFT, and name the result as model_name_or_path";

/// A spec together with the model that it is applied to.
struct Selection<'a> {
    base: &'a BaseModel,
    model: &'a Model,
    spec: &'a TrainedModulesSpec,
    /// Whether the spec is that of a saved adapter, which has PEFT's keys and cannot be corrected in the config.
    is_saved: bool,
}

impl TrainedModules {
    /// `model` is `base` as a dry run loads it.
    pub(crate) fn of_model(base: &BaseModel, model: &Model, lora: &LoraSpec) -> Result<Self> {
        let spec = &lora.trained_modules;
        let selection = Selection { base, model, spec, is_saved: matches!(lora.targets, Targets::Saved(_)) };
        selection.check_names()?;
        let mut tensors = selection.copies();
        // A tower may have modules with the same short names, which PEFT would then expect in the adapter too.
        let saved_names = if base.spec.is_multimodal() {
            tensors.iter().map(|copy| copy.module.clone()).collect()
        } else {
            let mut seen = BTreeSet::new();
            spec.modules_to_save.iter().filter(|name| seen.insert(*name)).cloned().collect()
        };
        tensors.extend(selection.token_rows()?);
        let trains_embedding = tensors.iter().any(|tensor| tensor.kind == ModuleKind::Embedding);
        Ok(Self {
            tensors,
            saved_names,
            has_placeholder_ids: matches!(spec.tokens, TrainableTokens::Planned(_)),
            embedding: base.spec.embedding.name,
            head: base.spec.head.name,
            padding_id: base.spec.padding_id.filter(|_| trains_embedding),
        })
    }

    /// Returns the names that select the embedding and the head of `model`, as `additional_target` would have them.
    pub fn embedding_and_head(model: &ModelSpec) -> Vec<String> {
        let short_name = |module: &str| module.rsplit_once('.').map_or(module, |(_, name)| name).to_owned();
        vec![short_name(model.embedding.name), short_name(model.head.name)]
    }

    /// Refuses LoRA that PEFT could not load beside these tensors. `with_lora` names the modules that have LoRA.
    pub(crate) fn check_lora(&self, with_lora: &[&str]) -> Result<()> {
        let head = self.head;
        if with_lora.is_empty() && !self.tensors.is_empty() {
            let found = "additional_target: every layer of lora_target is trained whole, so none is left for LoRA";
            return Err(Error::invalid(Reason::BadValue, format!("{found}; name another layer in lora_target")));
        }
        let is_in_head = |rows: &TrainedTensor| rows.module == head || rows.tied_head.is_some();
        if with_lora.contains(&head) && self.tensors.iter().any(is_in_head) {
            return Err(Error::unsupported(format!(
                "trainable_tokens: {head} cannot have both LoRA and trained rows, since PEFT could not load the \
                 adapter; remove {head} from lora_target"
            )));
        }
        Ok(())
    }
}

impl SavedAdapter {
    /// Refuses to fill the rows of `trained` from this adapter, if its rows are those of other tokens.
    pub(crate) fn check_same_tokens(&self, trained: &TrainedModules, model: &ModelSpec) -> Result<()> {
        let saved_ids = |module| self.spec.trained_modules.saved_ids_in(module, model);
        match trained.token_rows().find(|(module, ids)| saved_ids(module) != Some(ids)) {
            Some((module, ids)) => Err(bad_model(format!(
                "{}: does not hold the rows of the tokens {ids:?} in {module}, which are trained here; name it as \
                 adapter_name_or_path instead",
                self.tensors.name
            ))),
            None => Ok(()),
        }
    }
}

impl Selection<'_> {
    fn modules(&self) -> impl Iterator<Item = (ModuleId, &ReplaceableModule)> {
        self.model.replaceable.iter().enumerate().map(|(index, module)| (ModuleId(index), module))
    }

    fn is_copied(&self, module: &str) -> bool {
        self.spec.copies(&format!("{module}.weight"))
    }

    /// Refuses a name that selects a tensor that cannot be trained, and a name in the config that selects nothing.
    fn check_names(&self) -> Result<()> {
        if self.spec.modules_to_save.is_empty() {
            return Ok(());
        }
        let key = if self.is_saved { "modules_to_save" } else { "additional_target" };
        let trainable: BTreeMap<_, _> =
            self.modules().map(|(_, module)| (format!("{}.weight", module.name), module.kind)).collect();
        // A tied head is a module, but no loaded tensor.
        let loaded = self.model.loaded_tensors.iter().map(|(tensor, _)| tensor);
        let tensors: Vec<_> = loaded.chain(trainable.keys()).collect();
        for name in &self.spec.modules_to_save {
            let mut selected = tensors.iter().filter(|tensor| selects(name, tensor)).peekable();
            if selected.peek().is_none() && !self.is_saved {
                let found = format!("{key}: this model has no module {name:?}; set some of {}", self.known_names());
                return Err(Error::invalid(Reason::BadValue, found));
            }
            if let Some(tensor) = selected.find(|tensor| !trainable.contains_key(**tensor)) {
                let remedy = if self.is_saved { MERGE_REMEDY } else { "remove it, or name the modules more exactly" };
                return Err(Error::unsupported(format!(
                    "{key}: {name:?} includes {tensor}, and only embeddings, norms and linear layers without a bias \
                     can be trained whole; {remedy}"
                )));
            }
        }
        Ok(())
    }

    /// Lists the short names of the embeddings, the head and the norms.
    fn known_names(&self) -> String {
        let is_usual = |module: &&ReplaceableModule| {
            matches!(module.kind, ModuleKind::Embedding | ModuleKind::Norm { .. })
                || module.name == self.model.head_name()
        };
        let usual = self.model.replaceable.iter().filter(is_usual);
        let names: BTreeSet<_> = usual.filter_map(|module| module.name.rsplit('.').next()).collect();
        Vec::from_iter(names).join(", ")
    }

    fn copies(&self) -> Vec<TrainedTensor> {
        let copied = self.modules().filter(|(_, module)| self.is_copied(&module.name));
        copied.map(|(id, module)| whole_copy(id, module)).collect()
    }

    /// The tokens that have rows of their own in `module`.
    fn ids_in(&self, module: &str) -> Option<Vec<u32>> {
        let model = &self.base.spec;
        let ids = match &self.spec.tokens {
            TrainableTokens::Planned(count) => (0..model.vocab_size().min(*count) as u32).collect(),
            TrainableTokens::InEmbeddingAndHead(ids) => ids.clone(),
            _ => return self.spec.saved_ids_in(module, model).map(<[u32]>::to_vec),
        };
        let is_own_head = module == model.head.name && !self.base.shares_embeddings();
        let has_rows = (module == model.embedding.name || is_own_head) && !self.is_copied(module);
        (has_rows && !ids.is_empty()).then_some(ids)
    }

    fn token_rows(&self) -> Result<Vec<TrainedTensor>> {
        let embedding = self.base.spec.embedding.name;
        let head = self.base.spec.head.name;
        self.check_rows_beside_copies()?;
        let head_shares_rows = self.base.shares_embeddings() && self.ids_in(head).is_none();
        let tied_head = self.modules().find(|(_, module)| module.name == head && head_shares_rows).map(|(id, _)| id);
        let mut tensors = Vec::new();
        for (id, module) in self.modules() {
            let Some(ids) = self.ids_in(&module.name) else { continue };
            self.check_rows(module, &ids)?;
            tensors.push(TrainedTensor {
                name: token_rows_name(&module.name),
                shape: vec![ids.len(), module.shape[1]],
                token_ids: Some(ids),
                tied_head: tied_head.filter(|_| module.name == embedding),
                ..whole_copy(id, module)
            });
        }
        Ok(tensors)
    }

    /// Refuses rows that have no frozen matrix left to be in. PEFT puts the rows of a tied pair in both of them.
    fn check_rows_beside_copies(&self) -> Result<()> {
        let pair = [self.base.spec.embedding.name, self.base.spec.head.name];
        let copied: Vec<_> = pair.into_iter().filter(|module| self.is_copied(module)).collect();
        let has_rows = match self.spec.tokens {
            TrainableTokens::Planned(_) | TrainableTokens::InEmbeddingAndHead(_) => true,
            _ => self.ids_in(pair[0]).is_some(),
        };
        let conflicts = copied.len() == 2 || (copied.len() == 1 && self.base.shares_embeddings());
        if !has_rows || !conflicts {
            return Ok(());
        }
        let copied = copied.join(" and ");
        Err(Error::unsupported(if self.is_saved {
            format!("trainable_token_indices is not supported with {copied} in modules_to_save; {MERGE_REMEDY}")
        } else {
            format!("trainable_tokens: additional_target already trains all of {copied}; remove one of the two keys")
        }))
    }

    fn check_rows(&self, module: &ReplaceableModule, ids: &[u32]) -> Result<()> {
        let key = if self.is_saved { "trainable_token_indices" } else { "trainable_tokens" };
        let name = &module.name;
        let has_row_per_token = module.kind == ModuleKind::Embedding || name == self.model.head_name();
        if !has_row_per_token || self.is_copied(name) {
            return Err(Error::unsupported(format!("{key}: rows of {name} are not supported; {MERGE_REMEDY}")));
        }
        let rows = module.shape[0];
        let Some(id) = ids.iter().find(|id| **id as usize >= rows) else { return Ok(()) };
        let remedy = if self.is_saved {
            "was the adapter made for another model?"
        } else {
            "correct the id, or set `resize_vocab: true` if the token is new"
        };
        Err(Error::invalid(Reason::BadValue, format!("{key}: {name} has {rows} rows, and none for id {id}; {remedy}")))
    }
}

fn whole_copy(id: ModuleId, module: &ReplaceableModule) -> TrainedTensor {
    TrainedTensor {
        name: copy_name(&module.name),
        shape: module.shape.clone(),
        module: module.name.clone(),
        token_ids: None,
        id,
        kind: module.kind,
        frozen_shape: module.shape.clone(),
        tied_head: None,
    }
}
