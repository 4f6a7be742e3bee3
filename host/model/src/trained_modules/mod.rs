//! The tensors that an adapter trains besides LoRA's matrices: whole copies of modules, and the rows of some tokens.

mod first_values;
mod selection;

use std::collections::BTreeSet;

use fthost_backend::{Device, Result};
use serde_json::{Map, Value, json};

use crate::params::Weight;
use crate::replacements::{ModuleId, ModuleKind, Replacements};

/// A trained tensor that takes the place of a module's frozen weight, or of some of its rows.
#[derive(Clone, Debug)]
pub struct TrainedTensor {
    /// The name that PEFT gives the tensor.
    pub name: String,
    pub shape: Vec<usize>,
    /// The module's full name in transformers.
    pub module: String,
    /// The token of each row, unless the tensor is a copy of the whole weight.
    pub token_ids: Option<Vec<u32>>,
    id: ModuleId,
    kind: ModuleKind,
    /// The shape of the module's whole weight.
    frozen_shape: Vec<usize>,
    /// The head, if it is tied to this embedding and computes with these rows too.
    tied_head: Option<ModuleId>,
}

/// The tensors that a [`TrainedModulesSpec`](crate::TrainedModulesSpec) gives a model. It holds no values.
#[derive(Clone, Debug, Default)]
pub struct TrainedModules {
    /// The whole copies in the order of loading, and then the rows.
    pub tensors: Vec<TrainedTensor>,
    /// The value of `modules_to_save` in PEFT's config.
    saved_names: Vec<String>,
    /// Whether the tokens' ids only stand in for those that a plan has room for.
    has_placeholder_ids: bool,
    /// The names of the table of token embeddings, and of the head.
    embedding: &'static str,
    head: &'static str,
    /// The padding token, if an embedding is trained. Its lookups give no gradient.
    pub padding_id: Option<u32>,
}

impl TrainedModules {
    fn copies(&self) -> impl Iterator<Item = &TrainedTensor> {
        self.tensors.iter().filter(|tensor| tensor.token_ids.is_none())
    }

    /// Lists each module that has trained rows, with their tokens.
    pub fn token_rows(&self) -> impl Iterator<Item = (&str, &[u32])> {
        self.tensors.iter().filter_map(|tensor| Some((tensor.module.as_str(), tensor.token_ids.as_deref()?)))
    }

    /// Whether the module of this full name is trained whole. As in PEFT, it then takes no LoRA.
    pub(crate) fn has_copy_of(&self, module: &str) -> bool {
        self.copies().any(|copy| copy.module == module)
    }

    /// Whether `other`, which is for the same model, trains the same modules whole.
    pub fn has_same_copies(&self, other: &Self) -> bool {
        self.copies().map(|copy| copy.id).eq(other.copies().map(|copy| copy.id))
    }

    /// Whether the rows of the token `id` are trained, both in the embedding and in the head.
    pub fn trains_token(&self, id: u32) -> bool {
        let has_row = |tensor: &&TrainedTensor| tensor.token_ids.as_ref().is_none_or(|ids| ids.contains(&id));
        let with_row = || self.tensors.iter().filter(has_row);
        with_row().any(|tensor| tensor.module == self.embedding)
            && with_row().any(|tensor| tensor.module == self.head || tensor.tied_head.is_some())
    }

    /// Whether the tokens that have trained rows are exactly `ids`, in any order.
    pub fn has_rows_of_exactly(&self, ids: &[u32]) -> bool {
        self.token_rows().flat_map(|(_, own)| own).collect::<BTreeSet<_>>() == BTreeSet::from_iter(ids)
    }

    /// Whether the embedding or the head is trained whole.
    pub fn copies_embedding_or_head(&self) -> bool {
        self.has_copy_of(self.embedding) || self.has_copy_of(self.head)
    }

    /// A module that is trained whole, and that `quantization_bit` would quantize.
    pub fn quantizable_copy(&self) -> Option<&str> {
        self.copies().find(|copy| copy.kind == ModuleKind::QuantizableLinear).map(|copy| copy.module.as_str())
    }

    /// Pushes what the blocks need in order to compute with the tensors. `weight` returns the tensor of an index.
    pub fn bind(&self, device: &mut Device, weight: impl Fn(usize) -> Weight) -> Result<Replacements> {
        let mut replacements = Replacements::default();
        for (index, tensor) in self.tensors.iter().enumerate() {
            let Some(ids) = &tensor.token_ids else {
                replacements.replace(device, tensor.id, tensor.kind, weight(index))?;
                continue;
            };
            replacements.replace_rows(tensor.id, weight(index), ids);
            if let Some(head) = tensor.tied_head {
                replacements.replace_rows(head, weight(index), ids);
            }
        }
        Ok(replacements)
    }

    /// Sets the keys of `adapter_config.json` that describe these tensors.
    pub(crate) fn add_to_peft_config(&self, config: &mut Value) {
        if !self.saved_names.is_empty() {
            config["modules_to_save"] = json!(self.saved_names);
        }
        let by_module: Vec<_> = self.token_rows().collect();
        match by_module[..] {
            [] => {}
            [(module, ids)] if module == self.embedding => config["trainable_token_indices"] = json!(ids),
            _ => {
                let entries = by_module.iter().map(|(module, ids)| ((*module).to_owned(), json!(ids)));
                config["trainable_token_indices"] = entries.collect::<Map<_, _>>().into();
            }
        }
    }

    /// Describes the trained rows, if there are any. Checkpoints store this text, and compare it.
    pub fn describe_token_rows(&self) -> Option<String> {
        let by_module: Vec<_> = self.token_rows().map(|(module, ids)| format!("{ids:?} in {module}")).collect();
        (!by_module.is_empty()).then(|| by_module.join(" and "))
    }

    /// Lists the modules that are trained whole, if there are any. Checkpoints store this text, and compare it.
    pub fn describe_copies(&self) -> Option<String> {
        let modules: Vec<_> = self.copies().map(|copy| copy.module.as_str()).collect();
        (!modules.is_empty()).then(|| modules.join(","))
    }
}
