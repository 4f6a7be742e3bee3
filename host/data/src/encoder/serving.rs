//! Finds what a server must know to prompt a model as it was trained: its chat templates, and whether BOS comes first.

use std::collections::BTreeMap;

use fthost_config::RowKind;
use fthost_types::Result;
use minijinja::Value;

use super::{Encoder, named_jinja};
use crate::templates::Runtime;
use crate::templates::defaults::with_defaults;
use crate::templates::own::PROBE_TOOLS;
use crate::templates::own::jinja::{Jinja, json_value};
use crate::tokenizer::{DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE};

/// Two templates count as the same if they write these chats alike. One that ends with a reply gets no generation
/// prompt.
const PLAIN_CHATS: [&str; 4] = [
    r#"[{"role": "user", "content": "a"}]"#,
    r#"[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]"#,
    r#"[{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]"#,
    r#"[{"role": "system", "content": "s"}, {"role": "user", "content": " a\n"},
        {"role": "assistant", "content": "<think>\nt\n</think>\n\nb\n"}, {"role": "user", "content": "c"}]"#,
];
const CHAT_WITH_TOOLS: &str = r#"[{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls":
    [{"type": "function", "function": {"name": "look_up", "arguments": {"word": "w"}}}]}, {"role": "tool", "content": "r"}]"#;

/// The Jinja source of each chat template, by its name.
type ChatTemplates = BTreeMap<String, String>;

impl Encoder {
    /// Whether a server should put BOS in front of a prompt, as training did. A BOS that also marks each message, as
    /// `<|im_start|>` may, is left to the chat template.
    pub fn begins_with_bos(&self) -> bool {
        if self.settings.row_kind() == RowKind::Document {
            return self.document_bos().is_some();
        }
        let minimal_chat_ids = self.minimal_chat_ids().unwrap_or_default();
        self.tokenizer
            .bos
            .is_some_and(|bos| minimal_chat_ids.first() == Some(&bos) && !minimal_chat_ids[1..].contains(&bos))
    }

    /// Returns the chat templates to save with the model, by name. They are the model's own where those write what
    /// was trained, with the run's `default_system` and the like built in. Call it once the rows have been encoded.
    pub fn served_chat_templates(&self, runtime: Runtime) -> ChatTemplates {
        if self.settings.row_kind() == RowKind::Document {
            return self.tokenizer.chat_templates.clone();
        }
        let default_system = self.settings.default_system.as_deref();
        let Some(template) = self.named_template() else { return self.own_with_defaults(default_system, runtime) };
        if self.settings.template.is_none() && default_system.is_none_or(str::is_empty) {
            return ChatTemplates::new();
        }
        let trained =
            ChatTemplates::from([(DEFAULT_TEMPLATE.to_owned(), named_jinja::translate(template, self, runtime))]);
        let candidates = [
            self.own_with_defaults(None, runtime),
            self.own_with_defaults(default_system.or(Some(template.default_system)), runtime),
        ];
        let Ok(expected) = self.render_probes(&trained) else { return trained };
        let writes_the_same = |own: &ChatTemplates| self.render_probes(own).is_ok_and(|texts| texts == expected);
        candidates.into_iter().find(writes_the_same).unwrap_or(trained)
    }

    /// Returns the model's own templates, with the settings and the special tokens of training built in.
    fn own_with_defaults(&self, default_system: Option<&str>, runtime: Runtime) -> ChatTemplates {
        let mut trained_tokens = Vec::new();
        if self.eos_override().is_some() {
            trained_tokens.push(("eos_token", self.tokenizer.roles.get("eos_token").map_or("", String::as_str)));
        }
        // A GGUF file always has a BOS.
        if runtime == Runtime::LlamaCpp && self.tokenizer.bos.is_none() {
            trained_tokens.push(("bos_token", ""));
        }
        let own = self.tokenizer.chat_templates.iter();
        own.map(|(name, source)| (name.clone(), with_defaults(source, default_system, &self.settings, &trained_tokens)))
            .collect()
    }

    /// Renders the chats that templates are compared on, as a server would: with no variables but the special tokens.
    fn render_probes(&self, templates: &ChatTemplates) -> Result<Vec<String>> {
        let render = |source: Option<&String>, chats: &[&str], tools: Option<Value>| -> Result<Vec<String>> {
            let variables = self.tokenizer.roles.iter().map(|(role, text)| (role.clone(), text.as_str().into()));
            let jinja = Jinja::new(source.map_or("", String::as_str), variables.collect())?;
            let render_chat = |chat: &&str| {
                let messages: Vec<Value> = json_value(chat)?.try_iter().into_iter().flatten().collect();
                let role = messages.last().and_then(|last| last.get_attr("role").ok());
                jinja.render(&messages, tools.as_ref(), role != Some("assistant".into()))
            };
            chats.iter().map(render_chat).collect()
        };
        let default = templates.get(DEFAULT_TEMPLATE);
        let mut texts = render(default, &PLAIN_CHATS, None)?;
        // A model that was not trained on tools keeps its own format for them.
        if self.has_seen_tools.get() {
            let for_tools = templates.get(TOOL_USE_TEMPLATE).or(default);
            texts.extend(render(for_tools, &[CHAT_WITH_TOOLS], Some(json_value(PROBE_TOOLS)?))?);
        }
        Ok(texts)
    }
}
