//! RoPE's scaling from outside: in the references, through the key `rope_scaling` in every kind of job, and in exports.

use serde_json::{Value, json};

use crate::export::{eval_loss, lines};
use crate::guest::Guest;
use crate::released::releases;
use crate::train::{assert_as_llamafactory, losses};
use crate::trainers::adapter_config;
use crate::workdir::{Workdir, merged, notices};

/// These keys ask for the scaling that `qwen3_yarn` has in its config: 1,000 tokens need 4 times its 256.
const YARN_KEYS: &str = "rope_scaling=yarn cutoff_len=1000";

/// Returns the reference `qwen3_yarn` without the scaling in its config.
fn unscaled_model() -> Workdir {
    let work = Workdir::of("qwen3_yarn");
    work.edit_json("model/config.json", json!({ "rope_scaling": null }));
    work
}

/// A reference only proves a trait if the trait moves its loss by more than the tolerance.
#[test]
fn each_reference_notices_when_one_of_its_traits_is_switched_off() {
    let ones = json!(vec![1; 7]);
    for (family, pointer, value) in [
        ("qwen3_yarn", "/rope_scaling", Value::Null),
        ("qwen3_yarn", "/rope_scaling", json!({ "type": "yarn", "factor": 4, "attention_factor": 1 })),
        ("qwen3_yarn", "/rope_scaling", json!({ "type": "yarn", "factor": 4, "truncate": false })),
        ("ministral3", "/rope_parameters/llama_4_scaling_beta", json!(0)),
        ("ministral3", "/rope_parameters/mscale_all_dim", Value::Null),
        ("ministral3", "/rope_parameters/beta_fast", Value::Null),
        ("ministral3", "/rope_parameters/beta_slow", Value::Null),
        ("ministral3", "/rope_parameters/truncate", json!(true)),
        ("phi3", "/sliding_window", Value::Null),
        ("phi4_mini", "/rope_scaling/short_factor", ones.clone()),
        ("phi4_mini", "/rope_scaling/long_factor", ones),
        // This leaves longrope without its attention factor.
        ("phi4_mini", "/max_position_embeddings", json!(32)),
    ] {
        let work = Workdir::of(family);
        let mut config = work.json("model/config.json");
        *config.pointer_mut(pointer).unwrap() = value;
        work.write("model/config.json", config.to_string());
        let found = losses(&work.train("max_steps=1").ok())[0];
        let expected = work.json("expected.json")["llamafactory"]["steps"][0]["loss"].as_f64().unwrap();
        assert!((found - expected).abs() > 5e-4, "{found} against {expected} with {config}");
    }
}

#[test]
fn the_key_trains_as_the_same_scaling_in_the_models_config_does() {
    let work = unscaled_model();
    let report = work.train(YARN_KEYS).ok();
    assert_as_llamafactory(&work, &report, YARN_KEYS);
    let notices = notices(&report);
    assert!(notices.contains("yarn with factor 4 gives the model a context of 1024 tokens"), "{notices}");
    assert!(!notices.contains("past the model's context"), "{notices}");
}

#[test]
fn the_key_is_honoured_or_the_user_is_told() {
    for (family, keys, notice) in [
        ("llama", "rope_scaling=yarn", "rope_scaling ignored: cutoff_len is within"),
        ("llama3", "rope_scaling=linear", "factor 8 gives the model a context of 256 tokens, in place of"),
        ("mamba2", YARN_KEYS, "rope_scaling ignored: mamba2"),
    ] {
        let notices = notices(&Workdir::of(family).train(&format!("max_steps=1 {keys}")).ok());
        assert!(notices.contains(notice), "{notices}");
    }
    Workdir::new().train("rope_scaling=dynamic").fails(2, "invalid", &["rope_scaling", "dynamic", "yarn"]);
    for family in ["phi3", "ministral3"] {
        Workdir::of(family).train(YARN_KEYS).fails(2, "invalid", &["rope_scaling", family]);
    }
}

