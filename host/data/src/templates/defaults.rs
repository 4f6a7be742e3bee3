//! Writes a run's settings into a chat template, so that it has them by default wherever the model is served.
//!
//! Each setting is one line in front of the template, which starts with a comment that names it. A later run can then
//! replace the line.

use fthost_config::DataSettings;
use serde_json::json;

const DEFAULT_SYSTEM: &str = "default_system";

fn line_start(name: &str) -> String {
    format!("{{#- trained with this {name} -#}}")
}

fn without_line(source: &str, name: &str) -> String {
    let start = line_start(name);
    source.split_inclusive('\n').filter(|line| !line.starts_with(&start)).collect()
}

/// Removes the line with which an earlier run built its `default_system` into the template.
pub fn without_default_system(source: &str) -> String {
    without_line(source, DEFAULT_SYSTEM)
}

/// Returns the template `source` with a line in front for each setting that it needs. `trained_tokens` gives the text
/// that a variable such as `eos_token` had in training, where a server will give it another.
pub fn with_defaults(
    source: &str,
    default_system: Option<&str>,
    settings: &DataSettings,
    trained_tokens: &[(&'static str, &str)],
) -> String {
    let mut statements = Vec::new();
    if let Some(text) = default_system.filter(|text| !text.is_empty()) {
        let prepend = format!("{{%- set messages = [{{'role': 'system', 'content': {}}}] + messages %}}", json!(text));
        // An empty system message counts as none, as it does in training.
        let drop_empty = "{%- if messages and messages[0]['role'] == 'system' and not messages[0]['content'] %}\
                          {%- set messages = messages[1:] %}{%- endif %}";
        let statement =
            format!("{drop_empty}{{%- if messages and messages[0]['role'] != 'system' %}}{prepend}{{%- endif %}}");
        statements.push((DEFAULT_SYSTEM, statement));
    }
    let switches = [
        ("enable_thinking", settings.thinking.asked()),
        ("preserve_thinking", settings.preserve_thinking.then_some(true)),
    ];
    for (name, value) in switches {
        if let Some(value) = value
            && source.contains(name)
        {
            statements.push((name, format!("{{%- set {name} = {name} if {name} is defined else {value} %}}")));
        }
    }
    for (name, text) in trained_tokens.iter().filter(|(name, _)| source.contains(name)) {
        statements.push((name, format!("{{%- set {name} = {} %}}", json!(text))));
    }

    let mut source = if default_system.is_some() { without_default_system(source) } else { source.to_owned() };
    for (name, statement) in statements {
        source = format!("{}{statement}\n{}", line_start(name), without_line(&source, name));
    }
    source
}
