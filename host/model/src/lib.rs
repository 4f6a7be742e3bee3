//! Reads checkpoints and adapters, and defines models as blocks of backend operations, each with
//! its forward and backward side by side.
//!
//! The same code runs on every backend, so a dry run of it is the plan. This crate knows nothing
//! of datasets, optimizers or budgets.

mod base;
mod batch;
mod blocks;
mod checkpoint;
mod decoder;
mod families;
mod generation;
mod gguf;
mod keys;
mod layer;
mod lora;
mod merging;
mod params;
mod peft;
mod peft_config;
mod targets;
mod turns;
mod weights;

pub use base::BaseModel;
pub use batch::{Batch, Inputs, Label, RowSeed};
pub use checkpoint::{
    Tensor, TensorFiles, WEIGHT_FILES, WEIGHTS_KEY, shard_names, variant_of, write_header, write_tensors,
};
pub use decoder::Model;
pub use families::ModelSpec;
use fthost_types::{Error, Reason};
pub use generation::{Generation, Prompt, SamplingParams};
pub use gguf::{Gguf, GgufValue};
pub use keys::JsonSettings;
pub use lora::{LoraLayout, LoraModule, LoraSpec, TensorSpec};
pub use params::{LinearId, LoraWeights, ParamBindings, Weight};
pub use peft::{ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, MANIFEST, SavedAdapter};
pub use targets::Targets;
pub use weights::Storage;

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
