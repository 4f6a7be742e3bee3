//! PEFT's adapters: those that are plain LoRA load, and the others are refused.

use serde_json::{Value, json};

use super::tensors::{self, Tensors};
use crate::train::losses;
use crate::workdir::{Workdir, merged};

/// The reference adapter has rank 4 and alpha 8, on every linear layer but the head.
fn reference(work: &Workdir) -> Tensors {
    tensors::read(work, "adapter/adapter_model.safetensors")
}

fn write_adapter(work: &Workdir, folder: &str, changes: Value, weights: &Tensors) {
    let config = merged(work.json("adapter/adapter_config.json"), changes);
    work.write(&format!("{folder}/adapter_config.json"), config.to_string());
    tensors::write(work, &format!("{folder}/adapter_model.safetensors"), weights);
}

fn exported(work: &Workdir, adapter: &str) -> Vec<f32> {
    work.ask(&format!("export train.yaml adapter_name_or_path={adapter} export_dir=merged")).ok();
    tensors::read(work, "merged/model.safetensors").into_values().flat_map(|tensor| tensor.values).collect()
}

/// Checks that `variant` is merged and trained as `plain` is, and that the adapter saved from it still is.
#[track_caller]
fn assert_variant_acts_as_plain(work: &Workdir) {
    let first_loss = |adapter: &str| {
        let keys = format!("adapter_name_or_path={adapter} max_steps=1 learning_rate=0 overwrite_output_dir=true");
        losses(&work.train(&keys).ok())[0]
    };
    assert!((first_loss("plain") - first_loss("variant")).abs() < 1e-5);
    let expected = exported(work, "plain");
    for adapter in ["variant", "output"] {
        let found = exported(work, adapter);
        assert!(found.len() == expected.len() && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6));
    }
}

#[test]
fn modules_are_selected_by_pefts_rules() {
    type IsSelected = fn(&str) -> bool;
    let cases: [(Value, IsSelected); 6] = [
        (json!({ "layers_to_transform": [1] }), |name| name.contains(".1.")),
        (json!({ "layers_to_transform": 0, "layers_pattern": ["h", "layers"] }), |name| name.contains(".0.")),
        (json!({ "target_modules": "^(?!.*mlp).*(?<!k_)proj" }), |name| !name.contains("mlp") && !name.contains("k_")),
        (json!({ "exclude_modules": ["0.mlp.up_proj"] }), |name| !name.contains("0.mlp.up_proj")),
        (json!({ "target_modules": "all-linear", "exclude_modules": ".*attn.*" }), |name| name.contains("mlp")),
        (json!({ "target_modules": ["q_proj", "c_attn"], "fan_in_fan_out": true }), |name| name.contains("q_proj")),
    ];
    for (changes, is_selected) in cases {
        let work = Workdir::new();
        let mut weights = reference(&work);
        for (_, tensor) in weights.iter_mut().filter(|(name, _)| !is_selected(name)) {
            tensor.values.fill(0.0);
        }
        write_adapter(&work, "plain", json!({}), &weights);
        weights.retain(|name, _| is_selected(name));
        write_adapter(&work, "variant", changes, &weights);
        assert_variant_acts_as_plain(&work);
    }
}

/// Writes `variant`, whose `v_proj` has rank 2 and alpha 16, and `plain`, which computes the same.
fn write_ranked_adapters(work: &Workdir) {
    let mut variant = reference(work);
    let mut plain = variant.clone();
    for (name, tensor) in variant.iter_mut().filter(|(name, _)| name.contains("v_proj")) {
        let same = plain.get_mut(name).unwrap();
        if name.contains("lora_A") {
            tensor.shape[0] = 2;
            tensor.values.truncate(tensor.values.len() / 2);
            same.values[tensor.values.len()..].fill(0.0);
        } else {
            tensor.shape[1] = 2;
            tensor.values = tensor.values.chunks(4).flat_map(|row| row[..2].to_vec()).collect();
            // The scale is 16 / 2, where the plain adapter's is 8 / 4.
            same.values.iter_mut().for_each(|value| *value *= 4.0);
        }
    }
    write_adapter(work, "plain", json!({}), &plain);
    write_adapter(work, "variant", json!({ "rank_pattern": { "v_proj": 2 }, "alpha_pattern": "ALPHAS" }), &variant);
    // The first pattern in the file counts, though it is not the first in the alphabet.
    let config = String::from_utf8(work.read("variant/adapter_config.json")).unwrap();
    work.write("variant/adapter_config.json", config.replace("\"ALPHAS\"", r#"{"v_proj": 16, ".*v_.*": 1}"#));
}

#[test]
fn each_module_may_have_its_own_rank_and_alpha() {
    let work = Workdir::new();
    write_ranked_adapters(&work);
    assert_variant_acts_as_plain(&work);
}

#[test]
fn a_run_on_an_adapter_with_several_ranks_resumes_to_the_same_bits() {
    let work = Workdir::new();
    write_ranked_adapters(&work);
    work.train("adapter_name_or_path=variant output_dir=whole").ok();
    work.train("adapter_name_or_path=variant stop_at_step=3").ok();
    assert_eq!(work.train("adapter_name_or_path=variant").ok()["resumed_from_step"], 3);
    assert!(work.read("whole/adapter_model.safetensors") == work.read("output/adapter_model.safetensors"));
}

#[test]
fn only_initialisations_that_leave_the_base_model_alone_are_accepted() {
    let work = Workdir::new();
    let export_with = |init: Value| {
        work.edit_json("adapter/adapter_config.json", json!({ "init_lora_weights": init }));
        work.ask("export train.yaml export_dir=merged")
    };
    for init in ["lora_ga", "astra", "pissa_niter_4", "OLoRA", "corda", "loftq", "not_invented_yet"] {
        export_with(json!(init)).fails(2, "invalid", &["init_lora_weights", init]);
    }
    for init in [json!(false), json!("Gaussian"), json!("eva"), json!("orthogonal")] {
        export_with(init).ok();
    }
}

#[test]
fn all_that_is_not_plain_lora_is_named_at_once() {
    let work = Workdir::new();
    let changes = json!({ "use_qalora": true, "bias": "all", "lora_bias": true, "kasa_config": { "beta": 1 } });
    work.edit_json("adapter/adapter_config.json", changes);
    work.train("").fails(2, "invalid", &["use_qalora", "bias: \"all\"", "lora_bias", "kasa_config"]);
}

#[test]
fn a_pattern_that_is_broken_or_selects_nothing_is_named() {
    let work = Workdir::new();
    for (pattern, cause) in [("(q_proj", "is not a regular expression"), ("c_attn", "select no layer")] {
        work.edit_json("adapter/adapter_config.json", json!({ "target_modules": pattern }));
        work.train("").fails(2, "invalid", &["target_modules", cause]);
    }
}
