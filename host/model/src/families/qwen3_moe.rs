//! The family `qwen3_moe`.

use super::family::{Family, SILU};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |_| Err(fthost_types::Error::unsupported("qwen3_moe is not supported")),
};
