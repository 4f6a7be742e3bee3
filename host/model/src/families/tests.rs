//! Tests of how each family reads `config.json`.

use fthost_types::Result;

use crate::mixers::{Mamba2Spec, MixerSpec};
use crate::{JsonSettings, ModelSpec};

fn config(more: &str) -> Result<ModelSpec> {
    let text = format!(
        r#"{{"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2,
            "num_hidden_layers": 2, "model_type": "llama", {more}}}"#
    );
    ModelSpec::from_config(&JsonSettings::new(serde_json::from_str(&text).unwrap()))
}

fn windows_of(more: &str) -> Vec<Option<usize>> {
    let window = |mixer| if let MixerSpec::Attention(attention) = mixer { attention.window } else { panic!("{more}") };
    config(more).unwrap().layers.into_iter().map(|layer| window(layer.mixer)).collect()
}

fn frequencies_of(more: &str) -> Vec<f32> {
    config(more).unwrap().layers.remove(0).rope.unwrap().frequencies()
}

fn yarn_with(more: &str) -> String {
    format!(r#""max_position_embeddings": 100, "rope_scaling": {{"type": "yarn", "factor": 4, {more}}}"#)
}

fn longrope_with(more: &str) -> String {
    format!(r#""max_position_embeddings": 100, "rope_scaling": {{"type": "longrope", "short_factor": [1, 1], {more}}}"#)
}

const CHATGLM: &str = r#""model_type": "chatglm", "padded_vocab_size": 9, "num_layers": 1, "ffn_hidden_size": 8,
    "kv_channels": 8"#;
const FIRST_SLIDES: &str = r#""layer_types": ["sliding_attention", "full_attention"]"#;
const MAMBA2: &str = r#""model_type": "mamba2", "num_heads": 4, "head_dim": 4, "n_groups": 2"#;

#[test]
fn windows_follow_each_familys_rules() {
    for (keys, windows) in [
        (r#""sliding_window": 5"#, [None, None]),
        (r#""model_type": "mistral""#, [Some(4096); 2]),
        (r#""model_type": "phi3""#, [None, None]),
        (r#""model_type": "phi3", "sliding_window": 5"#, [Some(5); 2]),
        (r#""model_type": "ministral3""#, [None, None]),
        (&format!(r#""model_type": "ministral3", "sliding_window": 5, {FIRST_SLIDES}"#), [Some(5); 2]),
        (r#""model_type": "mistral", "sliding_window": null"#, [None, None]),
        (r#""model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0"#, [None, None]),
        (
            r#""model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1, "use_sliding_window": true"#,
            [None, Some(5)],
        ),
        (&format!(r#""model_type": "mistral", "sliding_window": 5, {FIRST_SLIDES}"#), [Some(5), None]),
        (&format!(r#""model_type": "ministral", "sliding_window": 5, {FIRST_SLIDES}"#), [Some(5), None]),
        (
            &format!(r#""model_type": "qwen3", "sliding_window": 5, "use_sliding_window": true, {FIRST_SLIDES}"#),
            [Some(5), None],
        ),
        (&format!(r#""sliding_window": 5, {FIRST_SLIDES}"#), [None, None]),
    ] {
        assert_eq!(windows_of(keys), windows, "{keys}");
    }
}

#[test]
fn the_context_is_that_of_each_family() {
    for (keys, context) in [
        (r#""max_position_embeddings": 100"#, Some(100)),
        (r#""max_position_embeddings": 100, "rope_scaling": {"type": "linear", "factor": 4}"#, Some(400)),
        (&format!(r#"{CHATGLM}, "multi_query_attention": true, "seq_length": 50"#), Some(50)),
        (&yarn_with(r#""original_max_position_embeddings": 80"#), Some(320)),
        (&yarn_with(r#""original_max_position_embeddings": 20"#), Some(100)),
        (MAMBA2, None),
    ] {
        assert_eq!(config(keys).unwrap().context_len, context, "{keys}");
    }
}

#[test]
fn all_unsupported_settings_are_named_at_once() {
    let keys = r#""hidden_act": "gelu", "rope_scaling": {"rope_type": "dynamic"}, "attention_dropout": 0.1"#;
    let message = config(keys).unwrap_err().message;
    assert!(["gelu", "dynamic", "attention_dropout"].iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn both_spellings_of_rope_are_read() {
    let old = frequencies_of(r#""rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}"#);
    let new = frequencies_of(r#""rope_parameters": {"rope_theta": 100, "rope_type": "linear", "factor": 2}"#);
    assert_eq!([old, new], [[0.5, 0.05]; 2]);
}

#[test]
fn chatglms_rope_ratio_multiplies_the_base() {
    let found = frequencies_of(&format!(r#"{CHATGLM}, "multi_query_attention": true, "rope_ratio": 4"#));
    assert_eq!(found, [1.0, 0.005]);
}

#[test]
fn both_spellings_of_infinity_are_read() {
    for high in [r#""Infinity""#, r#"{"__float__": "Infinity"}"#] {
        let mixer = config(&format!(r#"{MAMBA2}, "time_step_limit": [0.5, {high}]"#)).unwrap().layers.remove(0).mixer;
        assert!(matches!(mixer, MixerSpec::Mamba2(Mamba2Spec { time_step_limit: [0.5, f32::INFINITY], .. })), "{high}");
    }
}

#[test]
fn what_would_change_the_mathematics_is_refused_by_name() {
    for (keys, named) in [
        (r#""model_type": "gpt2""#, "gpt2"),
        (r#""hidden_act": "gelu""#, "hidden_act"),
        (r#""rope_scaling": {"rope_type": "proportional"}"#, "proportional"),
        (r#""rope_parameters": {"full_attention": {"rope_theta": 5}}"#, "full_attention"),
        (r#""rope_scaling": {"type": "yarn", "factor": 2}"#, "max_position_embeddings is missing"),
        (&yarn_with(r#""factor": 0"#), "factor is 0"),
        (&yarn_with(r#""beta_fast": -1"#), "beta_fast"),
        (&yarn_with(r#""attention_factor": 0"#), "attention_factor"),
        (&yarn_with(r#""original_max_position_embeddings": 0.5"#), "original_max_position_embeddings"),
        (&longrope_with(r#""long_factor": [1]"#), "long_factor: found 1 entries for 2"),
        (&longrope_with(r#""long_factor": [1, 0]"#), "not positive"),
        (r#""model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2}"#, "linear"),
        (r#""model_type": "phi3", "partial_rotary_factor": 0.75"#, "rotates 3 of a head's 4"),
        (r#""model_type": "phi3", "partial_rotary_factor": 1.5"#, "partial_rotary_factor"),
        (
            r#""model_type": "phi3", "partial_rotary_factor": 1, "rope_parameters": {"partial_rotary_factor": 0.5}"#,
            "remove one",
        ),
        (r#""model_type": "phi3", "resid_pdrop": 0.1"#, "resid_pdrop"),
        (r#""model_type": "phi3", "embd_pdrop": 0.1"#, "embd_pdrop"),
        (r#""model_type": "ministral3", "rope_parameters": {"rope_theta": 5}"#, "llama_4_scaling_beta"),
        (r#""model_type": "ministral3", "is_causal": false"#, "is_causal"),
        (r#""partial_rotary_factor": 0.5"#, "partial_rotary_factor"),
        (r#""model_type": "mistral", "layer_types": ["full_attention", "chunked_attention"]"#, "chunked_attention"),
        (r#""model_type": "mistral", "layer_types": ["full_attention"]"#, "1 entries for 2 layers"),
        (r#""num_attention_heads": 0"#, "num_attention_heads"),
        (r#""vocab_size": "many""#, "vocab_size"),
        (&format!(r#"{CHATGLM}, "multi_query_attention": false"#), "multi_query_attention"),
        (&format!(r#"{CHATGLM}, "multi_query_attention": true, "rmsnorm": false"#), "rmsnorm"),
        (&format!(r#"{MAMBA2}, "n_groups": 3"#), "3 groups"),
        (&format!(r#"{MAMBA2}, "time_step_limit": [1, 0]"#), "time_step_limit"),
    ] {
        assert!(config(keys).unwrap_err().message.contains(named), "{keys}");
    }
}
