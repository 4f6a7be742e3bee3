//! LoRA adapters as PEFT defines and stores them: their settings, the modules that they target, and their files.

mod config;
mod experts;
mod experts_delta;
mod multimodal;
mod saved;
mod spec;
mod targets;
mod trained_modules;

pub(crate) use experts::{EXPERTS, names_expert_projection};
pub use saved::{ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, MANIFEST, SavedAdapter};
pub(crate) use saved::{lora_a_name, lora_b_name, magnitude_name};
pub use spec::LoraSpec;
pub(crate) use targets::ALL;
pub use targets::Targets;
pub use trained_modules::{TrainableTokens, TrainedModulesSpec};
pub(crate) use trained_modules::{copy_name, selects, token_rows_name};