#[test]
fn a_checkpoint_resumes_only_with_its_own_scaling() {
    let work = unscaled_model();
    work.train(&format!("{YARN_KEYS} stop_at_step=3")).ok();
    for keys in ["", "rope_scaling=yarn cutoff_len=700", "rope_scaling=linear cutoff_len=1000"] {
        work.train(keys).fails(2, "invalid", &[r#"rope_scaling was "yarn with factor 4""#]);
    }
    let report = work.train("rope_scaling=yarn cutoff_len=900").ok();
    assert_eq!(report["resumed_from_step"], 3);
    assert_as_llamafactory(&work, &report, "resumed");

    for (_, work) in releases() {
        work.train(YARN_KEYS).fails(2, "invalid", &["rope_scaling was null"]);
    }
}

#[test]
fn evaluation_export_and_chat_take_the_adapters_scaling() {
    let work = unscaled_model();
    work.train(YARN_KEYS).ok();
    let trained_loss = eval_loss(&work, &format!("adapter_name_or_path=output {YARN_KEYS}"));
    assert_eq!(eval_loss(&work, "adapter_name_or_path=output"), trained_loss);
    let unscaled_loss = eval_loss(&work, "adapter_name_or_path=output rope_scaling=yarn");
    assert!((unscaled_loss - trained_loss).abs() > 1e-2);

    for keys in ["", "rope_scaling=yarn"] {
        work.ask(&format!("export output export_dir=merged infer_dtype=float32 {keys}")).ok();
        let config = work.json("merged/config.json");
        let scaling = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256 });
        assert_eq!([&config["rope_scaling"], &config["max_position_embeddings"]], [&scaling, &json!(1024)]);
        let merged_loss = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null");
        assert!((merged_loss - trained_loss).abs() < 1e-4);
    }
    let overridden = notices(&work.ask("export output export_dir=other rope_scaling=linear").ok());
    assert!(overridden.contains("was yarn with factor 4 when the adapter was trained, and is linear with factor 2"));

    // The scaling matters most at late positions, so the conversation is long.
    let messages = "Where do otters sleep? Sort the words: pear, apple, fig.\n".repeat(4);
    let reply = |arguments: &str| {
        lines(&work, &format!("chat {arguments} template=chatml do_sample=false max_new_tokens=30 --json"), &messages)
    };
    assert_eq!(reply("output"), reply("merged"));
    assert_eq!(reply("output rope_scaling=yarn"), reply("merged"));
    assert_ne!(reply("output rope_scaling=linear"), reply("merged"));
}

#[test]
fn without_a_record_a_chat_doubles_the_context_and_an_export_follows_cutoff_len() {
    let work = unscaled_model();
    let chat = work.fthost(&format!("chat model {YARN_KEYS}")).stdin(std::process::Stdio::null()).output().unwrap();
    let shown = String::from_utf8(chat.stderr).unwrap();
    assert!(shown.contains("yarn with factor 2") && shown.contains("past the model's context of 512"), "{shown}");
    for (keys, factor) in [("rope_scaling=yarn", 2.0), (YARN_KEYS, 4.0)] {
        work.ask(&format!("export model export_dir=merged {keys}")).ok();
        assert_eq!(work.json("merged/config.json")["rope_scaling"]["factor"], factor);
    }
}

