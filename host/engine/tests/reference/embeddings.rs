//! Modules that are trained whole, and trained rows of tokens. `make_trained_modules.py` wrote the expected values.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use fthost_backend::{Buf, Candle, Compiler, Cuda, DType, Device};
use fthost_engine::{Engine, Plan};
use fthost_model::{LoraLayout, Targets};
use fthost_types::{AdamWConfig, DeviceKind, Offload, Policy, Strategy};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

use crate::case::{Case, adamw, cpu, floats, forward_backward, open_adapter, open_base, read_json, relative_error};
use crate::edited::copy_of;
use crate::parity::{BF16, F32, Tolerances, rerun_under_emulated_cuda};

const SKETCH_SIZE: u64 = 16;

/// The expected values belong to the models in the repository, whatever `FTHOST_REFERENCE` says.
fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference").join(name)
}

fn references() -> Vec<(String, Value)> {
    read_json(stored("trained_modules/cases.json")).as_object().unwrap().clone().into_iter().collect()
}

fn parsed<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// The products of `values` with the script's patterns of signs.
fn sketch(values: &[f32]) -> Vec<f32> {
    let product = |pattern: u64| {
        let sign = |index: u64| 1.0 - 2.0 * ((((index * index + index) * 2_654_435_761) >> (16 + pattern)) & 1) as f64;
        (0..).zip(values).map(|(index, value)| sign(index) * f64::from(*value)).sum::<f64>() as f32
    };
    (0..SKETCH_SIZE).map(product).collect()
}

/// Makes a new adapter with the reference's settings, and gives each row the padding token as the script does.
fn case_of(reference: &Value, activations: DType) -> Case {
    let folder = stored(reference["family"].as_str().unwrap());
    let targets = Targets::Named(parsed(&reference["lora_target"]));
    let modules: Vec<String> = parsed(&reference["additional_target"]);
    let ids: Vec<u32> = parsed(&reference["tokens"]);
    let mut case = Case::new(folder.to_str().unwrap(), activations)
        .with_new_adapter(targets, 0.0)
        .with_trained_modules(&modules, &ids);
    for row in &mut case.rows.0 {
        row.ids[2] = 0;
    }
    case
}

/// Compares the tensors in `flat` that are not LoRA's with their `expected` sketches.
fn check_sketches(engine: &mut Engine, flat: Buf, expected: &Value, limit: f64, label: &str) {
    let mut tensors = engine.params().named_tensors(flat, "");
    tensors.retain(|tensor| !tensor.name.contains(".lora_"));
    assert_eq!(tensors.len(), expected.as_object().unwrap().len(), "{label}");
    for tensor in tensors {
        let found = sketch(&engine.device().read(tensor.buf).unwrap());
        let error = relative_error(&found, &parsed::<Vec<f32>>(&expected[&tensor.name]));
        assert!(error < limit, "{label}: {} is off by {error}", tensor.name);
    }
}

fn check_training(case: &Case, reference: &Value, device: &mut Device, plan: &Plan, limits: &Tolerances, label: &str) {
    let config = AdamWConfig { weight_decay: parsed(&reference["weight_decay"]), ..adamw(1e-2) };
    case.with_engine(device, plan, |engine| {
        for (step, expected) in reference["steps"].as_array().unwrap().iter().enumerate() {
            case.forward_backward(engine);
            let mut loss_limit = limits.step_loss;
            let mut norm_limit = limits.step_norm;
            if step == 0 {
                check_sketches(engine, engine.params().grads, &reference["grads"], limits.gradient, label);
                loss_limit = limits.loss;
                norm_limit = limits.norm;
            }
            let found = engine.optim_step(config).unwrap();
            let loss_error = (found.loss - parsed::<f64>(&expected["loss"])).abs();
            let norm_error = (found.grad_norm / parsed::<f64>(&expected["grad_norm"]) - 1.0).abs();
            assert!(loss_error < loss_limit && norm_error < norm_limit, "{label}: {found:?} against {expected}");
        }
        check_sketches(engine, engine.params().values, &reference["final"], limits.adapter, label);
    });
}

/// Each device has exactly the arena that was planned.
fn every_case_matches(activations: DType, limits: &Tolerances) {
    for (name, reference) in references() {
        let case = case_of(&reference, activations);
        let plans = case.plans();
        let fastest = plans.last().unwrap();
        let mut awkward = fastest.clone();
        awkward.strategy = Strategy { kept_layers: 1, mlp_chunk_tokens: 29, loss_chunk_tokens: 13, ..fastest.strategy };
        for plan in [&plans[0], fastest, &awkward] {
            let label = format!("{name} with {:?}", plan.strategy);
            check_training(&case, &reference, &mut cpu(plan), plan, limits, &label);
        }
        let candle: &mut Device = &mut Candle::device(fastest.layout);
        check_training(&case, &reference, candle, fastest, limits, &format!("{name} on candle"));
    }
}

#[test]
fn trained_modules_match_peft_in_f32() {
    every_case_matches(DType::F32, &F32);
}

#[test]
fn trained_modules_match_peft_in_bf16() {
    every_case_matches(DType::Bf16, &BF16);
}

#[test]
fn trained_modules_match_peft_on_emulated_cuda() {
    if std::env::var_os("EMULATED_CUDA_STATE").is_none() {
        return rerun_under_emulated_cuda();
    }
    // Emulation is slow, so these cases are those that use operations which the others do not.
    let is_chosen = |name: &str| ["linear_layers", "per_layer_inputs", "gemma3", "tied_rows"].contains(&name);
    for (name, reference) in references().into_iter().filter(|(name, _)| is_chosen(name)) {
        for (activations, limits) in [(DType::F32, &F32), (DType::Bf16, &BF16)] {
            let mut case = case_of(&reference, activations);
            case.device_kind = DeviceKind::Cuda;
            let plan = &case.plans()[0];
            let device: &mut Device = &mut Cuda::device(plan.layout, &Compiler::default(), false).unwrap();
            check_training(&case, &reference, device, plan, limits, &format!("{name} on CUDA in {activations:?}"));
        }
    }
}

