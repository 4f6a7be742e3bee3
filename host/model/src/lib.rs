//! Reads checkpoints and adapters, and defines models as blocks of backend operations, each with
//! its forward and backward side by side.
//!
//! The same code runs on every backend, so a dry run of it is the plan. This crate knows nothing
//! of datasets, optimizers or budgets.

mod base;
mod batch;
mod blocks;
mod double_buffer;
mod families;
mod generation;
mod gguf;
mod json_settings;
mod layer;
mod loader;
mod lora;
mod merging;
mod model;
mod params;
mod peft;
mod peft_config;
mod targets;
mod tensor_files;

pub use base::BaseModel;
pub use batch::{Batch, Inputs, Label, RowSeed};
pub use families::ModelSpec;
use fthost_types::{Error, Reason};
pub use generation::{Generation, Prompt, SamplingParams};
pub use gguf::{Gguf, GgufValue};
pub use json_settings::JsonSettings;
pub use loader::Storage;
pub use lora::{LoraLayout, LoraModule, LoraSpec, TensorSpec};
pub use model::Model;
pub use params::{LinearId, LoraWeights, ParamBindings, Weight};
pub use peft::{ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, MANIFEST, SavedAdapter};
pub use targets::Targets;
pub use tensor_files::{
    Tensor, TensorFiles, WEIGHT_FILES, WEIGHTS_KEY, shard_names, variant_of, write_header, write_tensors,
};

/// A backend's failure as the user sees it.
pub fn device_error(cause: fthost_backend::Error) -> Error {
    use fthost_backend::Error::{Commit, Pin, Spill};
    let reason = match &cause {
        Commit { .. } | Pin(_) => Reason::OutOfMemory,
        Spill(inner) if Error::io("", inner).reason == Reason::DiskFull => Reason::DiskFull,
        _ => Reason::Device,
    };
    Error::failed(reason, cause.to_string())
}

fn bad_model(message: String) -> Error {
    Error::invalid(Reason::BadModel, message)
}
