//! Reads models and adapters from their files, and defines a model as blocks of backend operations, each with its
//! forward and its backward side by side.
//!
//! `families` reads `config.json` into a [`ModelSpec`]. [`BaseModel`] adds the weight files, and [`Model`] holds those
//! weights on a device. A pass over a [`Batch`] applies the trained tensors in a [`ParamBindings`] on top of them.
//! Of a multimodal model, `wrappers` picks out the text model, and nothing else is loaded.
//! [`Generation`] samples through each layer's KV cache or recurrent state.
//!
//! The same code runs on every backend, so a dry run of it gives the memory plan. This crate knows nothing of datasets,
//! optimizers or budgets, and owns no trained tensor.

mod base;
mod batch;
mod blocks;
mod double_buffer;
mod error;
mod expert_weights;
mod families;
mod generation;
mod gguf;
#[cfg(test)]
mod hybrid_tests;
mod inspection;
mod json_settings;
mod layer;
mod loader;
mod lora_layout;
mod mixers;
mod model;
mod params;
mod peft;
mod replacements;
mod spec;
mod stored_quantization;
mod tensor_files;
mod trained_modules;
mod validation;
mod wrappers;

pub use base::{BaseModel, GrowthStep};
pub use batch::{Batch, HeadOutput, Inputs, Label, Noise, RowSeed};
pub use blocks::{VALUE_HEAD_WEIGHTS, ValueHead};
pub use error::device_error;
pub use families::rope_extension::{RopeExtension, RopeMethod};
pub use generation::{Generation, SamplingParams};
pub use gguf::{Gguf, GgufFormat, GgufValue};
pub use json_settings::JsonSettings;
pub use loader::Storage;
pub use lora_layout::{LoraLayout, LoraModule, TensorSpec};
pub use mixers::{CacheSize, DecodeRow, PrefillRow};
pub use model::{Model, TopTokens};
pub use params::{LinearId, LoraWeights, ParamBindings, Weight};
pub use peft::{
    ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, LoraSpec, MANIFEST, SavedAdapter, Targets, TrainableTokens,
    TrainedModulesSpec,
};
pub use replacements::Replacements;
pub use spec::ModelSpec;
pub use tensor_files::{
    NamedBuf, RawTensor, StoredType, Tensor, TensorFiles, TensorHeader, WEIGHT_FILES, WEIGHTS_KEY, shard_names,
    variant_of, write_header, write_stored_header, write_tensors,
};
pub use trained_modules::{TrainedModules, TrainedTensor};
pub use wrappers::{PROCESSOR_CHAT_TEMPLATE, PROCESSOR_FILES, TEXT_CONFIG, is_multimodal};
