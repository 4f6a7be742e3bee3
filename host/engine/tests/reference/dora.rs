//! Holds DoRA to PEFT, on the data of `make_dora.py`, and every other way of computing it to that one.

use std::fs;
use std::rc::Rc;

use fthost_backend::{Candle, Compiler, Cuda, DType, Device, Quantization};
use fthost_engine::{Plan, Row, SampleRequest};
use fthost_model::{BaseModel, SamplingParams, Targets};
use fthost_types::{DeviceKind, Offload, Policy, Strategy};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::case::{
    Case, RowList, adamw, cpu, floats, forward_backward, open_adapter, open_base, read_json, reference_folder,
    relative_error,
};
use crate::edited::copy_of;
use crate::parity::{BF16, F32, Tolerances, rerun_under_emulated_cuda};

/// The references that `make_dora.py` has gradients for.
const MODELS: [&str; 12] = [
    "llama_lm_head",
    "qwen2",
    "phi3",
    "chatglm3",
    "mamba2",
    "lfm2_biases",
    "qwen3_5_text",
    "qwen3_5_moe",
    "gemma3_text",
    "gemma4_text",
    "gemma4_moe",
    "gpt_oss",
];
const DROPOUT: f64 = 0.2;
/// Each gradient is stored as this many sums: the i-th is over the elements whose index is i modulo this.
const SUMS: usize = 29;

