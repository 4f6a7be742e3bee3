//! Compares exports with `tests/reference/gguf.jsonl`, a record of files on which llama.cpp agreed with transformers.

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::export;
use super::file::GgufFile;
use crate::workdir::{Workdir, repository};

#[derive(Deserialize)]
struct Record {
    name: String,
    config: Value,
    weights: BTreeMap<String, Weight>,
    /// The metadata of the f16 file, without the tokenizer's.
    metadata: Map<String, Value>,
    tensors: BTreeMap<String, ExpectedTensor>,
}

/// A tensor of the model. Its values lie within `spread` of `center`.
#[derive(Deserialize)]
struct Weight {
    shape: Vec<usize>,
    center: f64,
    spread: f64,
}

#[derive(Deserialize)]
struct ExpectedTensor {
    shape: Vec<usize>,
    type_in_f16: u32,
    /// The type that llama-quantize picked.
    type_in_q4_k_m: u32,
    checksum: f64,
}

/// The same numbers as `noise` gives in `gguf_models.py`.
fn noise(seed: u32) -> impl Iterator<Item = f64> {
    ((seed << 20)..).map(|index: u32| {
        let mixed = index.wrapping_mul(0x9e37_79b1);
        f64::from((mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b) >> 24) / 128.0 - 1.0
    })
}

/// A weighted sum, which changes if values change or change places.
fn checksum(values: &[f64]) -> f64 {
    let norm = values.iter().map(|value| value * value).sum::<f64>().sqrt();
    values.iter().zip(noise(0)).map(|(value, weight)| value * weight).sum::<f64>() / norm
}

fn write_model(work: &Workdir, record: &Record) {
    let mut tensors = Vec::new();
    for (seed, (name, Weight { shape, center, spread })) in (1..).zip(&record.weights) {
        let values = noise(seed).take(shape.iter().product()).map(|value| center + spread * value);
        let (dtype, bytes): (_, Vec<u8>) = if name.ends_with("_blocks") || name.ends_with("_scales") {
            (Dtype::U8, values.map(|value| value as u8).collect())
        } else {
            (Dtype::F32, values.flat_map(|value| (value as f32).to_le_bytes()).collect())
        };
        tensors.push((name, dtype, shape, bytes));
    }
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.to_vec(), bytes).unwrap()));
    work.write("model/model.safetensors", safetensors::serialize(views, None).unwrap());
    work.write("model/config.json", record.config.to_string());
}

#[test]
fn every_architecture_is_written_as_llama_cpp_reads_it() {
    let records = fs::read_to_string(repository().join("tests/reference/gguf.jsonl")).unwrap();
    assert!(records.lines().count() >= 15);
    let work = Workdir::new();
    for line in records.lines() {
        let record: Record = serde_json::from_str(line).unwrap();
        let model = &record.name;
        write_model(&work, &record);
        let GgufFile { mut metadata, tensors } = export(&work, "model", "f16");
        let quantized = export(&work, "model", "q4_k_m");

        metadata.retain(|key, _| !key.starts_with("tokenizer."));
        assert_eq!(metadata, record.metadata, "{model}");
        assert_eq!(quantized.metadata["general.file_type"], 15);
        assert_eq!(Vec::from_iter(tensors.keys()), Vec::from_iter(record.tensors.keys()), "{model}");
        for (name, expected) in &record.tensors {
            let found = &tensors[name];
            assert_eq!(found.shape, expected.shape, "{model}: {name}");
            assert_eq!(found.stored_as, expected.type_in_f16, "{model}: {name}");
            assert!((checksum(&found.numbers()) - expected.checksum).abs() < 2e-5, "{model}: {name} has other values");
            assert_eq!(quantized.tensors[name].stored_as, expected.type_in_q4_k_m, "{model}: {name}");
            if expected.type_in_q4_k_m == expected.type_in_f16 {
                assert!(quantized.tensors[name] == *found, "{model}: {name} differs between the files");
            }
        }
    }
}
