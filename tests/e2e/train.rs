//! `fthost train`: parity with LLaMA-Factory's reference runs, and the files that a run writes.

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::every_family::references_with;
use crate::workdir::Workdir;

pub const ADAPTER: &str = "output/adapter_model.safetensors";

/// Returns the values of an f32 tensor.
pub fn floats(file: &SafeTensors, name: &str) -> Vec<f64> {
    file.tensor(name).unwrap().data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes).into()).collect()
}

/// Returns the training loss of each entry in a report's log.
pub fn losses(report: &Value) -> Vec<f64> {
    report["log_history"].as_array().unwrap().iter().map(|entry| entry["loss"].as_f64().unwrap()).collect()
}

/// Checks that two reports count the same tokens, and log the same metrics up to rounding.
#[track_caller]
pub fn assert_same_metrics(found: &Value, expected: &Value) {
    let metrics = |report: &Value| -> Vec<f64> {
        let entries = ["log_history", "eval_history"].into_iter().flat_map(|key| report[key].as_array().unwrap());
        let keys = ["step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss"];
        entries.flat_map(|entry| keys.into_iter().filter_map(|key| entry[key].as_f64())).collect()
    };
    let ours = metrics(found);
    let theirs = metrics(expected);
    let close = ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= 5e-4 * b.abs().min(1.0));
    assert!(close && ours.len() == theirs.len() && found["tokens"] == expected["tokens"], "{found} against {expected}");
}

/// Trains the family's config, and compares the run with LLaMA-Factory's. Emulated GPUs are provided if `arguments`
/// mention `cuda`.
pub fn matches_llamafactory(family: &str, arguments: &str) {
    let work = Workdir::of(family);
    let work = if arguments.contains("cuda") { work.with_gpus("8.9:4096,8.9:4096,8.9:4096") } else { work };
    assert_as_llamafactory(&work, &work.train(arguments).ok(), &format!("{family} {arguments}"));
}

/// Checks each step's metrics and the saved adapter against LLaMA-Factory's. `label` names the run in a failure, and
/// selects looser tolerances if it contains `bf16`.
pub fn assert_as_llamafactory(work: &Workdir, report: &Value, label: &str) {
    let (step_limit, adapter_limit) = if label.contains("bf16") { (6e-2, 0.2) } else { (5e-4, 1e-2) };
    let expected = work.json("expected.json");
    let found = report["log_history"].as_array().unwrap();
    let expected = expected["llamafactory"]["steps"].as_array().unwrap();
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let [loss, norm, rate] =
            ["loss", "grad_norm", "learning_rate"].map(|key| [found, expected].map(|step| step[key].as_f64().unwrap()));
        let close = (loss[0] - loss[1]).abs() < step_limit
            && (norm[0] / norm[1] - 1.0).abs() < step_limit
            && (rate[0] - rate[1]).abs() < 1e-12;
        assert!(close, "{label}: {found} against {expected}");
    }

    let files = [ADAPTER, "expected.safetensors"].map(|file| work.read(file));
    let [saved, expected] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
    let names: Vec<_> =
        expected.names().into_iter().filter_map(|name| name.strip_prefix("llamafactory.final.")).collect();
    assert_eq!(names.len(), saved.len());
    for name in names {
        let found = floats(&saved, name);
        let expected = floats(&expected, &format!("llamafactory.final.{name}"));
        let error = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>()
            / expected.iter().map(|b| b * b).sum::<f64>();
        assert!(error.sqrt() < adapter_limit, "{label}: {name} is off by {}", error.sqrt());
    }
}

#[test]
fn every_family_takes_llamafactorys_steps() {
    for family in references_with("llamafactory") {
        matches_llamafactory(&family, "");
        matches_llamafactory(&family, "bf16=true");
    }
}

#[test]
fn the_candle_engine_agrees() {
    matches_llamafactory("qwen3", "--engine candle");
}

#[test]
fn a_new_adapter_on_shuffled_rows_takes_llamafactorys_steps() {
    let keys = "adapter_name_or_path=null gradient_accumulation_steps=2 max_steps=-1 num_train_epochs=2.5 seed=7 use_rslora=true";
    // LLaMA-Factory 0.9.5 logged these for the same keys.
    let expected = [6.86646, 6.54241, 5.62810, 5.46017, 3.80723];
    let found = losses(&Workdir::new().train(keys).ok());
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-4),
        "{found:?}"
    );
}

