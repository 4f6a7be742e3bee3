//! Decides where a generated reply ends, and turns ids into text, both as LLaMA-Factory does.
//!
//! The exception is a special token that fthost has added. The model was taught to write it, so it counts as text.

use std::collections::HashSet;

use fthost_data::{Encoder, NewToken, Tokenizer};
use fthost_types::Result;

/// What transformers replaces, in this order, if a tokenizer has `clean_up_tokenization_spaces`.
const SPACE_CLEAN_UPS: [(&str, &str); 10] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

pub struct ReplyDecoder {
    tokenizer: Tokenizer,
    stop_ids: Vec<u32>,
    /// The tokens that the template or the tokenizer ends a reply with.
    end_ids: Vec<u32>,
    /// The tokens that the job or its adapters added, apart from any of `end_ids`.
    new_ids: HashSet<u32>,
}

impl ReplyDecoder {
    pub fn new(encoder: &Encoder, new_tokens: &[NewToken]) -> Self {
        let tokenizer = encoder.tokenizer().clone();
        let end_ids = encoder.stop_ids();
        let new_ids: HashSet<_> = new_tokens.iter().map(|token| token.id).filter(|id| !end_ids.contains(id)).collect();
        let mut stop_ids = end_ids.clone();
        // A named template with an end token of its own makes that the EOS, and the earlier EOS then ends nothing.
        if encoder.settings().template.is_some() && encoder.eos_override().is_some() {
            stop_ids.retain(|id| Some(*id) != tokenizer.eos);
        }
        stop_ids.extend(tokenizer.extra_special_ids.iter().filter(|id| !new_ids.contains(id)));
        Self { tokenizer, stop_ids, end_ids, new_ids }
    }

    /// The number of ids that may be generated. A model's embeddings may be padded past it.
    pub fn id_count(&self) -> usize {
        self.tokenizer.id_count()
    }

    /// Whether a reply ends with this token: EOS, a stop token of the template, or an additional special token.
    pub fn is_stop(&self, id: u32) -> bool {
        self.stop_ids.contains(&id)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let mut text = self.tokenizer.decode(ids)?;
        if self.tokenizer.cleans_up_spaces {
            for (spaced, joined) in SPACE_CLEAN_UPS {
                text = text.replace(spaced, joined);
            }
        }
        Ok(text)
    }

    /// A template's stop tokens count as special, even if the tokenizer's files do not say so.
    pub fn decode_without_special_tokens(&self, ids: &[u32]) -> Result<String> {
        self.decode(&ids.iter().copied().filter(|id| self.is_text(*id)).collect::<Vec<_>>())
    }

    /// Whether `ids` have a special token that is left out of their text, and that does not just end the reply.
    pub fn hides_content(&self, ids: &[u32]) -> bool {
        ids.iter().any(|id| !self.is_text(*id) && !self.end_ids.contains(id))
    }

    fn is_text(&self, id: u32) -> bool {
        self.new_ids.contains(&id) || !(self.tokenizer.is_special(id) || self.is_stop(id))
    }
}
