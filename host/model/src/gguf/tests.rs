//! Tests of what follows from a config alone. The files themselves are tested in `tests/e2e/gguf`.

use fthost_files::Files;
use fthost_types::Grants;
use serde_json::{Value, json};

use super::tensor::Change;
use super::*;
use crate::spec::ModelSpec;

const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";
const LINEAR: &str = "linear_attention";

/// Makes a model without weights, whose config has `changes` on top of small sizes.
fn model(model_type: &str, changes: Value) -> BaseModel {
    let mut config = json!({
        "model_type": model_type, "vocab_size": 64, "hidden_size": 256, "intermediate_size": 256,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": true,
        "max_position_embeddings": 4096,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let spec = ModelSpec::read(&Files::new(Grants::Everything).folder(folder.path()).unwrap()).unwrap();
    BaseModel::new(spec, None).unwrap()
}

/// Lists the layers in which `q4_k_m` gives the tensor `name` this type.
fn layers_with(model: &BaseModel, name: &str, wanted: TensorType) -> Vec<usize> {
    let tensors = Gguf::new(model, GgufFormat::Q4KM).unwrap().tensors.into_iter();
    let matching = tensors.filter(|(tensor, stored_as)| tensor.name_in_layer() == name && *stored_as == wanted);
    matching.filter_map(|(tensor, _)| tensor.layer()).collect()
}

/// llama-quantize picks these types for SmolLM2-135M.
#[test]
fn q4_k_m_gives_more_bits_to_the_outer_layers_and_to_every_third() {
    let model = model("llama", json!({ "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30 }));
    let with_more_bits = [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29];
    assert_eq!(layers_with(&model, "ffn_down.weight", TensorType::Q6K), with_more_bits);
    assert_eq!(layers_with(&model, "attn_v.weight", TensorType::Q8_0), with_more_bits);
    assert_eq!(layers_with(&model, "ffn_down.weight", TensorType::Q4K).len(), 16);
    assert_eq!(layers_with(&model, "attn_v.weight", TensorType::Q5_0).len(), 16);
}

#[test]
fn q4_k_m_gives_five_bits_to_the_values_of_a_70b_model() {
    for (model_type, key_value_heads, expected) in
        [("llama", 2, 40), ("llama", 4, 0), ("qwen2", 4, 40), ("qwen3", 2, 0)]
    {
        let model = model(model_type, json!({ "num_hidden_layers": 80, "num_key_value_heads": key_value_heads }));
        assert_eq!(layers_with(&model, "attn_v.weight", TensorType::Q5K).len(), expected, "{model_type}");
    }
}

/// llama.cpp scales the scores as the published models do, so their norms gain nothing but the one.
#[test]
fn gemma3_27b_has_a_scale_of_its_own() {
    for (layers, scalar, expected) in [(62, 64, 1.0), (62, 16, 2.0), (48, 16, 1.0), (48, 64, 0.5)] {
        let changes = json!({ "num_hidden_layers": layers, "head_dim": 16, "query_pre_attn_scalar": scalar });
        let model = model("gemma3_text", changes);
        let description = architectures::describe(&model).unwrap();
        let change = description.find("attn_q_norm.weight").unwrap().change;
        assert!(matches!(change, Change::AddOne { factor } if factor == expected), "{layers} layers, {scalar}");
    }
}

#[test]
fn a_tied_head_is_written_again_for_gpt_oss() {
    let model = model("gpt_oss", json!({ "tie_word_embeddings": true }));
    assert_eq!(architectures::describe(&model).unwrap().find("output.weight").unwrap().shape, [64, 256]);
}

#[test]
fn what_llama_cpp_cannot_compute_is_refused_by_name() {
    let yarn =
        |key: &str| json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096, key: 4 });
    let scaled_sliding = json!({
        SLIDING: { "rope_type": "linear", "factor": 2, "rope_theta": 100 },
        FULL: { "rope_type": "default", "rope_theta": 100 },
    });
    let yarn_in_full = json!({
        SLIDING: { "rope_theta": 100 },
        FULL: { "rope_type": "yarn", "factor": 4, "rope_theta": 100 },
    });
    let uneven = [SLIDING, FULL, FULL, FULL];
    for (model_type, changes, named) in [
        ("smollm3", json!({}), "smollm3 is not supported"),
        ("phi3", json!({ "head_dim": 32 }), "head_dim"),
        ("qwen3", json!({ "attention_bias": true }), "q_proj.bias"),
        ("qwen3_moe", json!({ "norm_topk_prob": false }), "norm_topk_prob"),
        ("qwen3_moe", json!({ "decoder_sparse_step": 2 }), "decoder_sparse_step"),
        ("qwen3_moe", json!({ "mlp_only_layers": [0, 1, 2, 3] }), "mlp_only_layers"),
        ("qwen3_5_text", json!({ "linear_value_head_dim": 64 }), "linear_value_head_dim"),
        ("qwen3_5_text", json!({ "layer_types": [LINEAR, FULL, FULL, FULL] }), "layer_types"),
        ("qwen3_5_text", json!({ "layer_types": vec![FULL; 4] }), "linear_attention"),
        ("qwen3_5_text", json!({ "layer_types": vec![LINEAR; 4] }), "without attention"),
        ("gemma3_text", json!({ "layer_types": uneven }), "layer_types"),
        ("gemma3_text", json!({ "rope_parameters": scaled_sliding }), "sliding layers"),
        ("gemma3_text", json!({ "sliding_window_pattern": 2, "rope_scaling": yarn("attention_factor") }), "factor"),
        ("gemma4_text", json!({ "layer_types": vec![FULL; 4] }), "sliding_attention"),
        ("gemma4_text", json!({ "layer_types": uneven, "per_layer_config": { "2": { "head_dim": 32 } } }), "head_dim"),
        ("gemma4_text", json!({ "rope_parameters": yarn_in_full }), "yarn"),
        ("gemma4_text", json!({ "layer_types": [FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2 }), "shared"),
        ("gpt_oss", json!({ "layer_types": uneven }), "layer_types"),
        ("gpt_oss", json!({ "attention_bias": false }), "attention_bias"),
        ("gpt_oss", json!({ "rope_scaling": yarn("beta_fast") }), "beta_fast"),
        ("lfm2", json!({ "full_attn_idxs": [1], "head_dim": 32 }), "head_dim"),
        ("lfm2", json!({ "full_attn_idxs": [1], "conv_L_cache": 1 }), "convolution"),
    ] {
        let model = model(model_type, changes.clone());
        let Err(error) = Gguf::new(&model, GgufFormat::F16) else { panic!("{model_type} with {changes} is exported") };
        assert!(error.message.contains(named) && error.message.contains("without export_gguf"), "{error}");
    }
}
