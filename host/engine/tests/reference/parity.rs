//! Holds the engine to transformers, PEFT and bitsandbytes: log-probabilities, gradients and optimizer steps.

use std::fs;
use std::path::Path;
use std::process::Command;

use fthost_backend::{Candle, Compiler, Cpu, Cuda, DType, Device, Kernels, Quantization};
use fthost_engine::{Engine, Plan, StepResult};
use fthost_types::{DeviceKind, Strategy};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::case::{Case, adamw, families, floats, read_json, relative_error};

/// The limits of `tests/reference/README.md`.
struct Tolerances {
    loss: f64,
    log_prob: f32,
    gradient: f64,
    norm: f64,
    step_loss: f64,
    step_norm: f64,
    adapter: f64,
}

const F32: Tolerances = Tolerances {
    loss: 1e-5,
    log_prob: 1e-4,
    gradient: 1e-4,
    norm: 1e-5,
    step_loss: 5e-4,
    step_norm: 5e-4,
    adapter: 1e-2,
};
const BF16: Tolerances = Tolerances {
    loss: 3e-2,
    log_prob: 0.4,
    gradient: 0.15,
    norm: 2e-2,
    step_loss: 6e-2,
    step_norm: 6e-2,
    adapter: 0.2,
};

fn check_gradients(engine: &mut Engine, expected: &[u8], section: &str, limits: &Tolerances, label: &str) {
    for tensor in engine.params().named_tensors(engine.params().grads, "") {
        let name = tensor.name;
        let found = engine.device().read(tensor.buf).unwrap();
        let error = relative_error(&found, &floats(expected, &format!("{section}.grad.{name}")));
        assert!(error < limits.gradient, "{label}: the gradient of {name} is off by {error}");
    }
}

fn check_step(found: StepResult, expected: &Value, loss_limit: f64, norm_limit: f64, label: &str) {
    let loss_error = (found.loss - expected["loss"].as_f64().unwrap()).abs();
    let norm_error = (found.grad_norm / expected["grad_norm"].as_f64().unwrap() - 1.0).abs();
    assert!(loss_error < loss_limit && norm_error < norm_limit, "{label}: {found:?} against {expected}");
}

/// Takes the reference's optimizer steps, and compares everything on the way.
fn check_training(case: &Case, device: &mut Device, plan: &Plan, limits: &Tolerances, label: &str) {
    let numbers = read_json(case.folder.join("expected.json"));
    let tensors = fs::read(case.folder.join("expected.safetensors")).unwrap();
    let mut saved = Vec::new();
    case.with_engine(device, plan, |engine| {
        for (step, expected) in numbers["adamw"]["steps"].as_array().unwrap().iter().enumerate() {
            let log_probs = case.forward_backward(engine);
            if step == 0 {
                let of_row = |row| floats(&tensors, &format!("lora.log_probs.{row}"));
                let expected: Vec<_> = (0..case.rows.0.len()).flat_map(of_row).collect();
                assert_eq!(log_probs.len(), expected.len());
                let all_are_close = log_probs.iter().zip(&expected).all(|(a, b)| (a - b).abs() < limits.log_prob);
                assert!(all_are_close, "{label}: log-probs");
                check_gradients(engine, &tensors, "lora", limits, label);
            }
            let found = engine.optim_step(adamw(1e-2)).unwrap();
            if step == 0 {
                check_step(found, &numbers["lora"], limits.loss, limits.norm, label);
            }
            check_step(found, expected, limits.step_loss, limits.step_norm, label);
        }
        engine.save_params(&mut saved).unwrap();
    });

    let all = SafeTensors::deserialize(&tensors).unwrap();
    let names: Vec<_> = all.names().into_iter().filter_map(|name| name.strip_prefix("adamw.final.")).collect();
    assert_eq!(names.len(), SafeTensors::deserialize(&saved).unwrap().len());
    for name in names {
        let error = relative_error(&floats(&saved, name), &floats(&tensors, &format!("adamw.final.{name}")));
        assert!(error < limits.adapter, "{label}: the final {name} is off by {error}");
    }
}

fn nf4_case(activations: DType) -> Case {
    let mut case = Case::new("llama", activations);
    case.storage.quantization = Some(Quantization::Nf4);
    case
}

fn check_nf4(case: &Case, device: &mut Device, plan: &Plan, limits: &Tolerances, label: &str) {
    let numbers = read_json(case.folder.join("expected.json"));
    let tensors = fs::read(case.folder.join("expected.safetensors")).unwrap();
    case.with_engine(device, plan, |engine| {
        case.forward_backward(engine);
        check_gradients(engine, &tensors, "nf4", limits, label);
        check_step(engine.optim_step(adamw(0.0)).unwrap(), &numbers["nf4"], limits.loss, limits.norm, label);
    });
}