#[test]
fn a_trainer_scales_by_the_key_and_keeps_its_scaling() {
    let config = adapter_config(json!({ "rope_scaling": "yarn", "cutoff_len": 1000 }));
    let score = json!(["log_probs", [{ "tokens": [5, 6, 7, 8], "weights": [0, 1, 1, 1] }]]);
    let scaled_model = Workdir::of("qwen3_yarn");
    let expected =
        Guest::with_trainer(&scaled_model, adapter_config(json!({ "cutoff_len": 1000 }))).call(score.clone());

    let work = unscaled_model();
    let mut guest = Guest::with_trainer(&work, config.clone());
    assert_eq!(guest.call(score.clone()), expected);
    let refusal = guest.attempt(json!(["reset", merged(config.clone(), json!({ "cutoff_len": 500 }))])).to_string();
    assert!(refusal.contains("rope_scaling must stay yarn with factor 4"), "{refusal}");
    guest.call(json!(["reset", merged(config, json!({ "cutoff_len": 900 }))]));
    assert_eq!(guest.call(score), expected);
    guest.call(json!(["save", "saves/scaled"]));
    let recorded = &work.json("saves/scaled/fthost.json")["trained_with"]["rope_scaling"];
    assert_eq!(*recorded, json!({ "method": "yarn", "factor": 4 }));
}

/// Returns the four bytes of a number in a GGUF file's metadata. They follow its key and four bytes of type.
fn gguf_number(file: &[u8], key: &str) -> [u8; 4] {
    let at = file.windows(key.len()).position(|bytes| bytes == key.as_bytes()).unwrap_or_else(|| panic!("no {key}"));
    file[at + key.len() + 4..][..4].try_into().unwrap()
}

fn has_bytes(file: &[u8], part: &[u8]) -> bool {
    file.windows(part.len()).any(|bytes| bytes == part)
}

#[test]
fn a_gguf_file_has_the_scaling_or_is_refused() {
    let export =
        |work: &Workdir, keys: &str| work.ask(&format!("export train.yaml export_dir=g export_gguf=f16 {keys}"));
    let float = |file: &[u8], key: &str| f32::from_le_bytes(gguf_number(file, key));
    let whole = |file: &[u8], key: &str| u32::from_le_bytes(gguf_number(file, key));

    let work = unscaled_model();
    export(&work, YARN_KEYS).ok();
    let file = work.read("g/model-f16.gguf");
    assert!(has_bytes(&file, b"yarn") && !has_bytes(&file, b"attn_factor"));
    assert_eq!(float(&file, "qwen3.rope.scaling.factor"), 4.0);
    assert_eq!(whole(&file, "qwen3.rope.scaling.original_context_length"), 256);
    assert_eq!(whole(&file, "qwen3.context_length"), 1024);
    export(&work, "rope_scaling=llama3 cutoff_len=1000").fails(2, "invalid", &["qwen3", "llama3"]);
    work.edit_json("model/config.json", json!({ "rope_scaling": { "type": "yarn", "factor": 4, "truncate": false } }));
    export(&work, "").fails(2, "invalid", &["YaRN", "truncate"]);

    let work = Workdir::of("phi4_mini");
    assert!(notices(&export(&work, "").ok()).contains("--ctx-size 32"));
    let file = work.read("g/model-f16.gguf");
    assert_eq!(whole(&file, "phi3.rope.dimension_count"), 14);
    assert_eq!(whole(&file, "phi3.rope.scaling.original_context_length"), 32);
    assert!((float(&file, "phi3.rope.scaling.attn_factor") - 1.6_f32.sqrt()).abs() < 1e-6);
    for side in ["long", "short"] {
        let factors = &work.json("model/config.json")["rope_scaling"][format!("{side}_factor")];
        let factors = factors.as_array().unwrap().iter().map(|factor| factor.as_f64().unwrap() as f32);
        assert!(has_bytes(&file, &factors.flat_map(f32::to_le_bytes).collect::<Vec<_>>()));
        assert!(has_bytes(&file, format!("rope_factors_{side}.weight").as_bytes()));
    }

    let work = Workdir::of("ministral3");
    export(&work, "").ok();
    let file = work.read("g/model-f16.gguf");
    assert!(has_bytes(&file, b"rope_freqs.weight") && has_bytes(&file, b"mistral3.rope.scaling.attn_factor"));
    assert_eq!(float(&file, "mistral3.attention.temperature_scale"), 0.2);
    assert_eq!(whole(&file, "mistral3.rope.scaling.original_context_length"), 23);
}
