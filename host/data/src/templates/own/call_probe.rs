//! Learns what a template writes around tool calls, by rendering minimal chats that end with some.

use super::jinja::{json_value, message_value};
use super::{OwnTemplate, PROBE_REASONING, PROBE_TOOLS, common_prefix};
use crate::Tokenizer;
use crate::message::{Message, REASONING_KEYS, Role, THINK_TAGS, ToolCall};

/// The name of the tool in [`PROBE_TOOLS`].
const PROBE_TOOL_NAME: &str = "look_up";

/// The texts that a template writes before and after a reply's reasoning.
pub struct OwnThinkTags {
    pub open: String,
    pub close: String,
}

/// Returns a reply that makes `count` calls.
fn reply_with_calls(count: usize) -> Message {
    let call = |number| ToolCall {
        // Mistral's templates insist on ids of nine characters.
        id: Some(format!("{number:09}")),
        name: PROBE_TOOL_NAME.to_owned(),
        arguments: r#"{"word": "w"}"#.to_owned(),
    };
    Message { calls: (0..count).map(call).collect(), ..Message::new(Role::Assistant, String::new()) }
}

/// Returns the stretch that `longer` has and `shorter` lacks, if they differ in nothing else.
fn inserted_text<'a>(shorter: &str, longer: &'a str) -> Option<&'a str> {
    let start = common_prefix(longer, shorter).len();
    longer[start..].strip_suffix(&shorter[start..])
}

impl OwnTemplate {
    /// A template that cannot write calls is left as it is.
    pub(super) fn probe_calls(&mut self, tokenizer: &Tokenizer) {
        self.end_of_calls = self.find_end_of_calls(tokenizer);
        if self.reasoning_key.is_some() {
            return;
        }
        if let Some((key, tags)) = REASONING_KEYS.into_iter().find_map(|key| Some((key, self.find_think_tags(key)?))) {
            self.reasoning_key = Some(key);
            self.has_own_think_tags = true;
            self.think_tags_before_calls = Some(tags);
        }
    }

    /// Renders a question and `reply`, which has any reasoning under `reasoning_key`.
    fn render_probe(&self, reply: &Message, reasoning_key: &str) -> Option<String> {
        let question = message_value(&Message::new(Role::User, "a".to_owned()), "").ok()?;
        let reply = message_value(reply, reasoning_key).ok()?;
        self.jinja.render(&[question, reply], Some(&json_value(PROBE_TOOLS).ok()?), false).ok()
    }

    /// Returns the added token that ends one call and two calls alike, and that does not stand between the two.
    fn find_end_of_calls(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let last_token = |count| {
            let text = self.render_probe(&reply_with_calls(count), "")?;
            let text = text.strip_suffix(&self.chat_suffix).unwrap_or(&text);
            let (_, from_last_call) = text.rsplit_once(PROBE_TOOL_NAME)?;
            let id = tokenizer.ids(from_last_call.trim_end()).ok()?.pop().filter(|id| tokenizer.is_added_token(*id))?;
            let token = tokenizer.id_to_token(id)?;
            let occurrences = text.matches(&token).count();
            (!self.reply_suffix.contains(&token)).then_some((id, occurrences))
        };
        let after_one_call = last_token(1)?;
        (last_token(2)? == after_one_call).then_some(after_one_call.0)
    }

    /// Returns what the template writes around the reasoning under `key` of a reply with a call, unless that is
    /// `<think>`.
    fn find_think_tags(&self, key: &str) -> Option<OwnThinkTags> {
        let mut reply = reply_with_calls(1);
        let without_reasoning = self.render_probe(&reply, key)?;
        reply.reasoning_content = Some(PROBE_REASONING.to_owned());
        let with_reasoning = self.render_probe(&reply, key)?;
        let block = inserted_text(&without_reasoning, &with_reasoning).filter(|block| !THINK_TAGS.any_in(block))?;
        let (open, close) = block.split_once(PROBE_REASONING)?;
        let are_tags = !open.trim().is_empty() && !close.trim().is_empty();
        are_tags.then(|| OwnThinkTags { open: open.to_owned(), close: close.to_owned() })
    }
}
