//! Tests that LFM2's references prove each of its traits. `parity` holds them to transformers and PEFT.

use std::fs;
use std::path::Path;

use fthost_backend::DType;
use fthost_model::Targets;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::case::{Case, cpu, read_json, reference_folder};

/// Ten times the tolerance of the loss in f32.
const NOTICEABLE: f64 = 1e-4;

const BF16_ZERO: [u8; 2] = [0, 0];
const BF16_ONE: [u8; 2] = [0x80, 0x3f];

/// Copies a reference, lets `change` edit the copy's model folder, and returns how far the loss then is from the
/// expected one.
fn loss_error(family: &str, change: impl FnOnce(&Path)) -> f64 {
    let original = reference_folder().join(family);
    let copy = tempfile::tempdir().unwrap();
    for folder in ["model", "adapter"] {
        fs::create_dir(copy.path().join(folder)).unwrap();
        for file in fs::read_dir(original.join(folder)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(folder).join(file.file_name())).unwrap();
        }
    }
    fs::copy(original.join("batch.json"), copy.path().join("batch.json")).unwrap();
    change(&copy.path().join("model"));

    let case = Case::new(copy.path().to_str().unwrap(), DType::F32);
    let plan = &case.plans()[0];
    let log_probs = case.with_engine(&mut cpu(plan), plan, |engine| case.forward_backward(engine));
    let loss = -log_probs.iter().copied().map(f64::from).sum::<f64>() / log_probs.len() as f64;
    (loss - read_json(original.join("expected.json"))["lora"]["loss"].as_f64().unwrap()).abs()
}

fn set_key(model: &Path, key: &str, value: &Value) {
    let mut config = read_json(model.join("config.json"));
    config[key] = value.clone();
    fs::write(model.join("config.json"), config.to_string()).unwrap();
}

/// Repeats `pattern` over the whole of a stored bf16 tensor.
fn fill_tensor(model: &Path, name: &str, pattern: &[[u8; 2]]) {
    let path = model.join("model.safetensors");
    let mut file = fs::read(&path).unwrap();
    let (header_len, header) = SafeTensors::read_metadata(&file).unwrap();
    let (start, end) = header.info(name).unwrap().data_offsets;
    let stored = &mut file[size_of::<u64>() + header_len..][start..end];
    for (byte, new) in stored.iter_mut().zip(pattern.as_flattened().iter().cycle()) {
        *byte = *new;
    }
    fs::write(path, file).unwrap();
}

#[test]
fn the_references_notice_each_setting_that_is_left_at_its_default() {
    for family in ["lfm2", "lfm2_biases"] {
        assert!(loss_error(family, |_| ()) < NOTICEABLE / 10.0, "{family}");
    }
    for (family, key) in
        [("lfm2", "norm_eps"), ("lfm2", "rope_parameters"), ("lfm2_biases", "rope_theta"), ("lfm2_biases", "conv_bias")]
    {
        let error = loss_error(family, |model| set_key(model, key, &json!(null)));
        assert!(error > NOTICEABLE, "without {key}, {family} is off by only {error}");
    }
}

#[test]
fn the_references_notice_each_part_that_is_made_to_do_nothing() {
    for (family, tensor, pattern) in [
        ("lfm2", "model.layers.0.conv.conv.weight", &[BF16_ZERO, BF16_ZERO, BF16_ONE][..]),
        ("lfm2", "model.layers.1.self_attn.q_layernorm.weight", &[BF16_ONE]),
        ("lfm2", "model.layers.1.self_attn.k_layernorm.weight", &[BF16_ONE]),
        ("lfm2", "model.embedding_norm.weight", &[BF16_ONE]),
        ("lfm2_biases", "model.layers.1.conv.conv.bias", &[BF16_ZERO]),
        ("lfm2_biases", "model.layers.1.conv.in_proj.bias", &[BF16_ZERO]),
        ("lfm2_biases", "model.layers.1.conv.out_proj.bias", &[BF16_ZERO]),
    ] {
        let error = loss_error(family, |model| fill_tensor(model, tensor, pattern));
        assert!(error > NOTICEABLE, "without {tensor}, {family} is off by only {error}");
    }
}

/// PEFT refuses LoRA on Mamba-2's `out_proj`, but takes it on that of LFM2's convolution.
#[test]
fn all_means_the_modules_that_it_means_in_llamafactory() {
    let case = Case::new("lfm2", DType::F32).with_new_adapter(Targets::All, 0.0);
    let plan = &case.plans()[0];
    let mut ours = Vec::new();
    case.with_engine(&mut cpu(plan), plan, |engine| engine.save_params(&mut ours).unwrap());
    let theirs = fs::read(case.folder.join("adapter/adapter_model.safetensors")).unwrap();
    let [ours, theirs] = [ours, theirs].map(|file| {
        let mut names: Vec<_> =
            SafeTensors::deserialize(&file).unwrap().names().into_iter().map(String::from).collect();
        names.sort();
        names
    });
    assert_eq!(ours, theirs);
}
