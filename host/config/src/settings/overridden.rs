//! Notices for supported keys that have no effect, because another key overrides them or is missing.

use serde_json::{Map, Value};

use crate::value::{as_flag, as_number, as_text};

/// Returns a notice for each such key. `config` must still have them all, so call this before reading the settings.
pub(super) fn notices(config: &Map<String, Value>) -> Vec<String> {
    let value = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let text = |key: &str| as_text(value(key)).filter(|text| !text.is_empty());
    let is = |key: &str, wanted: &str| text(key).as_deref() == Some(wanted);
    let is_other_than = |key: &str, default: &str| text(key).is_some() && !is(key, default);
    let is_positive = |key: &str| as_number(value(key)).is_some_and(|number| number > 0.0);

    let mut notices = Vec::new();
    let mut ignore = |key: &str, why: &str| notices.push(format!("{key} ignored: {why}"));

    if is_positive("num_train_epochs") && is_positive("max_steps") {
        ignore("num_train_epochs", "max_steps overrides it");
    }
    if text("data_seed").is_some() && as_flag(value("disable_shuffling")) == Some(true) {
        ignore("data_seed", "disable_shuffling keeps the rows in their order");
    }

    let is_quantized = is_other_than("quantization_bit", "none");
    if is_other_than("quantization_method", "bnb") && !is_quantized {
        ignore("quantization_method", "nothing is quantized without quantization_bit");
    }
    if !is("quantization_bit", "4") {
        let why = "it needs `quantization_bit: 4`";
        if is_other_than("quantization_type", "nf4") {
            ignore("quantization_type", why);
        }
        if as_flag(value("double_quantization")) == Some(false) && !is("ref_model_quantization_bit", "4") {
            ignore("double_quantization", why);
        }
    }

    if text("default_system").is_some() && is("stage", "pt") {
        ignore("default_system", "stage pt trains on plain documents");
    }

    if is_positive("eval_steps") && !is("eval_strategy", "steps") {
        ignore("eval_steps", "eval_strategy is not steps");
    }
    let evaluates = is("eval_strategy", "steps") || is("eval_strategy", "epoch");
    if is_positive("eval_delay") && !evaluates {
        ignore("eval_delay", "it needs an eval_strategy of steps or epoch");
    }
    if is_positive("logging_steps") && is("logging_strategy", "epoch") {
        ignore("logging_steps", "logging_strategy is not steps");
    }
    notices
}
