//! Tests that LFM2's references prove each of its traits. `parity` holds them to transformers and PEFT.

use serde_json::json;

use crate::edited::{BF16_ONE, BF16_ZERO, NOTICEABLE, TOLERANCE, fill_tensor, log_prob_error, set_key};

#[test]
fn the_references_notice_each_setting_that_is_left_at_its_default() {
    for family in ["lfm2", "lfm2_biases"] {
        assert!(log_prob_error(family, |_| ()) < TOLERANCE, "{family}");
    }
    for (family, key) in
        [("lfm2", "norm_eps"), ("lfm2", "rope_parameters"), ("lfm2_biases", "rope_theta"), ("lfm2_biases", "conv_bias")]
    {
        let error = log_prob_error(family, |model| set_key(model, key, &json!(null)));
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
        let error = log_prob_error(family, |model| fill_tensor(model, tensor, pattern));
        assert!(error > NOTICEABLE, "without {tensor}, {family} is off by only {error}");
    }
}
