//! Notices for honoured keys that have no effect, because another key overrides them or is missing.

use serde_json::{Map, Value};

use crate::fields::{as_flag, as_number, as_text};

/// Reads the config before any key has been taken from it.
pub(super) fn notices(config: &Map<String, Value>) -> Vec<String> {
    let value = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let text = |key: &str| as_text(value(key)).filter(|text| !text.is_empty());
    let is = |key: &str, wanted: &str| text(key).as_deref() == Some(wanted);
    let is_other_than = |key: &str, usual: &str| text(key).is_some() && !is(key, usual);
    let is_positive = |key: &str| as_number(value(key)).is_some_and(|number| number > 0.0);

    let is_quantized = is_other_than("quantization_bit", "none");
    let evaluates = is("eval_strategy", "steps") || is("eval_strategy", "epoch");
    let no_four_bits = "it needs `quantization_bit: 4`";
    let rules = [
        ("num_train_epochs", is_positive("num_train_epochs") && is_positive("max_steps"), "max_steps overrides it"),
        (
            "data_seed",
            text("data_seed").is_some() && as_flag(value("disable_shuffling")) == Some(true),
            "disable_shuffling keeps the rows in their order",
        ),
        (
            "quantization_method",
            is_other_than("quantization_method", "bnb") && !is_quantized,
            "nothing is quantized without quantization_bit",
        ),
        ("quantization_type", is_other_than("quantization_type", "nf4") && !is("quantization_bit", "4"), no_four_bits),
        (
            "double_quantization",
            as_flag(value("double_quantization")) == Some(false) && !is("quantization_bit", "4"),
            no_four_bits,
        ),
        ("default_system", text("default_system").is_some() && is("stage", "pt"), "stage pt trains on plain documents"),
        ("eval_steps", is_positive("eval_steps") && !is("eval_strategy", "steps"), "eval_strategy is not steps"),
        ("eval_delay", is_positive("eval_delay") && !evaluates, "it needs an eval_strategy of steps or epoch"),
        (
            "logging_steps",
            is_positive("logging_steps") && is("logging_strategy", "epoch"),
            "logging_strategy is not steps",
        ),
    ];
    let ignored = rules.into_iter().filter(|(_, is_ignored, _)| *is_ignored);
    ignored.map(|(key, _, why)| format!("{key} ignored: {why}")).collect()
}
