//! `additional_target` and `trainable_tokens`. `tests/reference/make_trained_modules.py` wrote the expected values.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::budget::bytes;
use crate::export::eval_loss;
use crate::guest::Guest;
use crate::tensors;
use crate::train::{ADAPTER, assert_same_metrics, floats};
use crate::trainers::{adapter_config, batch};
use crate::workdir::{Workdir, merged, notices, repository};

const NEW: &str = "adapter_name_or_path=null overwrite_output_dir=true";
const EMBEDDING: &str = "model.embed_tokens.weight";

/// Copies the tied model, with PEFT's adapters `whole` and `rows` beside it. Returns what the peers computed too.
fn with_peft_adapters() -> (Workdir, Value) {
    let references = repository().join("tests/reference");
    let work = Workdir::of(references.join("llama3").to_str().unwrap());
    for adapter in ["whole", "rows"] {
        for file in ["adapter_config.json", "adapter_model.safetensors"] {
            let path = format!("{adapter}/{file}");
            work.write(&path, fs::read(references.join("trained_modules").join(&path)).unwrap());
        }
    }
    (work, serde_json::from_slice(&fs::read(references.join("trained_modules/runs.json")).unwrap()).unwrap())
}

/// Trains with the keys of one of LLaMA-Factory's runs, and compares the steps with its own.
fn assert_same_steps(work: &Workdir, run: &Value, arguments: &str) {
    let keys = run["keys"].as_object().unwrap().iter();
    let keys: Vec<_> = keys.map(|(key, value)| format!("{key}={}", value.to_string().trim_matches('"'))).collect();
    let report = work.train(&format!("{} overwrite_output_dir=true {arguments}", keys.join(" "))).ok();
    let found = report["log_history"].as_array().unwrap();
    let expected = run["steps"].as_array().unwrap();
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let [loss, norm] = ["loss", "grad_norm"].map(|key| [found, expected].map(|step| step[key].as_f64().unwrap()));
        let is_close = (loss[0] - loss[1]).abs() < 5e-4 && (norm[0] / norm[1] - 1.0).abs() < 5e-4;
        assert!(is_close, "{arguments}: {found} against {expected}");
    }
}

#[test]
fn additional_target_takes_llamafactorys_steps_and_saves_its_tensors() {
    let (work, runs) = with_peft_adapters();
    assert_same_steps(&work, &runs["loraplus"], "");
    let work = work.with_gpus("8.9:4096");
    for devices in ["cpu", "cuda", "cpu,cpu per_device_train_batch_size=1"] {
        assert_same_steps(&work, &runs["whole"], &format!("--device {devices}"));
        let files = [ADAPTER, "whole/adapter_model.safetensors"].map(|file| work.read(file));
        let [saved, expected] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
        assert_eq!(saved.len(), expected.len());
        for (name, tensor) in expected.tensors() {
            assert_eq!(saved.tensor(&name).unwrap().shape(), tensor.shape(), "{name}");
            let expected = floats(&expected, &name);
            let error: f64 = floats(&saved, &name).iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
            assert!(error < 1e-2, "{devices}: {name} is off by {error}");
        }
    }
    assert_eq!(work.json("output/adapter_config.json")["modules_to_save"], json!(["embed_tokens", "lm_head", "norm"]));
}

#[test]
fn pefts_adapters_have_pefts_loss_when_applied_merged_and_exported() {
    let (work, runs) = with_peft_adapters();
    for (adapter, stays_tied) in [("whole", false), ("rows", true)] {
        let merged = format!("merged_{adapter}");
        work.ask(&format!("export train.yaml adapter_name_or_path={adapter} export_dir={merged} infer_dtype=float32"))
            .ok();
        assert_eq!(work.json(&format!("{merged}/config.json"))["tie_word_embeddings"], stays_tied);
        for keys in [
            format!("adapter_name_or_path={adapter}"),
            format!("adapter_name_or_path={adapter} create_new_adapter=true"),
            format!("adapter_name_or_path=null model_name_or_path={merged}"),
        ] {
            let error = eval_loss(&work, &keys) - runs[adapter]["eval_loss"].as_f64().unwrap();
            assert!(error.abs() < 1e-5, "{keys}: {error}");
        }
        work.ask(&format!("export train.yaml adapter_name_or_path={adapter} export_dir=g_{adapter} export_gguf=f16"))
            .ok();
        let gguf = work.read(&format!("g_{adapter}/model-f16.gguf"));
        let head_name = [&13_u64.to_le_bytes()[..], b"output.weight"].concat();
        assert_eq!(gguf.windows(head_name.len()).any(|bytes| bytes == head_name), !stays_tied);
    }
}

