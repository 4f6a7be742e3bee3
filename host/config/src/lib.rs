//! Turns a config with LLaMA-Factory's keys into typed settings.
//!
//! [`Document`] holds the raw keys and values, and [`Settings::parse`] validates them. No key is silently dropped if it
//! matters: each is supported, harmless, ignored with a notice, or refused by name.
//!
//! This crate opens no file and knows nothing of models.

mod document;
mod fields;
mod foreign;
mod key_check;
mod keys;
mod settings;
mod spelling;
mod template_names;
mod value;

pub use document::{Document, MAX_CONFIG};
pub use keys::is_key;
pub use settings::*;
pub use spelling::nearest;
pub use template_names::TEMPLATE_NAMES;
