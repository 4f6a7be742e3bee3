//! The multimodal models of Gemma 3 and Gemma 4.

use serde_json::{Map, Value};

use super::names::NameLayout;
use super::wrapper::{TextModel, Tying, Wrapper};

pub(super) const WRAPPERS: &[Wrapper] = &[GEMMA3, GEMMA4, GEMMA4_UNIFIED];

const GEMMA3: Wrapper = Wrapper {
    model_type: "gemma3",
    text_models: &[TextModel { translate: as_gemma3_text, ..TextModel::of_family("gemma3_text") }],
    may_be_flat: false,
    tying: Tying::ByWrapper { default: true },
    towers: &["vision_tower", "multi_modal_projector"],
    older_layout: Some(NameLayout::NESTED),
};

const GEMMA4: Wrapper = Wrapper {
    model_type: "gemma4",
    text_models: &[TextModel::of_family("gemma4_text")],
    may_be_flat: false,
    tying: Tying::ByWrapper { default: true },
    towers: &["vision_tower", "embed_vision", "audio_tower", "embed_audio"],
    older_layout: None,
};

/// This model has no towers, and projects patches and audio straight into the text model. Its files have a part of
/// `embed_vision` under the name `vision_embedder`.
const GEMMA4_UNIFIED: Wrapper = Wrapper {
    model_type: "gemma4_unified",
    text_models: &[TextModel::of_family("gemma4_unified_text")],
    towers: &["vision_embedder", "embed_vision", "embed_audio"],
    ..GEMMA4
};

fn as_gemma3_text(text: &mut Map<String, Value>) {
    // In transformers, the wrapper computes the logits itself, and never caps them.
    text.remove("final_logit_softcapping");
    // The published configs leave the context to its default.
    text.entry("max_position_embeddings").or_insert(131_072.into());
}
