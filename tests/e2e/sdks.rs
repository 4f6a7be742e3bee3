//! The Rust SDK's own test, and the examples that write their own loop, on the tiny reference model.

use std::fs;

use serde_json::{Value, json};

use crate::guest::build;
use crate::workdir::{Workdir, merged, repository};

/// Builds a guest package, runs it to a successful end, and returns what it printed.
fn run(work: &Workdir, package: &str) -> String {
    let output = work.fthost("run").arg(build(package)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the numbers that end an example's two lines, `before: ...` and `after: ...`.
fn before_and_after(shown: &str) -> [f64; 2] {
    let numbers: Vec<f64> = shown.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    numbers.try_into().unwrap()
}

fn copy_from_example(work: &Workdir, example: &str, file: &str) {
    work.write(file, fs::read(repository().join("examples").join(example).join(file)).unwrap());
}

/// Writes a config for the tiny model in place of an example's own.
fn write_config(work: &Workdir, file: &str, changes: Value) {
    let tiny = json!({ "model_name_or_path": "model", "template": "chatml", "cutoff_len": 128 });
    work.write(file, merged(tiny, changes).to_string());
}

fn log_entries(work: &Workdir, output_dir: &str) -> Vec<Value> {
    let log = String::from_utf8(work.read(&format!("{output_dir}/trainer_log.jsonl"))).unwrap();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_rust_sdk_passes_its_check() {
    assert_eq!(run(&Workdir::new(), "check-sdk"), "ok\n");
}

#[test]
fn the_distill_example_lowers_its_held_out_kl() {
    let work = Workdir::new();
    copy_from_example(&work, "distill", "questions.txt");
    write_config(&work, "teacher.yaml", json!({ "adapter_name_or_path": "adapter", "do_train": false }));
    write_config(&work, "student.yaml", json!({ "output_dir": "saves/distill" }));
    let [before, after] = before_and_after(&run(&work, "distill"));
    assert!(0.0 < after && after < before, "{before} became {after}");

    // A student that starts as its teacher has no divergence from it.
    write_config(&work, "teacher.yaml", json!({ "do_train": false }));
    assert_eq!(before_and_after(&run(&work, "distill"))[0], 0.0);
}

#[test]
fn the_dpo_example_raises_its_held_out_accuracy() {
    let work = Workdir::new();
    copy_from_example(&work, "dpo", "data/dataset_info.json");
    copy_from_example(&work, "dpo", "data/metric.jsonl");
    write_config(&work, "train.yaml", json!({ "dataset": "metric", "val_size": 24, "output_dir": "saves/dpo" }));
    let [before, after] = before_and_after(&run(&work, "dpo"));
    assert!(after > before, "{before} became {after}");
    assert!(log_entries(&work, "saves/dpo").last().unwrap()["rewards/margins"].as_f64().unwrap() > 0.0);
}

#[test]
fn the_grpo_example_logs_its_answers() {
    let work = Workdir::new();
    write_config(&work, "train.yaml", json!({ "output_dir": "saves/grpo" }));
    run(&work, "grpo");
    let entries = log_entries(&work, "saves/grpo");
    assert_eq!(entries.len(), 12);
    for entry in entries {
        assert!(entry["question"].as_str().unwrap().starts_with("What is ") && entry["reward"].is_number());
        assert_eq!(entry["answers"].as_array().unwrap().len(), 8);
    }
}
