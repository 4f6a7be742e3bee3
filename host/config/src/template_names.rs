//! The names that `template` may have, and what to use for a name that fthost lacks.

use fthost_types::{Error, Reason, Result};

use crate::spelling::nearest;

/// The values that the key `template` accepts. `fthost-data` defines a chat template for each.
pub const TEMPLATE_NAMES: [&str; 42] = [
    "alpaca",
    "chatglm3",
    "chatml",
    "chatml_de",
    "deepseek3",
    "deepseekr1",
    "default",
    "empty",
    "fewshot",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4n",
    "gpt_oss",
    "lfm2",
    "llama2",
    "llama2_zh",
    "llama3",
    "ministral",
    "ministral3",
    "mistral",
    "mistral_small",
    "openchat",
    "phi",
    "phi4",
    "phi4_mini",
    "phi_small",
    "qwen",
    "qwen2_vl",
    "qwen3",
    "qwen3_5",
    "qwen3_5_nothink",
    "qwen3_6",
    "qwen3_nothink",
    "qwen3_vl",
    "qwen3_vl_nothink",
    "smollm",
    "smollm2",
    "vicuna",
    "yi",
    "zephyr",
];

/// The names that Unsloth, axolotl and ms-swift use for fthost's templates, normalized, each with fthost's name.
const ALIASES: [(&str, &str); 21] = [
    ("llama31", "llama3"),
    ("llama32", "llama3"),
    ("llama33", "llama3"),
    ("qwen2", "qwen"),
    ("qwen25", "qwen"),
    ("qwen3thinking", "qwen3"),
    ("qwen3instruct", "qwen3_nothink"),
    ("qwen3nothinking", "qwen3_nothink"),
    ("qwen25vl", "qwen2_vl"),
    ("qwen36nothink", "qwen3_5_nothink"),
    ("phi3", "phi"),
    ("phi35", "phi"),
    ("deepseekv3", "deepseek3"),
    ("mistralv1", "mistral"),
    ("mistralv2v3", "mistral"),
    ("mistralv3tekken", "ministral"),
    ("mistralnemo", "ministral"),
    ("mistralv7tekken", "mistral_small"),
    ("vicunaold", "vicuna"),
    ("yichat", "yi"),
    ("llama", "llama2"),
];

/// The names by which other tools ask for the model's own chat template, normalized.
const OWN_TEMPLATE_NAMES: [&str; 6] = ["tokenizerdefault", "tokenizer", "jinja", "auto", "own", "none"];

/// The prefixes of templates for other models, whose names could be mistaken for a misspelling of one of fthost's.
const OTHER_FAMILIES: [&str; 12] = [
    "chatglm2",
    "chatglm4",
    "deepseek",
    "gemma3n",
    "lfm2vl",
    "llama4",
    "mllama",
    "paligemma",
    "qwen2",
    "qwen3",
    "smollm3",
    "yivl",
];

/// Returns `name` in lower case and without punctuation.
fn normalize(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Returns the advice for a template `name` that fthost lacks.
fn hint(name: &str) -> String {
    let own = "the model's own chat template is used without the key";
    let normalized = normalize(name);
    if OWN_TEMPLATE_NAMES.iter().any(|known| normalized == *known) || normalized.starts_with("tokenizerdefault") {
        return format!("remove it: {own}");
    }
    match intended_template(name, &normalized) {
        Some(known) => format!("did you mean {known:?}?"),
        None => format!("{own}. The templates are {}", TEMPLATE_NAMES.join(", ")),
    }
}

/// Returns the template of which `name` is another spelling, an alias or a misspelling.
fn intended_template(name: &str, normalized: &str) -> Option<&'static str> {
    if let Some(known) = TEMPLATE_NAMES.into_iter().find(|known| normalize(known) == normalized) {
        return Some(known);
    }
    if let Some((_, known)) = ALIASES.into_iter().find(|(alias, _)| *alias == normalized) {
        return Some(known);
    }
    if OTHER_FAMILIES.iter().any(|family| normalized.starts_with(family)) {
        return None;
    }
    nearest(name, TEMPLATE_NAMES)
}

/// Returns `name` if it is one of the [`TEMPLATE_NAMES`], and otherwise an error with a hint.
pub(crate) fn check(name: String) -> Result<String> {
    if TEMPLATE_NAMES.contains(&name.as_str()) {
        return Ok(name);
    }
    Err(Error::invalid(Reason::BadValue, format!("template: {name:?} is not supported; {}", hint(&name))))
}

#[cfg(test)]
mod tests {
    use super::hint;
    use crate::Settings;

    #[test]
    fn a_template_that_fthost_lacks_gets_the_right_hint_or_none() {
        for (name, ours) in [("llama-3.1", "llama3"), ("qwen_25", "qwen"), ("Qwen3", "qwen3"), ("zepyhr", "zephyr")] {
            assert_eq!(hint(name), format!("did you mean {ours:?}?"));
        }
        assert!(hint("tokenizer_default").starts_with("remove it"));
        for name in ["gemma3n", "llama4", "qwen3_8", "qwen2_omni", "deepseek", "lfm2_vl", "glm4", "olmo", "yi_vl"] {
            assert!(hint(name).starts_with("the model's own chat template"), "{name}: {}", hint(name));
        }
    }

    #[test]
    fn an_unknown_template_is_named_with_the_other_unsupported_settings() {
        let error = Settings::parse("{model_name_or_path: m, template: llama4, stage: ppo}").unwrap_err();
        assert!(error.message.contains("\"llama4\" is not supported") && error.message.contains("ppo"), "{error}");
    }
}
