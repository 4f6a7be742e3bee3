//! Mistral 3: Pixtral's vision tower around Mistral, as in Mistral Small 3.1, or around Ministral 3.

use super::names::NameLayout;
use super::wrapper::{TextModel, Tying, Wrapper};

pub(super) const WRAPPER: Wrapper = Wrapper {
    model_type: "mistral3",
    text_models: &[MISTRAL, TextModel::of_family("ministral"), TextModel::of_family("ministral3")],
    may_be_flat: false,
    tying: Tying::ByWrapper { default: true },
    towers: &["vision_tower", "multi_modal_projector"],
    older_layout: Some(NameLayout::NESTED),
};

const MISTRAL: TextModel = TextModel {
    // transformers takes a Mistral that has `layer_types` for a Ministral, but not inside a wrapper.
    translate: |text| {
        text.remove("layer_types");
    },
    ..TextModel::of_family("mistral")
};
