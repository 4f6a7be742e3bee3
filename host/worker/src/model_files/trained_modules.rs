//! What a job trains besides LoRA: `additional_target` and `trainable_tokens`.
//!
//! The plan is made before the tokenizer is loaded. Where only the tokenizer can tell which tokens are meant, the plan
//! has room for the most that there can be, and [`ModelFiles::choose_tokens`] puts the real ones in their place.

use std::collections::BTreeSet;

use fthost_config::{RowKind, Settings, TokenChoice};
use fthost_data::{Encoder, Tokenizer};
use fthost_engine::Lora;
use fthost_model::{LoraLayout, LoraSpec, Targets, TrainableTokens, TrainedModules, TrainedModulesSpec};
use fthost_types::{Error, Reason, Result};

use super::ModelFiles;

/// The most tokens that `trainable_tokens: untrained` may stand for. A template has a handful of markers.
const MAX_UNTRAINED_TOKENS: usize = 32;

/// A job's tokenizer, with its template if it has one.
#[derive(Clone, Copy)]
pub struct TokenSource<'a> {
    pub tokenizer: &'a Tokenizer,
    pub encoder: Option<&'a Encoder>,
}

fn bad_tokens(found: &str) -> Error {
    Error::invalid(Reason::BadValue, format!("trainable_tokens: {found}"))
}

fn without_repeats(mut ids: Vec<u32>) -> Vec<u32> {
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(*id));
    ids
}

fn id_of_text(tokenizer: &Tokenizer, text: &str) -> Result<u32> {
    match tokenizer.ids(text)?[..] {
        [id] => Ok(id),
        ref ids => Err(bad_tokens(&format!(
            "{text:?} is not one token but {}, with the ids {ids:?}; list those ids, or make it a token with \
             add_special_tokens",
            ids.len()
        ))),
    }
}

/// Refuses to train a quantized layer whole. Its copy would start from other values than the frozen layer has.
pub(super) fn check_quantization(settings: &Settings, is_quantized: bool, layout: &LoraLayout) -> Result<()> {
    match layout.trained_modules.quantizable_copy() {
        Some(module) if is_quantized || settings.model.bits.is_some() => Err(Error::unsupported(format!(
            "additional_target: {module} cannot be trained whole in a quantized model; name it in lora_target instead"
        ))),
        _ => Ok(()),
    }
}

impl ModelFiles {
    /// Says what a new adapter trains besides LoRA, as far as that is known without the tokenizer.
    pub(super) fn new_trained_modules(&self, settings: &Settings) -> Result<TrainedModulesSpec> {
        let mut spec = TrainedModulesSpec::default();
        if !settings.trains() {
            return Ok(spec);
        }
        let asked = &settings.trained_modules;
        if let Some(names) = &asked.additional_targets {
            spec.modules_to_save.clone_from(names);
        } else if self.trains_resized_matrices(settings) {
            spec.modules_to_save = TrainedModules::embedding_and_head(&self.base.spec);
        }
        if let Some(choices) = &asked.trainable_tokens {
            spec.tokens = self.planned_tokens(choices)?;
        }
        Ok(spec)
    }

    /// As in LLaMA-Factory, `resize_vocab` trains the embedding and the head whole, unless a key says what to train.
    fn trains_resized_matrices(&self, settings: &Settings) -> bool {
        let asked = &settings.trained_modules;
        let has_keys = asked.additional_targets.is_some() || asked.trainable_tokens.is_some();
        self.origin.vocabulary.is_resized && !has_keys && settings.trains() && self.adapter.is_none()
    }

    fn planned_tokens(&self, choices: &[TokenChoice]) -> Result<TrainableTokens> {
        let mut known_ids = Vec::new();
        let mut most_unknown = 0;
        for choice in choices {
            match choice {
                TokenChoice::New => known_ids.extend(self.new_token_ids()?),
                TokenChoice::Id(id) => known_ids.push(*id),
                TokenChoice::Text(_) => most_unknown += 1,
                TokenChoice::Untrained => most_unknown += MAX_UNTRAINED_TOKENS,
            }
        }
        let known_ids = without_repeats(known_ids);
        Ok(match most_unknown {
            0 => TrainableTokens::InEmbeddingAndHead(known_ids),
            _ => TrainableTokens::Planned(known_ids.len() + most_unknown),
        })
    }

    fn new_token_ids(&self) -> Result<Vec<u32>> {
        let ids = self.origin.vocabulary.new_token_ids();
        if ids.is_empty() {
            return Err(bad_tokens("`new` selects no token; add some with add_special_tokens or add_tokens"));
        }
        Ok(ids)
    }

    /// Returns the ids that `choices` stand for, in their order. `untrained` are those that the keyword stands for.
    fn token_ids(&self, choices: &[TokenChoice], tokenizer: &Tokenizer, untrained: &[u32]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for choice in choices {
            match choice {
                TokenChoice::New => ids.extend(self.new_token_ids()?),
                TokenChoice::Id(id) => ids.push(*id),
                TokenChoice::Text(text) => ids.push(id_of_text(tokenizer, text)?),
                TokenChoice::Untrained if untrained.len() > MAX_UNTRAINED_TOKENS => {
                    let found = format!("`untrained` selects more than {MAX_UNTRAINED_TOKENS} tokens");
                    return Err(bad_tokens(&format!("{found}; list their ids instead, which are {untrained:?}")));
                }
                TokenChoice::Untrained => ids.extend(untrained),
            }
        }
        Ok(without_repeats(ids))
    }

