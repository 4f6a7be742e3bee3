//! Edits copies of the references, to show that each trait of a family matters to its expected values.

use std::fs;
use std::path::Path;

use fthost_backend::DType;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::case::{Case, cpu, read_json, reference_folder};

/// Ten times the tolerance of the loss in f32.
pub const NOTICEABLE: f64 = 1e-4;

pub const BF16_ZERO: [u8; 2] = [0, 0];
pub const BF16_ONE: [u8; 2] = [0x80, 0x3f];

/// Copies a reference, lets `change` edit the copy's model folder, and returns how far the loss then is from the
/// expected one.
pub fn loss_error(family: &str, change: impl FnOnce(&Path)) -> f64 {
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

/// Sets a key of `config.json`. A key inside an object is named by its path, such as `text_config/rms_norm_eps`.
pub fn set_key(model: &Path, key: &str, value: &Value) {
    let mut config = read_json(model.join("config.json"));
    *key.split('/').fold(&mut config, |object, part| &mut object[part]) = value.clone();
    fs::write(model.join("config.json"), config.to_string()).unwrap();
}

/// Repeats `pattern` over the whole of a stored tensor. An f32 takes two entries, of which the second is its bf16.
pub fn fill_tensor(model: &Path, name: &str, pattern: &[[u8; 2]]) {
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
