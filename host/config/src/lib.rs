//! Turns a config with LLaMA-Factory's keys into typed settings.
//!
//! Every key is honoured, harmless, accepted with a notice, or refused by name.
//! This crate opens no file and knows nothing of models.

mod document;
mod fields;
mod keys;
mod settings;

pub use document::{Document, MAX_CONFIG};
pub use keys::{is_key, nearest};
pub use settings::*;
