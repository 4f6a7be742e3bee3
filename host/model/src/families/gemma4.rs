//! The family `gemma4_text`.

use super::family::Family;

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4_text",
    aliases: &[],
    hidden_acts: &["gelu_pytorch_tanh"],
    context_key: Some("max_position_embeddings"),
    read: |_| Err(fthost_types::Error::unsupported("gemma4_text is not supported")),
};
