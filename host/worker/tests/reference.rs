//! Holds the engine to transformers and PEFT on the models in `tests/reference`, and to its own plans.
//! `FTHOST_REFERENCE` names another folder made by `make_reference.py`.

use std::fs;
use std::path::{Path, PathBuf};

use fthost_backend::{Backend, Candle, Compiler, Cpu, Cuda, Device, Kernels, Quantization};
use fthost_config::Settings;
use fthost_files::Files;
use fthost_model::Batch;
use fthost_types::{Bytes, DeviceKind, Grants, Strategy};
use fthost_worker::{Candidate, ModelFiles, Planner, StepResult, TrainState};
use safetensors::SafeTensors;
use serde_json::{Value, json};

const FAMILIES: [&str; 11] = [
    "llama",
    "llama3",
    "llama_lm_head",
    "mistral",
    "qwen2",
    "qwen3",
    "head64",
    "head128",
    "mamba2",
    "mamba2_groups",
    "chatglm3",
];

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

struct Case {
    folder: PathBuf,
    settings: Settings,
    blueprint: ModelFiles,
    target: DeviceKind,
    rows: Vec<(Vec<u32>, Vec<Option<u32>>)>,
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn floats(file: &[u8], name: &str) -> Vec<f32> {
    let tensor = SafeTensors::deserialize(file).unwrap().tensor(name).unwrap();
    tensor.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    norm(&mut found.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied())
}

fn check_gradients(
    device: &mut Device,
    learner: &TrainState,
    expected: &[u8],
    section: &str,
    limits: &Tolerances,
    label: &str,
) {
    for (name, grad) in learner.adapter.tensors(learner.adapter.grads, "") {
        let error = relative_error(&device.read(grad).unwrap(), &floats(expected, &format!("{section}.grad.{name}")));
        assert!(error < limits.gradient, "{label}: the gradient of {name} is off by {error}");
    }
}

impl Case {
    fn new(family: &str, keys: Value) -> Self {
        let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference");
        let folder = std::env::var_os("FTHOST_REFERENCE").map_or(usual, PathBuf::from).join(family);
        let mut config = json!({
            "model_name_or_path": folder.join("model"), "adapter_name_or_path": folder.join("adapter"),
            "cutoff_len": 256, "per_device_train_batch_size": 2, "weight_decay": 0.01,
        });
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let files = Files::new(Grants::Everything);
        let settings = Settings::parse(&config.to_string()).unwrap();
        let blueprint =
            ModelFiles::read(|path| files.folder(path), files.folder(&folder.join("model")).unwrap(), &settings)
                .unwrap();
        let ids = |list: &Value| {
            list.as_array().unwrap().iter().map(|id| id.as_u64().map(|id| id as u32)).collect::<Vec<_>>()
        };
        let row = |row: &Value| (ids(&row["input_ids"]).into_iter().flatten().collect(), ids(&row["labels"]));
        let rows = read_json(folder.join("batch.json")).as_array().unwrap().iter().map(row).collect();
        Self { folder, settings, blueprint, target: DeviceKind::Cpu, rows }
    }

    fn candidates(&self) -> Vec<Candidate> {
        Planner::new(&self.blueprint, &self.settings, self.target, 2)
            .unwrap()
            .candidates(Bytes(u64::MAX), None)
            .unwrap()
    }

    /// Accumulates all the rows, as many at a time as the strategy allows, and returns their log-probabilities.
    fn accumulate(&self, device: &mut Device, learner: &TrainState, strategy: &Strategy) -> Vec<f32> {
        let weight = 1.0 / self.rows.iter().map(|(_, labels)| labels.iter().flatten().count()).sum::<usize>() as f32;
        let together = self.rows.iter().map(|(ids, _)| ids.len()).sum::<usize>() <= strategy.micro_batch_tokens;
        let numbered: Vec<_> = (0..).zip(&self.rows).collect();
        let mut log_probs = Vec::new();
        for rows in numbered.chunks(if together { numbered.len() } else { 1 }) {
            let mut batch = Batch::default();
            rows.iter().for_each(|(index, (ids, labels))| batch.push_row(ids, labels, weight, [42, 0, *index]));
            let pass = |device: &mut Device| {
                let inputs = batch.upload(device)?;
                learner.accumulate(device, &inputs, strategy)?;
                device.read(inputs.log_probs)
            };
            log_probs.extend(device.scope(pass).unwrap());
        }
        log_probs
    }