    /// Returns the special tokens of the chat template whose embeddings look untrained, as they do in a base model.
    fn untrained_markers(&self, settings: &Settings, encoder: Option<&Encoder>) -> Result<Vec<u32>> {
        let Some(encoder) = encoder.filter(|_| settings.data.row_kind() != RowKind::Document) else {
            return Ok(Vec::new());
        };
        let mut special_ids = encoder.minimal_chat_ids()?;
        special_ids.retain(|id| encoder.tokenizer().is_added_token(*id));
        special_ids.sort_unstable();
        special_ids.dedup();
        self.base.untrained_tokens(&special_ids)
    }

    /// Gives `lora` the tokens of `trainable_tokens`, and returns the notices about tokens that are left untrained.
    /// Every job that trains calls this before it makes its engine.
    pub fn choose_tokens(&self, lora: &mut Lora, settings: &Settings, source: TokenSource) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        let untrained = self.untrained_markers(settings, source.encoder)?;
        if let Some(choices) = settings.trained_modules.trainable_tokens.as_ref().filter(|_| settings.trains()) {
            let ids = self.token_ids(choices, source.tokenizer, &untrained)?;
            if self.adapter.is_none() {
                if choices.contains(&TokenChoice::Untrained) && untrained.is_empty() {
                    notices.push("trainable_tokens: no marker of the template looks untrained".to_owned());
                }
                let mut spec = lora.layout.spec.clone();
                spec.trained_modules.tokens = TrainableTokens::InEmbeddingAndHead(ids);
                lora.layout = LoraLayout::new(&self.base, &spec)?;
            } else if !lora.layout.trained_modules.has_rows_of_exactly(&ids) {
                notices.push("trainable_tokens ignored: an adapter that is trained further keeps its own".to_owned());
            }
        }
        let trained = &lora.layout.trained_modules;
        let is_left = |id: &u32| !trained.trains_token(*id);
        let left = untrained.into_iter().filter(is_left).filter_map(|id| source.tokenizer.id_to_token(id));
        notices.extend(self.untrained_markers_notice(settings, trained, &left.collect::<Vec<_>>()));
        if settings.trains() {
            notices.extend(self.origin.vocabulary.untrained_notice(|id| trained.trains_token(id)));
        }
        Ok(notices)
    }

    /// Warns of a base model under a chat template. LoRA on the layers cannot give the template's `markers` a meaning
    /// if their embeddings were never trained.
    fn untrained_markers_notice(
        &self,
        settings: &Settings,
        trained: &TrainedModules,
        markers: &[String],
    ) -> Option<String> {
        if markers.is_empty() {
            return None;
        }
        let training_remedy = if !settings.trains() {
            String::new()
        } else if self.adapter.is_some() {
            "set `create_new_adapter: true` and `trainable_tokens: untrained` to train them, or ".to_owned()
        } else if trained.copies_embedding_or_head() {
            let names = TrainedModules::embedding_and_head(&self.base.spec).join(" and ");
            format!("name both {names} in additional_target to train them, or ")
        } else if settings.trained_modules.trainable_tokens.is_some() {
            "add `untrained` to trainable_tokens to train them, or ".to_owned()
        } else {
            "set `trainable_tokens: untrained` to train them, or ".to_owned()
        };
        Some(format!(
            "the embeddings of {} look untrained, as in a base model, so it may never learn to stop; \
             {training_remedy}take its instruct model, or a template of plain text such as `template: default`",
            markers.join(", ")
        ))
    }

    /// Whether the config's `additional_target` selects other modules than a saved adapter with this `layout` has.
    pub(super) fn overrules_additional_target(&self, settings: &Settings, layout: &LoraLayout) -> bool {
        let Some(names) = &settings.trained_modules.additional_targets else { return false };
        let trained_modules = TrainedModulesSpec { modules_to_save: names.clone(), ..TrainedModulesSpec::default() };
        let asked = LoraSpec { trained_modules, targets: Targets::All, ..layout.spec.clone() };
        !LoraLayout::new(&self.base, &asked)
            .is_ok_and(|asked| asked.trained_modules.has_same_copies(&layout.trained_modules))
    }

    /// Says where what is trained besides LoRA is not what the config or the saved adapter names.
    pub(super) fn trained_module_notices(&self, settings: &Settings, layout: &LoraLayout) -> Vec<String> {
        let mut notices = Vec::new();
        if self.trains_resized_matrices(settings) {
            notices.push(format!(
                "resize_vocab trains all of {}, as in LLaMA-Factory; `trainable_tokens: new` would train only the \
                 rows of added tokens, in far less memory",
                TrainedModules::embedding_and_head(&self.base.spec).join(" and ")
            ));
        }
        if settings.trains() && layout.spec.trained_modules.keeps_tie {
            let notice = "the adapter's ensure_weight_tying ignored: its embedding and its head are trained apart";
            notices.push(notice.to_owned());
        }
        notices
    }
}
