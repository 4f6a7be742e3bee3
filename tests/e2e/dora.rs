//! DoRA: LLaMA-Factory's runs from `make_dora.py`, and what becomes of a saved adapter.

use std::fs;

use serde_json::{Value, json};

use crate::export::eval_loss;
use crate::guest::Guest;
use crate::tensors::{self, Tensors};
use crate::train::{ADAPTER, assert_as_llamafactory, losses};
use crate::trainers::{adapter_config, batch};
use crate::workdir::{Workdir, notices, reference_folder};

const NEW: &str = "adapter_name_or_path=null use_dora=true";
const PEFTS_WEIGHTS: &str = "dora/adapter_model.safetensors";

/// Copies the `qwen2` reference, with the DoRA adapter that LLaMA-Factory trained on it in the folder `dora`.
fn with_pefts_adapter() -> Workdir {
    let work = Workdir::of("qwen2");
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        work.write(&format!("dora/{file}"), fs::read(reference_folder().join("dora/adapter").join(file)).unwrap());
    }
    work
}

/// Returns the keys of one of LLaMA-Factory's runs as arguments, and the steps that it logged.
fn llamafactorys_run(name: &str) -> (String, Value) {
    let runs: Value = serde_json::from_slice(&fs::read(reference_folder().join("dora/runs.json")).unwrap()).unwrap();
    let argument = |(key, value): (&String, &Value)| format!("{key}={}", value.to_string().trim_matches('"'));
    let arguments: Vec<_> = runs[name]["keys"].as_object().unwrap().iter().map(argument).collect();
    (arguments.join(" "), runs[name]["steps"].clone())
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], label: &str) {
    let are_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-4);
    assert!(are_close, "{label}: {found:?} against {expected:?}");
}

#[test]
fn a_new_adapter_takes_llamafactorys_steps_and_is_saved_as_pefts() {
    let (keys, steps) = llamafactorys_run("new");
    for more in ["", "bf16=true", "offload=all", "--device cpu,cpu per_device_train_batch_size=1", "--device cuda"] {
        let mut work = with_pefts_adapter();
        if more.contains("cuda") {
            work = work.with_gpus("8.9:4096");
        }
        let pefts = tensors::read(&work, PEFTS_WEIGHTS);
        let as_expected = pefts.iter().map(|(name, tensor)| (format!("llamafactory.final.{name}"), tensor.clone()));
        tensors::write(&work, "expected.safetensors", &Tensors::from_iter(as_expected));
        work.edit_json("expected.json", json!({ "llamafactory": { "steps": steps } }));

        assert_as_llamafactory(&work, &work.train(&format!("{keys} {more}")).ok(), &format!("DoRA {more}"));
        assert!(tensors::read(&work, ADAPTER).iter().all(|(name, ours)| ours.shape == pefts[name].shape));
        assert_eq!(work.json("output/adapter_config.json")["use_dora"], true);
    }
}

#[test]
fn pefts_adapter_is_trained_further_and_merged_as_in_llamafactory() {
    for name in ["continued", "merged"] {
        let (keys, steps) = llamafactorys_run(name);
        let found = losses(&with_pefts_adapter().train(&keys).ok());
        assert_close(&found, &losses(&json!({ "log_history": steps })), name);
    }
}

#[test]
fn magnitudes_load_under_either_of_pefts_names_and_may_not_be_missing() {
    let work = with_pefts_adapter();
    let expected = eval_loss(&work, "adapter_name_or_path=dora");
    let (magnitudes, matrices): (Tensors, Tensors) =
        tensors::read(&work, PEFTS_WEIGHTS).into_iter().partition(|(name, _)| name.ends_with("magnitude_vector"));
    let renamed = Tensors::from_iter(magnitudes.into_iter().map(|(name, tensor)| (name + ".weight", tensor)));
    tensors::write(&work, PEFTS_WEIGHTS, matrices.iter().chain(&renamed));
    assert_eq!(eval_loss(&work, "adapter_name_or_path=dora"), expected);

    work.edit_json("dora/adapter_config.json", json!({ "use_dora": false }));
    work.train("adapter_name_or_path=dora").fails(2, "invalid", &["lora_magnitude_vector"]);
    work.edit_json("dora/adapter_config.json", json!({ "use_dora": true }));
    tensors::write(&work, PEFTS_WEIGHTS, &matrices);
    for adapters in ["dora", "dora,adapter"] {
        let answer = work.train(&format!("adapter_name_or_path={adapters}"));
        answer.fails(2, "invalid", &["lora_magnitude_vector is missing"]);
    }
}

#[test]
fn an_adapter_that_is_trained_further_keeps_its_kind() {
    let work = with_pefts_adapter();
    for (keys, is_dora, is_told) in [
        ("adapter_name_or_path=adapter use_dora=true", false, true),
        ("adapter_name_or_path=dora use_dora=false", true, true),
        ("adapter_name_or_path=dora", true, false),
        ("adapter_name_or_path=dora create_new_adapter=true", false, false),
        ("adapter_name_or_path=adapter create_new_adapter=true use_dora=true", true, false),
    ] {
        let report = work.train(&format!("{keys} max_steps=1 overwrite_output_dir=true")).ok();
        assert_eq!(notices(&report).contains("use_dora ignored"), is_told, "{keys}");
        assert_eq!(work.json("output/adapter_config.json")["use_dora"], is_dora, "{keys}");
    }
}

