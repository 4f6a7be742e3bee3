//! Mixtures of experts from outside: their references, LoRA on routed experts, and the settings that are refused.

use std::fs;

use serde_json::json;

use crate::export::eval_loss;
use crate::tensors::{Stored, Tensors, read, write};
use crate::train::ADAPTER;
use crate::workdir::{Workdir, notices};

/// Between them, these references have every layout of files.
const MIXTURES: [&str; 5] = ["qwen3_moe", "qwen3_moe_lora", "qwen3_vl_moe", "gpt_oss", "gpt_oss_lora"];
const WEIGHTS: &str = "model/model.safetensors";
const REFERENCE_ADAPTER: &str = "adapter/adapter_model.safetensors";
const NEW_ADAPTER: &str = "adapter_name_or_path=null";

fn edit_tensors(work: &Workdir, path: &str, edit: impl FnOnce(&mut Vec<(String, Stored)>)) {
    let mut tensors = Vec::from_iter(read(work, path));
    edit(&mut tensors);
    write(work, path, &Tensors::from_iter(tensors));
}

fn names_and_shapes(work: &Workdir, path: &str) -> Vec<(String, Vec<usize>)> {
    read(work, path).into_iter().map(|(name, tensor)| (name, tensor.shape)).collect()
}

/// A reference only proves a trait if the trait moves its loss by more than the tolerance.
#[test]
fn each_reference_notices_when_one_of_its_settings_is_switched_off() {
    for (name, changes) in [
        ("qwen3_moe", json!({ "norm_topk_prob": false })),
        ("qwen3_moe", json!({ "num_experts_per_tok": 2 })),
        ("qwen3_moe_lora", json!({ "norm_topk_prob": true })),
        ("qwen3_moe_lora", json!({ "use_sliding_window": false })),
        ("gpt_oss", json!({ "layer_types": ["full_attention", "full_attention"] })),
        ("gpt_oss", json!({ "layer_types": ["sliding_attention", "sliding_attention"] })),
        ("gpt_oss", json!({ "rope_scaling": { "rope_type": "default" } })),
        ("gpt_oss", json!({ "attention_bias": false })),
    ] {
        let work = Workdir::of(name);
        let expected = eval_loss(&work, "");
        work.edit_json("model/config.json", changes.clone());
        let found = eval_loss(&work, "");
        assert!((found - expected).abs() > 1e-4, "{name} with {changes}: {found} against {expected}");
    }
}

#[test]
fn gpt_oss_notices_when_its_sinks_or_its_biases_are_switched_off() {
    // These are the bytes of 0 and of -128 in bf16.
    const ZERO: [u8; 2] = [0, 0];
    const NO_SINK: [u8; 2] = [0, 0xc3];
    let expected = eval_loss(&Workdir::of("gpt_oss"), "");
    for (ending, value) in
        [("sinks", NO_SINK), ("router.bias", ZERO), ("gate_up_proj_bias", ZERO), ("down_proj_bias", ZERO)]
    {
        let work = Workdir::of("gpt_oss");
        edit_tensors(&work, WEIGHTS, |tensors| {
            for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with(ending)) {
                tensor.bytes = value.repeat(tensor.bytes.len() / 2);
            }
        });
        let found = eval_loss(&work, "");
        assert!((found - expected).abs() > 1e-4, "{ending}: {found} against {expected}");
    }
}

