//! The multimodal models of Qwen3.5: a vision tower around the text model.

use super::wrapper::{TextModel, Tying, Wrapper};

pub(super) const WRAPPERS: &[Wrapper] = &[DENSE, MOE];

const DENSE: Wrapper = Wrapper {
    model_type: "qwen3_5",
    text_models: &[TextModel::of_family("qwen3_5_text")],
    may_be_flat: false,
    tying: Tying::ByWrapper { default: false },
    towers: &["visual"],
    older_layout: None,
};

const MOE: Wrapper =
    Wrapper { model_type: "qwen3_5_moe", text_models: &[TextModel::of_family("qwen3_5_moe_text")], ..DENSE };
