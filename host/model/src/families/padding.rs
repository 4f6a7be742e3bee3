//! The padding token, whose embedding gets no gradient from its lookups, as with PyTorch's `padding_idx`.

use serde_json::Value;

use crate::json_settings::JsonSettings;

/// The families whose embeddings have no `padding_idx`, whatever their config says.
const WITHOUT_PADDING: [&str; 2] = ["chatglm", "mamba2"];

/// The `pad_token_id` that transformers gives a config that lacks the key. Other families then have none.
const DEFAULT_IDS: [(&str, i64); 6] =
    [("gemma3_text", 0), ("gemma4_text", 0), ("lfm2", 0), ("ministral3", 11), ("phi3", 32_000), ("smollm3", 128_004)];

/// Reads the padding token's id. As in PyTorch, a negative one counts from the end of the vocabulary.
pub(super) fn read_padding_id(config: &JsonSettings, model_type: &str, vocab_size: usize) -> Option<u32> {
    if WITHOUT_PADDING.contains(&model_type) {
        return None;
    }
    let default_id = DEFAULT_IDS.iter().find(|(family, _)| *family == model_type).map(|(_, id)| *id);
    let id = config.values.get("pad_token_id").map_or(default_id, Value::as_i64)?;
    u32::try_from(if id < 0 { id + vocab_size as i64 } else { id }).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_padding_id_is_read_as_transformers_reads_it() {
        let read = |model_type, config: Value| {
            read_padding_id(&JsonSettings::new(serde_json::from_value(config).unwrap()), model_type, 100)
        };
        assert_eq!(read("llama", json!({})), None);
        assert_eq!(read("llama", json!({"pad_token_id": 7})), Some(7));
        assert_eq!(read("llama", json!({"pad_token_id": -1})), Some(99));
        assert_eq!(read("gemma3_text", json!({})), Some(0));
        assert_eq!(read("gemma3_text", json!({"pad_token_id": null})), None);
        assert_eq!(read("mamba2", json!({"pad_token_id": 0})), None);
    }
}
