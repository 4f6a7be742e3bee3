//! The keys that add tokens to the tokenizer, and rows for them to the model.

use fthost_types::{Error, Result};

use crate::fields::Fields;

#[derive(Clone, Debug, PartialEq)]
pub struct VocabularySettings {
    /// The ordinary tokens to add (`add_tokens`). They get their ids before the special ones.
    pub tokens: Vec<String>,
    /// The special tokens to add (`add_special_tokens`).
    pub special_tokens: Vec<String>,
    /// Whether the config itself sets `resize_vocab`. Adding a token switches that on too.
    pub resizes: bool,
}

impl VocabularySettings {
    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        if fields.text("new_special_tokens_config")?.is_some() {
            return Err(Error::unsupported(
                "new_special_tokens_config is not supported; list its tokens in add_special_tokens instead, and they \
                 start from the mean of the other tokens' rows"
                    .to_owned(),
            ));
        }
        let needs_descriptions = [("noise_init", false), ("desc_init", true), ("desc_init_w_noise", true)];
        if fields.choice("init_special_tokens", &needs_descriptions)? == Some(true) {
            let notice = "init_special_tokens ignored: without descriptions of the tokens, noise_init is used, as in \
                          LLaMA-Factory";
            notices.push(notice.to_owned());
        }
        Ok(Self {
            tokens: fields.names("add_tokens")?.unwrap_or_default(),
            special_tokens: fields.names("add_special_tokens")?.unwrap_or_default(),
            resizes: fields.flag("resize_vocab")?,
        })
    }

    /// Yields the text of each token to add, and whether it is special, in the order in which they get their ids.
    pub fn all_tokens(&self) -> impl Iterator<Item = (&str, bool)> {
        let ordinary = self.tokens.iter().map(|text| (text.as_str(), false));
        ordinary.chain(self.special_tokens.iter().map(|text| (text.as_str(), true)))
    }
}