#[test]
fn a_continued_adapter_keeps_what_it_trains_and_says_so() {
    let (work, _) = with_peft_adapters();
    let keys = "adapter_name_or_path=rows max_steps=1 overwrite_output_dir=true";
    let told = notices(&work.train(&format!("{keys} additional_target=lm_head trainable_tokens=5")).ok());
    assert!(told.contains("additional_target ignored") && told.contains("trainable_tokens ignored"), "{told}");
    for key in ["modules_to_save", "trainable_token_indices"] {
        assert_eq!(work.json("output/adapter_config.json")[key], work.json("rows/adapter_config.json")[key]);
    }
    let ids = &work.json("rows/adapter_config.json")["trainable_token_indices"];
    let told = notices(&work.train(&format!("{keys} additional_target=input_layernorm trainable_tokens={ids}")).ok());
    assert!(!told.contains("ignored"), "{told}");
}

#[test]
fn an_untied_model_trains_the_named_rows_of_both_matrices_and_no_others() {
    let work = Workdir::new();
    work.train(&format!("{NEW} lora_target=q_proj trainable_tokens=<|im_end|>,1,2")).ok();
    let indices = json!({ "model.embed_tokens": [2, 1], "lm_head": [2, 1] });
    assert_eq!(work.json("output/adapter_config.json")["trainable_token_indices"], indices);
    work.ask("export output export_dir=merged infer_dtype=float32").ok();
    work.ask("export model export_dir=plain infer_dtype=float32").ok();
    let [merged, plain] =
        ["merged", "plain"].map(|folder| tensors::read(&work, &format!("{folder}/model.safetensors")));
    for name in [EMBEDDING, "lm_head.weight"] {
        let row_bytes = 4 * plain[name].shape[1];
        let rows = merged[name].bytes.chunks(row_bytes).zip(plain[name].bytes.chunks(row_bytes));
        let changed: Vec<_> = rows.enumerate().filter(|(_, (new, old))| new != old).map(|(id, _)| id).collect();
        assert_eq!(changed, [1, 2], "{name}");
    }
}

#[test]
fn the_remedy_for_untrained_markers_trains_them_and_ends_the_notice() {
    let work = Workdir::new();
    let told = notices(&work.train(&format!("{NEW} max_steps=1 trainable_tokens=untrained")).ok());
    assert!(told.contains("no marker of the template looks untrained"), "{told}");

    let mut weights = tensors::read(&work, "model/model.safetensors");
    let embedding = weights.get_mut(EMBEDDING).unwrap();
    let row_bytes = embedding.bytes.len() / embedding.shape[0];
    embedding.bytes[..3 * row_bytes].fill(0);
    tensors::write(&work, "model/model.safetensors", &weights);
    let told = notices(&work.train(&format!("{NEW} max_steps=1")).ok());
    assert!(told.contains("set `trainable_tokens: untrained`"), "{told}");
    for keys in ["additional_target=embed_tokens,lm_head", "trainable_tokens=untrained"] {
        let told = notices(&work.train(&format!("{NEW} max_steps=1 {keys}")).ok());
        assert!(!told.contains("untrained"), "{told}");
    }
    assert_eq!(work.json("output/adapter_config.json")["trainable_token_indices"]["lm_head"], json!([1, 2]));
}

#[test]
fn added_tokens_are_trained_in_whole_matrices_unless_their_rows_are_asked_for() {
    let work = Workdir::new();
    let keys = format!("{NEW} max_steps=1 add_special_tokens=<tool>");
    let whole = work.train(&keys).ok();
    assert!(notices(&whole).contains("resize_vocab trains all of embed_tokens and lm_head"), "{whole}");
    assert_eq!(work.json("output/adapter_config.json")["modules_to_save"], json!(["embed_tokens", "lm_head"]));
    work.train(&format!("{keys} trainable_tokens=new")).ok();
    let config = work.json("output/adapter_config.json");
    let new_id = bytes(&work.json("model/config.json"), "vocab_size");
    assert_eq!(config["modules_to_save"], json!(null));
    assert_eq!(config["trainable_token_indices"]["lm_head"][0], new_id);
}

