//! Holds each stage to the runs of LLaMA-Factory that `tests/reference/make_preference.py` records.

use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::{VALUE_HEAD, with_preferences};
use crate::train::{ADAPTER, floats};
use crate::workdir::Workdir;

const BIAS: &str = "v_head.summary.bias";

#[derive(Clone, Copy)]
struct Tolerances {
    loss: f64,
    tensor: f64,
    /// In bf16, a pair that is near a tie may fall on either side, so only losses and norms are compared.
    compares_every_metric: bool,
}

const F32: Tolerances = Tolerances { loss: 5e-4, tensor: 1e-2, compares_every_metric: true };
const BF16: Tolerances = Tolerances { loss: 6e-2, tensor: 0.2, compares_every_metric: false };

fn assert_same_metrics(found: &Value, expected: &Value, tolerances: Tolerances, label: &str) {
    for (name, theirs) in expected.as_object().unwrap() {
        let theirs = theirs.as_f64().unwrap();
        // LLaMA-Factory leaves the prefix off an evaluation's `kl`.
        let ours = found.get(name).or(found.get(format!("eval_{name}"))).and_then(Value::as_f64);
        let limit = match name.as_str() {
            "loss" | "eval_loss" => tolerances.loss,
            "grad_norm" => tolerances.loss * theirs,
            "learning_rate" => 1e-12,
            _ if tolerances.compares_every_metric => tolerances.loss * theirs.abs().max(1.0),
            _ => continue,
        };
        assert!(
            ours.is_some_and(|ours| (ours - theirs).abs() < limit),
            "{label}: {name} of {found} against {expected}"
        );
    }
}

fn assert_same_tensors(work: &Workdir, case: &str, tolerances: Tolerances, label: &str) {
    let expected = work.read("cases.safetensors");
    let expected = SafeTensors::deserialize(&expected).unwrap();
    let mut compared = 0;
    for path in [ADAPTER, VALUE_HEAD].into_iter().filter(|path| work.path(path).exists()) {
        let saved = work.read(path);
        let saved = SafeTensors::deserialize(&saved).unwrap();
        for name in saved.names() {
            let expected_name = format!("{case}.{name}");
            assert_eq!(saved.tensor(name).unwrap().shape(), expected.tensor(&expected_name).unwrap().shape());
            let ours = floats(&saved, name);
            let theirs = floats(&expected, &expected_name);
            let squared_error: f64 = ours.iter().zip(&theirs).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (squared_error / theirs.iter().map(|b| b * b).sum::<f64>()).sqrt();
            // The bias has no gradient, but in LLaMA-Factory Adam amplifies the rounding of that zero.
            assert!(error < tolerances.tensor || name == BIAS, "{label}: {name} is off by {error}");
            compared += 1;
        }
    }
    assert_eq!(compared, expected.names().iter().filter(|name| name.starts_with(&format!("{case}."))).count());
}

/// Compares the rewards without their bias. Both sides round to two decimals.
fn assert_same_predictions(work: &Workdir, case: &str, expected: &Value, label: &str) {
    let bias = |path: &str, name: &str| floats(&SafeTensors::deserialize(&work.read(path)).unwrap(), name)[0];
    let drift = bias("cases.safetensors", &format!("{case}.{BIAS}")) - bias(VALUE_HEAD, BIAS);
    let text = String::from_utf8(work.read("output/generated_predictions.jsonl")).unwrap();
    let found: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(found.len(), expected.as_array().unwrap().len());
    for (found, expected) in found.iter().zip(expected.as_array().unwrap()) {
        for side in ["chosen", "rejected"] {
            let error = found[side].as_f64().unwrap() + drift - expected[side].as_f64().unwrap();
            assert!(error.abs() < 0.011, "{label}: {found} against {expected}");
        }
    }
}

fn check_every_case(arguments: &str, tolerances: Tolerances) {
    let work = with_preferences("llama");
    let work = if arguments.contains("cuda") { work.with_gpus("8.9:4096,8.9:4096") } else { work };
    work.edit_json("model/config.json", json!({ "summary_dropout_prob": 0 }));
    for (case, expected) in work.json("cases.json").as_object().unwrap() {
        let Some(keys) = expected["keys"].as_object() else { continue };
        let keys: Vec<_> =
            keys.iter().map(|(key, value)| format!("{key}={}", value.to_string().trim_matches('"'))).collect();
        let label = &format!("{case} {arguments}");
        let report = work.train(&format!("{} {arguments}", keys.join(" "))).ok();

        let steps = report["log_history"].as_array().unwrap();
        assert_eq!(steps.len(), expected["steps"].as_array().unwrap().len());
        for (found, expected) in steps.iter().zip(expected["steps"].as_array().unwrap()) {
            assert_same_metrics(found, expected, tolerances, label);
        }
        assert_same_metrics(&work.json("output/eval_results.json"), &expected["evaluation"], tolerances, label);
        assert_same_tensors(&work, case, tolerances, label);
        if tolerances.compares_every_metric && expected["predictions"].is_array() {
            assert_same_predictions(&work, case, &expected["predictions"], label);
        }
    }
}

#[test]
fn every_case_takes_llamafactorys_steps() {
    check_every_case("", F32);
}

#[test]
fn every_case_takes_llamafactorys_steps_in_bf16() {
    check_every_case("bf16=true", BF16);
}

#[test]
fn every_case_takes_llamafactorys_steps_on_an_emulated_gpu() {
    check_every_case("--device cuda", F32);
}

#[test]
fn every_case_takes_llamafactorys_steps_on_two_workers() {
    check_every_case("--device cpu,cpu per_device_train_batch_size=1 gradient_accumulation_steps=3", F32);
    check_every_case("--device cuda,cuda per_device_train_batch_size=3", F32);
}
