//! What a server must know to talk to a model as it was trained.

use std::collections::BTreeMap;

use fthost_config::RowKind;
use fthost_types::Result;
use minijinja::Value;

use super::defaults::with_defaults;
use super::named::Template;
use super::named_jinja;
use super::own::PROBE_TOOLS;
use super::own::jinja::{Jinja, json_value};
use crate::Encoder;
use crate::tokenizer::{DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE};

/// The program whose tokenizer will read what a chat template writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Transformers,
    LlamaCpp,
}

/// Two templates count as the same if they write these chats alike. One that ends with a reply gets no generation prompt.
const PLAIN_CHATS: [&str; 4] = [
    r#"[{"role": "user", "content": "a"}]"#,
    r#"[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]"#,
    r#"[{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]"#,
    r#"[{"role": "system", "content": "s"}, {"role": "user", "content": " a\n"},
        {"role": "assistant", "content": "<think>\nt\n</think>\n\nb\n"}, {"role": "user", "content": "c"}]"#,
];
const CHAT_WITH_TOOLS: &str = r#"[{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls":
    [{"type": "function", "function": {"name": "look_up", "arguments": {"word": "w"}}}]}, {"role": "tool", "content": "r"}]"#;

type ChatTemplates = BTreeMap<String, String>;

impl Encoder {
    /// Whether a server should put BOS in front of a prompt, as training did. A BOS that also marks each message, as
    /// `<|im_start|>` may, is left to the chat template.
    pub fn begins_with_bos(&self) -> bool {
        if self.settings.row_kind() == RowKind::Document {
            return self.first_token().is_some();
        }
        let framing = self.framing().unwrap_or_default();
        self.tokenizer.bos.is_some_and(|bos| framing.first() == Some(&bos) && !framing[1..].contains(&bos))
    }

    /// Returns the chat templates to save with the model, by name. They are the model's own where those write what
    /// was trained, with the run's `default_system` and the like built in. Call it once the rows have been encoded.
    pub fn served_chat_templates(&self, runtime: Runtime) -> ChatTemplates {
        if self.settings.row_kind() == RowKind::Document {
            return self.tokenizer.chat_templates.clone();
        }
        let default_system = self.settings.default_system.as_deref();
        let Some(template) = self.named() else { return self.own_with_defaults(default_system, runtime) };
        if self.settings.template.is_none() && default_system.is_none_or(str::is_empty) {
            return ChatTemplates::new();
        }
        let trained =
            ChatTemplates::from([(DEFAULT_TEMPLATE.to_owned(), named_jinja::translate(template, self, runtime))]);
        let Template { default_system: usual_system, .. } = template;
        let candidates = [
            self.own_with_defaults(None, runtime),
            self.own_with_defaults(default_system.or(Some(usual_system)), runtime),
        ];
        let expected = self.render_probes(&trained).ok();
        candidates
            .into_iter()
            .find(|own| expected.is_some() && self.render_probes(own).ok() == expected)
            .unwrap_or(trained)
    }

    fn own_with_defaults(&self, default_system: Option<&str>, runtime: Runtime) -> ChatTemplates {
        let mut trained_tokens = Vec::new();
        if self.new_eos().is_some() {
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
        // A model that was not trained on tools keeps its own way with them.
        if self.has_seen_tools.get() {
            let for_tools = templates.get(TOOL_USE_TEMPLATE).or(default);
            texts.extend(render(for_tools, &[CHAT_WITH_TOOLS], Some(json_value(PROBE_TOOLS)?))?);
        }
        Ok(texts)
    }
}
