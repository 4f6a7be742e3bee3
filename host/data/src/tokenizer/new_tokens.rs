//! Tokens that a job adds to a tokenizer, and how the saved files declare them.

use std::collections::BTreeMap;

use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::Tokenizer;

/// A token that is added as by transformers' `add_tokens`. Adapters record these fields under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewToken {
    pub text: String,
    /// A special token is found in a text before the text is normalized, and a server may leave it out of a reply.
    pub special: bool,
    /// A text that the vocabulary has already keeps its id. Any other takes the next free one.
    pub id: u32,
}

impl NewToken {
    pub(super) fn to_added(&self) -> AddedToken {
        AddedToken::from(self.text.clone(), self.special)
    }
}

impl Tokenizer {
    /// Refuses a tokenizer in which one of `new_tokens` has not become the token that the plan has counted on.
    pub(super) fn check_new_tokens(&self, new_tokens: &[NewToken]) -> Result<()> {
        for NewToken { text, id, .. } in new_tokens {
            if self.hidden_token(*id).is_some() {
                return Err(Error::unsupported(format!(
                    "{text:?} is a control token of this tokenizer, which only a template can write; remove it from \
                     add_tokens and add_special_tokens"
                )));
            }
            if self.id(text) != Some(*id) {
                let found = format!("the new token {text:?} has not got the id {id}, which the plan gave it");
                return Err(Error::invalid(Reason::BadModel, format!("{found}; have the tokenizer's files changed?")));
            }
        }
        Ok(())
    }

    /// Returns every added token that the saved files must declare, by its id.
    fn declarations(&self) -> BTreeMap<u32, &AddedToken> {
        let added = self.added_vocabulary().get_added_tokens_decoder();
        added.iter().chain(&self.hidden_declarations).map(|(id, token)| (*id, token)).collect()
    }

    /// Returns the keys to set in a saved `tokenizer_config.json`, if the added tokens differ from what the files say.
    pub fn changed_config_keys(&self) -> Vec<(&str, Value)> {
        if self.changed_added_tokens.is_none() && !self.has_new_tokens {
            return Vec::new();
        }
        let tokens = self.declarations().into_iter();
        let decoder: Map<_, _> = tokens.map(|(id, token)| (id.to_string(), json!(token))).collect();
        let mut decoder = Value::from(decoder);
        decoder.sort_all_objects();
        let mut keys = vec![("added_tokens_decoder", decoder)];
        // With that key, transformers no longer reads the special tokens from `special_tokens_map.json`.
        keys.extend(self.roles.iter().map(|(role, text)| (role.as_str(), json!(text))));
        if self.has_new_tokens && !self.extra_special_ids.is_empty() {
            let texts = self.extra_special_ids.iter().filter_map(|id| self.id_to_token(*id));
            keys.push(("additional_special_tokens", texts.collect()));
        }
        keys
    }

    /// Returns the added tokens as `tokenizer.json` lists them, if the job has added any to those of the files.
    pub fn extended_added_tokens(&self) -> Option<Vec<Value>> {
        let entry = |(id, token): (u32, &AddedToken)| {
            let mut entry = json!(token);
            entry["id"] = id.into();
            entry
        };
        self.has_new_tokens.then(|| self.declarations().into_iter().map(entry).collect())
    }
}