#[test]
fn a_run_resumes_to_the_same_bits_and_only_with_the_same_modules_and_tokens() {
    let work = Workdir::of("llama3");
    let usual = "adapter_name_or_path=null quantization_bit=4 offload=all use_dora=true lora_dropout=0.1";
    let keys = format!("{usual} additional_target=norm trainable_tokens=<|im_end|>,1");
    let whole = work.train(&format!("{keys} output_dir=whole")).ok();
    work.train(&format!("{keys} stop_at_step=3")).ok();
    for (change, key) in
        [("trainable_tokens=2,3", "trainable_tokens"), ("additional_target=model.norm", "additional_target")]
    {
        work.train(&format!("{keys} {change}")).fails(2, "invalid", &[key]);
    }
    assert_same_metrics(&work.train(&keys).ok(), &whole);
    assert!(work.read(ADAPTER) == work.read("whole/adapter_model.safetensors"));
}

#[test]
fn a_trainer_samples_as_it_scores_and_loads_only_its_own_tokens() {
    let (work, _) = with_peft_adapters();
    let keys =
        json!({ "adapter_name_or_path": null, "trainable_tokens": ["<|im_end|>", 7], "additional_target": "norm" });
    let mut guest = Guest::with_trainer(&work, adapter_config(keys.clone()));
    guest.call(json!(["cross_entropy", batch(&work)]));
    guest.call(json!(["optim_step", 0.1]));
    let sampled = &guest.call(json!(["sample", [[2, 7, 9]], { "max_new_tokens": 1, "stop": [] }]))[0];
    let example = json!([{ "tokens": [2, 7, 9, sampled["tokens"][0]], "weights": [0, 0, 0, 1] }]);
    let scored = guest.call(json!(["log_probs", example]))[0][3].as_f64().unwrap();
    assert!((scored - sampled["log_probs"][0].as_f64().unwrap()).abs() < 1e-4);

    guest.call(json!(["save", "saves/first"]));
    guest.call(json!(["reset", adapter_config(keys.clone())]));
    guest.call(json!(["load", "saves/first"]));
    assert_eq!(guest.call(json!(["log_probs", example]))[0][3], scored);
    let other_tokens = merged(keys, json!({ "trainable_tokens": [7, 2] }));
    guest.call(json!(["reset", adapter_config(other_tokens)]));
    let refusal = guest.attempt(json!(["load", "saves/first"])).to_string();
    assert!(refusal.contains("does not hold the rows of the tokens [7, 2]"), "{refusal}");
}

#[test]
fn what_cannot_be_trained_is_refused_by_name() {
    let work = Workdir::of("qwen2");
    for (keys, parts) in [
        ("additional_target=wte", &["no module \"wte\"", "embed_tokens, input_layernorm, lm_head"][..]),
        ("additional_target=k_proj", &["model.layers.0.self_attn.k_proj.bias"]),
        ("additional_target=o_proj quantization_bit=4", &["o_proj", "quantized"]),
        ("additional_target=o_proj lora_target=o_proj", &["none is left for LoRA"]),
        ("trainable_tokens=100000", &["none for id 100000"]),
        ("trainable_tokens=-1", &["trainable_tokens", "expected"]),
        ("trainable_tokens=new", &["add_special_tokens"]),
        ("trainable_tokens=<nothing>", &["\"<nothing>\" is not one token"]),
        ("trainable_tokens=1 lora_target=lm_head", &["remove lm_head from lora_target"]),
        ("trainable_tokens=1 additional_target=embed_tokens,lm_head", &["remove one of the two keys"]),
    ] {
        work.train(&format!("{NEW} {keys}")).fails(2, "invalid", parts);
    }
    for (indices, part) in [(json!([1, 1]), "listed twice"), (json!({ "q_proj": [1] }), "rows of model.layers.0")] {
        work.edit_json("adapter/adapter_config.json", json!({ "trainable_token_indices": indices }));
        work.train("").fails(2, "invalid", &[part]);
    }
}
