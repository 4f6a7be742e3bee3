//! The operations of mixtures of experts.

/// The part of [`Backend`](crate::Backend) for mixtures of experts.
pub trait ExpertOps {}
