//! The choice of the reference, and a `ref_model` that is apart from the policy.

use std::fs;

use serde_json::json;

use super::{KTO, assert_same_entries, copy_reference, entries, with_preferences};
use crate::budget::{bytes, train_watching_peak};
use crate::models::write_model;
use crate::train::{ADAPTER, losses};
use crate::workdir::{merged, notices};

#[test]
fn the_policys_own_base_as_ref_model_changes_no_bit() {
    let work = with_preferences("llama");
    for keys in ["stage=dpo", KTO, "offload=all quantization_bit=4"] {
        let result = |more: &str| {
            let report = work.train(&format!("{keys} per_device_train_batch_size=4 {more}")).ok();
            (entries(&report), work.read(ADAPTER))
        };
        let bits = if keys.contains("quantization_bit") { "4" } else { "none" };
        assert!(result(&format!("ref_model=model ref_model_quantization_bit={bits}")) == result(""), "{keys}");
    }
}

#[test]
fn a_continued_adapter_is_the_reference_only_if_the_config_says_so() {
    let work = with_preferences("llama");
    for (keys, is_reference) in
        [("", false), ("create_new_adapter=true", true), ("ref_model=model ref_model_adapters=adapter", true)]
    {
        let report = work.train(&format!("max_steps=1 {keys}")).ok();
        assert_eq!((losses(&report)[0] - 2.0_f64.ln()).abs() < 1e-5, is_reference, "{keys}");
        assert_eq!(notices(&report).contains("set `create_new_adapter: true`"), !is_reference, "{keys}");
    }
}

#[test]
fn an_evaluation_alone_gives_the_metrics_of_the_run() {
    let work = with_preferences("llama");
    for keys in ["stage=dpo", "ref_model=qwen2/model", KTO, "stage=rm"] {
        let trained = work.train(keys).ok();
        let evaluated =
            work.train(&format!("{keys} do_train=false adapter_name_or_path=output output_dir=scores")).ok();
        let last = merged(trained["eval_history"][0].clone(), json!({ "step": 0, "epoch": 0 }));
        assert_same_entries(&evaluated, &json!({ "log_history": [], "eval_history": [last] }), keys);
    }
}

#[test]
fn a_ref_model_with_another_vocabulary_is_refused() {
    let work = with_preferences("llama");
    copy_reference(&work, "phi3", "phi3");
    work.ask("plan train.yaml ref_model=phi3/model").fails(2, "invalid", &["ref_model", "another vocabulary"]);

    let mut tokenizer = work.json("qwen2/model/tokenizer.json");
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    work.write("qwen2/model/tokenizer.json", tokenizer.to_string());
    work.train("ref_model=qwen2/model").fails(2, "invalid", &["another vocabulary", "the policy's \"a\""]);

    // The same tokens in a file of other bytes are the same vocabulary.
    work.write("qwen2/model/tokenizer.json", work.json("model/tokenizer.json").to_string());
    work.train("ref_model=qwen2/model max_steps=1").ok();
    fs::remove_file(work.path("qwen2/model/tokenizer.json")).unwrap();
    assert!(notices(&work.train("ref_model=qwen2/model max_steps=1").ok()).contains("has no tokenizer"));
}

#[test]
fn a_fault_of_the_ref_model_names_its_own_key() {
    let work = with_preferences("llama");
    fs::remove_file(work.path("qwen2/model/model.safetensors")).unwrap();
    for (keys, start) in [
        ("ref_model=absent", "ref_model: "),
        ("ref_model=qwen2/model", "ref_model: "),
        ("ref_model=model ref_model_adapters=absent", "ref_model_adapters: "),
    ] {
        let answer = work.train(keys);
        let message = answer.json["error"]["message"].as_str().unwrap();
        assert!(message.starts_with(start) && !message.contains("name_or_path"), "{answer:?}");
    }
}

#[test]
fn a_ref_model_takes_memory_only_where_it_is_larger_than_the_policy() {
    let work = with_preferences("llama");
    copy_reference(&work, "llama", "small");
    let sizes = json!({ "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6 });
    write_model(&work, &merged(work.json("model/config.json"), sizes), "F32");
    let keys = "adapter_name_or_path=null max_steps=1 max_samples=1 cutoff_len=32";
    let leanest = |more: &str| bytes(&work.ask(&format!("plan train.yaml {keys} {more}")).ok(), "leanest_bytes");
    assert_eq!(leanest("ref_model=model"), leanest(""));

    let with_larger = "model_name_or_path=small/model ref_model=model";
    let budget = leanest(with_larger);
    assert!(leanest("model_name_or_path=small/model") + (64 << 20) < budget && budget < leanest(""));
    let (_, peak) = train_watching_peak(&work, &format!("{keys} {with_larger} --memory {budget}"));
    assert!(peak <= budget, "{peak} against {budget}");

    let too_little = format!("{keys} {with_larger} --memory {}", budget - (32 << 20));
    let refused = work.train(&too_little);
    assert!(refused.json.to_string().contains("ref_model_quantization_bit=8"), "{refused:?}");
    work.train(&format!("{too_little} ref_model_quantization_bit=8")).ok();
}

#[test]
fn a_quantized_policy_beside_a_ref_model_of_other_bits_gets_a_notice() {
    let work = with_preferences("llama");
    for (bits, is_told) in [("none", true), ("4", false)] {
        let keys = format!("quantization_bit=4 ref_model=model ref_model_quantization_bit={bits} max_steps=1");
        assert_eq!(notices(&work.train(&keys).ok()).contains("`ref_model_quantization_bit: 4`"), is_told, "{bits}");
    }
}
