//! Finds a named template, and says what to use for a name that fthost does not have.

use fthost_config::nearest;
use fthost_protocol::{Error, Result};

use super::named::{TEMPLATES, Template};

/// Unsloth's, axolotl's and ms-swift's names for templates that are here, without their punctuation.
const OTHER_NAMES: [(&str, &str); 17] = [
    ("llama31", "llama3"),
    ("llama32", "llama3"),
    ("llama33", "llama3"),
    ("qwen2", "qwen"),
    ("qwen25", "qwen"),
    ("qwen3thinking", "qwen3"),
    ("qwen3instruct", "qwen3_nothink"),
    ("qwen3nothinking", "qwen3_nothink"),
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

/// Other tools' ways to ask for the model's own chat template.
const OWN_TEMPLATE_NAMES: [&str; 6] = ["tokenizerdefault", "tokenizer", "jinja", "auto", "own", "none"];

/// The templates of other models begin so, where they could be taken for a slip in one of ours.
const OTHER_FAMILIES: [&str; 10] =
    ["chatglm2", "chatglm4", "deepseek", "llama4", "ministral3", "mllama", "qwen2", "qwen3", "smollm3", "yivl"];

fn without_punctuation(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn hint(name: &str) -> String {
    let own = "the model's own chat template is used without the key";
    let plain = without_punctuation(name);
    if OWN_TEMPLATE_NAMES.iter().any(|known| plain == *known) || plain.starts_with("tokenizerdefault") {
        return format!("remove it: {own}");
    }
    let names = || TEMPLATES.iter().map(|template| template.name);
    let same = names().find(|known| without_punctuation(known) == plain);
    let renamed = || OTHER_NAMES.iter().find(|(other, _)| *other == plain).map(|(_, ours)| *ours);
    let is_other_family = OTHER_FAMILIES.iter().any(|family| plain.starts_with(family));
    let mistyped = || nearest(name, names()).filter(|_| !is_other_family);
    match same.or_else(renamed).or_else(mistyped) {
        Some(known) => format!("did you mean {known:?}?"),
        None => format!("{own}. The templates are {}", names().collect::<Vec<_>>().join(", ")),
    }
}

impl Template {
    pub fn find(name: &str) -> Result<&'static Self> {
        let unknown = || Error::invalid("bad-value", format!("template: {name:?} is not supported; {}", hint(name)));
        TEMPLATES.iter().find(|template| template.name == name).ok_or_else(unknown)
    }
}

/// Refuses a template's name, if it is not known, without loading a tokenizer.
pub fn check_template(name: Option<&str>) -> Result<()> {
    name.map(Template::find).transpose().map(drop)
}
