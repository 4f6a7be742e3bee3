//! Stages `dpo`, `kto` and `rm`.

mod parity;
mod ref_model;
mod resuming;
mod reward_model;

use std::process::Command;

use serde_json::Value;

use crate::every_family::references_with;
use crate::train::{ADAPTER, losses};
use crate::workdir::{Workdir, notices, repository};

pub const VALUE_HEAD: &str = "output/value_head.safetensors";
/// The keys that turn `preference.yaml`, whose stage is `dpo`, into a config of each stage.
pub const STAGES: [&str; 3] = ["stage=dpo", KTO, "stage=rm"];
const KTO: &str = "stage=kto dataset=feedback eval_dataset=held_out_feedback";

/// Copies a folder of `tests/reference` into the working folder, over what is there.
fn copy_reference(work: &Workdir, name: &str, destination: &str) {
    let source = repository().join("tests/reference").join(name).join(".");
    assert!(Command::new("cp").arg("-r").arg(source).arg(work.path(destination)).status().unwrap().success());
}

/// Returns a working folder with the family's model, and with the preference data and its config as `train.yaml`.
/// The adapter has a value head for `llama` beside it, and `qwen2` is there as a reference model.
pub fn with_preferences(family: &str) -> Workdir {
    let work = Workdir::of(family);
    copy_reference(&work, "preference", "");
    copy_reference(&work, "qwen2", "qwen2");
    work.write("train.yaml", [work.read("preference.yaml"), b"overwrite_output_dir: true\n".to_vec()].concat());
    work
}

/// Returns a report's training and evaluation entries, without their timings.
fn entries(report: &Value) -> Vec<Value> {
    let mut entries = ["log_history", "eval_history"].map(|key| report[key].as_array().unwrap().clone()).concat();
    for entry in &mut entries {
        entry.as_object_mut().unwrap().retain(|name, _| !name.ends_with("runtime") && !name.ends_with("per_second"));
    }
    entries
}

/// Checks that two reports log the same metrics up to rounding.
#[track_caller]
fn assert_same_entries(found: &Value, expected: &Value, label: &str) {
    let [found, expected] = [found, expected].map(entries);
    assert_eq!(found.len(), expected.len(), "{label}");
    for (found, expected) in found.iter().zip(&expected) {
        for (name, value) in expected.as_object().unwrap() {
            let [ours, theirs] = [&found[name], value].map(|value| value.as_f64().unwrap());
            assert!((ours - theirs).abs() < 5e-4 * theirs.abs().max(1.0), "{label}: {found} against {expected}");
        }
    }
}

#[test]
fn every_stage_trains_every_family() {
    for family in references_with("lora") {
        let work = with_preferences(&family);
        // The value head's dropout would hide so small a fall in the loss. Mamba-2's config is not strict JSON.
        let config = String::from_utf8(work.read("model/config.json")).unwrap();
        work.write("model/config.json", config.replacen('{', r#"{"summary_dropout_prob": 0,"#, 1));
        for (stage, first_loss) in STAGES.into_iter().zip([Some(2.0_f64.ln()), Some(0.5), None]) {
            let keys =
                "adapter_name_or_path=null max_samples=2 max_steps=2 warmup_steps=0 learning_rate=1e-4 cutoff_len=64";
            let losses = losses(&work.train(&format!("{stage} {keys}")).ok());
            let starts_at_reference = first_loss.is_none_or(|loss| (losses[0] - loss).abs() < 1e-5);
            assert!(starts_at_reference && losses[1] < losses[0], "{family} {stage}: {losses:?}");
        }
    }
}

#[test]
fn micro_batches_and_workers_change_only_rounding() {
    let work = with_preferences("llama");
    // Steps have four rows and then two, and the longest sequences are cut.
    let keys = "cutoff_len=48 eval_strategy=epoch pref_ftx=0.1 neftune_noise_alpha=1";
    for stage in STAGES {
        let train = |more: &str| work.train(&format!("{stage} {keys} {more}")).ok();
        let together = train("per_device_train_batch_size=4");
        let leanest = &work.ask(&format!("plan train.yaml {stage} {keys}")).ok()["leanest_bytes"];
        let on_four = train(&format!("per_device_train_batch_size=1 memory_budget={leanest} --device cpu,cpu,cpu,cpu"));
        assert_same_entries(&on_four, &together, stage);
    }
}

#[test]
fn offloading_changes_no_bit_of_a_quantized_run() {
    let work = with_preferences("llama");
    for stage in STAGES.into_iter().chain(["ref_model=qwen2/model ref_model_quantization_bit=8"]) {
        let result = |keys: &str| {
            let report = work.train(&format!("{stage} bf16=true quantization_bit=4 max_steps=3 {keys}")).ok();
            (entries(&report), work.read(ADAPTER))
        };
        assert!(result("offload=all") == result(""), "{stage}");
    }
}

#[test]
fn dpo_and_kto_train_without_dropout_and_say_so() {
    let work = with_preferences("llama");
    for stage in STAGES {
        let train =
            |dropout: f64| work.train(&format!("{stage} adapter_name_or_path=null lora_dropout={dropout}")).ok();
        let [without, with] = [0.0, 0.3].map(train);
        let is_zeroed = stage != "stage=rm";
        assert_eq!(losses(&with) == losses(&without), is_zeroed, "{stage}");
        assert_eq!(notices(&with).contains("lora_dropout ignored"), is_zeroed, "{stage}");
        assert!(!notices(&without).contains("lora_dropout"), "{stage}");
    }
}

#[test]
fn each_stage_plots_its_own_metric() {
    let plots = ["training_rewards_accuracies.png", "training_rewards_chosen.png", "training_eval_accuracy.png"];
    let work = with_preferences("llama");
    for (stage, plot) in STAGES.into_iter().zip(plots) {
        work.train(&format!("{stage} plot_loss=true eval_strategy=steps eval_steps=2")).ok();
        let files = work.listing("output");
        assert_eq!(plots.map(|name| files.contains_key(name)), plots.map(|name| name == plot), "{stage}");
    }
}

#[test]
fn each_dataset_and_the_whole_get_the_metrics_that_they_have_alone() {
    let work = with_preferences("llama");
    for (stage, dataset) in STAGES.into_iter().zip(["pairs", "feedback", "pairs"]) {
        let metrics = |keys: String| work.train(&format!("{stage} {keys} --device cpu,cpu")).ok()["metrics"].clone();
        let both = format!("eval_dataset=held_out_{dataset},{dataset}");
        let found = metrics(format!("{both} eval_on_each_dataset=true"));
        let mut alone = vec![(format!("eval_{dataset}_"), format!("eval_dataset={dataset}"))];
        if stage == KTO {
            // The key keeps KTO's mismatched replies within each dataset, so its whole is not that of a run without
            // the key. It still has one estimate over all rows, which are three of one dataset and six of the other.
            let kl = |prefix: &str| found[format!("eval_{prefix}kl")].as_f64().unwrap();
            let mean = (3.0 * kl("held_out_feedback_") + 6.0 * kl("feedback_")) / 9.0;
            assert!(kl("held_out_feedback_") > 0.0 && (kl("") - mean).abs() < 1e-4, "{found}");
        } else {
            alone.push(("eval_".to_owned(), both));
        }
        for (prefix, keys) in alone {
            for (name, expected) in metrics(keys).as_object().unwrap() {
                let name = name.replacen("eval_", &prefix, 1);
                let difference = found[&name].as_f64().unwrap() - expected.as_f64().unwrap();
                assert!(difference.abs() < 1e-4, "{stage}: {name} is not {expected} in {found}");
            }
        }
    }
}
