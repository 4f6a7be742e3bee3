//! The ways in which transformers accepts a model's weights.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::tensors::{self, Tensors};
use crate::models::{model_config, write_model};
use crate::train::losses;
use crate::workdir::{Workdir, merged};

const WEIGHTS: &str = "model/model.safetensors";
const HEAD: &str = "lm_head.weight";
const EMBEDDINGS: &str = "model.embed_tokens.weight";

fn train(work: &Workdir) -> Value {
    work.train("max_steps=2 warmup_steps=0 overwrite_output_dir=true").ok()
}

fn renamed(tensors: &Tensors, rename: impl Fn(&str) -> String) -> Tensors {
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

#[test]
fn the_base_models_prefix_may_be_missing_or_doubled() {
    for (family, prefix) in [("qwen2", "model."), ("mamba2", "backbone.")] {
        let work = Workdir::of(family);
        let expected = losses(&train(&work));
        let usual = tensors::read(&work, WEIGHTS);
        for layout in [
            renamed(&usual, |name| name.trim_start_matches(prefix).to_owned()),
            renamed(&usual, |name| format!("{prefix}{name}")),
            renamed(&usual, |name| name.replace("backbone.embeddings.", "backbone.embedding.")),
        ] {
            tensors::write(&work, WEIGHTS, &layout);
            let report = train(&work);
            assert_eq!((losses(&report), &report["notices"]), (expected.clone(), &json!([])), "{:?}", layout.keys());
        }
        work.ask("export train.yaml export_dir=merged").ok();
        assert!(tensors::read(&work, "merged/model.safetensors").keys().eq(usual.keys()));
    }
}

#[test]
fn a_tied_matrix_may_be_stored_under_either_name_or_both() {
    let work = Workdir::new();
    let mut both = tensors::read(&work, WEIGHTS);
    both.insert(HEAD.to_owned(), both[EMBEDDINGS].clone());
    tensors::write(&work, WEIGHTS, &both);
    let expected = losses(&train(&work));

    work.edit_json("model/config.json", json!({ "tie_word_embeddings": true }));
    for left_out in ["neither", EMBEDDINGS, HEAD] {
        let mut layout = both.clone();
        layout.remove(left_out);
        tensors::write(&work, WEIGHTS, &layout);
        let report = train(&work);
        assert_eq!((losses(&report), &report["notices"]), (expected.clone(), &json!([])), "{left_out}");
    }
    work.edit_json("model/config.json", json!({ "tie_word_embeddings": false }));
    work.train("overwrite_output_dir=true").fails(2, "invalid", &[HEAD, "set tie_word_embeddings to true"]);
}

#[test]
fn a_head_that_differs_from_the_embeddings_is_not_tied() {
    let work = Workdir::new();
    let expected = losses(&train(&work));
    work.edit_json("model/config.json", json!({ "tie_word_embeddings": true }));
    let report = train(&work);
    assert_eq!(losses(&report), expected);
    assert!(report["notices"].to_string().contains("tie_word_embeddings ignored"), "{report}");

    work.ask("export train.yaml export_dir=merged").ok();
    assert_eq!(work.json("merged/config.json")["tie_word_embeddings"], false);
    assert_eq!(tensors::read(&work, "merged/model.safetensors")[HEAD], tensors::read(&work, WEIGHTS)[HEAD]);
}

#[test]
fn a_large_head_that_differs_in_one_value_is_never_taken_for_tied() {
    let work = Workdir::new();
    write_model(&work, &merged(model_config(&work), json!({ "vocab_size": 40_000 })), "F32");
    let mut weights = tensors::read(&work, WEIGHTS);
    let mut head = weights[EMBEDDINGS].clone();
    head.values[100_000] += 1.0;
    weights.insert(HEAD.to_owned(), head);
    tensors::write(&work, WEIGHTS, &weights);
    work.edit_json("model/config.json", json!({ "tie_word_embeddings": true }));
    work.train("").fails(2, "invalid", &["lm_head.weight differs", "set tie_word_embeddings to false"]);
}

#[test]
fn weights_are_found_as_the_only_variant_or_where_the_config_says() {
    let work = Workdir::of("llama3");
    let expected = losses(&train(&work));
    let rename = |from: &str, to: &str| fs::rename(work.path("model").join(from), work.path("model").join(to)).unwrap();
    rename("model.safetensors.index.json", "model.safetensors.index.fp16.json");
    assert_eq!(losses(&train(&work)), expected);

    work.write("model/model.bf16.safetensors", "another variant");
    work.train("overwrite_output_dir=true").fails(2, "invalid", &["model.bf16.safetensors to model.safetensors"]);

    rename("model.safetensors.index.fp16.json", "own.safetensors.index.json");
    work.write(WEIGHTS, "not the weights");
    work.edit_json("model/config.json", json!({ "transformers_weights": "own.safetensors.index.json" }));
    assert_eq!(losses(&train(&work)), expected);
    work.ask("export train.yaml export_dir=merged").ok();
    work.train("model_name_or_path=merged max_steps=1 output_dir=again").ok();

    work.edit_json("model/config.json", json!({ "transformers_weights": "../merged/model.safetensors" }));
    work.train("overwrite_output_dir=true").fails(2, "invalid", &["transformers_weights", "is not inside model"]);
}

#[test]
fn weights_may_have_64_or_8_bits() {
    let work = Workdir::new();
    // Powers of two from 1/64 to 1 are exact in every type.
    let mut weights = tensors::read(&work, WEIGHTS);
    for value in weights.values_mut().flat_map(|tensor| &mut tensor.values) {
        *value = value.abs().log2().round().clamp(-6.0, 0.0).exp2().copysign(*value);
    }
    tensors::write(&work, WEIGHTS, &weights);
    let expected = losses(&train(&work));

    fn eight_bits<const BIAS: i32, const MANTISSA_BITS: u8>(value: f32) -> Vec<u8> {
        let exponent = (value.abs().log2() as i32 + BIAS) as u8;
        vec![u8::from(value < 0.0) << 7 | exponent << MANTISSA_BITS]
    }
    let double: fn(f32) -> Vec<u8> = |value| f64::from(value).to_le_bytes().to_vec();
    for (dtype, encode) in
        [(Dtype::F64, double), (Dtype::F8_E4M3, eight_bits::<7, 3>), (Dtype::F8_E5M2, eight_bits::<15, 2>)]
    {
        tensors::write_as(&work, WEIGHTS, &weights, dtype, encode);
        assert_eq!(losses(&train(&work)), expected, "{dtype}");
    }

    weights.insert("lm_head.weight_scale".to_owned(), weights["model.norm.weight"].clone());
    tensors::write_as(&work, WEIGHTS, &weights, Dtype::F8_E4M3, eight_bits::<7, 3>);
    work.train("overwrite_output_dir=true").fails(2, "invalid", &["lm_head.weight is quantized"]);
}

#[test]
fn an_adapter_in_place_of_a_model_is_called_one() {
    Workdir::new().train("model_name_or_path=adapter").fails(2, "invalid", &["name it as adapter_name_or_path"]);
}