#[test]
fn absent_keys_have_transformers_defaults() {
    for (name, changes) in [
        ("qwen3_moe", json!({ "mlp_only_layers": null, "decoder_sparse_step": 2 })),
        ("gpt_oss", json!({ "layer_types": null, "attention_bias": null, "swiglu_limit": null })),
    ] {
        let work = Workdir::of(name);
        let expected = eval_loss(&work, "");
        work.edit_json("model/config.json", changes);
        assert_eq!(eval_loss(&work, ""), expected, "{name}");
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (name, key, value) in [
        ("qwen3_moe", "output_router_logits", json!(true)),
        ("qwen3_moe", "num_experts_per_tok", json!(8)),
        ("qwen3_moe", "num_experts", json!(0)),
        ("qwen3_moe", "num_local_experts", json!(6)),
        ("qwen3_moe", "decoder_sparse_step", json!(0)),
        ("gpt_oss", "output_router_logits", json!(true)),
        ("gpt_oss", "intermediate_size", json!(4_000_000)),
        ("gpt_oss", "swiglu_limit", json!(5)),
        ("gpt_oss", "swiglu_alpha", json!(1)),
    ] {
        let work = Workdir::of(name);
        work.edit_json("model/config.json", json!({ key: value }));
        work.train("").fails(2, "invalid", &[key]);
    }
}

#[test]
fn a_load_balancing_loss_is_refused_only_where_it_would_be_trained() {
    let work = Workdir::of("qwen3_moe");
    work.train("moe_aux_loss_coef=0.01").fails(2, "invalid", &["moe_aux_loss_coef", "Remove it"]);
    eval_loss(&work, "moe_aux_loss_coef=0.01");
    assert!(!notices(&work.train("moe_aux_loss_coef=0 max_steps=1").ok()).contains("moe_aux_loss_coef"));
    let dense = Workdir::new().train("moe_aux_loss_coef=0.01 max_steps=1").ok();
    assert!(notices(&dense).contains("moe_aux_loss_coef ignored"), "{dense}");
}

#[test]
fn routed_experts_are_left_out_with_a_notice_whose_advice_includes_them() {
    let work = Workdir::of("qwen3_moe");
    let run = |targets: &str| {
        let report = work.train(&format!("{NEW_ADAPTER} lora_target={targets} max_steps=1 overwrite_output_dir=true"));
        let has_experts = names_and_shapes(&work, ADAPTER).iter().any(|(name, _)| name.contains("experts"));
        (notices(&report.ok()), has_experts)
    };
    for targets in ["all", "q_proj,down_proj"] {
        let (said, has_experts) = run(targets);
        assert!(said.contains(&format!("set `lora_target: {targets},experts`")) && !has_experts, "{said}");
        let (said, has_experts) = run(&format!("{targets},experts"));
        assert!(!said.contains("routed experts") && said.contains("PEFT 0.19.1 or later") && has_experts, "{said}");
    }
    // PEFT would take a short `down_proj` to mean the routed experts too.
    let saved = work.json("output/adapter_config.json");
    assert!(saved["target_modules"].as_array().unwrap().contains(&json!("model.layers.0.mlp.down_proj")), "{saved}");
    assert!(!run("q_proj").0.contains("routed experts"));
}

#[test]
fn what_cannot_be_trained_on_experts_is_refused() {
    let work = Workdir::of("gpt_oss_lora");
    let train = |keys: &str| work.train(&format!("{NEW_ADAPTER} {keys}"));
    train("lora_target=q_proj,gate_proj").fails(2, "invalid", &["\"gate_proj\"", "as `experts`"]);
    train("lora_target=down_proj").fails(2, "invalid", &["\"down_proj\"", "as `experts`"]);
    train("lora_target=experts lora_dropout=0.1").fails(2, "invalid", &["lora_dropout", "set it to 0"]);
    let dense = Workdir::new();
    dense.train(&format!("{NEW_ADAPTER} lora_target=all,experts")).fails(2, "invalid", &["no layer \"experts\""]);
}

#[test]
fn an_adapter_on_experts_is_saved_as_peft_saves_it() {
    for name in ["qwen3_moe_lora", "gpt_oss_lora"] {
        let work = Workdir::of(name);
        work.train("max_steps=1").ok();
        assert_eq!(names_and_shapes(&work, ADAPTER), names_and_shapes(&work, REFERENCE_ADAPTER));
        let parameters = &work.json("output/adapter_config.json")["target_parameters"];
        assert_eq!(parameters, &json!(["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]));
    }
}

#[test]
fn lora_on_experts_resumes_to_the_same_bits_and_merges_into_every_layout() {
    for name in MIXTURES {
        let work = Workdir::of(name);
        let keys = format!("{NEW_ADAPTER} lora_target=all,experts lora_rank=3 max_steps=4");
        work.train(&format!("{keys} output_dir=whole")).ok();
        work.train(&format!("{keys} stop_at_step=2")).ok();
        assert_eq!(work.train(&keys).ok()["resumed_from_step"], 2);
        assert!(work.read("whole/adapter_model.safetensors") == work.read(ADAPTER), "{name}");
        assert_merges(&work, name);
    }
}

/// Checks that the adapter in `output` has the same loss when it is merged, at loading and by an export.
fn assert_merges(work: &Workdir, label: &str) {
    let expected = eval_loss(work, "adapter_name_or_path=output");
    assert!((eval_loss(work, NEW_ADAPTER) - expected).abs() > 1e-2, "{label}");
    work.ask("export train.yaml adapter_name_or_path=output export_dir=merged infer_dtype=float32").ok();
    for keys in
        ["model_name_or_path=merged adapter_name_or_path=null", "adapter_name_or_path=output create_new_adapter=true"]
    {
        let found = eval_loss(work, keys);
        assert!((found - expected).abs() < 1e-4, "{label} with {keys}: {found} against {expected}");
    }
}

#[test]
fn one_projection_of_the_experts_can_be_trained_alone() {
    for parameter in ["experts.gate_up_proj", "experts.down_proj"] {
        let work = Workdir::of("qwen3_moe");
        work.train(&format!("{NEW_ADAPTER} lora_target={parameter}")).ok();
        // PEFT wraps the module only once, so the names do not tell which parameter is meant.
        let names: Vec<_> = names_and_shapes(&work, ADAPTER).into_iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["A", "B"].map(|ab| format!("base_model.model.model.layers.1.mlp.experts.lora_{ab}.weight")));
        assert_merges(&work, parameter);
    }
}

#[test]
fn adapters_in_older_layouts_are_refused_with_the_cause() {
    // PEFT 0.18.1 gives A the experts' outputs, and B their inputs.
    let work = Workdir::of("qwen3_moe_lora");
    edit_tensors(&work, REFERENCE_ADAPTER, |tensors| {
        for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("experts")) {
            let other = if name.contains("lora_A") { ["lora_A", "lora_B"] } else { ["lora_B", "lora_A"] };
            *name = name.replace(other[0], other[1]);
            tensor.shape.reverse();
        }
    });
    work.train("").fails(2, "invalid", &["A and B swapped", "merge this adapter"]);
    work.ask("export train.yaml export_dir=merged").fails(2, "invalid", &["A and B swapped"]);

    let work = Workdir::of("qwen3_moe");
    edit_tensors(&work, REFERENCE_ADAPTER, |tensors| {
        for (name, _) in tensors {
            *name = name.replace("layers.0.mlp.", "layers.1.mlp.experts.0.");
        }
    });
    work.train("").fails(2, "invalid", &["for each expert apart", "merge this adapter"]);

    let work = Workdir::of("qwen3_moe_lora");
    work.edit_json("adapter/adapter_config.json", json!({ "target_parameters": ["gate.weight", "down_proj"] }));
    work.train("").fails(2, "invalid", &["target_parameters", "gate.weight"]);
}

#[test]
fn with_square_matrices_the_release_of_peft_tells_whether_a_and_b_are_swapped() {
    let square = json!({ "intermediate_size": 64, "moe_intermediate_size": 64, "hidden_size": 64 });
    for (name, swapped_by) in [("qwen3_moe_lora", &["0.18.1", "0.19.0"][..]), ("gpt_oss_lora", &["0.19.0"])] {
        let work = Workdir::of(name);
        work.edit_json("model/config.json", square.clone());
        fs::remove_file(work.path(WEIGHTS)).unwrap();
        edit_tensors(&work, REFERENCE_ADAPTER, |tensors| {
            tensors.retain(|(name, _)| name.contains("experts.lora_"));
            for (name, tensor) in tensors {
                tensor.shape = if name.contains("lora_A") { vec![7 * 4, 64] } else { vec![64, 4 * 7] };
                tensor.bytes = vec![0; 7 * 4 * 64 * size_of::<f32>()];
            }
        });
        for release in ["0.18.1", "0.19.0", "0.19.1"] {
            let changes = json!({ "target_modules": [], "target_parameters": ["down_proj"], "peft_version": release });
            work.edit_json("adapter/adapter_config.json", changes);
            let answer = work.ask("plan train.yaml");
            if swapped_by.contains(&release) {
                answer.fails(2, "invalid", &["A and B swapped"]);
            } else {
                answer.ok();
            }
        }
    }
}
