//! Added tokens that strip the white space beside them, as Phi's do.
//!
//! When LLaMA-Factory makes a template's end of turn the tokenizer's EOS, it adds that token anew, and the token then
//! strips nothing. So Phi-3 is trained with the newline after `<|end|>`, which its published tokenizer would drop.

use fthost_types::Result;
use tokenizers::{AddedToken, AddedVocabulary, Encoding, Model, OffsetType, PreTokenizer};

use super::{Tokenizer, tokenize_error};

impl Tokenizer {
    pub(super) fn added_vocabulary(&self) -> &AddedVocabulary {
        self.changed_added_tokens.as_ref().unwrap_or(self.inner.get_added_vocabulary())
    }

    fn added_token(&self, id: u32) -> Option<&AddedToken> {
        self.added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    /// Returns what is left of `text` when the token `next` follows it.
    pub(crate) fn text_before<'a>(&self, text: &'a str, next: u32) -> &'a str {
        if self.added_token(next).is_some_and(|token| token.lstrip) { text.trim_end() } else { text }
    }

    /// Returns a tokenizer in which the token `id` strips no white space, unless it strips none in this one. The two
    /// share their vocabulary.
    pub(crate) fn without_stripping(&self, id: u32) -> Result<Option<Self>> {
        let Some(token) = self.added_token(id).filter(|token| token.lstrip || token.rstrip) else { return Ok(None) };
        let plain = AddedToken::from(token.content.clone(), true);
        let mut added = self.added_vocabulary().clone();
        added.add_tokens([plain], self.inner.get_model(), self.inner.get_normalizer()).map_err(tokenize_error)?;
        Ok(Some(Self { changed_added_tokens: Some(added), ..self.clone() }))
    }

    /// Runs the pipeline on a text. Without `with_offsets` it is faster, and the offsets that it gives mean nothing.
    pub(super) fn run_pipeline(&self, text: &str, with_offsets: bool) -> tokenizers::Result<Encoding> {
        let Some(added) = &self.changed_added_tokens else {
            return if with_offsets { self.inner.encode(text, false) } else { self.inner.encode_fast(text, false) };
        };
        let mut parts = added.extract_and_normalize(self.inner.get_normalizer(), text);
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| self.inner.get_model().tokenize(part.get()))?;
        parts.into_encoding(None, 0, OffsetType::Byte)
    }
}