/// Copies a reference, and makes its adapter DoRA, with the magnitudes that `make_dora.py` gives it.
fn copy_with_dora(family: &str, dropout: f64) -> TempDir {
    let copy = copy_of(family);
    let config_path = copy.path().join("adapter/adapter_config.json");
    let mut config = read_json(config_path.clone());
    config["use_dora"] = true.into();
    config["lora_dropout"] = dropout.into();
    // The reference's own files may be read-only, and a copy keeps that.
    fs::remove_file(&config_path).unwrap();
    fs::write(config_path, config.to_string()).unwrap();

    let weights_path = copy.path().join("adapter/adapter_model.safetensors");
    let file = fs::read(&weights_path).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    let mut magnitudes = Vec::new();
    for (name, b) in &tensors {
        if let Some(module) = name.strip_suffix(".lora_B.weight") {
            let values = (0..b.shape()[0]).map(|output| 0.75 + ((output + 3) % 7) as f32 / 8.0);
            let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
            magnitudes.push((format!("{module}.lora_magnitude_vector"), bytes));
        }
    }
    for (name, bytes) in &magnitudes {
        tensors.push((name.clone(), TensorView::new(Dtype::F32, vec![bytes.len() / 4], bytes).unwrap()));
    }
    fs::remove_file(&weights_path).unwrap();
    fs::write(weights_path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    copy
}

fn case_of(copy: &TempDir, activations: DType) -> Case {
    Case::new(copy.path().to_str().unwrap(), activations)
}

/// Calls `check` on each case that PEFT has computed, with the name of its tensors.
fn for_each_reference(activations: DType, mut check: impl FnMut(Case, &str)) {
    for family in MODELS {
        check(case_of(&copy_with_dora(family, 0.0), activations), &format!("{family}.plain"));
        check(case_of(&copy_with_dora(family, DROPOUT), activations), &format!("{family}.dropout"));
    }
    let copy = copy_with_dora("qwen2", DROPOUT);
    let mut case = case_of(&copy, activations);
    case.storage.quantization = Some(Quantization::Nf4);
    check(case, "qwen2.nf4");
}

fn folded(gradient: &[f32]) -> Vec<f32> {
    let sum_from = |first| gradient.iter().skip(first).step_by(SUMS).map(|value| f64::from(*value)).sum::<f64>() as f32;
    (0..SUMS).map(sum_from).collect()
}

fn check_against_peft(case: &Case, name: &str, device: &mut Device, plan: &Plan, limits: &Tolerances) {
    let expected = fs::read(reference_folder().join("dora/gradients.safetensors")).unwrap();
    let label = format!("{name} with {:?}", plan.strategy);
    case.with_engine(device, plan, |engine| {
        case.forward_backward(engine);
        let mut grads = engine.params().named_tensors(engine.params().grads, "");
        grads.sort_by(|one, other| one.name.cmp(&other.name));
        let sums = floats(&expected, &format!("{name}.sums"));
        assert_eq!(grads.len() * SUMS, sums.len(), "{label}");
        for (grad, sums) in grads.iter().zip(sums.chunks(SUMS)) {
            let error = relative_error(&folded(&engine.device().read(grad.buf).unwrap()), sums);
            assert!(error < limits.gradient, "{label}: the gradient of {} is off by {error}", grad.name);
        }
        let found = engine.optim_step(adamw(0.0)).unwrap();
        let step = floats(&expected, &format!("{name}.step"));
        let loss_error = (found.loss - f64::from(step[0])).abs();
        let norm_error = (found.grad_norm / f64::from(step[1]) - 1.0).abs();
        assert!(loss_error < limits.loss && norm_error < limits.norm, "{label}: {found:?} against {step:?}");
    });
}

/// Each device has exactly the arena that was planned.
fn matches_peft(activations: DType, limits: &Tolerances) {
    for_each_reference(activations, |case, name| {
        let plans = case.plans();
        let fastest = plans.last().unwrap();
        let mut awkward = fastest.clone();
        awkward.strategy = Strategy { kept_layers: 1, mlp_chunk_tokens: 29, loss_chunk_tokens: 13, ..fastest.strategy };
        for plan in [&plans[0], fastest, &awkward] {
            check_against_peft(&case, name, &mut cpu(plan), plan, limits);
        }
        check_against_peft(&case, name, &mut Candle::device(fastest.layout), fastest, limits);
    });
}

#[test]
fn dora_matches_peft_in_f32() {
    matches_peft(DType::F32, &F32);
}

#[test]
fn dora_matches_peft_in_bf16() {
    matches_peft(DType::Bf16, &BF16);
}

#[test]
fn dora_matches_peft_on_emulated_cuda() {
    if std::env::var_os("EMULATED_CUDA_STATE").is_none() {
        return rerun_under_emulated_cuda();
    }
    for (activations, limits) in [(DType::F32, &F32), (DType::Bf16, &BF16)] {
        for_each_reference(activations, |mut case, name| {
            // Emulation is slow, and the mixers' own kernels know nothing of DoRA.
            if ["qwen2", "llama_lm_head", "mamba2"].iter().any(|family| name.starts_with(family)) {
                case.device_kind = DeviceKind::Cuda;
                case.storage.offload = Offload::All;
                let plan = &case.plans()[0];
                let mut gpu = Cuda::device(plan.layout, &Compiler::default(), false).unwrap();
                check_against_peft(&case, name, &mut gpu, plan, limits);
            }
        });
    }
}

#[test]
fn recomputing_and_offloading_change_no_bit_of_dora() {
    for_each_reference(DType::Bf16, |mut case, name| {
        let leanest = case.plans().remove(0);
        let expected = forward_backward(&case, &leanest);
        case.storage.offload = Offload::All;
        let mut plan = case.plans().pop().unwrap();
        plan.strategy = Strategy { kept_layers: plan.strategy.kept_layers, ..leanest.strategy };
        assert!(plan.strategy.kept_layers > 0);
        assert!(forward_backward(&case, &plan) == expected, "{name}");
    });
}

#[test]
fn a_new_dora_adapter_changes_no_bit_of_the_outputs() {
    let targets = Targets::Named(["all", "lm_head"].map(String::from).into());
    for (family, quantization) in [
        ("qwen2", None),
        ("qwen2", Some(Quantization::Nf4Double)),
        ("qwen2", Some(Quantization::Int8)),
        ("qwen3_bnb", None),
        ("qwen3_fp8", None),
        ("mamba2", None),
        ("gemma4_text", None),
    ] {
        for (activations, dropout) in [(DType::Bf16, 0.0), (DType::Bf16, DROPOUT), (DType::F32, 0.0)] {
            let mut case = Case::new(family, activations).with_new_adapter(targets.clone(), dropout).with_dora();
            case.storage.quantization = quantization;
            let plan = &case.plans()[0];
            case.with_engine(&mut cpu(plan), plan, |engine| {
                let of_base = engine.log_probs(&case.rows, Policy::Base, 1.0).unwrap();
                let of_base: Vec<f32> = of_base.into_iter().flatten().flatten().collect();
                assert!(case.forward_backward(engine) == of_base, "{family}, {quantization:?}, {activations:?}");
                engine.optim_step(adamw(1e-2)).unwrap();
                assert!(case.forward_backward(engine) != of_base);
            });
        }
    }
}

/// Opens the model in `copy`, with its adapter merged in this many times.
fn with_merged_adapter(copy: &TempDir, times: usize) -> BaseModel {
    let mut base = open_base(copy.path());
    base.merge((0..times).map(|_| open_adapter(copy.path())).collect()).unwrap();
    base
}

#[test]
fn a_merged_dora_adapter_gives_the_same_log_probs() {
    for family in MODELS.into_iter().chain(["llama3", "qwen3_vl", "qwen3_fp8"]) {
        let copy = copy_with_dora(family, 0.0);
        let case = case_of(&copy, DType::F32);
        let (expected, _) = forward_backward(&case, &case.plans()[0]);

        let mut merged = case_of(&copy, DType::F32).with_new_adapter(Targets::All, 0.0);
        merged.base = Rc::new(with_merged_adapter(&copy, 1));
        let (found, _) = forward_backward(&merged, &merged.plans()[0]);
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < F32.log_prob), "{family}");
    }
}

