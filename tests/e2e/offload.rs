//! Offloading layers and activations, to a file and to pinned host memory.

use serde_json::json;

use crate::budget::{bytes, train_watching_peak, with_large_model};
use crate::cuda::events;
use crate::guest::Guest;
use crate::models::{model_config, write_model};
use crate::train::{ADAPTER, losses};
use crate::trainers::{adapter_config, check_family};
use crate::workdir::{Answer, Workdir, merged};

/// Returns a working folder whose model has `layers` layers, so that offloaded layers reuse each other's slots.
fn deepened(family: &str, layers: usize) -> Workdir {
    let work = Workdir::of(family);
    let changes = json!({ "num_hidden_layers": layers, "tie_word_embeddings": false });
    write_model(&work, &merged(model_config(&work), changes), "F32");
    work
}

const KEYS: &str = "adapter_name_or_path=null lora_dropout=0.1 max_steps=3 warmup_steps=0 cutoff_len=64 val_size=2 \
                    eval_strategy=steps eval_steps=1 overwrite_output_dir=true per_device_train_batch_size=1 \
                    gradient_accumulation_steps=1";

#[test]
fn offloading_changes_no_bit_of_a_result_whose_chunks_stay_the_same() {
    for (family, layers, more) in
        [("llama", 1, ""), ("llama", 4, "bf16=true"), ("qwen2", 5, "quantization_bit=4"), ("mamba2", 3, "")]
    {
        let work = deepened(family, layers);
        let result =
            |keys: &str| (work.train(&format!("{KEYS} {more} {keys}")).ok()["eval_loss"].clone(), work.read(ADAPTER));
        let expected = result("");
        for keys in ["offload=activations", "offload=all", "use_unsloth_gc=true"] {
            assert!(result(keys) == expected, "{family} {keys}");
        }
        assert!(work.listing("../tmp").is_empty());
    }
}

#[test]
fn gpu_offload_copies_are_ordered_however_late_or_early_they_run_and_add_no_sync() {
    let work = deepened("llama", 5).with_gpus("8.0:2048");
    let result = |keys: &str, variable: &str| {
        let before = events(&work, "wait").len();
        let mut command = work.fthost("train train.yaml --device cuda --json");
        Answer::of(command.args(format!("{KEYS} {keys}").split_whitespace()).env(variable, "1")).ok();
        (work.read(ADAPTER), events(&work, "wait").len() - before)
    };
    let expected = result("", "LATE");
    for variable in ["LATE", "EMULATED_CUDA_EAGER"] {
        for keys in ["offload=activations", "offload=all"] {
            assert!(result(keys, variable) == expected, "{keys} {variable}");
        }
    }
    // A refusal makes the store two pieces.
    work.write("../cuda/fault", "cuMemHostAlloc 2 2");
    assert!(result("offload=all", "EMULATED_CUDA_EAGER") == expected);
}

/// Returns a working folder whose model's layers have weights that are most of its plan.
pub fn deep_and_wide() -> Workdir {
    let work = with_large_model();
    let deep = json!({ "num_hidden_layers": 30, "vocab_size": 1000 });
    write_model(&work, &merged(work.json("model/config.json"), deep), "F32");
    work
}

#[test]
fn a_model_trains_in_less_than_its_weights_take_and_a_refusal_says_so() {
    let work = deep_and_wide().with_tmpdir_on_disk();
    let weights = work.path("model/model.safetensors").metadata().unwrap().len();
    let budget = format!("max_steps=1 --memory {}", weights * 3 / 4);
    work.train(&budget).fails(3, "over-budget", &["offload=all", "of disk)"]);

    let plan = work.ask(&format!("plan train.yaml offload=all {budget}")).ok();
    let (report, seen) = train_watching_peak(&work, &format!("offload=all {budget}"));
    assert!(seen <= bytes(&plan, "planned_bytes") && bytes(&plan, "disk_bytes") > weights * 9 / 10, "{seen}: {plan}");
    assert!((losses(&report)[0] - losses(&work.train("max_steps=1").ok())[0]).abs() < 1e-5);
}

