//! New tokens.
