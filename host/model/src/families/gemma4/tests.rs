//! Tests of how both generations of Gemma read `config.json`.

use fthost_types::Result;
use serde_json::{Value, json};

use crate::blocks::{KvSharing, RopeScaling};
use crate::mixers::{AttentionSpec, MixerSpec};
use crate::{BaseModel, JsonSettings, Model, ModelSpec, RopeExtension, RopeMethod};

fn read(config: Value) -> Result<ModelSpec> {
    ModelSpec::from_config(&JsonSettings::new(serde_json::from_value(config).unwrap()))
}

/// Reads a config that has `keys`, and leaves all else to the defaults.
fn text_model(model_type: &str, mut keys: Value) -> Result<ModelSpec> {
    keys["model_type"] = model_type.into();
    read(keys)
}

fn attentions(spec: &ModelSpec) -> Vec<AttentionSpec> {
    let attention =
        |mixer: &MixerSpec| if let MixerSpec::Attention(spec) = mixer { *spec } else { panic!("{mixer:?}") };
    spec.layers.iter().map(|layer| attention(&layer.mixer)).collect()
}

fn parameters(spec: ModelSpec) -> u64 {
    Model::load_dry(&BaseModel::new(spec, None).unwrap()).unwrap().parameters
}

fn gemma4_e4b() -> ModelSpec {
    let text = json!({
        "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42, "num_key_value_heads": 2,
        "num_kv_shared_layers": 18,
    });
    read(json!({ "model_type": "gemma4", "text_config": text })).unwrap()
}

#[test]
fn gemma3_27b_gets_from_the_defaults_what_its_config_leaves_out() {
    let text = json!({
        "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
        "rope_scaling": { "factor": 8.0, "rope_type": "linear" },
    });
    let spec = read(json!({ "model_type": "gemma3", "text_config": text })).unwrap();
    for (index, (layer, attention)) in spec.layers.iter().zip(attentions(&spec)).enumerate() {
        let rope = layer.rope.clone().unwrap();
        let expected = match index % 6 {
            5 => (None, 1e6, RopeScaling::Linear { factor: 8.0 }),
            _ => (Some(1024), 1e4, RopeScaling::None),
        };
        assert_eq!((attention.window, rope.theta, rope.scaling), expected, "layer {index}");
    }
    assert_eq!(spec.context_len, Some(131_072));
    assert_eq!(parameters(spec), 27_009_346_304);
}

#[test]
fn gemma3_has_the_same_rope_in_either_spelling() {
    let ropes =
        |keys| Vec::from_iter(text_model("gemma3_text", keys).unwrap().layers.into_iter().map(|layer| layer.rope));
    let older = json!({
        "rope_theta": 500.0, "rope_local_base_freq": 70.0, "rope_scaling": { "rope_type": "linear", "factor": 3.0 },
    });
    let newer = json!({ "rope_parameters": {
        "sliding_attention": { "rope_type": "default", "rope_theta": 70.0 },
        "full_attention": { "rope_type": "linear", "factor": 3.0, "rope_theta": 500.0 },
    }});
    assert_eq!(ropes(older), ropes(newer));
}

#[test]
fn only_the_wrapper_of_gemma3_ignores_the_final_cap() {
    let keys = json!({ "final_logit_softcapping": 30.0 });
    let cap_inside = |wrapper| read(json!({ "model_type": wrapper, "text_config": keys })).unwrap().logit_soft_cap;
    assert_eq!(["gemma3", "gemma4", "gemma4_unified"].map(cap_inside), [None, Some(30.0), Some(30.0)]);
    assert_eq!(text_model("gemma3_text", keys).unwrap().logit_soft_cap, Some(30.0));
}

#[test]
fn gemma4_e4b_shares_the_keys_of_the_last_unshared_layer_of_each_type() {
    let spec = gemma4_e4b();
    for (index, attention) in attentions(&spec).into_iter().enumerate() {
        let expected = match index {
            0..22 => KvSharing::None,
            22 | 23 => KvSharing::Stores(index),
            _ if index % 6 == 5 => KvSharing::Reuses(23),
            _ => KvSharing::Reuses(22),
        };
        assert_eq!(attention.kv_sharing, expected, "layer {index}");
    }
    assert_eq!(parameters(spec), 7_463_013_376);
}

