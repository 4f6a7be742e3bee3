//! The stages and tuning methods, for the tests that hold all of them to one promise.

use serde_json::{Value, json};

use crate::workdir::merged;

/// Returns the keys of each stage that trains on preferences, with each of its losses.
pub fn preference_stages() -> [Value; 8] {
    [
        json!({ "stage": "dpo", "pref_ftx": 0.1, "dpo_label_smoothing": 0.1 }),
        json!({ "stage": "kto", "kto_rejected_weight": 1.5 }),
        json!({ "stage": "rm" }),
        json!({ "stage": "dpo", "ref_model": "model", "ref_model_quantization_bit": 8 }),
        json!({ "stage": "dpo", "pref_loss": "orpo" }),
        json!({ "stage": "dpo", "pref_loss": "simpo" }),
        json!({ "stage": "dpo", "pref_loss": "hinge" }),
        json!({ "stage": "dpo", "pref_loss": "ipo", "pref_beta": 0.5 }),
    ]
}

/// Returns the keys of each way to train more than plain LoRA. `whole_modules` is a value for `additional_target`.
pub fn tuning_methods(whole_modules: &str) -> [Value; 5] {
    [
        json!({ "use_dora": true }),
        json!({ "additional_target": whole_modules }),
        json!({ "neftune_noise_alpha": 5 }),
        json!({ "add_special_tokens": NEW_TOKEN, "resize_vocab": true }),
        json!({ "add_special_tokens": NEW_TOKEN, "trainable_tokens": "new" }),
    ]
}

const NEW_TOKEN: &str = "<|new|>";

/// Returns row `index` of a dataset for `stage`, made of a prompt and two different replies.
pub fn row_for(stage: &Value, index: usize, [prompt, reply, other_reply]: [String; 3]) -> Value {
    let reply = format!("{NEW_TOKEN}{reply}");
    let columns = match stage.as_str() {
        Some("dpo" | "rm") => json!({ "chosen": reply, "rejected": other_reply }),
        Some("kto") => json!({ "completion": reply, "label": !index.is_multiple_of(3) }),
        _ => json!({ "completion": reply }),
    };
    merged(json!({ "prompt": prompt }), columns)
}