/// A large matrix is read in pieces that end inside its rows, while DoRA needs the norm of each whole row.
#[test]
fn any_range_of_a_merged_matrix_has_the_values_of_the_whole() {
    let copy = copy_with_dora("qwen2", 0.0);
    let base = with_merged_adapter(&copy, 2);
    let matrix = base.tensor("model.layers.1.mlp.down_proj.weight", &[64, 112]).unwrap().unwrap();
    let whole = matrix.values(0..matrix.elements).unwrap();
    for range in [0..5, 3..100, 100..400, 112..230, 7000..matrix.elements] {
        assert!(relative_error(&matrix.values(range.clone()).unwrap(), &whole[range]) < 1e-6);
    }
}

#[test]
fn the_initial_policy_samples_with_the_saved_magnitudes_and_their_norms() {
    for family in MODELS {
        let copy = copy_with_dora(family, 0.0);
        let mut case = case_of(&copy, DType::F32);
        case.cutoff_len = 24;
        case.samples = true;
        case.storage.offload = Offload::All;
        let prompt = vec![5, 81, 17, 200, 9];
        let request = SampleRequest {
            prompts: std::slice::from_ref(&prompt),
            max_new_tokens: 6,
            params: SamplingParams { vocab_size: 300, temperature: 1.0, top_k: None, top_p: 1.0 },
            policy: Policy::Initial,
            seed: 7,
            call: 0,
            first_prompt_number: 0,
        };
        let row_of = |reply: &[u32]| {
            let labels = prompt.iter().map(|_| None).chain(reply.iter().copied().map(Some)).collect();
            RowList(vec![Row { ids: [&prompt, reply].concat(), labels, ..Row::default() }])
        };
        case.rows = row_of(&[11, 12, 13]);
        let plan = &case.plans()[0];
        let completion = case.with_engine(&mut cpu(plan), plan, |engine| {
            case.forward_backward(engine);
            engine.optim_step(adamw(0.1)).unwrap();
            engine.sample(&request, &mut |_, _| Ok(false)).unwrap().remove(0)
        });

        case.rows = row_of(&completion.tokens);
        let (scored, _) = forward_backward(&case, plan);
        assert_eq!([scored.len(), completion.log_probs.len()], [6; 2]);
        for (sampled, scored) in completion.log_probs.into_iter().zip(scored) {
            assert!((f32::from(sampled) - scored).abs() < F32.log_prob, "{family}");
        }
    }
}

/// DoRA's norms count as constants, so the gradients of A and B are not those of the loss. All the others are.
/// Most of the linear layers that are trained whole here are fused with others that have DoRA.
#[test]
fn beside_dora_each_whole_module_and_magnitude_has_the_gradient_of_the_loss() {
    let distance = 5e-3;
    for (family, modules) in [
        ("llama3", &["embed_tokens", "k_proj", "up_proj", "norm"][..]),
        ("qwen3_5_text", &["in_proj_z", "in_proj_a", "out_proj", "gate_proj"]),
        ("gemma4_text", &["k_proj", "per_layer_input_gate", "per_layer_projection", "lm_head"]),
        ("lfm2", &["in_proj", "w3"]),
    ] {
        let mut case = Case::new(family, DType::F32)
            .with_new_adapter(Targets::All, 0.0)
            .with_dora()
            .with_trained_modules(modules, &[]);
        case.rows.0.truncate(1);
        let plan = &case.plans()[0];
        case.with_engine(&mut cpu(plan), plan, |engine| {
            let values = engine.params().named_tensors(engine.params().values, "");
            for tensor in values.iter().filter(|tensor| tensor.name.ends_with("lora_magnitude_vector")) {
                engine.device().scale(tensor.buf, 1.25).unwrap();
            }
            let labels = case.forward_backward(engine).len() as f64;
            for (index, tensor) in values.iter().enumerate() {
                if tensor.name.contains(".lora_A.") || tensor.name.contains(".lora_B.") {
                    continue;
                }
                let first = engine.device().read(tensor.buf).unwrap();
                let grad = engine.params().tensor(index, engine.params().grads);
                let grad = engine.device().read(grad).unwrap();
                let norm = grad.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt();
                assert!(norm > 0.0, "{family}: {} has no gradient", tensor.name);
                let mut loss_along_gradient = |distance: f64| {
                    let factor = (distance / norm) as f32;
                    let moved: Vec<_> = first.iter().zip(&grad).map(|(value, grad)| value + factor * grad).collect();
                    engine.device().write(tensor.buf, &moved).unwrap();
                    -engine.summed_log_probs(&case.rows, Policy::Current).unwrap()[0] / labels
                };
                let slope = (loss_along_gradient(distance) - loss_along_gradient(-distance)) / (2.0 * distance);
                assert!((slope - norm).abs() < 0.02 * norm + 5e-4, "{family}, {}: {slope} against {norm}", tensor.name);
                engine.device().write(tensor.buf, &first).unwrap();
            }
        });
    }
}
