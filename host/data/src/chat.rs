//! A conversation, whatever it was read from, and its messages in OpenAI's and ShareGPT's forms.

use std::collections::BTreeMap;

use fthost_protocol::{Error, Result};

use crate::bad_dataset;
use crate::record::{self, Record, about, is_blank, items, kind};

pub const THOUGHT: [&str; 2] = ["<think>\n", "\n</think>\n\n"];
const TOOL_CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];
const KNOWN_KEYS: [&str; 7] = ["role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "weight"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    /// A tool's result.
    Tool,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// As JSON.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub text: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// What a named template puts between the text and the calls.
    pub before_calls: &'static str,
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
    /// OpenAI's `weight: 0`.
    pub is_untrained: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub system: String,
    /// A JSON list.
    pub tools: Option<String>,
    pub turns: Vec<Turn>,
}

#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// One message of the user's, or the results of tools.
    pub prompt: Vec<Message>,
    /// Only the last turn may lack one.
    pub reply: Option<Message>,
}

/// The `tags` of a dataset's entry. Without any, both ShareGPT's and OpenAI's are known.
#[derive(Clone, Default)]
pub struct Tags(pub Option<BTreeMap<String, String>>);

impl Tags {
    pub const USUAL: [(&str, &[&str]); 7] = [
        ("role_tag", &["from", "role"]),
        ("content_tag", &["value", "content"]),
        ("user_tag", &["human", "user"]),
        ("assistant_tag", &["gpt", "assistant", "model"]),
        ("observation_tag", &["observation", "tool", "function", "ipython"]),
        ("function_tag", &["function_call"]),
        ("system_tag", &["system", "developer"]),
    ];

    fn find(&self, tag: &str, is_it: impl Fn(&str) -> bool) -> Option<&str> {
        match &self.0 {
            Some(given) => given.get(tag).map(String::as_str).filter(|name| is_it(name)),
            None => Self::USUAL.iter().find(|(name, _)| *name == tag)?.1.iter().copied().find(|name| is_it(name)),
        }
    }
}

/// A text, or a list of parts that are texts.
fn content(json: &str) -> Result<String> {
    if kind(json) != "a list" {
        return record::text(json);
    }
    let part = |json| {
        if kind(json) != "an object" {
            return record::text(json);
        }
        let part = Record::parse(json)?;
        match (part.text(Some("type"))?.as_deref(), part.text(Some("text"))?) {
            (None | Some("text" | "input_text" | "output_text"), Some(text)) => Ok(text),
            (other, _) => {
                Err(bad_dataset(format!("has a part of type {:?}; only text is supported", other.unwrap_or_default())))
            }
        }
    };
    items(json)?.into_iter().map(part).collect()
}

impl Call {
    fn read(json: &str) -> Result<Self> {
        let outer = Record::parse(json)?;
        let id = outer.text(Some("id"))?;
        let call = outer.get(Some("function"))?.map_or(Ok(outer), Record::parse)?;
        let name = call.text(Some("name"))?.ok_or_else(|| bad_dataset("has no name".to_owned()))?;
        let arguments = call.nested(Some("arguments"))?.map_or("{}".to_owned(), String::from);
        serde_json::from_str::<serde::de::IgnoredAny>(&arguments)
            .map_err(|cause| bad_dataset(format!("has arguments that are not JSON: {cause}")))?;
        Ok(Self { id, name, arguments })
    }

    fn read_all(json: &str) -> Result<Vec<Self>> {
        let each = if json.starts_with('{') { vec![json] } else { items(json)? };
        each.into_iter().map(Self::read).collect::<Result<_>>().map_err(|error| error.at("a tool call"))
    }
}

/// The first stretch between two marks: with them, and without.
pub fn enclosed<'a>(text: &'a str, [open, close]: [&str; 2]) -> Option<[&'a str; 2]> {
    let from = &text[text.find(open)?..];
    let len = from[open.len()..].find(close)?;
    Some([&from[..open.len() + len + close.len()], &from[open.len()..][..len]])
}

impl Message {
    pub fn of(role: Role, text: String) -> Self {
        Self { role, text, ..Self::default() }
    }

