//! Edits copies of the references, to show that each trait of a family matters to its expected values.

use std::fs;
use std::path::Path;

use fthost_backend::DType;
use safetensors::SafeTensors;
use serde_json::Value;
use tempfile::TempDir;

use crate::case::{Case, cpu, floats, read_json, reference_folder};

/// The tolerance of a log-probability in f32, which an unchanged reference keeps to.
pub const TOLERANCE: f32 = 1e-4;
/// An error that no rounding explains.
pub const NOTICEABLE: f32 = 10.0 * TOLERANCE;

pub const BF16_ZERO: [u8; 2] = [0, 0];
pub const BF16_ONE: [u8; 2] = [0x80, 0x3f];

/// Copies a reference's model, adapter and batch.
pub fn copy_of(family: &str) -> TempDir {
    let original = reference_folder().join(family);
    let copy = tempfile::tempdir().unwrap();
    for folder in ["model", "adapter"] {
        fs::create_dir(copy.path().join(folder)).unwrap();
        for file in fs::read_dir(original.join(folder)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(folder).join(file.file_name())).unwrap();
        }
    }
    fs::copy(original.join("batch.json"), copy.path().join("batch.json")).unwrap();
    copy
}

/// Copies a reference, and lets `change` edit the copy's model folder. Returns the largest difference between a token's
/// log-probability and the expected one. In a mean, the differences could cancel out.
pub fn log_prob_error(family: &str, change: impl FnOnce(&Path)) -> f32 {
    let copy = copy_of(family);
    change(&copy.path().join("model"));

    let case = Case::new(copy.path().to_str().unwrap(), DType::F32);
    let plan = &case.plans()[0];
    let found = case.with_engine(&mut cpu(plan), plan, |engine| case.forward_backward(engine));
    let tensors = fs::read(reference_folder().join(family).join("expected.safetensors")).unwrap();
    let of_row = |row| floats(&tensors, &format!("lora.log_probs.{row}"));
    let expected: Vec<_> = (0..case.rows.0.len()).flat_map(of_row).collect();
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().all(|log_prob| log_prob.is_finite()), "{family}");
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f32::max)
}

/// Rewrites the weights under the names that `rename` gives them. A tensor without a new name is left out.
pub fn rename_tensors(model: &Path, rename: impl Fn(&str) -> Option<String>) {
    let path = model.join("model.safetensors");
    let file = fs::read(&path).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
    let renamed = tensors.filter_map(|(name, tensor)| Some((rename(&name)?, tensor)));
    fs::write(path, safetensors::serialize(renamed, None).unwrap()).unwrap();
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
