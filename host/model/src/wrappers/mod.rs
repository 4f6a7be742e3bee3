//! Multimodal models, which wrap a text model together with towers for images or audio.
//!
//! Only the text model is loaded, and a family reads it like any other. A wrapper says where that model's settings and
//! tensors are, and which tensors belong to the towers. Adapters name their modules as the whole model does.

mod gemma;
mod mistral3;
mod names;
mod qwen3_5;
mod qwen_vl;
mod wrapper;

pub(crate) use self::names::{EMBEDDING, FINAL_NORM, LAYERS, NameLayout, TEXT_MODEL, inside};
pub use self::wrapper::TEXT_CONFIG;
pub(crate) use self::wrapper::{TextConfig, Wrapper};

const WRAPPERS: &[&[Wrapper]] = &[qwen_vl::WRAPPERS, qwen3_5::WRAPPERS, gemma::WRAPPERS, &[mistral3::WRAPPER]];

/// The file in which older models keep their processor's chat template.
pub const PROCESSOR_CHAT_TEMPLATE: &str = "chat_template.json";
/// The files from which transformers builds a multimodal model's processor, besides those of the tokenizer.
pub const PROCESSOR_FILES: [&str; 4] =
    ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", PROCESSOR_CHAT_TEMPLATE];

pub(crate) fn all() -> impl Iterator<Item = &'static Wrapper> {
    WRAPPERS.iter().copied().flatten()
}

pub(crate) fn find_wrapper(model_type: &str) -> Option<&'static Wrapper> {
    all().find(|wrapper| wrapper.model_type == model_type)
}

/// Whether this `model_type` of `config.json` is that of a supported multimodal model.
pub fn is_multimodal(model_type: &str) -> bool {
    find_wrapper(model_type).is_some()
}
