//! Finds the ids that new tokens will get, without loading the tokenizer.
//!
//! The size of the embedding depends on those ids, so the plan needs them. But a tokenizer takes hundreds of MiB, and
//! no memory has been granted yet. So the vocabulary is read as a stream, and only the entries that matter are kept.

mod json;
mod sentencepiece;

use std::collections::{BTreeMap, HashMap, HashSet};

use fthost_files::{Folder, InputFile};
use fthost_types::Result;
use tokenizers::AddedToken;

use super::NewToken;
use super::class::TokenizerClass;
use super::config::TokenizerConfig;
use super::files::{SENTENCEPIECE, TOKENIZER_JSON, VOCAB};
use super::load::{CHATGLM_SPECIAL_TOKENS, damaged};

/// A function that takes the text and the id of each entry of a vocabulary.
type EntrySink<'a> = &'a mut dyn FnMut(&str, u32);

/// A tokenizer's size, its added tokens, and the ids of a few chosen texts.
#[derive(Default)]
pub struct VocabularyScan {
    /// The number of entries in the vocabulary proper, which is learnt from text.
    learnt_count: u32,
    /// The id of each added token, and of each chosen text that the vocabulary has.
    ids: HashMap<String, u32>,
    added: BTreeMap<u32, AddedToken>,
}

/// The texts whose entries a scan keeps: the chosen ones, and all that the tokenizer's config may add.
fn kept_texts(chosen: &[&str], config: &TokenizerConfig, class: TokenizerClass) -> HashSet<String> {
    let declared = config.added_tokens.values().cloned().chain(config.special_tokens());
    let mut texts: HashSet<_> = declared.map(|token| token.content).collect();
    texts.extend(class.default_roles().iter().map(|(_, text)| (*text).to_owned()));
    texts.extend(chosen.iter().map(|text| (*text).to_owned()));
    texts
}

impl VocabularyScan {
    /// Scans the tokenizer that [`super::Tokenizer::load`] would load, if the folder has one. Afterwards, only the
    /// `chosen` texts may be looked up or added.
    pub fn read(folder: &Folder, model_type: &str, chosen: &[&str]) -> Result<Option<Self>> {
        let mut config = TokenizerConfig::read(folder)?;
        let class = TokenizerClass::of(&config, model_type);
        let kept = kept_texts(chosen, &config, class);
        let mut scan = Self::default();
        if let Some(input) = folder.open_if_present(TOKENIZER_JSON)? {
            scan.read_tokenizer_json(&input, kept, &mut config, class).map_err(|cause| damaged(&input.name, cause))?;
        } else if let Some(input) = folder.open_if_present(SENTENCEPIECE)? {
            scan.read_sentencepiece(&input, &kept, &config, class).map_err(|cause| damaged(&input.name, cause))?;
        } else if let Some(input) = folder.open_if_present(VOCAB)? {
            let sink = &mut |text: &str, id| scan.count_entry(text, id, &kept);
            json::read_vocabulary(&input, &[], sink).map_err(|cause| damaged(&input.name, cause))?;
            config.set_default_roles(class.default_roles());
        } else {
            return Ok(None);
        }
        let already_added = scan.added.values().map(|token| token.content.clone()).collect();
        for token in config.declared_tokens(already_added) {
            scan.insert(token);
        }
        Ok(Some(scan))
    }

    /// Stands in for an absent tokenizer, as one of `id_count` tokens that has none of the new ones.
    pub fn assumed(id_count: usize) -> Self {
        Self { learnt_count: id_count as u32, ..Self::default() }
    }

    fn count_entry(&mut self, text: &str, id: u32, kept: &HashSet<String>) {
        self.learnt_count += 1;
        if kept.contains(text) {
            self.ids.insert(text.to_owned(), id);
        }
    }

    fn read_tokenizer_json(
        &mut self,
        input: &InputFile,
        mut kept: HashSet<String>,
        config: &mut TokenizerConfig,
        class: TokenizerClass,
    ) -> serde_json::Result<()> {
        let json::Outline { added_tokens, model } = json::read_outline(input)?;
        kept.extend(added_tokens.iter().map(|token| token.content.clone()));
        json::read_vocabulary(input, &["model", "vocab"], &mut |text, id| self.count_entry(text, id, &kept))?;
        for token in added_tokens {
            self.insert(token);
        }
        if !config.has_added_tokens_decoder {
            config.added_tokens.extend(self.added.clone());
        }
        if model.is_bpe() && class.supports_bpe(model.has_byte_fallback()) {
            // Such a class takes only the vocabulary proper from the file.
            config.set_default_roles(class.default_roles());
            self.added.clear();
            self.ids.retain(|_, id| *id < self.learnt_count);
        }
        Ok(())
    }

    fn read_sentencepiece(
        &mut self,
        input: &InputFile,
        kept: &HashSet<String>,
        config: &TokenizerConfig,
        class: TokenizerClass,
    ) -> std::io::Result<()> {
        sentencepiece::read_pieces(input, &mut |text, id| self.count_entry(text, id, kept))?;
        if class == TokenizerClass::ChatGlm {
            for text in CHATGLM_SPECIAL_TOKENS {
                self.count_entry(text, self.learnt_count, kept);
            }
        } else if class.metaspace(config).is_none() && config.has_added_tokens_decoder {
            // A declared token takes the place of the piece that has its id.
            for (id, token) in config.added_tokens.range(..self.learnt_count) {
                if !self.ids.contains_key(&token.content) {
                    self.ids.retain(|_, own| own != id);
                    self.ids.insert(token.content.clone(), *id);
                }
            }
        }
        Ok(())
    }

    /// Adds a token as the `tokenizers` crate does, and returns its id. An empty text is no token.
    fn insert(&mut self, token: AddedToken) -> u32 {
        let id = self.id(&token.content).unwrap_or(self.id_count() as u32);
        if !token.content.is_empty() {
            self.ids.insert(token.content.clone(), id);
            self.added.insert(id, token);
        }
        id
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text).copied()
    }

    /// Returns one more than the highest id.
    pub fn id_count(&self) -> usize {
        let past_added = self.added.last_key_value().map_or(0, |(id, _)| *id as usize + 1);
        past_added.max(self.learnt_count as usize)
    }

    /// Whether adding this token would change nothing. transformers counts any other as added, even one that has an id.
    pub fn has_added(&self, text: &str, special: bool) -> bool {
        self.id(text).and_then(|id| self.added.get(&id)) == Some(&AddedToken::from(text, special))
    }

    pub fn add(&mut self, text: &str, special: bool) -> NewToken {
        let id = self.insert(AddedToken::from(text, special));
        NewToken { text: text.to_owned(), special, id }
    }
}