#[test]
fn offloading_changes_no_bit_of_a_trained_modules_gradient() {
    for (name, reference) in references() {
        let mut case = case_of(&reference, DType::F32);
        let resident = forward_backward(&case, &case.plans()[0]);
        case.storage.offload = Offload::All;
        assert!(forward_backward(&case, &case.plans()[0]) == resident, "{name}");
    }
}

/// The references' rows are shorter than the chunks in which an embedding or a head's norm sums its gradient.
#[test]
fn the_gradient_of_a_long_micro_batch_is_the_sum_of_those_of_its_rows() {
    for (name, reference) in references() {
        let mut case = case_of(&reference, DType::F32);
        case.rows.0 = case.rows.0.iter().cycle().take(12).cloned().collect();
        let plans = case.plans();
        let fastest = plans.last().unwrap();
        let mut short = fastest.clone();
        short.strategy.micro_batch_tokens = case.rows.0.iter().map(|row| row.ids.len()).max().unwrap();
        let error = relative_error(&forward_backward(&case, fastest).1, &forward_backward(&case, &short).1);
        assert!(fastest.strategy.micro_batch_tokens > 256 && error < F32.gradient, "{name}: {error}");
    }
}

fn log_probs(case: &Case, engine: &mut Engine, policy: Policy) -> Vec<f32> {
    engine.log_probs(&case.rows, policy, 1.0).unwrap().into_iter().flatten().flatten().collect()
}

/// Copies the case's reference, with the adapter that the case has trained and `saved`.
fn copy_with_adapter(case: &Case, saved: &[u8]) -> TempDir {
    let copy = copy_of(case.folder.to_str().unwrap());
    let config = case.lora.layout.peft_config("model", None);
    std::fs::write(copy.path().join("adapter/adapter_config.json"), config.to_string()).unwrap();
    std::fs::write(copy.path().join("adapter/adapter_model.safetensors"), saved).unwrap();
    copy
}

#[test]
fn the_base_policy_switches_trained_modules_off_and_merging_keeps_them() {
    for (name, reference) in references() {
        let case = case_of(&reference, DType::F32);
        let plan = &case.plans()[0];
        let mut saved = Vec::new();
        let trained = case.with_engine(&mut cpu(plan), plan, |engine| {
            let before = log_probs(&case, engine, Policy::Current);
            case.forward_backward(engine);
            engine.optim_step(adamw(1e-2)).unwrap();
            let base = log_probs(&case, engine, Policy::Base);
            assert!(base.iter().zip(&before).all(|(a, b)| (a - b).abs() < F32.log_prob), "{name}");
            engine.save_params(&mut saved).unwrap();
            let trained = log_probs(&case, engine, Policy::Current);
            assert!(relative_error(&trained, &base) > 1e-3, "{name}");
            trained
        });
        for tensor in &case.lora.layout.trained_modules.tensors {
            assert_eq!(floats(&saved, &tensor.name).len(), tensor.shape.iter().product::<usize>());
        }

        let copy = copy_with_adapter(&case, &saved);
        let mut base = open_base(copy.path());
        base.merge(vec![open_adapter(copy.path())]).unwrap();
        // The new adapter on top has to start from the merged weights.
        let mut merged = case_of(&reference, DType::F32);
        merged.base = Rc::new(base);
        merged.lora.base = Rc::clone(&merged.base);
        merged.lora.layout = LoraLayout::new(&merged.base, &case.lora.layout.spec).unwrap();
        let plan = &merged.plans()[0];
        merged.with_engine(&mut cpu(plan), plan, |engine| {
            for policy in [Policy::Base, Policy::Current] {
                let found = log_probs(&merged, engine, policy);
                assert!(found.iter().zip(&trained).all(|(a, b)| (a - b).abs() < F32.log_prob), "{name}, {policy:?}");
            }
        });
    }
}

/// Rows beside a whole head are refused in a tied model, but the first adapter has untied this one.
#[test]
fn an_adapter_merges_on_top_of_the_one_that_untied_the_model_for_it() {
    let with_merged = |copies: &[TempDir]| {
        let mut case = Case::new("llama3", DType::F32);
        let mut base = open_base(&case.folder);
        base.merge(copies.iter().map(|copy| open_adapter(copy.path())).collect()).unwrap();
        case.base = Rc::new(base);
        case.lora.base = Rc::clone(&case.base);
        case.with_new_adapter(Targets::All, 0.0)
    };
    let mut copies = Vec::new();
    let mut trained = Vec::new();
    for ids in [&[][..], &[1, 2]] {
        let case = with_merged(&copies).with_trained_modules(&["lm_head"], ids);
        let plan = &case.plans()[0];
        let mut saved = Vec::new();
        trained = case.with_engine(&mut cpu(plan), plan, |engine| {
            case.forward_backward(engine);
            engine.optim_step(adamw(1e-2)).unwrap();
            engine.save_params(&mut saved).unwrap();
            log_probs(&case, engine, Policy::Current)
        });
        copies.push(copy_with_adapter(&case, &saved));
    }
    let merged = with_merged(&copies);
    let (found, _) = forward_backward(&merged, &merged.plans()[0]);
    assert!(relative_error(&found, &trained) < f64::from(F32.log_prob));
}
