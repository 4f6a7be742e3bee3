//! The keys that add tokens to the tokenizer, and rows for them to the model.

use fthost_types::Result;

use crate::fields::Fields;

#[derive(Clone, Debug, PartialEq)]
pub struct VocabularySettings {
    pub tokens: Vec<String>,
    pub special_tokens: Vec<String>,
    pub resizes: bool,
}

impl VocabularySettings {
    pub(super) fn read(fields: &mut Fields, _notices: &mut Vec<String>) -> Result<Self> {
        fields.text("init_special_tokens")?;
        fields.text("new_special_tokens_config")?;
        Ok(Self {
            tokens: fields.names("add_tokens")?.unwrap_or_default(),
            special_tokens: fields.names("add_special_tokens")?.unwrap_or_default(),
            resizes: fields.flag("resize_vocab")?,
        })
    }
}
