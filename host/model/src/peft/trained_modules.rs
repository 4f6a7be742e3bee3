//! What an adapter trains besides LoRA: PEFT's `modules_to_save` and `trainable_token_indices`.

use std::collections::{BTreeMap, BTreeSet};

use fthost_types::Result;
use serde::Deserialize;

use super::saved::{PEFT_PREFIX, SavedAdapter};
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::spec::ModelSpec;
use crate::wrappers::NameLayout;

/// The most names in `modules_to_save`, or in `trainable_token_indices`.
const MAX_NAMES: usize = 4096;

/// The modules that an adapter trains whole, and the tokens whose rows it trains. The default has none of either.
#[derive(Clone, Debug, Default)]
pub struct TrainedModulesSpec {
    /// As in PEFT, a name selects every module whose full name ends with it, even in the middle of a word.
    pub modules_to_save: Vec<String>,
    pub tokens: TrainableTokens,
    /// Whether PEFT would keep the trained embedding and head one matrix, which it calls `ensure_weight_tying`.
    pub keeps_tie: bool,
}

/// The tokens whose rows are trained, by their ids, in the order of the rows.
#[derive(Clone, Debug, Default)]
pub enum TrainableTokens {
    #[default]
    None,
    /// Room for this many tokens, in a plan that is made before the tokenizer can say which they are.
    Planned(usize),
    /// The rows of both the embedding and the head, as a new adapter has them.
    InEmbeddingAndHead(Vec<u32>),
    /// The rows of the embedding, which a tied head shares. PEFT writes this as a list.
    InEmbedding(Vec<u32>),
    /// The rows of each module whose name ends with a key. PEFT writes this as a dict.
    ByModule(BTreeMap<String, Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of token ids, or such a list for each module")]
enum SavedIndices {
    List(Vec<u32>),
    Dict(BTreeMap<String, Vec<u32>>),
}

/// PEFT's name for the trained copy of a module's weight.
pub(crate) fn copy_name(module: &str) -> String {
    format!("{PEFT_PREFIX}{module}.weight")
}

/// PEFT's name for the trained rows of a module. They replace the frozen rows, although it calls them a delta.
pub(crate) fn token_rows_name(module: &str) -> String {
    format!("{PEFT_PREFIX}{module}.token_adapter.trainable_tokens_delta")
}

/// Whether `name` in `modules_to_save` selects a module that holds `tensor`, directly or in one of its own modules.
pub(crate) fn selects(name: &str, tensor: &str) -> bool {
    tensor.match_indices('.').any(|(end, _)| tensor[..end].ends_with(name))
}

impl TrainedModulesSpec {
    /// Reads the keys of `adapter_config.json`.
    pub(super) fn read(settings: &JsonSettings) -> Result<Self> {
        let modules_to_save: Vec<String> = settings.get("modules_to_save")?.unwrap_or_default();
        let indices = settings.get("trainable_token_indices")?;
        let lists = match &indices {
            None => Vec::new(),
            Some(SavedIndices::List(ids)) => vec![ids],
            Some(SavedIndices::Dict(by_module)) => by_module.values().collect(),
        };
        if modules_to_save.len().max(lists.len()) > MAX_NAMES {
            return Err(bad_model(format!("modules_to_save and trainable_token_indices may name {MAX_NAMES} modules")));
        }
        if lists.iter().any(|ids| BTreeSet::from_iter(*ids).len() < ids.len()) {
            return Err(bad_model("trainable_token_indices: a token is listed twice, and so has two rows".to_owned()));
        }
        let tokens = match indices {
            None => TrainableTokens::None,
            Some(SavedIndices::List(ids)) => TrainableTokens::InEmbedding(ids),
            Some(SavedIndices::Dict(by_module)) => TrainableTokens::ByModule(by_module),
        };
        let keeps_tie = settings.get("ensure_weight_tying")? == Some(true)
            && modules_to_save.iter().any(|name| name == "embed_tokens" || name == "lm_head");
        Ok(Self { modules_to_save, tokens, keeps_tie })
    }

    /// Whether the model's tensor of this name has a trained copy.
    pub(crate) fn copies(&self, tensor: &str) -> bool {
        self.modules_to_save.iter().any(|name| selects(name, tensor))
    }

    /// The tokens that have rows of their own in `module`, in a saved adapter.
    pub(crate) fn saved_ids_in(&self, module: &str, model: &ModelSpec) -> Option<&[u32]> {
        let ids = match &self.tokens {
            TrainableTokens::InEmbedding(ids) if module == model.embedding.name => ids,
            TrainableTokens::ByModule(by_module) => by_module.iter().find(|(name, _)| module.ends_with(*name))?.1,
            _ => return None,
        };
        (!ids.is_empty()).then_some(ids)
    }

    /// Translates the names of modules that are written in an older `layout` of a multimodal model.
    pub(super) fn rename_from(&mut self, layout: NameLayout) {
        let current = |name: &String| layout.current_name(name).unwrap_or_else(|| name.clone());
        self.modules_to_save = self.modules_to_save.iter().map(current).collect();
        if let TrainableTokens::ByModule(by_module) = &mut self.tokens {
            *by_module = by_module.iter().map(|(name, ids)| (current(name), ids.clone())).collect();
        }
    }
}

impl SavedAdapter {
    /// Under `ensure_weight_tying`, PEFT saves the head too, and does not list it. This lists it.
    pub(super) fn list_tied_head(&mut self) {
        const HEAD: &str = "lm_head";
        let spec = &mut self.spec.trained_modules;
        spec.keeps_tie &= self.tensors.contains(&copy_name(HEAD));
        if spec.keeps_tie {
            spec.modules_to_save.push(HEAD.to_owned());
        }
    }

    /// Whether the adapter holds a trained copy of the weight of `module`.
    pub(crate) fn has_copy_of(&self, module: &str) -> bool {
        self.spec.trained_modules.copies(&format!("{module}.weight"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_selects_the_tensors_of_every_module_that_ends_with_it() {
        assert!(selects("norm", "model.norm.weight"));
        assert!(selects("norm", "model.layers.0.input_layernorm.weight"));
        assert!(selects("layers.1.mlp", "model.layers.1.mlp.up_proj.weight"));
        assert!(!selects("norm", "backbone.norm_f.weight"));
        assert!(!selects("embed_tokens", "model.embed_tokens_per_layer.weight"));
        assert!(!selects("weight", "model.norm.weight"));
    }
}
