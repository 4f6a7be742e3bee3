//! Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3-VL MoE, which are Qwen2, Qwen3 and Qwen3 MoE on text.
//!
//! Their RoPE divides each head among three axes: time, height and width. A token of text has the same position on all
//! three, which makes ordinary RoPE whatever `mrope_section` and `mrope_interleaved` say.

use serde_json::{Map, Value, json};

use super::names::NameLayout;
use super::wrapper::{TextModel, Tying, Wrapper};

pub(super) const WRAPPERS: &[Wrapper] = &[QWEN2_VL, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE];

const QWEN2_VL: Wrapper = Wrapper {
    model_type: "qwen2_vl",
    text_models: &[TextModel { model_type: "qwen2_vl_text", family: "qwen2", translate: as_qwen2 }],
    may_be_flat: true,
    tying: Tying::ByEither,
    towers: &["visual"],
    older_layout: Some(NameLayout::FLAT),
};

const QWEN2_5_VL: Wrapper = Wrapper {
    model_type: "qwen2_5_vl",
    text_models: &[TextModel { model_type: "qwen2_5_vl_text", family: "qwen2", translate: as_qwen2 }],
    ..QWEN2_VL
};

const QWEN3_VL: Wrapper = Wrapper {
    model_type: "qwen3_vl",
    text_models: &[TextModel { model_type: "qwen3_vl_text", family: "qwen3", translate: as_qwen3 }],
    may_be_flat: false,
    tying: Tying::ByWrapper { default: false },
    towers: &["visual"],
    older_layout: None,
};

const QWEN3_VL_MOE: Wrapper = Wrapper {
    model_type: "qwen3_vl_moe",
    text_models: &[TextModel { model_type: "qwen3_vl_moe_text", family: "qwen3_moe", translate: as_qwen3_moe }],
    ..QWEN3_VL
};

fn as_qwen2(text: &mut Map<String, Value>) {
    // These are the defaults that differ from Qwen2's.
    for (key, default) in [
        ("num_key_value_heads", json!(8)),
        ("rms_norm_eps", json!(1e-5)),
        ("rope_theta", json!(1e6)),
        ("max_window_layers", json!(80)),
    ] {
        text.entry(key).or_insert(default);
    }
    // These models call RoPE without any scaling `mrope`.
    for key in ["rope_scaling", "rope_parameters"] {
        if let Some(Value::Object(rope)) = text.get_mut(key)
            && rope.get("rope_type").or(rope.get("type")).is_some_and(|kind| kind == "mrope")
        {
            rope.insert("rope_type".to_owned(), "default".into());
        }
    }
}

fn as_qwen3(text: &mut Map<String, Value>) {
    text.entry("rope_theta").or_insert(json!(5e5));
    // Unlike Qwen3, this model never has a sliding window.
    text.remove("use_sliding_window");
}

fn as_qwen3_moe(text: &mut Map<String, Value>) {
    as_qwen3(text);
    // These are the defaults that differ from Qwen3 MoE's.
    for (key, default) in [("num_key_value_heads", 16), ("moe_intermediate_size", 1408), ("num_experts_per_tok", 4)] {
        text.entry(key).or_insert(json!(default));
    }
    if !text.contains_key("num_local_experts") {
        text.entry("num_experts").or_insert(json!(60));
    }
    // This model always renormalizes the routing weights.
    text.insert("norm_topk_prob".to_owned(), true.into());
}
