//! A trainer's `reset` and `load`, where an adapter has more than LoRA.

use serde_json::json;

use super::{assert_close, flattened};
use crate::guest::Guest;
use crate::trainer_life::assert_refused;
use crate::trainers::adapter_config;
use crate::workdir::{Workdir, merged};

#[test]
fn after_a_reset_with_another_seed_new_tokens_start_from_the_loaded_rows() {
    let work = Workdir::new();
    let batch = json!([{ "tokens": [5, 320, 320], "weights": [0, 1, 1] }]);
    let with_token = adapter_config(json!({ "adapter_name_or_path": null, "add_special_tokens": "<|done|>" }));
    for trained in [json!({ "trainable_tokens": "new" }), json!({ "additional_target": "embed_tokens,lm_head" })] {
        let config = merged(with_token.clone(), trained);
        let mut guest = Guest::with_trainer(&work, config.clone());
        guest.call(json!(["reset", merged(config, json!({ "seed": 1 }))]));
        let current = guest.call(json!(["log_probs", batch]));
        let initial = guest.call(json!(["log_probs", batch, { "policy": "initial" }]));
        assert_close(&flattened(&current), &flattened(&initial), 1e-5, "the new adapter");
    }
}

#[test]
fn load_says_what_only_the_folder_or_only_the_trainer_has() {
    let work = Workdir::new();
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({ "stage": "rm" })));
    guest.call(json!(["save", "saves/rm"]));
    assert_refused(&guest.attempt(json!(["load", "adapter"])), "invalid", "this trainer is a reward model");
    guest.call(json!(["reset", adapter_config(json!({}))]));
    guest.call(json!(["load", "saves/rm"]));
    let (_, stderr) = guest.finish();
    assert!(stderr.contains("saves/rm: value_head.safetensors ignored"), "{stderr}");

    let plain = adapter_config(json!({ "adapter_name_or_path": null }));
    Guest::with_trainer(&work, plain.clone()).call(json!(["save", "saves/plain"]));
    let mut guest = Guest::with_trainer(&work, merged(plain, json!({ "additional_target": "norm" })));
    assert_refused(&guest.attempt(json!(["load", "saves/plain"])), "invalid", "this trainer trains norm");
}
