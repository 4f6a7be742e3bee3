//! The keys for what is trained beside LoRA: whole modules, and the rows of single tokens.

use fthost_types::Result;
use serde_json::Value;

use crate::fields::Fields;
use crate::value::as_text;

#[derive(Clone, Debug, PartialEq)]
pub struct TrainedModuleSettings {
    /// The ends of the names of the modules that are trained whole.
    pub additional_targets: Option<Vec<String>>,
    pub trainable_tokens: Option<Vec<TokenChoice>>,
}

/// One entry of `trainable_tokens`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenChoice {
    /// The tokens that are added to the tokenizer.
    New,
    /// The template's special tokens whose embeddings look untrained.
    Untrained,
    Id(u32),
    /// The text of one token.
    Text(String),
}

impl TokenChoice {
    /// Returns `None` for an empty entry, and for a number that no token could have as its id.
    fn parse(entry: &str) -> Option<Self> {
        let digits = entry.strip_prefix('-').unwrap_or(entry);
        match entry {
            "" => None,
            "new" => Some(Self::New),
            "untrained" => Some(Self::Untrained),
            _ if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                entry.parse().ok().map(Self::Id)
            }
            _ => Some(Self::Text(entry.to_owned())),
        }
    }
}

/// Reads a list, or entries separated by commas. An entry of a list is taken as it is, so it may hold commas or spaces.
fn as_token_choices(value: &Value) -> Option<Vec<TokenChoice>> {
    let choices: Vec<_> = match value {
        Value::Array(entries) => {
            entries.iter().map(|entry| TokenChoice::parse(&as_text(entry)?)).collect::<Option<_>>()?
        }
        _ => as_text(value)?.split(',').map(|entry| TokenChoice::parse(entry.trim())).collect::<Option<_>>()?,
    };
    (!choices.is_empty()).then_some(choices)
}

impl TrainedModuleSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let expected = "`new`, `untrained`, or tokens or their ids, as a list or separated by commas";
        Ok(Self {
            additional_targets: fields.names("additional_target")?,
            trainable_tokens: fields.take("trainable_tokens", expected, as_token_choices)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::TokenChoice::{Id, New, Text, Untrained};
    use super::*;

    #[test]
    fn trainable_tokens_are_keywords_ids_or_text() {
        let marker = Text("<|im_end|>".to_owned());
        assert_eq!(as_token_choices(&json!("new, untrained,7,<|im_end|>")), Some(vec![New, Untrained, Id(7), marker]));
        assert_eq!(as_token_choices(&json!([3, " a,"])), Some(vec![Id(3), Text(" a,".to_owned())]));
        assert_eq!(as_token_choices(&json!(3)), Some(vec![Id(3)]));
        for bad in [json!([]), json!(""), json!([-1]), json!([1_u64 << 32]), json!(true), json!({"lm_head": [1]})] {
            assert_eq!(as_token_choices(&bad), None, "{bad}");
        }
    }
}