#[test]
fn a_new_adapter_on_phi_has_llamafactorys_first_values() {
    // LLaMA-Factory 0.9.5 logged these. It draws the values of `o_proj` before those of `qkv_proj`.
    let expected = [6.82701, 6.82701, 6.30642, 5.23432, 4.46974, 4.08086];
    let found = losses(&Workdir::of("phi3").train("adapter_name_or_path=null").ok());
    assert!(found.len() == 6 && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-4), "{found:?}");
}

#[test]
fn threads_change_no_bit_and_the_batch_split_only_rounding() {
    let work = Workdir::new();
    let run = |arguments: &str| {
        let common = "adapter_name_or_path=null lora_dropout=0.2 overwrite_output_dir=true";
        (losses(&work.train(&format!("{common} {arguments}")).ok()), work.read(ADAPTER))
    };
    let one = run("--threads 1");
    assert!(one == run("--threads 3"));
    let (split, _) = run("per_device_train_batch_size=6 gradient_accumulation_steps=1 cutoff_len=64");
    assert!(one.0.iter().zip(&split).all(|(a, b)| (a - b).abs() < 1e-4), "{:?} against {split:?}", one.0);
}

#[test]
fn the_results_are_in_llamafactorys_files() {
    let work = Workdir::new();
    let every_step = losses(&work.train("output_dir=every").ok());
    let answer = work.train("logging_steps=4 logging_first_step=true flash_attn=fa2 ddp_timeout=5 lora_rank=16");
    assert!(
        answer.stderr.contains("flash_attn ignored") && answer.stderr.contains("lora_rank ignored"),
        "{}",
        answer.stderr
    );
    let report = answer.ok();
    assert_eq!(losses(&report), [every_step[0], every_step[1..4].iter().sum::<f64>() / 3.0]);
    assert_eq!(report["train_loss"], every_step.iter().sum::<f64>() / 6.0);

    let log: Vec<Value> = work
        .read("output/trainer_log.jsonl")
        .trim_ascii()
        .split(|byte| *byte == b'\n')
        .map(|line| serde_json::from_slice(line).unwrap())
        .collect();
    let shown: Vec<_> = log
        .iter()
        .map(|line| {
            json!([line["current_steps"], line["percentage"], line["lr"].is_number(), line["loss"].is_number()])
        })
        .collect();
    assert_eq!(json!(shown), json!([[1, 16.67, true, true], [4, 66.67, true, true], [6, 100.0, false, false]]));
    assert_eq!(log[2]["remaining_time"], "0:00:00");

    let state = work.json("output/trainer_state.json");
    let results = work.json("output/train_results.json");
    assert_eq!(
        (&state["global_step"], &state["epoch"], &state["log_history"][1]),
        (&json!(6), &json!(6.0), &report["log_history"][1])
    );
    assert_eq!([&results["train_loss"], &state["log_history"][2]["train_loss"]], [&report["train_loss"]; 2]);
    assert_eq!(work.json("output/all_results.json"), results);
    let adapter = work.json("output/adapter_config.json");
    assert_eq!(
        json!([adapter["r"], adapter["lora_alpha"], adapter["base_model_name_or_path"]]),
        json!([4, 8, "model"])
    );
    assert_eq!(work.read("output/tokenizer.json"), work.read("model/tokenizer.json"));
}

#[test]
fn our_own_adapter_can_be_trained_further_in_place() {
    let work = Workdir::new();
    work.train("adapter_name_or_path=null lora_target=layers.1.mlp.up_proj,lm_head").ok();
    let before = work.read(ADAPTER);
    work.train("adapter_name_or_path=output overwrite_output_dir=true learning_rate=0").ok();
    assert!(work.read(ADAPTER) == before);

    work.edit_json("output/fthost.json", json!({ "format_version": 2 }));
    work.train("adapter_name_or_path=output output_dir=other").fails(2, "invalid", &["format version 2"]);
}

#[test]
fn a_new_result_takes_no_tokenizer_file_from_the_one_it_replaces() {
    let work = Workdir::new();
    work.write("output/chat_template.jinja", "another model's");
    work.train("template=qwen").ok();
    assert!(!work.path("output/chat_template.jinja").exists());
}

#[test]
fn a_step_with_nothing_to_train_on_has_no_loss() {
    let work = Workdir::new();
    work.write("rows.json", r#"[{"instruction": "a", "output": "b c"}, {"instruction": "a", "output": ""}]"#);
    let one_row_a_step = "per_device_train_batch_size=1 gradient_accumulation_steps=1 max_steps=2";
    let report = work.train(&format!("dataset=rows.json template=empty {one_row_a_step}")).ok();
    assert_eq!(losses(&report), [report["train_loss"].as_f64().unwrap()]);
    assert!(report["notices"].to_string().contains("1 of 2 rows have no token to train on"));
}
