//! Checkpoints that are stored quantized: their plans, runs, exports and faults.

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::export::eval_loss;
use crate::tensors::{Stored, read, write};
use crate::train::ADAPTER;
use crate::workdir::{Workdir, notices};

const CHECKPOINTS: [&str; 5] = ["qwen3_bnb", "mistral3_bnb", "qwen3_fp8", "qwen3_moe_fp8", "ministral3_fp8"];
const WEIGHTS: &str = "model/model.safetensors";
const QUERIES: &str = "model.layers.0.self_attn.q_proj.weight";
const SHORT: &str = "max_steps=2 warmup_steps=0 overwrite_output_dir=true";

#[test]
fn config_json_alone_gives_the_same_plan_as_the_weight_files() {
    for checkpoint in CHECKPOINTS {
        let work = Workdir::of(checkpoint);
        let plan = || {
            let report = work.ask("plan train.yaml adapter_name_or_path=null bf16=true").ok();
            ["planned_bytes", "parameters", "parts"].map(|key| report.get(key).unwrap().clone())
        };
        let with_weights = plan();
        fs::remove_file(work.path(WEIGHTS)).unwrap();
        assert_eq!(plan(), with_weights, "{checkpoint}");
    }
}

#[test]
fn offloading_and_resuming_change_no_bit_and_no_scale_is_called_unused() {
    for checkpoint in CHECKPOINTS {
        let work = Workdir::of(checkpoint);
        let keys = format!("{SHORT} save_steps=1 per_device_train_batch_size=1 gradient_accumulation_steps=1");
        let said = notices(&work.train(&keys).ok());
        assert!(!said.contains("no place") && !said.contains("quantiz"), "{checkpoint}: {said}");
        let expected = work.read(ADAPTER);
        let resumed = work.train(&format!("{keys} resume_from_checkpoint=output/checkpoint-1 output_dir=resumed")).ok();
        assert_eq!(resumed["resumed_from_step"], 1);
        work.train(&format!("{keys} offload=all output_dir=offloaded")).ok();
        for folder in ["resumed", "offloaded"] {
            assert!(work.read(&ADAPTER.replace("output", folder)) == expected, "{checkpoint} {folder}");
        }
    }
}

#[test]
fn a_run_does_not_resume_once_a_scale_has_changed() {
    for (checkpoint, ending) in [("qwen3_bnb", ".nested_absmax"), ("qwen3_fp8", "_scale_inv")] {
        let work = Workdir::of(checkpoint);
        work.train(&format!("{SHORT} save_steps=1")).ok();
        let mut tensors = read(&work, WEIGHTS);
        tensors.get_mut(&format!("{QUERIES}{ending}")).unwrap().bytes[4] ^= 1;
        write(&work, WEIGHTS, &tensors);
        let resuming = format!("{SHORT} resume_from_checkpoint=output/checkpoint-1 output_dir=resumed");
        work.train(&resuming).fails(2, "invalid", &["weights"]);
    }
}

#[test]
fn quantization_bit_changes_nothing_and_a_disagreement_is_told() {
    for (checkpoint, keys, expected) in [
        ("qwen3_bnb", "quantization_bit=4", None),
        ("qwen3_bnb", "quantization_bit=8", Some("quantization_bit ignored: the checkpoint is stored in NF4")),
        ("qwen3_bnb", "quantization_bit=4 double_quantization=false", Some("double_quantization ignored")),
        ("qwen3_fp8", "quantization_bit=8", None),
        ("qwen3_fp8", "quantization_bit=4", Some("quantization_bit ignored: the checkpoint is stored in FP8")),
    ] {
        let work = Workdir::of(checkpoint);
        work.train(SHORT).ok();
        let adapter = work.read(ADAPTER);
        let said = notices(&work.train(&format!("{SHORT} {keys}")).ok());
        assert!(expected.map_or(!said.contains("quantiz"), |notice| said.contains(notice)), "{keys}: {said}");
        assert!(work.read(ADAPTER) == adapter, "{checkpoint} {keys}");
    }
}

