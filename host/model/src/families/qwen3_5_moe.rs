//! The family `qwen3_5_moe_text`.

use super::family::{Family, SILU};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |_| Err(fthost_types::Error::unsupported("qwen3_5_moe_text is not supported")),
};