    fn check(&self, device: &mut Device, strategy: &Strategy, limits: &Tolerances, label: &str) {
        let facts = read_json(self.folder.join("expected.json"));
        let tensors = fs::read(self.folder.join("expected.safetensors")).unwrap();
        let mut learner = TrainState::load(device, &self.blueprint, &self.settings).unwrap();
        let close = |found: StepResult, expected: &Value, loss: f64, norm: f64| {
            let [expected_loss, expected_norm] = ["loss", "grad_norm"].map(|key| expected[key].as_f64().unwrap());
            let within =
                (found.loss - expected_loss).abs() < loss && (found.grad_norm / expected_norm - 1.0).abs() < norm;
            assert!(within, "{label}: {found:?} against {expected}");
        };

        for (step, expected) in facts["adamw"]["steps"].as_array().unwrap().iter().enumerate() {
            let log_probs = self.accumulate(device, &learner, strategy);
            if step == 0 {
                let expected: Vec<_> =
                    (0..self.rows.len()).flat_map(|row| floats(&tensors, &format!("lora.log_probs.{row}"))).collect();
                assert_eq!(log_probs.len(), expected.len());
                assert!(
                    log_probs.iter().zip(&expected).all(|(a, b)| (a - b).abs() < limits.log_prob),
                    "{label}: log-probs"
                );
                check_gradients(device, &learner, &tensors, "lora", limits, label);
            }
            let found = learner.update(device, self.settings.optimizer.at(1e-2)).unwrap();
            if step == 0 {
                close(found, &facts["lora"], limits.loss, limits.norm);
            }
            close(found, expected, limits.step_loss, limits.step_norm);
        }

        let mut saved = Vec::new();
        learner.adapter.write_weights(device, &mut saved).unwrap();
        let all = SafeTensors::deserialize(&tensors).unwrap();
        let names: Vec<_> = all.names().into_iter().filter_map(|name| name.strip_prefix("adamw.final.")).collect();
        assert_eq!(names.len(), SafeTensors::deserialize(&saved).unwrap().len());
        for name in names {
            let error = relative_error(&floats(&saved, name), &floats(&tensors, &format!("adamw.final.{name}")));
            assert!(error < limits.adapter, "{label}: the final {name} is off by {error}");
        }
    }
}

fn nf4_case(bf16: bool) -> Case {
    Case::new("llama", json!({ "bf16": bf16, "quantization_bit": 4, "double_quantization": false }))
}

fn check_nf4(case: &Case, device: &mut Device, strategy: &Strategy, limits: &Tolerances, label: &str) {
    let mut learner = TrainState::load(device, &case.blueprint, &case.settings).unwrap();
    case.accumulate(device, &learner, strategy);
    check_gradients(
        device,
        &learner,
        &fs::read(case.folder.join("expected.safetensors")).unwrap(),
        "nf4",
        limits,
        label,
    );
    let found = learner.update(device, case.settings.optimizer.at(0.0)).unwrap();
    let facts = read_json(case.folder.join("expected.json"));
    let [loss, norm] = ["loss", "grad_norm"].map(|key| facts["nf4"][key].as_f64().unwrap());
    assert!(
        (found.loss - loss).abs() < limits.loss && (found.grad_norm / norm - 1.0).abs() < limits.norm,
        "{label}: {found:?}"
    );
}

#[test]
fn nf4_has_the_codes_and_scales_of_bitsandbytes() {
    let files = ["model/model.safetensors", "expected.safetensors"]
        .map(|name| fs::read(nf4_case(false).folder.join(name)).unwrap());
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
fn every_family_matches(bf16: bool, limits: &Tolerances) {
    for family in FAMILIES {
        let case = Case::new(family, json!({ "bf16": bf16 }));
        let candidates = case.candidates();
        let leanest = &candidates[0];
        let fastest = candidates.last().unwrap();
        let awkward = Strategy { kept_layers: 1, mlp_chunk_tokens: 29, loss_chunk_tokens: 13, ..fastest.strategy };
        for kernels in Kernels::available().into_iter().chain([Kernels::EMULATED_AVX512]) {
            for (strategy, layout) in
                [(leanest.strategy, leanest.layout), (fastest.strategy, fastest.layout), (awkward, fastest.layout)]
            {
                let label = format!("{family} on {kernels} with {strategy:?}");
                case.check(&mut Cpu::device(layout, 2, kernels).unwrap(), &strategy, limits, &label);
            }
        }
        case.check(&mut Candle::device(fastest.layout), &fastest.strategy, limits, &format!("{family} on candle"));
    }
    let case = nf4_case(bf16);
    let Candidate { strategy, layout, .. } = case.candidates()[0];
    for kernels in Kernels::available().into_iter().chain([Kernels::EMULATED_AVX512]) {
        check_nf4(
            &case,
            &mut Cpu::device(layout, 2, kernels).unwrap(),
            &strategy,
            limits,
            &format!("nf4 on {kernels}"),
        );
    }
    check_nf4(&case, &mut Candle::device(layout), &strategy, limits, "nf4 on candle");
}

#[test]
fn every_family_matches_in_f32() {
    every_family_matches(false, &F32);
}

#[test]
fn every_family_matches_in_bf16() {
    every_family_matches(true, &BF16);
}

/// Runs the calling test again under the emulated driver, unless it is under it already.
fn every_family_matches_on_emulated_cuda(bf16: bool, limits: &Tolerances) {
    if std::env::var_os("EMULATED_CUDA_STATE").is_none() {
        let mut again =
            std::process::Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/with-emulated-cuda"));
        let output = again
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .output()
            .unwrap();
        let shown = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return assert!(output.status.success() && shown.contains("1 passed"), "{shown}");
    }
    for (index, family) in FAMILIES.into_iter().enumerate() {
        let case = Case { target: DeviceKind::Cuda, ..Case::new(family, json!({ "bf16": bf16 })) };
        // Emulation is slow, so the families take turns with the leanest plan and the fastest.
        let candidates = case.candidates();
        let Candidate { strategy, layout, .. } = candidates[index % 2 * (candidates.len() - 1)];
        let mut device = Cuda::device(layout, &Compiler::default(), false).unwrap();
        case.check(&mut device, &strategy, limits, &format!("{family} on CUDA with {strategy:?}"));
        assert_eq!(device.take_notices(), [""; 0]);
    }
    let case = Case { target: DeviceKind::Cuda, ..nf4_case(bf16) };
    let Candidate { strategy, layout, .. } = case.candidates()[0];
    check_nf4(&case, &mut Cuda::device(layout, &Compiler::default(), false).unwrap(), &strategy, limits, "nf4 on CUDA");
}

#[test]
fn every_family_matches_in_f32_on_emulated_cuda() {
    every_family_matches_on_emulated_cuda(false, &F32);
}

#[test]
fn every_family_matches_in_bf16_on_emulated_cuda() {
    every_family_matches_on_emulated_cuda(true, &BF16);
}

#[test]
fn every_plan_is_exact_for_its_fullest_batch() {
    let mut case = Case::new("qwen3", json!({ "adapter_name_or_path": null, "cutoff_len": 600, "lora_dropout": 0.1 }));
    let candidates = case.candidates();
    assert!(candidates.len() > 2);
    for Candidate { strategy, layout, .. } in candidates {
        case.rows = vec![(vec![5; 600], vec![Some(5); 600]); strategy.micro_batch_tokens / 600];
        let mut device = Cpu::device(layout, 2, Kernels::fastest()).unwrap();
        let learner = TrainState::load(&mut device, &case.blueprint, &case.settings).unwrap();
        case.accumulate(&mut device, &learner, &strategy);
        assert_eq!(device.take_peak(), layout);
    }
}

/// Hands `then` a new adapter with dropout, after one step has moved B off zero.
fn with_dropout(
    rate: f64,
    pick: impl Fn(Strategy) -> Strategy,
    then: impl FnOnce(&Case, &mut Device, &mut TrainState, &Strategy),
) {
    let keys = json!({ "adapter_name_or_path": null, "lora_dropout": rate, "lora_target": "q_proj,down_proj,lm_head" });
    let case = Case::new("llama", keys);
    let fastest = case.candidates().pop().unwrap();
    let mut device = Cpu::device(fastest.layout, 2, Kernels::fastest()).unwrap();
    let strategy = pick(fastest.strategy);
    let mut learner = TrainState::load(&mut device, &case.blueprint, &case.settings).unwrap();
    case.accumulate(&mut device, &learner, &fastest.strategy);
    learner.update(&mut device, case.settings.optimizer.at(0.1)).unwrap();
    then(&case, &mut device, &mut learner, &strategy);
}

#[test]
fn dropout_survives_recomputation_and_splitting() {
    let gradient = |rate, pick: fn(Strategy) -> Strategy| {
        let mut found = Vec::new();
        with_dropout(rate, pick, |case, device, learner, strategy| {
            case.accumulate(device, learner, strategy);
            found = device.read(learner.adapter.grads).unwrap();
        });
        found
    };
    let split = |_| Strategy { micro_batch_tokens: 1, kept_layers: 0, mlp_chunk_tokens: 11, loss_chunk_tokens: 7 };
    let whole = gradient(0.3, |fastest| fastest);
    assert!(relative_error(&gradient(0.3, split), &whole) < 1e-5);
    assert!(relative_error(&gradient(0.0, split), &whole) > 0.1);
}

#[test]
fn the_gradient_under_dropout_is_the_slope_of_the_loss() {
    with_dropout(
        0.3,
        |fastest| fastest,
        |case, device, learner, strategy| {
            case.accumulate(device, learner, strategy);
            let [values, gradient] =
                [learner.adapter.values, learner.adapter.grads].map(|buf| device.read(buf).unwrap());
            let norm = learner.update(device, case.settings.optimizer.at(0.0)).unwrap().grad_norm;
            let [ahead, behind] = [3e-3, -3e-3].map(|distance: f32| {
                let moved: Vec<_> =
                    values.iter().zip(&gradient).map(|(value, slope)| value + distance * slope / norm as f32).collect();
                device.write(learner.adapter.values, &moved).unwrap();
                case.accumulate(device, learner, strategy);
                learner.update(device, case.settings.optimizer.at(0.0)).unwrap().loss
            });
            assert!(((ahead - behind) / 6e-3 / norm - 1.0).abs() < 2e-3, "{ahead} - {behind} against {norm}");
        },
    );
}
