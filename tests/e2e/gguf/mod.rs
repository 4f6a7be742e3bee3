//! The tests of GGUF exports.

mod file;
mod recorded;

use std::fs;

use serde_json::json;

use self::file::{F16, GgufFile, MXFP4};
use crate::workdir::Workdir;

/// Exports what `arguments` name in a format, and reads the file.
fn export(work: &Workdir, arguments: &str, format: &str) -> GgufFile {
    work.ask(&format!("export {arguments} export_dir=g export_gguf={format}")).ok();
    GgufFile::parse(&work.read(&format!("g/model-{format}.gguf")))
}

#[test]
fn new_tokens_have_their_types_and_the_rows_after_them_are_padding() {
    for (family, tables) in [("llama", ["token_embd", "output"]), ("gemma4", ["token_embd", "per_layer_token_embd"])] {
        let work = Workdir::of(family);
        let fillers: Vec<_> = (0..12).map(|index| format!("<{index}>")).collect();
        let keys = format!("model add_tokens={} add_special_tokens=<|done|>", fillers.join(","));
        let file = export(&work, &keys, "f16");
        let listed = |key: &str| file.metadata[&format!("tokenizer.ggml.{key}")].as_array().unwrap()[331..334].to_vec();
        assert_eq!(listed("tokens"), ["<11>", "<|done|>", "[PAD333]"]);
        // The types are user-defined, control and unused.
        assert_eq!(listed("token_type"), [4, 3, 5]);
        assert_eq!(file.metadata["tokenizer.ggml.tokens"].as_array().unwrap().len(), 384);
        assert!(tables.iter().all(|name| file.tensors[&format!("{name}.weight")].shape[0] == 384), "{family}");
    }
}

#[test]
fn an_adapter_is_merged_as_it_is_into_safetensors() {
    let qwen3_moe = Workdir::of("qwen3_moe_lora");
    qwen3_moe.edit_json("model/config.json", json!({ "norm_topk_prob": true }));
    for work in
        [Workdir::of("llama"), Workdir::of("gemma4_moe"), Workdir::of("lfm2"), qwen3_moe, Workdir::of("gpt_oss_lora")]
    {
        let family = &work.json("model/config.json")["model_type"];
        work.ask("export adapter export_dir=merged infer_dtype=float32").ok();
        let expected = export(&work, "merged", "f16").tensors;
        let without_adapter = export(&work, "model", "f16").tensors;
        assert!(without_adapter != expected, "{family}");
        for (name, tensor) in export(&work, "adapter", "f16").tensors {
            // A product that is split at other rows may round differently, which can move a value by one step of f16.
            let is_close = |(found, expected): (f64, f64)| (found - expected).abs() <= 1e-3 * expected.abs() + 1e-6;
            assert!(tensor.numbers().into_iter().zip(expected[&name].numbers()).all(is_close), "{family}: {name}");
        }
    }
}

#[test]
fn mxfp4_stays_packed_unless_lora_is_merged_into_it() {
    let work = Workdir::of("gpt_oss");
    let types_of_experts = |arguments: &str| {
        let file = export(&work, arguments, "f16");
        ["gate", "up", "down"].map(|part| file.tensors[&format!("blk.1.ffn_{part}_exps.weight")].stored_as)
    };
    assert_eq!(types_of_experts("adapter"), [MXFP4; 3]);
    let keys = "stage=sft do_train=true template=chatml dataset_dir=data dataset=tiny output_dir=output max_steps=1";
    work.write("data/dataset_info.json", Workdir::new().read("data/dataset_info.json"));
    work.write("data/tiny.json", Workdir::new().read("data/tiny.json"));
    work.ask(&format!("train model_name_or_path=model lora_target=experts {keys}")).ok();
    assert_eq!(types_of_experts("output"), [F16; 3]);

    let report = work.ask("export model export_dir=g export_gguf=Q4_K_M").ok();
    assert!(report["notices"].to_string().contains("rounds the bounds of YaRN"), "{report}");
}

#[test]
fn a_model_that_llama_cpp_cannot_compute_is_refused_before_its_weights_are_needed() {
    for (reference, named) in [("mamba2", "gemma3_text"), ("qwen3_moe", "mlp_only_layers"), ("lfm2_biases", ".bias")] {
        let work = Workdir::of(reference);
        fs::remove_file(work.path("model/model.safetensors")).unwrap();
        work.ask("export model export_dir=g export_gguf=q4_k_m").fails(2, "invalid", &[named, "without export_gguf"]);
        assert!(!work.path("g").exists());
    }
}
