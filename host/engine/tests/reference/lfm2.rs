//! Tests that LFM2's references prove each of its traits. `parity` holds them to transformers and PEFT.

use std::fs;

use fthost_backend::DType;
use fthost_model::Targets;
use safetensors::SafeTensors;
use serde_json::json;

use crate::case::{Case, cpu};
use crate::edited::{BF16_ONE, BF16_ZERO, NOTICEABLE, fill_tensor, loss_error, set_key};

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
