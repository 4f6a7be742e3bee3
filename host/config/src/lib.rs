//! Turns a config with LLaMA-Factory's keys into typed settings.
//!
//! Every key is honoured, harmless, accepted with a notice, or refused by name.
//! This crate opens no file and knows nothing of models.

mod document;
mod fields;
mod foreign;
mod keys;
mod settings;
mod spelling;
mod template_names;

pub use document::{Document, MAX_CONFIG};
pub use keys::is_key;
pub use settings::*;
pub use spelling::nearest;
pub use template_names::TEMPLATE_NAMES;