#[test]
fn a_run_resumes_to_the_same_bits_and_only_as_dora() {
    let work = Workdir::of("qwen2");
    let keys = format!("{NEW} lora_dropout=0.1 bf16=true quantization_bit=4");
    work.train(&format!("{keys} output_dir=whole")).ok();
    work.train(&format!("{keys} stop_at_step=3")).ok();
    work.train(&keys.replace("use_dora=true", "")).fails(2, "invalid", &["use_dora was true and is false"]);
    assert_eq!(work.train(&keys).ok()["resumed_from_step"], 3);
    assert!(work.read("whole/adapter_model.safetensors") == work.read(ADAPTER));
}

#[test]
fn an_export_has_the_adapters_loss() {
    for family in ["llama3", "phi3", "qwen3_5", "qwen3_bnb"] {
        let work = Workdir::of(family);
        work.train(&format!("{NEW} lora_target=all,lm_head")).ok();
        work.ask("export train.yaml adapter_name_or_path=output export_dir=merged infer_dtype=float32").ok();
        let merged = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null");
        assert!((merged - eval_loss(&work, "adapter_name_or_path=output")).abs() < 1e-4, "{family}");
    }
}

#[test]
fn gguf_gets_the_tensors_of_the_merged_model() {
    let work = with_pefts_adapter();
    work.ask("export train.yaml adapter_name_or_path=dora export_dir=merged infer_dtype=float32").ok();
    let last_tensors = |keys: &str| {
        work.ask(&format!("export train.yaml {keys} export_dir=gguf export_gguf=f16")).ok();
        let file = work.read("gguf/model-f16.gguf");
        // The header names the model, and the layers' tensors come after it.
        file[file.len() - 100_000..].to_vec()
    };
    let direct = last_tensors("adapter_name_or_path=dora");
    assert!(direct == last_tensors("adapter_name_or_path=null model_name_or_path=merged"));
    assert!(direct != last_tensors("adapter_name_or_path=null"));
}

#[test]
fn packed_weights_train_as_their_dequantized_copy_does() {
    for family in ["qwen3_bnb", "qwen3_fp8"] {
        let work = Workdir::of(family);
        work.ask("export train.yaml adapter_name_or_path=null export_dir=floats infer_dtype=float32").ok();
        let packed = losses(&work.train(&format!("{NEW} learning_rate=1e-3")).ok());
        let keys = format!("{NEW} learning_rate=1e-3 model_name_or_path=floats output_dir=other");
        assert_close(&packed, &losses(&work.train(&keys).ok()), family);
    }
}

#[test]
fn a_row_of_zeros_trains_and_merges() {
    let work = Workdir::new();
    let mut weights = tensors::read(&work, "model/model.safetensors");
    let pruned = weights.get_mut("model.layers.0.self_attn.v_proj.weight").unwrap();
    let row_bytes = pruned.bytes.len() / pruned.shape[0];
    pruned.bytes[..row_bytes].fill(0);
    tensors::write(&work, "model/model.safetensors", &weights);
    for keys in ["learning_rate=0", "learning_rate=1e-2"] {
        work.train(&format!("{NEW} {keys} overwrite_output_dir=true")).ok();
        let merged = eval_loss(&work, "adapter_name_or_path=output create_new_adapter=true");
        assert!((merged - eval_loss(&work, "adapter_name_or_path=output")).abs() < 1e-4, "{keys}");
    }
}

#[test]
fn routed_experts_are_refused_with_advice_that_works() {
    let work = Workdir::of("qwen3_moe");
    work.train(&format!("{NEW} lora_target=all,experts")).fails(2, "invalid", &["use_dora", "leave `experts` out"]);
    let report = work.train(&format!("{NEW} max_steps=1")).ok();
    assert!(notices(&report).contains("`lora_target: all,experts` and `use_dora: false`"), "{report}");
}

#[test]
fn a_trainer_scores_under_each_policy_and_loads_only_its_own_kind() {
    let work = with_pefts_adapter();
    let rows = batch(&work);
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({ "adapter_name_or_path": "dora" })));
    let at_first = guest.call(json!(["log_probs", rows]));
    guest.call(json!(["cross_entropy", rows]));
    guest.call(json!(["optim_step", 0.01]));
    guest.call(json!(["save", "saves/dora"]));
    let trained = guest.call(json!(["log_probs", rows]));
    assert!(trained != at_first && guest.call(json!(["log_probs", rows, { "policy": "initial" }])) == at_first);
    let of_base = guest.call(json!(["log_probs", rows, { "policy": "base" }]));

    let new_adapter = |use_dora: bool| {
        adapter_config(
            json!({ "adapter_name_or_path": null, "lora_rank": 4, "use_rslora": true, "use_dora": use_dora }),
        )
    };
    guest.call(json!(["reset", new_adapter(false)]));
    let refusal = guest.attempt(json!(["load", "saves/dora"]));
    assert!(refusal["error"].to_string().contains("has use_dora: true"), "{refusal}");
    guest.call(json!(["reset", new_adapter(true)]));
    assert!(guest.call(json!(["log_probs", rows])) == of_base);
    guest.call(json!(["load", "saves/dora"]));
    assert!(guest.call(json!(["log_probs", rows])) == trained);
}
