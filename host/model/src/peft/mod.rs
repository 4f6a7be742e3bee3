//! LoRA adapters as PEFT defines and stores them: their settings, the modules that they target, and their files.

mod config;
mod multimodal;
mod saved;
mod spec;
mod targets;

pub use saved::{ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, MANIFEST, SavedAdapter};
pub(crate) use saved::{lora_a_name, lora_b_name};
pub use spec::LoraSpec;
pub use targets::Targets;
pub(crate) use targets::is_named;
