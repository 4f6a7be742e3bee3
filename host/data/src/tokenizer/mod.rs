//! A model's tokenizer: it turns text into ids and back, in memory that does not grow with the text.

mod class;
mod config;
mod files;
mod load;
mod new_tokens;
mod pre_tokenizer_name;
mod scan;
mod sentencepiece;
mod stripping;
mod vocabulary;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use fthost_types::{Error, Result};

pub use self::config::{DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE};
pub use self::files::{
    ADDED_TOKENS, CHAT_TEMPLATE_FILE, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, TOKENIZER_FILES, TOKENIZER_JSON,
    VOCABULARY_FILES,
};
pub use self::new_tokens::NewToken;
pub use self::scan::VocabularyScan;
pub use self::vocabulary::{TokenKind, Vocabulary};

/// Tokenizing takes some hundred times the memory of its text, so a long text goes in windows of
/// this many bytes. They overlap, and only tokens well away from a window's edges are kept.
const WINDOW: usize = 16 << 10;
/// A token is kept only if it is at least this many bytes from each edge at which a window cuts the text.
const MARGIN: usize = 1 << 10;

/// A function that takes the ids of a text, a slice at a time.
pub(crate) type IdSink<'a> = &'a mut dyn FnMut(&[u32]) -> Result<()>;

/// A function that takes one window's ids, their byte offsets in the window, and the window's offset in the text.
type WindowSink<'a> = &'a mut dyn FnMut(&[u32], &[(usize, usize)], usize) -> Result<()>;

#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    /// The added tokens, if a template has changed how one of those of `inner` is found in a text.
    changed_added_tokens: Option<tokenizers::AddedVocabulary>,
    /// Whether the job has added a token that the files do not declare.
    has_new_tokens: bool,
    /// Tokens that no text is split into, and that only a template can name.
    hidden_tokens: Vec<(String, u32)>,
    /// What the files declare about hidden tokens, by id. Saved files must go on declaring it.
    hidden_declarations: BTreeMap<u32, tokenizers::AddedToken>,
    /// The text of each special token that has a role, such as `eos_token`. A chat template gets these as variables.
    pub(crate) roles: BTreeMap<String, String>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub(crate) pad: Option<u32>,
    /// The special tokens that the files list without a role, which transformers calls `extra_special_tokens`.
    pub extra_special_ids: Vec<u32>,
    /// Whether transformers removes the spaces before punctuation when it decodes (`clean_up_tokenization_spaces`).
    pub cleans_up_spaces: bool,
    /// Whether documents begin with BOS.
    pub(crate) documents_begin_with_bos: bool,
    /// Whether transformers puts BOS before a plain text, where no template says otherwise.
    pub bos_before_text: bool,
    /// The Jinja source of each chat template, by its name.
    pub chat_templates: BTreeMap<String, String>,
    /// What the user should hear about the tokenizer's files.
    pub notices: Vec<String>,
}

/// Returns a sink that appends every id to `all`.
pub(crate) fn collect_into(all: &mut Vec<u32>) -> impl FnMut(&[u32]) -> Result<()> {
    |ids| {
        all.extend_from_slice(ids);
        Ok(())
    }
}

fn tokenize_error(cause: tokenizers::Error) -> Error {
    crate::bad_dataset(format!("cannot be tokenized: {cause}"))
}

