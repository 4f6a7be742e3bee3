//! A conversation, whatever it was read from: its system text, its tools, and its messages grouped into turns.

use fthost_types::{Error, Reason, Result};

use crate::message::{Message, Role, ShareGptTags};
use crate::record::{self, DropReason, JsonType, Record, is_blank, list_items};

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub system: String,
    /// The message that `system` came from, if any, with its other keys but without its text.
    pub system_message: Option<Box<Message>>,
    /// The tools that the model may call, as a JSON list.
    pub tools: Option<String>,
    /// Whether the row has that JSON inside a string. One template then copies it as it is spelled.
    pub are_tools_quoted: bool,
    pub turns: Vec<Turn>,
    /// This is set if the messages do not alternate. The chat is then dropped, unless the model's own template can
    /// write it.
    pub order_violation: Option<DropReason>,
    /// Whether a system message has taken the place of another text in the row's system column.
    pub replaced_system: bool,
    /// Whether the row's prompt column has a text that these messages, which came from a reply's column, do not have.
    pub replaced_prompt: bool,
}

/// A reply of the assistant, together with the messages that lead up to it.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// The messages since the last reply. In a chat that alternates, that is one user message, or the results of tools.
    pub prompt: Vec<Message>,
    /// Only the last turn may lack a reply.
    pub reply: Option<Message>,
}

/// A chat of which only the end is judged: one side of a preference pair, or a reply with feedback.
pub struct Completion {
    /// Every turn of this chat has a reply.
    pub chat: Chat,
    /// The index of the first turn whose reply counts. That is the last turn, unless the completion has several
    /// messages.
    pub first_turn: usize,
}

impl Completion {
    /// Returns this prompt, followed by the replies that count in `other`.
    pub fn with_replies_of(mut self, other: Self) -> Self {
        let mut replies = other.chat.turns.into_iter().skip(other.first_turn);
        self.chat.turns.truncate(self.first_turn + 1);
        self.chat.turns[self.first_turn].reply = replies.next().and_then(|turn| turn.reply);
        self.chat.turns.extend(replies);
        self
    }
}

impl Chat {
    /// Returns a chat that has no messages yet, with the tools in a column of `record`.
    pub fn with_tools_of(record: &Record, column: Option<&str>) -> Result<Self> {
        let Some(json) = record.get(column)?.filter(|json| !is_blank(json)) else { return Ok(Self::default()) };
        let are_tools_quoted = JsonType::of(json) == JsonType::String;
        let tools = if are_tools_quoted { record::text(json)? } else { json.to_owned() };
        Ok(Self { tools: Some(tools), are_tools_quoted, ..Self::default() })
    }

    /// Returns for each turn whether it has a reply that is to be trained.
    pub fn trained_replies(&self) -> Vec<bool> {
        self.turns.iter().map(|turn| turn.reply.as_ref().is_some_and(|reply| !reply.is_untrained)).collect()
    }

    /// Returns the messages after the first system message.
    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        self.turns.iter().flat_map(|turn| turn.prompt.iter().chain(&turn.reply))
    }

    /// Returns every message, including the first system message.
    pub fn all_messages(&self) -> impl Iterator<Item = &Message> {
        self.system_message.as_deref().into_iter().chain(self.messages())
    }

    /// Whether the chat has tools, tool calls or tool results.
    pub fn uses_tools(&self) -> bool {
        self.tools.is_some() || self.messages().any(|message| message.role == Role::Tool || !message.calls.is_empty())
    }

    /// Appends a message, whose position in the row's list is `index`. A message out of order is noted, not refused.
    pub fn add(&mut self, mut message: Message, index: usize) {
        if message.role == Role::System && index == 0 {
            self.replaced_system = !self.system.is_empty() && self.system != message.text;
            self.system = std::mem::take(&mut message.text);
            self.system_message = Some(message.into());
            return;
        }
        if self.turns.last().is_none_or(|turn| turn.reply.is_some()) {
            self.turns.push(Turn::default());
        }
        let last = self.turns.len() - 1;
        let turn = &mut self.turns[last];
        let is_in_turn = matches!(
            (turn.prompt.last().map(|previous| previous.role), message.role),
            (None, Role::User | Role::Tool) | (Some(Role::Tool), Role::Tool) | (Some(_), Role::Assistant)
        );
        if !is_in_turn && self.order_violation.is_none() {
            let rule = "after a system message, the user or tools alternate with the assistant";
            let reason = format!("a message is out of turn; {rule}");
            self.order_violation = Some(DropReason { reason, detail: format!("it is message {}", index + 1) });
        }
        match message.role {
            Role::Assistant => turn.reply = Some(message),
            _ => turn.prompt.push(message),
        }
    }

    pub fn add_pair(&mut self, user: String, assistant: String) {
        let prompt = vec![Message::new(Role::User, user)];
        let reply = Some(Message::new(Role::Assistant, assistant));
        self.turns.push(Turn { prompt, reply });
    }

    /// Reads a guest's object of `messages` and `tools`. Unlike a dataset's row, it may hold no key that is not read.
    /// Its messages must alternate, unless the template `allows_any_order`.
    pub fn parse(json: &str, allows_any_order: bool) -> Result<Self> {
        let bad_chat = |cause: String| Error::invalid(Reason::BadArgument, format!("chat: {cause}"));
        let record = Record::parse(json.trim()).map_err(|error| bad_chat(error.message))?;
        for (key, value) in record.members() {
            if !["messages", "tools"].contains(&key) && !is_blank(value) {
                return Err(bad_chat(unsupported_key(key, "messages, tools")));
            }
        }
        let mut chat = Self::with_tools_of(&record, Some("tools"))?;
        let messages = record.get("messages")?.unwrap_or("[]");
        let messages = list_items(messages).map_err(|error| bad_chat(format!("messages {error}")))?;
        for (index, json) in messages.into_iter().enumerate() {
            chat.add_guest_message(json, index, allows_any_order)
                .map_err(|cause| Error { index: Some(index), ..bad_chat(format!("messages[{index}]: {cause}")) })?;
        }
        if chat.turns.is_empty() {
            return Err(bad_chat("messages has none from the user".to_owned()));
        }
        Ok(chat)
    }

    fn add_guest_message(&mut self, json: &str, index: usize, allows_any_order: bool) -> Result<(), String> {
        let mut message = Message::read(json, &ShareGptTags::default()).map_err(|error| error.message)??;
        // OpenAI's format lets any message have a weight.
        message.other_keys.retain(|(key, _)| key != "weight");
        if let Some((key, _)) = message.other_keys.first() {
            let supported = "role, content, reasoning_content, tool_calls, tool_call_id, name, weight";
            return Err(unsupported_key(key, supported));
        }
        self.add(message, index);
        match &self.order_violation {
            Some(violation) if !allows_any_order => Err(violation.reason.clone()),
            _ => Ok(()),
        }
    }
}

fn unsupported_key(key: &str, supported: &str) -> String {
    format!("has {key:?}, which is not honoured; expected only {supported}")
}
