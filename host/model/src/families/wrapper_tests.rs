//! Tests of how the text model is read out of a multimodal model's `config.json`.

use fthost_backend::DType;
use fthost_types::Result;
use serde_json::{Value, json};

use crate::mixers::MixerSpec;
use crate::{JsonSettings, ModelSpec};

fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

fn sizes(changes: Value) -> Value {
    let sizes = json!({
        "vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 16, "num_hidden_layers": 2,
        "head_dim": 4,
    });
    merged(sizes, changes)
}

fn read(config: Value) -> Result<ModelSpec> {
    ModelSpec::from_config(&JsonSettings::new(serde_json::from_value(config).unwrap()))
}

/// Reads a wrapper that has the keys `top`, and whose `text_config` has the keys `text`.
fn wrapped(model_type: &str, top: Value, text: Value) -> Result<ModelSpec> {
    read(merged(json!({ "model_type": model_type, "text_config": sizes(text) }), top))
}

fn windows(spec: ModelSpec) -> Vec<Option<usize>> {
    let window = |mixer| if let MixerSpec::Attention(attention) = mixer { attention.window } else { panic!() };
    spec.layers.into_iter().map(|layer| window(layer.mixer)).collect()
}

#[test]
fn absent_keys_have_the_wrappers_defaults_and_not_the_familys() {
    for (model_type, theta, eps, key_value_heads) in
        [("qwen2_vl", 1e6_f32, 1e-5, 8), ("qwen2_5_vl", 1e6, 1e-5, 8), ("qwen3_vl", 5e5, 1e-6, 16)]
    {
        let layer = wrapped(model_type, json!({}), json!({})).unwrap().layers.remove(0);
        let MixerSpec::Attention(attention) = layer.mixer else { panic!("{model_type}") };
        assert_eq!((layer.mixer_norm.eps, attention.key_value_heads), (eps, key_value_heads), "{model_type}");
        assert!((layer.rope.unwrap().frequencies()[1] * theta.sqrt() - 1.0).abs() < 1e-5, "{model_type}");
    }
}

#[test]
fn a_flat_config_is_read_only_where_there_is_no_text_config() {
    let flat = sizes(json!({ "model_type": "qwen2_vl", "rope_scaling": { "type": "mrope" } }));
    assert_eq!(read(flat.clone()).unwrap().layers(), 2);
    let both = merged(flat, json!({ "text_config": sizes(json!({ "num_hidden_layers": 5 })) }));
    assert_eq!(read(both).unwrap().layers(), 5);
    let message = read(sizes(json!({ "model_type": "qwen3_vl" }))).unwrap_err().message;
    assert_eq!(message, "text_config is missing");
}

#[test]
fn windows_follow_the_wrappers_rules() {
    let qwen = json!({ "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1 });
    let mistral = json!({ "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"] });
    for (model_type, text, expected) in [
        ("qwen2_5_vl", qwen.clone(), [None, Some(5)]),
        ("qwen3_vl", qwen, [None, None]),
        ("mistral3", mistral.clone(), [Some(5), Some(5)]),
        ("mistral3", merged(mistral, json!({ "model_type": "ministral" })), [None, Some(5)]),
    ] {
        assert_eq!(windows(wrapped(model_type, json!({}), text.clone()).unwrap()), expected, "{model_type} {text}");
    }
}

#[test]
fn the_head_is_tied_as_transformers_ties_it() {
    let tie = |is_tied: Option<bool>| json!({ "tie_word_embeddings": is_tied });
    // The last two values say whether a plan without weights has a tied head, and whether a missing head is tied.
    for (model_type, top, text, expected) in [
        ("qwen3_vl", Some(true), Some(false), (true, false)),
        ("qwen3_vl", Some(false), Some(true), (false, false)),
        ("qwen3_vl", None, Some(true), (false, false)),
        ("qwen2_5_vl", None, Some(true), (true, false)),
        ("qwen2_5_vl", Some(true), Some(false), (true, false)),
        ("qwen2_5_vl", None, None, (false, false)),
        ("mistral3", Some(false), Some(true), (false, false)),
        ("mistral3", Some(true), Some(false), (true, false)),
        ("mistral3", None, Some(true), (true, true)),
        ("mistral3", None, None, (false, true)),
    ] {
        let spec = wrapped(model_type, tie(top), tie(text)).unwrap();
        assert_eq!((spec.head.is_tied, spec.ties_missing_head), expected, "{model_type} {top:?} {text:?}");
    }
}

#[test]
fn the_wrappers_dtype_comes_before_that_of_its_text() {
    let dtype = |top| wrapped("qwen3_vl", top, json!({ "dtype": "bfloat16" })).unwrap().dtype;
    assert_eq!(dtype(json!({ "torch_dtype": "float16" })), DType::F16);
    assert_eq!(dtype(json!({})), DType::Bf16);
}

#[test]
fn checkpoints_compare_the_text_models_keys_and_none_of_the_towers() {
    let keys = |top, text| wrapped("qwen3_vl", top, text).unwrap().config_keys;
    let usual = keys(json!({}), json!({}));
    assert_eq!(usual, keys(json!({ "vision_config": { "depth": 3 } }), json!({})));
    assert_ne!(usual, keys(json!({}), json!({ "rms_norm_eps": 0.1 })));
    assert_ne!(usual, keys(json!({ "tie_word_embeddings": true }), json!({})));
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let none = || json!({});
    for (model_type, top, text, expected) in [
        ("llava", none(), none(), "qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_vl_moe, "),
        ("qwen3_vl", none(), json!({ "model_type": "llama" }), "\"llama\" is not supported; qwen3_vl_text is"),
        ("mistral3", none(), json!({ "model_type": "mistral4" }), "mistral, ministral and ministral3 are"),
        ("mistral3", json!({ "quantization_config": { "quant_method": "awq" } }), none(), "quantization_config"),
        ("qwen3_vl", none(), json!({ "hidden_act": "gelu" }), "text_config: hidden_act"),
        ("qwen2_vl", none(), json!({ "attention_dropout": 0.1 }), "text_config: attention_dropout"),
        ("qwen2_vl", none(), json!({ "rope_scaling": { "type": "mrope", "rope_type": "other" } }), "other"),
        ("qwen3_vl", json!({ "text_config": 3 }), none(), "text_config: invalid type"),
    ] {
        let message = wrapped(model_type, top, text).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_scaling_beside_text_config_is_refused_unless_it_is_inside_too() {
    let linear = json!({ "rope_scaling": { "rope_type": "linear", "factor": 2 } });
    let message = wrapped("qwen3_vl", linear.clone(), json!({})).unwrap_err().message;
    assert!(message.contains("\"linear\" is outside text_config"), "{message}");
    wrapped("qwen3_vl", linear.clone(), linear).unwrap();
    wrapped("qwen2_vl", json!({ "rope_scaling": { "type": "mrope" } }), json!({})).unwrap();
}