#[test]
fn a_head_or_experts_that_cannot_stay_packed_get_a_notice() {
    let work = Workdir::of("qwen3_moe_fp8");
    let said = || notices(&work.train(SHORT).ok());
    assert!(!said().contains("dequantized"));

    // One expert that is not quantized keeps the layer's six others from staying packed.
    let mut tensors = read(&work, WEIGHTS);
    let down = |expert: usize| format!("model.layers.1.mlp.experts.{expert}.down_proj.weight");
    tensors.remove(&format!("{}_scale_inv", down(0))).unwrap();
    tensors.insert(down(0), Stored { dtype: Dtype::BF16, shape: vec![72, 28], bytes: vec![0; 72 * 28 * 2] });
    write(&work, WEIGHTS, &tensors);
    assert!(said().contains(&format!("6 of the tensors, such as {}, cannot stay packed", down(6))), "{}", said());

    let codes = Stored { dtype: Dtype::F8_E4M3, shape: vec![331, 72], bytes: vec![0; 331 * 72] };
    let scales = Stored { dtype: Dtype::F32, shape: vec![21, 3], bytes: 1_f32.to_le_bytes().repeat(21 * 3) };
    tensors.extend([("lm_head.weight".to_owned(), codes), ("lm_head.weight_scale_inv".to_owned(), scales)]);
    write(&work, WEIGHTS, &tensors);
    assert!(said().contains("7 of the tensors, such as lm_head.weight, cannot stay packed"), "{}", said());
}

#[test]
fn a_run_that_does_not_fit_is_not_advised_to_quantize() {
    let refusal =
        Workdir::of("qwen3_fp8").train("cutoff_len=100000 --memory 100MiB").fails(3, "over-budget", &["cutoff_len="]);
    assert!(!refusal.to_string().contains("quantization_bit"), "{refusal}");
}

#[test]
fn an_export_has_only_floats_and_the_same_loss() {
    for checkpoint in CHECKPOINTS {
        let work = Workdir::of(checkpoint);
        work.ask("export train.yaml export_dir=merged").ok();
        assert!(!work.json("merged/config.json").to_string().contains("quantization_config"), "{checkpoint}");
        let merged_loss = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null");
        assert!((merged_loss - eval_loss(&work, "")).abs() < 1e-5, "{checkpoint}");

        // Published configs name a 16-bit type. The vision tower of one checkpoint is quantized too.
        work.edit_json("model/config.json", json!({ "torch_dtype": "bfloat16" }));
        work.ask("export train.yaml export_dir=merged").ok();
        let exported = read(&work, "merged/model.safetensors");
        let weights = read(&work, WEIGHTS).into_keys().filter(|name| name.ends_with(".weight"));
        assert!(exported.keys().cloned().eq(weights), "{checkpoint}: {:?}", exported.keys());
        for (name, tensor) in exported {
            assert!(tensor.dtype == Dtype::BF16 && !tensor.shape.contains(&1), "{checkpoint}: {name}");
        }
    }
}

#[test]
fn scales_that_are_missing_cut_or_not_numbers_are_named() {
    type Damage = fn(&mut Stored);
    let halve: Damage = |tensor| {
        tensor.shape[0] /= 2;
        tensor.bytes.truncate(tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8);
    };
    let set_nan: Damage = |tensor| tensor.bytes[..4].fill(0xff);
    let set_blocksize: Damage = |tensor| {
        tensor.bytes = String::from_utf8_lossy(&tensor.bytes).replace("\": 64", "\": 32").into_bytes();
    };
    let state = ".quant_state.bitsandbytes__nf4";
    // A case without damage removes the tensor.
    for (checkpoint, ending, damage, expected) in [
        ("qwen3_bnb", "", Some(halve), "do not fit together"),
        ("qwen3_bnb", ".absmax", Some(halve), "weight.absmax is U8 of shape [152]; expected 304"),
        ("qwen3_bnb", ".nested_absmax", None, "weight.nested_absmax is missing"),
        ("qwen3_bnb", ".nested_absmax", Some(set_nan), "a scale that is not a finite number"),
        ("qwen3_bnb", state, None, "bitsandbytes__nf4 is missing"),
        ("qwen3_bnb", state, Some(halve), "quant_state that cannot be read"),
        ("qwen3_bnb", state, Some(set_blocksize), "the blocksize 32, which is not supported"),
        ("qwen3_fp8", "", Some(set_nan), "a value that is not a finite number"),
        ("qwen3_fp8", "_scale_inv", None, "weight_scale_inv is missing"),
        ("qwen3_fp8", "_scale_inv", Some(halve), "of shape [1, 2]; expected floats of shape [2, 2]"),
        ("qwen3_fp8", "_scale_inv", Some(set_nan), "a scale that is not a finite number"),
    ] {
        let work = Workdir::of(checkpoint);
        let mut tensors = read(&work, WEIGHTS);
        let name = format!("{QUERIES}{ending}");
        match damage {
            Some(damage) => damage(tensors.get_mut(&name).unwrap()),
            None => drop(tensors.remove(&name)),
        }
        write(&work, WEIGHTS, &tensors);
        for answer in [work.train(SHORT), work.ask("export train.yaml export_dir=merged")] {
            answer.fails(2, "invalid", &[QUERIES, expected, "16-bit model"]);
        }
    }
}

