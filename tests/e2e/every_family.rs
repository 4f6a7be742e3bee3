//! What must work for every model in `tests/reference`, whatever its layers and however its files store them.

use std::fs;

use serde_json::Value;

use crate::cuda::events;
use crate::export::eval_loss;
use crate::train::{ADAPTER, losses};
use crate::workdir::{Workdir, reference_folder};

/// These keys give a short run of a new adapter that also evaluates.
const SHORT_RUN: &str = "adapter_name_or_path=null max_steps=3 warmup_steps=0 val_size=2 eval_strategy=steps \
                         eval_steps=1 per_device_train_batch_size=1 gradient_accumulation_steps=1 cutoff_len=64 \
                         overwrite_output_dir=true";

/// Returns the names of the references whose `expected.json` has this section.
pub fn references_with(section: &str) -> Vec<String> {
    let mut names = Vec::new();
    for folder in fs::read_dir(reference_folder()).unwrap().map(Result::unwrap) {
        let Ok(expected) = fs::read(folder.path().join("expected.json")) else { continue };
        if serde_json::from_slice::<Value>(&expected).unwrap().get(section).is_some() {
            names.push(folder.file_name().into_string().unwrap());
        }
    }
    names.sort();
    assert!(!names.is_empty(), "no reference has {section}");
    names
}

/// Returns each reference's name, with a working folder that holds it.
fn every_reference() -> impl Iterator<Item = (String, Workdir)> {
    references_with("lora").into_iter().map(|name| (name.clone(), Workdir::of(&name)))
}

#[test]
fn offloading_changes_no_bit() {
    for (name, work) in every_reference() {
        let result = |keys: &str| {
            let report = work.train(&format!("{SHORT_RUN} bf16=true lora_dropout=0.1 {keys}")).ok();
            (report["eval_loss"].clone(), work.read(ADAPTER))
        };
        assert!(result("offload=all") == result(""), "{name}");
    }
}

#[test]
fn quantizing_changes_the_loss_a_little() {
    for (name, work) in every_reference() {
        if String::from_utf8(work.read("model/config.json")).unwrap().contains("quantization_config") {
            continue;
        }
        let first_loss =
            |keys: &str| losses(&work.train(&format!("max_steps=1 overwrite_output_dir=true {keys}")).ok())[0];
        let exact = first_loss("");
        let [in_8_bits, in_4_bits] = [8, 4].map(|bits| (first_loss(&format!("quantization_bit={bits}")) - exact).abs());
        assert!(0.0 < in_8_bits && in_8_bits < 0.02, "{name} in 8 bits is off by {in_8_bits}");
        if name == "mistral3_ministral3" {
            // NF4 moves this model's loss further than the others'. The figure is that of bitsandbytes 0.51.
            assert!((in_4_bits - 0.249_286).abs() < 1e-4, "{name} in 4 bits is off by {in_4_bits}");
        } else {
            assert!(0.0 < in_4_bits && in_4_bits < 0.2, "{name} in 4 bits is off by {in_4_bits}");
        }
    }
}

#[test]
fn a_merged_export_has_its_adapters_loss() {
    for (name, work) in every_reference() {
        work.ask("export train.yaml export_dir=merged infer_dtype=float32").ok();
        let merged = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null");
        assert!((merged - eval_loss(&work, "")).abs() < 1e-4, "{name}");
    }
}

#[test]
fn a_step_waits_for_the_gpu_once() {
    for (name, work) in every_reference() {
        let work = work.with_gpus("8.0:2048");
        let waits_in = |steps: usize| {
            let before = events(&work, "wait").len();
            let keys = "bf16=true max_samples=1 gradient_accumulation_steps=1 cutoff_len=16 overwrite_output_dir=true";
            work.train(&format!("{keys} max_steps={steps} --device cuda")).ok();
            events(&work, "wait").len() - before
        };
        assert_eq!(waits_in(3), waits_in(1) + 2, "{name}");
    }
}
