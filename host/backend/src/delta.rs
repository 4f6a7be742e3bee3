//! The operations of the gated delta rule.

/// The part of [`Backend`](crate::Backend) for the gated delta rule.
pub trait DeltaOps {}