#[test]
fn a_config_that_names_another_kind_or_none_is_refused() {
    let work = Workdir::of("qwen3_fp8");
    work.edit_json("model/config.json", json!({ "quantization_config": { "quant_method": "gptq", "bits": 4 } }));
    work.train("").fails(2, "invalid", &["\"gptq\"", "16-bit model", "quantization_bit"]);
    work.edit_json("model/config.json", json!({ "quantization_config": null }));
    work.train("").fails(2, "invalid", &["weight_scale_inv", "no quantization_config"]);
}

/// Qwen3-30B-A3B in bitsandbytes' format has 18,432 matrices of experts, and an index of over 10 MB.
#[test]
fn a_hundred_thousand_tensors_are_read_within_the_plan_whichever_shard_holds_a_scale() {
    let work = Workdir::of("qwen3_bnb");
    let expected = eval_loss(&work, "");
    let mut tensors = read(&work, WEIGHTS);
    let endings: Vec<_> = tensors.keys().filter_map(|name| name.strip_prefix(QUERIES)).map(String::from).collect();
    for matrix in 0..18_432 {
        for ending in &endings {
            let name = format!("model.layers.{}.mlp.experts.{}.gate_proj.weight{ending}", matrix / 384, matrix % 384);
            tensors.insert(name, Stored { dtype: Dtype::U8, shape: vec![1], bytes: vec![0] });
        }
    }
    let shard_name = |shard: usize| format!("model-{:05}-of-00004.safetensors", shard + 1);
    for shard in 0..4 {
        write(&work, &format!("model/{}", shard_name(shard)), tensors.iter().skip(shard).step_by(4));
    }
    let weight_map: BTreeMap<_, _> = tensors.keys().zip((0..4).cycle().map(shard_name)).collect();
    work.write("model/model.safetensors.index.json", json!({ "weight_map": weight_map }).to_string());
    fs::remove_file(work.path(WEIGHTS)).unwrap();
    assert_eq!(eval_loss(&work, ""), expected);
}

#[test]
fn experts_that_bitsandbytes_left_in_16_bits_get_a_notice() {
    let work = Workdir::of("qwen3_5_moe");
    let settings = Workdir::of("qwen3_bnb").json("model/config.json")["quantization_config"].clone();
    work.edit_json("model/config.json", json!({ "quantization_config": settings }));
    let is_told = |work: &Workdir| {
        let answer = work.ask("plan train.yaml quantization_bit=4");
        assert_eq!(answer.code, 0, "{answer:?}");
        answer.stderr.contains("but not its routed experts")
    };
    assert!(is_told(&work));
    fs::remove_file(work.path(WEIGHTS)).unwrap();
    assert!(is_told(&work));
    assert!(!is_told(&Workdir::of("gpt_oss")));
}

#[test]
fn unsloths_layout_of_gpt_oss_is_refused_with_the_model_to_take() {
    let work = Workdir::of("gpt_oss_lora");
    let mut tensors = read(&work, WEIGHTS);
    let experts = tensors.remove("model.layers.0.mlp.experts.gate_up_proj").unwrap();
    tensors.insert("model.layers.0.mlp.experts.gate_up_projs.0.weight".to_owned(), experts);
    write(&work, WEIGHTS, &tensors);
    work.train("").fails(2, "invalid", &["Unsloth's own layout", "openai/gpt-oss-20b"]);
}