#[test]
fn only_the_unused_tensors_of_sharing_layers_are_skipped() {
    let spec = gemma4_e4b();
    let skips =
        |layer: usize, module| spec.skips(&format!("model.language_model.layers.{layer}.self_attn.{module}.weight"));
    let modules = ["q_proj", "q_norm", "o_proj", "k_proj", "v_proj", "k_norm"];
    assert_eq!(modules.map(|module| skips(24, module)), [false, false, false, true, true, true]);
    assert_eq!(modules.map(|module| skips(23, module)), [false; 6]);
    assert_eq!(modules.map(|module| skips(42, module)), [false; 6]);
}

#[test]
fn the_last_layer_of_gemma4_is_always_a_full_one() {
    let spec = text_model("gemma4_text", json!({ "num_hidden_layers": 2 })).unwrap();
    let found: Vec<_> = attentions(&spec).iter().map(|attention| (attention.window, attention.head_dim)).collect();
    assert_eq!(found, [(Some(512), 256), (None, 512)]);
}

#[test]
fn per_layer_config_takes_the_place_of_the_global_keys() {
    let heads = |mut keys: Value| {
        keys["num_hidden_layers"] = 12.into();
        keys["attention_k_eq_v"] = true.into();
        let spec = text_model("gemma4_text", keys).unwrap();
        Vec::from_iter(attentions(&spec).iter().map(|attention| (attention.key_value_heads, attention.head_dim)))
    };
    let full = json!({ "head_dim": 64, "num_key_value_heads": 1 });
    let newer = heads(json!({ "per_layer_config": { "05": full, "11": full } }));
    assert_eq!(newer[4..7], [(4, 256), (1, 64), (4, 256)]);
    assert_eq!(newer, heads(json!({ "global_head_dim": 64, "num_global_key_value_heads": 1 })));
}

#[test]
fn gemma4_unified_has_a_wider_window_and_no_per_layer_inputs() {
    let spec = read(json!({ "model_type": "gemma4_unified", "text_config": {} })).unwrap();
    assert!(spec.per_layer_inputs.is_none() && spec.skips("model.vision_embedder.pos_embedding"));
    assert_eq!(attentions(&spec)[0].window, Some(1024));
}

#[test]
fn unsupported_and_senseless_settings_are_refused_by_name() {
    for (model_type, key, value) in [
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "is_causal", json!(false)),
        ("gemma3_text", "hidden_activation", json!("gelu")),
        ("gemma3_text", "query_pre_attn_scalar", json!(0)),
        ("gemma3_text", "final_logit_softcapping", json!(0.0)),
        ("gemma3_text", "sliding_window", json!(null)),
        ("gemma3_text", "sliding_window_pattern", json!(0)),
        ("gemma3_text", "rope_scaling", json!({ "type": "linear", "factor": 8.0 })),
        ("gemma3_text", "rope_parameters", json!({ "rope_theta": 500.0 })),
        ("gemma4_text", "use_bidirectional_attention", json!("all")),
        ("gemma4_text", "rope_scaling", json!({ "rope_type": "linear", "factor": 8.0 })),
        ("gemma4_text", "rope_parameters", json!({ "full_attention": { "rope_theta": 500.0 } })),
        ("gemma4_text", "partial_rotary_factor", json!(1.5)),
        ("gemma4_text", "num_kv_shared_layers", json!(25)),
        ("gemma4_text", "num_kv_shared_layers", json!(31)),
        ("gemma4_text", "vocab_size_per_layer_input", json!(100)),
        ("gemma4_text", "global_head_dim", json!(4096)),
        ("gemma4_text", "per_layer_config", json!({ "3": { "sliding_window": 7 } })),
        ("gemma4_text", "per_layer_config", json!({ "30": { "head_dim": 8 } })),
    ] {
        let message = text_model(model_type, json!({ key: value })).unwrap_err().message;
        assert!(message.contains(key), "{key}: {value} gives {message}");
    }
}

#[test]
fn the_key_rope_scaling_is_refused() {
    let mut spec = text_model("gemma3_text", json!({ "max_position_embeddings": 100 })).unwrap();
    let extension = RopeExtension::reaching(RopeMethod::Linear, 100, Some(200)).unwrap();
    assert!(spec.extend_rope(extension).unwrap_err().message.starts_with("rope_scaling is not supported"));
}

#[test]
fn a_setting_that_is_read_for_each_layer_is_refused_once() {
    let message = text_model("gemma3_text", json!({ "partial_rotary_factor": 0.5 })).unwrap_err().message;
    assert_eq!(message.matches("partial_rotary_factor").count(), 1, "{message}");
}
