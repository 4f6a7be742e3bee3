//! What a server must know to talk to a model as it was trained.

use fthost_config::Stage;
use serde_json::json;

use super::named::{Piece, Template};
use crate::Encoder;

/// A Jinja expression.
fn expression(pieces: &[Piece], content: &str) -> String {
    let term = |piece: &Piece| match piece {
        Piece::Text(text) | Piece::Token(text) => json!(text).to_string(),
        Piece::Around(before, after) => format!("{} + {content} + {}", json!(before), json!(after)),
        Piece::Bos => "(bos_token or '')".to_owned(),
        Piece::Eos => "eos_token".to_owned(),
    };
    pieces.iter().map(term).chain(["''".to_owned()]).collect::<Vec<_>>().join(" + ")
}

/// Without tools or thoughts.
fn jinja(template: &Template, default_system: &str) -> String {
    let system = format!("({} if system and loop.first else '')", expression(template.system, "system"));
    let user = match template.system_in_user {
        true => expression(template.user, &format!("{system} + message['content']")),
        false => format!("{system} + {}", expression(template.user, "message['content']")),
    };
    [
        "{%- set has_system = messages[0]['role'] == 'system' %}".to_owned(),
        format!("{{%- set system = messages[0]['content'] if has_system else {} %}}", json!(default_system)),
        format!("{{{{- {} }}}}", expression(template.prefix, "''")),
        "{%- for message in (messages[1:] if has_system else messages) %}".to_owned(),
        "{%- if message['role'] == 'assistant' %}".to_owned(),
        format!("{{{{- {} }}}}", expression(template.assistant, "message['content']")),
        format!("{{%- else %}}{{{{- {user} }}}}{{%- endif %}}"),
        "{%- endfor %}".to_owned(),
    ]
    .join("\n")
}

impl Encoder {
    /// Whether a server should put `bos` in front of a text. Where it is also a marker, the chat template writes it.
    pub fn begins_with(&self, bos: u32) -> bool {
        let framing = self.framing().unwrap_or_default();
        self.tokenizer.adds_bos || (framing.first() == Some(&bos) && !framing[1..].contains(&bos))
    }

    /// A chat template to take the place of the model's own, if it has none or was trained with another.
    pub fn new_chat_template(&self) -> Option<String> {
        let template =
            self.named().filter(|_| self.settings.template.is_some() && self.settings.stage == Stage::Sft)?;
        let own = self.tokenizer.chat_template.as_deref();
        let is_foreign =
            own.is_none_or(|own| template.replaces_own || template.marker.is_some_and(|marker| !own.contains(marker)));
        is_foreign.then(|| jinja(template, self.settings.default_system.as_deref().unwrap_or(template.default_system)))
    }
}
