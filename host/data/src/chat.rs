//! A conversation, whatever it was read from: its system text, its tools, and its messages grouped into turns.

use fthost_types::{Error, Reason, Result};

use crate::message::{Message, Role, Tags};
use crate::record::{DropReason, Record, is_blank, items};

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub system: String,
    /// The message that `system` came from, if any, with its other keys but without its text.
    pub system_message: Option<Box<Message>>,
    /// A JSON list.
    pub tools: Option<String>,
    pub turns: Vec<Turn>,
    /// Why only a model's own template can write the chat, if its messages do not alternate.
    pub order_violation: Option<DropReason>,
    /// Whether a system message has taken the place of another text in the row's system column.
    pub replaced_system: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// The messages since the last reply. In a chat that alternates, they are one of the user's or results of tools.
    pub prompt: Vec<Message>,
    /// Only the last turn may lack one.
    pub reply: Option<Message>,
}

impl Chat {
    /// For each turn, whether it has a reply with any weight.
    pub fn trained_replies(&self) -> Vec<bool> {
        self.turns.iter().map(|turn| turn.reply.as_ref().is_some_and(|reply| !reply.is_untrained)).collect()
    }

    /// Returns the messages after the first system message.
    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        self.turns.iter().flat_map(|turn| turn.prompt.iter().chain(&turn.reply))
    }

    /// Appends the message at `index` in its list, whatever came before it.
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
    /// Its messages must alternate unless `any_order` is set.
    pub fn parse(json: &str, any_order: bool) -> Result<Self> {
        let wrong = |cause: String| Error::invalid(Reason::BadArgument, format!("chat: {cause}"));
        let not_honoured =
            |key: &str, known: &str| format!("has {key:?}, which is not honoured; expected only {known}");
        let whole = Record::parse(json.trim()).map_err(|error| wrong(error.message))?;
        if let Some((key, _)) =
            whole.members().find(|(key, value)| !["messages", "tools"].contains(key) && !is_blank(value))
        {
            return Err(wrong(not_honoured(key, "messages, tools")));
        }
        let mut chat = Self { tools: whole.nested(Some("tools"))?.map(String::from), ..Self::default() };
        let messages = items(whole.get(Some("messages"))?.unwrap_or("[]"));
        for (index, json) in messages.map_err(|error| wrong(format!("messages {error}")))?.into_iter().enumerate() {
            let add = |chat: &mut Self| {
                let mut message = Message::read(json, &Tags::default()).map_err(|error| error.message)??;
                // OpenAI's format lets any message have a weight.
                message.other_keys.retain(|(key, _)| key != "weight");
                if let Some((key, _)) = message.other_keys.first() {
                    return Err(not_honoured(
                        key,
                        "role, content, reasoning_content, tool_calls, tool_call_id, name, weight",
                    ));
                }
                chat.add(message, index);
                chat.order_violation
                    .as_ref()
                    .filter(|_| !any_order)
                    .map_or(Ok(()), |dropped| Err(dropped.reason.clone()))
            };
            add(&mut chat)
                .map_err(|cause| Error { index: Some(index), ..wrong(format!("messages[{index}]: {cause}")) })?;
        }
        if chat.turns.is_empty() { Err(wrong("messages has none from the user".to_owned())) } else { Ok(chat) }
    }
}