impl Tokenizer {
    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        let hidden = self.hidden_tokens.iter().find_map(|(name, id)| (*name == token).then_some(*id));
        hidden.or_else(|| self.inner.token_to_id(token))
    }

    /// Returns a token's text as the vocabulary spells it, like transformers' `convert_ids_to_tokens`.
    pub fn id_to_token(&self, id: u32) -> Option<String> {
        self.hidden_token(id).map(str::to_owned).or_else(|| self.inner.id_to_token(id))
    }

    fn hidden_token(&self, id: u32) -> Option<&str> {
        self.hidden_tokens.iter().find_map(|(name, own)| (*own == id).then_some(name.as_str()))
    }

    /// Whether a token was added to the vocabulary, as special tokens are, and not learnt from text.
    pub fn is_added_token(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
            || self.hidden_token(id).is_some()
    }

    /// Whether a token is one that transformers' `skip_special_tokens` leaves out.
    pub fn is_special(&self, id: u32) -> bool {
        let added = self.added_vocabulary().get_added_tokens_decoder().get(&id);
        added.is_some_and(|token| token.special) || self.hidden_token(id).is_some()
    }

    pub(crate) fn strip_bos<'a>(&self, text: &'a str) -> &'a str {
        self.bos.and_then(|bos| text.strip_prefix(&self.id_to_token(bos)?)).unwrap_or(text)
    }

    /// Returns one more than the highest id. A model's embedding may be padded past that.
    pub fn id_count(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        let hidden = self.hidden_tokens.iter().map(|(_, id)| id);
        let mut count = self.inner.get_vocab_size(false);
        for id in added.chain(hidden) {
            count = count.max(*id as usize + 1);
        }
        count
    }

    /// Tokenizes a text without adding BOS or EOS to it.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        let mut all = Vec::new();
        self.encode(text, &mut collect_into(&mut all))?;
        Ok(all)
    }

    /// Returns the text of `ids`, with special tokens spelled out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        // The inner tokenizer does not know the hidden tokens by name, so it decodes only the ids between them.
        let mut text = String::new();
        let mut start = 0;
        for (position, id) in ids.iter().enumerate() {
            if let Some(name) = self.hidden_token(*id) {
                text += &self.inner.decode(&ids[start..position], false).map_err(tokenize_error)?;
                text += name;
                start = position + 1;
            }
        }
        if start < ids.len() {
            text += &self.inner.decode(&ids[start..], false).map_err(tokenize_error)?;
        }
        Ok(text)
    }

    /// Returns the text that `ids` add to that of `before`. Decoded alone, they would lose their leading space under
    /// SentencePiece.
    pub fn decode_after(&self, before: &[u32], ids: &[u32]) -> Result<String> {
        // The anchor is the fewest last tokens of `before` that decode to whole characters.
        for anchor in (1..=before.len().min(4)).map(|count| &before[before.len() - count..]) {
            let start = self.decode(anchor)?;
            if !start.contains(char::REPLACEMENT_CHARACTER)
                && let Some(added) = self.decode(&[anchor, ids].concat())?.strip_prefix(&start)
            {
                return Ok(added.to_owned());
            }
        }
        self.decode(ids)
    }

    /// Hands the ids of `text` to `sink`, without adding BOS or EOS.
    pub(crate) fn encode(&self, text: &str, sink: IdSink) -> Result<()> {
        if text.len() <= WINDOW {
            return sink(self.run_pipeline(text, false).map_err(tokenize_error)?.get_ids());
        }
        self.encode_in_windows(text, WINDOW, &mut |ids, _, _| sink(ids))
    }

    /// Hands the ids of `text` to `sink` one at a time, each with the range of bytes that it stands for.
    pub(crate) fn encode_with_offsets(
        &self,
        text: &str,
        sink: &mut dyn FnMut(u32, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.encode_in_windows(text, WINDOW, &mut |ids, offsets, start| {
            ids.iter().zip(offsets).try_for_each(|(id, (from, to))| sink(*id, start + from..start + to))
        })
    }

    /// Hands `first` to `sink`, and then the ids of `text`. Where `first` is an added token, the two are tokenized
    /// together, so that `text` does not get the space that SentencePiece puts at the start of a text.
    pub(crate) fn encode_after(&self, first: u32, text: &str, sink: IdSink) -> Result<()> {
        match self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&first) {
            Some(spelled) => self.encode(&[&spelled.content, text].concat(), sink),
            None => sink(&[first]).and_then(|()| self.encode(text, sink)),
        }
    }

    fn encode_in_windows(&self, text: &str, window: usize, sink: WindowSink) -> Result<()> {
        let mut start = 0;
        // The tokens that start before this byte have been handed to the sink.
        let mut done = 0;
        loop {
            let end = text.floor_char_boundary(window.saturating_add(start));
            let encoding = self.run_pipeline(&text[start..end], true).map_err(tokenize_error)?;
            let offsets = encoding.get_offsets();
            // The first token that starts at `at` or later, and where it starts.
            let token_from = |at: usize| {
                let index = offsets.partition_point(|(from, _)| start + from < at);
                (index, offsets.get(index).map_or(at, |(from, _)| start + from))
            };
            let (first, _) = token_from(done);
            if end == text.len() {
                return sink(&encoding.get_ids()[first..], &offsets[first..], start);
            }
            let (last, cut) = token_from(end - MARGIN);
            sink(&encoding.get_ids()[first.min(last)..last], &offsets[first.min(last)..last], start)?;
            start = text.floor_char_boundary(token_from(cut - MARGIN).1);
            done = cut;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use fthost_files::Files;
    use fthost_types::Grants;
    use rand_mt::Mt;

    use super::*;

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let words =
            ["the ", "coffee", " is hot.", "\n\n", "   ", "你好", "é", "😀", "12345", "</s>", "<|im_end|>", "eeeeeee"];
        for name in ["sentencepiece", "bytelevel", "spm-bpe", "spm-unigram"] {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/templates").join(name);
            let tokenizer = Tokenizer::load(&Files::new(Grants::Everything).folder(&path).unwrap(), "").unwrap();
            for seed in 0..8 {
                let mut random = Mt::new(seed);
                let text: String = (0..4000).map(|_| words[random.next_u32() as usize % words.len()]).collect();
                let [whole, windowed] = [usize::MAX, 3 * MARGIN + seed as usize].map(|window| {
                    let mut tokens = Vec::new();
                    tokenizer
                        .encode_in_windows(&text, window, &mut |ids, _, _| collect_into(&mut tokens)(ids))
                        .unwrap();
                    tokens
                });
                assert!(whole.len() > 4000 && whole == windowed, "{name}, seed {seed}");
            }
        }
    }
}
