//! Describes a tokenizer in the terms of llama.cpp, for export to GGUF.

use fthost_types::{Error, Result};
use serde::Deserialize;
use tokenizers::ModelWrapper;

use super::sentencepiece::SPACE;
use super::{Tokenizer, pre_tokenizer_name};

/// Gemma 4's markers of thoughts and of tool calls. llama.cpp parses a reply's text for them, and would leave them out
/// of that text if they were control tokens.
const VISIBLE_TOKENS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];

/// A token's type. The numbers are those that GGUF stores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenKind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

pub struct Vocabulary {
    /// llama.cpp's name for the pre-tokenizer of a byte-level model. A SentencePiece model has none.
    pub pre_tokenizer: Option<&'static str>,
    pub tokens: Vec<(String, TokenKind)>,
    pub merges: Vec<[String; 2]>,
    /// Whether the tokenizer puts a space in front of a text (`add_space_prefix`).
    pub add_prefix_space: bool,
    /// The first token that strips the white space beside it, if any does. GGUF cannot say so.
    pub stripping_token: Option<String>,
}

impl Tokenizer {
    /// Returns exactly `size` tokens, one for each row of the model's embedding. Unused ids get placeholder names.
    pub fn vocabulary(&self, size: usize) -> Result<Vocabulary> {
        #[derive(Deserialize)]
        struct Merges {
            merges: Vec<[String; 2]>,
        }
        let unknown = |what: &str| {
            let remedy = "llama.cpp would give other tokens than those trained, so export without export_gguf";
            Error::unsupported(format!("export_gguf: the tokenizer {what}; {remedy}"))
        };
        let ModelWrapper::BPE(bpe) = self.inner.get_model() else { return Err(unknown("is not BPE")) };
        let pre_tokenizer = pre_tokenizer_name::find(&self.inner, bpe).map_err(unknown)?;
        let merges = serde_json::to_vec(bpe).and_then(|json| serde_json::from_slice::<Merges>(&json));
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_marked_spaces = |text: &str| pre_tokenizer.is_none() && text.chars().all(|letter| letter == SPACE);
        let describe = |id| match (self.id_to_token(id), added.get(&id)) {
            (None, _) => (format!("[PAD{id}]"), TokenKind::Unused),
            (Some(text), _) if pre_tokenizer.is_none() && Some(&text) == bpe.unk_token.as_ref() => {
                (text, TokenKind::Unknown)
            }
            // Gemma 3 declares its runs of spaces as added tokens. llama.cpp writes the spaces only of a normal token.
            (Some(text), Some(token)) if !token.special && is_marked_spaces(&text) => (text, TokenKind::Normal),
            (Some(text), Some(token)) if !token.special || VISIBLE_TOKENS.contains(&text.as_str()) => {
                (text, TokenKind::UserDefined)
            }
            (Some(text), _) if self.is_added_token(id) => (text, TokenKind::Control),
            (Some(text), _) if pre_tokenizer.is_none() && text.len() == 6 && text.starts_with("<0x") => {
                (text, TokenKind::Byte)
            }
            (Some(text), _) => (text, TokenKind::Normal),
        };
        let first = self.ids("a")?.first().and_then(|id| self.id_to_token(*id));
        let stripping_ids = added.iter().filter(|(_, token)| token.lstrip || token.rstrip).map(|(id, _)| *id);
        Ok(Vocabulary {
            pre_tokenizer,
            tokens: (0..size as u32).map(describe).collect(),
            merges: merges.map_err(|cause| unknown(&cause.to_string()))?.merges,
            add_prefix_space: first.is_some_and(|text| text.starts_with(SPACE)),
            stripping_token: stripping_ids.min().and_then(|id| self.id_to_token(id)),
        })
    }
}
