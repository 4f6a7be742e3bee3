//! DoRA.