    /// The inner error says why its row is malformed.
    pub fn read(json: &str, tags: &Tags) -> Result<Result<Self, String>> {
        let record = Record::parse(json)?;
        let key = |tag| tags.find(tag, |name| record.has(name));
        let Some(said_by) = record.text(key("role_tag"))? else { return Ok(Err("a message has no role".to_owned())) };
        let is = |tag| tags.find(tag, |name| name.eq_ignore_ascii_case(said_by.trim())).is_some();
        let roles = [
            ("user_tag", Role::User),
            ("assistant_tag", Role::Assistant),
            ("function_tag", Role::Assistant),
            ("observation_tag", Role::Tool),
            ("system_tag", Role::System),
        ];
        let Some((_, role)) = roles.into_iter().find(|(tag, _)| is(tag)) else {
            return Ok(Err(format!("a message has the role {:.40?}, which is not among its tags", said_by)));
        };
        let text = record.get(key("content_tag"))?.map(content).transpose();
        let mut text = text.map_err(|error| about(key("content_tag"), error))?;
        let mut calls = record.nested(Some("tool_calls"))?.map_or(Ok(Vec::new()), |json| Call::read_all(&json))?;
        let before_calls = if calls.is_empty() || text.as_ref().is_none_or(String::is_empty) { "" } else { "\n" };
        if let Some(said) = text.take_if(|_| is("function_tag") && calls.is_empty()) {
            // The calls are JSON, between marks or after a thought.
            let (json, rest) = match (enclosed(&said, TOOL_CALL), enclosed(&said, THOUGHT)) {
                (Some([whole, json]), _) => (json.to_owned(), said.replace(whole, "")),
                (None, Some([thought, _])) => (said.replace(thought, ""), thought.to_owned()),
                (None, None) => (said.clone(), String::new()),
            };
            (calls, text) = (Call::read_all(json.trim())?, Some(rest));
        }
        if text.is_none() && calls.is_empty() {
            return Ok(Err("a message's content is missing".to_owned()));
        } else if role != Role::Assistant && !calls.is_empty() {
            return Ok(Err("a message has tool_calls, but is not a reply of the assistant".to_owned()));
        }
        let is_untrained = match record.get(Some("weight"))? {
            None | Some("1" | "1.0") => false,
            Some("0" | "0.0") => true,
            Some(other) => return Err(bad_dataset(format!("has the weight {other}; expected 0 or 1"))),
        };
        let [reasoning, tool_call_id, name] =
            ["reasoning_content", "tool_call_id", "name"].map(|key| record.text(Some(key)));
        let (text, reasoning) = (text.unwrap_or_default(), reasoning?.filter(|thought| !thought.is_empty()));
        Ok(Ok(Self {
            role,
            text,
            reasoning,
            calls,
            before_calls,
            tool_call_id: tool_call_id?,
            name: name?,
            is_untrained,
        }))
    }
}

impl Chat {
    /// For each turn, whether it has a reply with any weight.
    pub fn trained_replies(&self) -> Vec<bool> {
        self.turns.iter().map(|turn| turn.reply.as_ref().is_some_and(|reply| !reply.is_untrained)).collect()
    }

    /// The error says why it cannot follow those so far.
    pub fn add(&mut self, message: Message, is_first: bool) -> Result<(), String> {
        match (message.role, self.turns.last_mut().filter(|turn| turn.reply.is_none())) {
            (Role::System, _) if is_first => self.system = message.text,
            (Role::Assistant, Some(open)) => open.reply = Some(message),
            (Role::Tool, Some(open)) if open.prompt[0].role == Role::Tool => open.prompt.push(message),
            (Role::User | Role::Tool, None) => self.turns.push(Turn { prompt: vec![message], reply: None }),
            _ => {
                let rule = "after a system message, the user or tools alternate with the assistant";
                return Err(format!("a message is out of turn; {rule}"));
            }
        }
        Ok(())
    }

    pub fn add_pair(&mut self, user: String, assistant: String) {
        let (prompt, reply) = (vec![Message::of(Role::User, user)], Some(Message::of(Role::Assistant, assistant)));
        self.turns.push(Turn { prompt, reply });
    }

    /// A guest's object of `messages` and `tools`. Unlike a dataset's, it may hold nothing that is not honoured.
    pub fn parse(json: &str) -> Result<Self> {
        let wrong = |cause: String| Error::invalid("bad-argument", format!("chat: {cause}"));
        let stray = |record: &Record, known: &[&str]| {
            let found = record.members().find(|(key, value)| !known.contains(key) && !is_blank(value));
            let complaint =
                |(key, _)| format!("has {key:?}, which is not honoured; expected only {}", known.join(", "));
            found.map_or(Ok(()), |member| Err(complaint(member)))
        };
        let whole = Record::parse(json.trim()).map_err(|error| wrong(error.message))?;
        stray(&whole, &["messages", "tools"]).map_err(wrong)?;
        let mut chat = Self { tools: whole.nested(Some("tools"))?.map(String::from), ..Self::default() };
        let messages = items(whole.get(Some("messages"))?.unwrap_or("[]"));
        for (index, json) in messages.map_err(|error| wrong(format!("messages {error}")))?.into_iter().enumerate() {
            let add = |chat: &mut Self| {
                stray(&Record::parse(json).map_err(|error| error.message)?, &KNOWN_KEYS)?;
                chat.add(Message::read(json, &Tags::default()).map_err(|error| error.message)??, index == 0)
            };
            add(&mut chat)
                .map_err(|cause| Error { index: Some(index), ..wrong(format!("messages[{index}]: {cause}")) })?;
        }
        if chat.turns.is_empty() { Err(wrong("messages has none from the user".to_owned())) } else { Ok(chat) }
    }
}
