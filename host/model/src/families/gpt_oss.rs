//! The family `gpt_oss`.

use super::family::{Family, SILU};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_oss",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |_| Err(fthost_types::Error::unsupported("gpt_oss is not supported")),
};
