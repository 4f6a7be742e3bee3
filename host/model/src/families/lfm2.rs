//! The family `lfm2`.

use super::family::{Family, SILU};

pub(super) const FAMILY: Family = Family {
    model_type: "lfm2",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |_| Err(fthost_types::Error::unsupported("lfm2 is not supported")),
};