#[test]
fn nf4_has_the_codes_and_scales_of_bitsandbytes() {
    let files = ["model/model.safetensors", "expected.safetensors"]
        .map(|name| fs::read(nf4_case(DType::F32).folder.join(name)).unwrap());
    let [model, expected] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
    let names: Vec<_> = expected.names().into_iter().filter_map(|name| name.strip_prefix("nf4.packed.")).collect();
    assert!(names.len() >= 14);
    for name in names {
        let stored = model.tensor(name).unwrap().data();
        let values: Vec<_> =
            stored.as_chunks().0.iter().map(|[low, high]| f32::from_le_bytes([0, 0, *low, *high])).collect();
        let mut group = vec![0; Quantization::Nf4.group_bytes(1)];
        Quantization::Nf4.encode(&values, 0.0, &mut group);
        let [packed, absmax] =
            ["packed", "absmax"].map(|kind| expected.tensor(&format!("nf4.{kind}.{name}")).unwrap().data());
        let (codes, scales) = group.split_at(Quantization::Nf4.group_values(1) / 2);
        assert!(codes.starts_with(packed) && scales.starts_with(absmax), "{name}");
    }
}

/// Each device has exactly the arena that was planned.
fn every_family_matches(activations: DType, limits: &Tolerances) {
    let all_kernels = || Kernels::available().into_iter().chain([Kernels::EMULATED_AVX512]);
    for family in families() {
        let case = Case::new(&family, activations);
        let plans = case.plans();
        let fastest = plans.last().unwrap();
        let mut awkward = fastest.clone();
        awkward.strategy = Strategy { kept_layers: 1, mlp_chunk_tokens: 29, loss_chunk_tokens: 13, ..fastest.strategy };
        for kernels in all_kernels() {
            for plan in [&plans[0], fastest, &awkward] {
                let label = format!("{family} on {kernels} with {:?}", plan.strategy);
                check_training(&case, &mut Cpu::device(plan.layout, 2, kernels).unwrap(), plan, limits, &label);
            }
        }
        check_training(&case, &mut Candle::device(fastest.layout), fastest, limits, &format!("{family} on candle"));
    }
    let case = nf4_case(activations);
    let plan = &case.plans()[0];
    for kernels in all_kernels() {
        let label = format!("nf4 on {kernels}");
        check_nf4(&case, &mut Cpu::device(plan.layout, 2, kernels).unwrap(), plan, limits, &label);
    }
    check_nf4(&case, &mut Candle::device(plan.layout), plan, limits, "nf4 on candle");
}

#[test]
fn every_family_matches_in_f32() {
    every_family_matches(DType::F32, &F32);
}

#[test]
fn every_family_matches_in_bf16() {
    every_family_matches(DType::Bf16, &BF16);
}

/// Runs the calling test again, in a process that has the emulated CUDA driver.
fn rerun_under_emulated_cuda() {
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/with-emulated-cuda"))
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .output()
        .unwrap();
    let shown = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && shown.contains("1 passed"), "{shown}");
}

fn every_family_matches_on_emulated_cuda(activations: DType, limits: &Tolerances) {
    if std::env::var_os("EMULATED_CUDA_STATE").is_none() {
        return rerun_under_emulated_cuda();
    }
    let gpu = |plan: &Plan| Cuda::device(plan.layout, &Compiler::default(), false).unwrap();
    for (index, family) in families().into_iter().enumerate() {
        let mut case = Case::new(&family, activations);
        case.device_kind = DeviceKind::Cuda;
        // Emulation is slow, so the families take turns with the leanest plan and the fastest.
        let plans = case.plans();
        let plan = &plans[index % 2 * (plans.len() - 1)];
        let device: &mut Device = &mut gpu(plan);
        check_training(&case, device, plan, limits, &format!("{family} on CUDA with {:?}", plan.strategy));
        assert_eq!(device.take_notices(), [""; 0]);
    }
    let mut case = nf4_case(activations);
    case.device_kind = DeviceKind::Cuda;
    let plan = &case.plans()[0];
    check_nf4(&case, &mut gpu(plan), plan, limits, "nf4 on CUDA");
}

#[test]
fn every_family_matches_in_f32_on_emulated_cuda() {
    every_family_matches_on_emulated_cuda(DType::F32, &F32);
}

#[test]
fn every_family_matches_in_bf16_on_emulated_cuda() {
    every_family_matches_on_emulated_cuda(DType::Bf16, &BF16);
}