#[test]
fn offloading_to_a_tmpfs_is_in_the_plan_and_is_not_advised() {
    let Some(work) = deep_and_wide().with_tmpdir_in_memory() else { return };
    let weights = work.path("model/model.safetensors").metadata().unwrap().len();
    let plan = work.ask("plan train.yaml offload=all").ok();
    let part = plan["parts"].as_array().unwrap().iter().find(|part| part["name"] == "offload in tmpfs").unwrap();
    assert!(part["bytes"] == plan["disk_bytes"] && bytes(&plan, "leanest_bytes") > weights, "{plan}");
    let refusal = work.train(&format!("--memory {}", weights * 3 / 4)).fails(3, "over-budget", &["quantization_bit"]);
    assert!(!refusal["message"].as_str().unwrap().contains("offload"), "{refusal}");
}

#[test]
fn advice_to_offload_shows_the_host_memory_that_it_needs() {
    let work = Workdir::new();
    let llama_70b = json!({
        "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64,
        "num_key_value_heads": 8, "num_hidden_layers": 80, "vocab_size": 128256, "torch_dtype": "bfloat16",
    });
    work.write("70b/config.json", llama_70b.to_string());
    work.write("train.yaml", "{model_name_or_path: 70b, do_train: true, dataset: absent, bf16: true}");
    let command = "plan train.yaml --device cuda --memory 24GiB";
    let refused = work.ask(command).ok();
    let advice = refused["advice"].as_array().unwrap().iter().find(|advice| advice["change"] == "offload=all").unwrap();
    // The layers' weights alone are 127.5 GiB.
    let host_bytes = bytes(advice, "host_bytes");
    assert!(host_bytes > 127 << 30, "{advice}");
    let followed = work.ask(&format!("plan train.yaml offload=all --device cuda --memory {}", advice["leanest_bytes"]));
    assert_eq!(bytes(&followed.ok(), "host_bytes"), host_bytes);

    let table = String::from_utf8(work.fthost(command).output().unwrap().stdout).unwrap();
    let line = table.lines().find(|line| line.starts_with("  offload=all")).unwrap();
    let shown = format!("{:.2} GiB of the host's memory for each GPU", host_bytes as f64 / f64::from(1 << 30));
    assert!(line.contains(&shown), "{table}");
}

#[test]
fn a_run_is_refused_before_it_starts_if_the_disk_or_the_host_lacks_the_room() {
    let work = Workdir::new().with_gpus("8.0:4000000");
    work.edit_json("model/config.json", json!({ "num_hidden_layers": 500, "hidden_size": 16384, "head_dim": 16 }));
    std::fs::remove_file(work.path("model/model.safetensors")).unwrap();
    let keys = "adapter_name_or_path=null lora_rank=1 offload=activations cutoff_len=1000000 --device cuda";
    let plan = work.ask(&format!("plan train.yaml {keys}")).ok();
    assert!(plan["fits"] == false && plan["obstacle"].as_str().unwrap().contains("host's memory"), "{plan}");
    assert_eq!(work.ask(&format!("plan train.yaml {keys} --memory 3000GiB")).ok()["fits"], true);
    work.train(keys).fails(1, "failed", &["of the host's memory"]);
    assert_eq!(events(&work, "context"), []);

    let work = Workdir::new();
    work.train_with_file_size_limit(20_000, "offload=all").fails(1, "failed", &["offloading"]);
    Answer::of(work.fthost("train train.yaml offload=all --json").env("TMPDIR", "/proc")).fails(
        1,
        "failed",
        &["of disk", "TMPDIR"],
    );
    assert!(!work.path("output").exists());
}

#[test]
fn a_trainer_scores_trains_and_samples_with_everything_offloaded() {
    let work = Workdir::new();
    check_family(&work, "llama", "", json!({ "offload": "all" }));
    let answer = Guest::with_trainer(&work, adapter_config(json!({ "offload": "all" })))
        .attempt(json!(["reset", adapter_config(json!({}))]));
    assert!(answer["error"]["message"].as_str().unwrap().contains("offload must stay"), "{answer}");

    let work = deepened("llama", 5);
    let [kept, streamed] = ["none", "all"].map(|offload| {
        let mut guest = Guest::with_trainer(&work, json!({ "model_name_or_path": "model", "offload": offload }));
        guest.call(json!(["sample", [[5, 6, 7], [8]], { "max_new_tokens": 5 }]))
    });
    assert_eq!(kept, streamed);
}
