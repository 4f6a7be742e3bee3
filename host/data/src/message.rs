//! One message of a chat, and how it is read from OpenAI's and ShareGPT's forms.

use std::collections::BTreeMap;

use fthost_types::Result;

use crate::bad_dataset;
use crate::record::{self, Record, about_column, is_blank, is_same_name, items, kind};

pub const THINK_TAGS: [&str; 2] = ["<think>\n", "\n</think>\n\n"];
const TOOL_CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
/// The keys under which datasets and chat templates keep a reply's reasoning.
pub const REASONING_KEYS: [&str; 4] = ["reasoning_content", "reasoning", "thinking", "thought"];
/// The keys with which datasets say whether a reply is trained.
const TRAINING_KEYS: [&str; 5] = ["weight", "loss", "train", "trainable", "training"];
/// The keys under which OpenAI, LangChain, Llama 3 and Anthropic keep a call's arguments.
const ARGUMENT_KEYS: [&str; 4] = ["arguments", "args", "parameters", "input"];
/// Any more keys inside one message that are not read than these are not named.
const MAX_INNER_KEYS: usize = 16;
/// `function_call` is OpenAI's older key for a single call.
const CALL_KEYS: [&str; 2] = ["tool_calls", "function_call"];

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
pub struct ToolCall {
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
    pub calls: Vec<ToolCall>,
    /// What a named template puts between the text and the calls.
    pub before_calls: &'static str,
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
    /// Whether the message says not to train on it, as with OpenAI's `weight: 0`.
    pub is_untrained: bool,
    /// The keys that fthost gives no meaning, each with its JSON. Only a model's own template may use them.
    pub other_keys: Vec<(String, String)>,
    /// The keys inside its calls and its parts that are not read. No template is given these.
    pub unread_inner_keys: Vec<String>,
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

    pub fn has_role(&self, message: &Record) -> bool {
        self.find("role_tag", |name| message.has(name)).is_some()
    }

    fn find(&self, tag: &str, is_it: impl Fn(&str) -> bool) -> Option<&str> {
        match &self.0 {
            Some(given) => given.get(tag).map(String::as_str).filter(|name| is_it(name)),
            None => Self::USUAL.iter().find(|(name, _)| *name == tag)?.1.iter().copied().find(|name| is_it(name)),
        }
    }
}

/// Adds the keys of `record` that hold something and are not among `read`.
fn add_unread_keys(record: &Record, read: &[&str], unread: &mut Vec<String>) {
    let is_unread = |(key, json): &(&str, &str)| !is_blank(json) && !read.iter().any(|read| is_same_name(read, key));
    unread.extend(
        record
            .members()
            .filter(is_unread)
            .map(|(key, _)| key.to_owned())
            .take(MAX_INNER_KEYS.saturating_sub(unread.len())),
    );
}

/// Reads a text, or a list of parts that are texts.
fn content(json: &str, unread_keys: &mut Vec<String>) -> Result<String> {
    if kind(json) != "a list" {
        return record::text(json);
    }
    let part = |json| {
        if kind(json) != "an object" {
            return record::text(json);
        }
        let part = Record::parse(json)?;
        add_unread_keys(&part, &["type", "text"], unread_keys);
        match (part.text(Some("type"))?.as_deref(), part.text(Some("text"))?) {
            (None | Some("text" | "input_text" | "output_text"), Some(text)) => Ok(text),
            (other, _) => {
                Err(bad_dataset(format!("has a part of type {:?}; only text is supported", other.unwrap_or_default())))
            }
        }
    };
    items(json)?.into_iter().map(part).collect()
}

impl ToolCall {
    fn read(json: &str, unread_keys: &mut Vec<String>) -> Result<Self> {
        let outer = Record::parse(json)?;
        let id = outer.text(Some("id"))?;
        let wrapped = outer.get(Some("function"))?.map(Record::parse).transpose()?;
        let call = wrapped.as_ref().unwrap_or(&outer);
        let has_value = |key: &&str| call.get(Some(key)).is_ok_and(|json| json.is_some());
        let arguments_key = ARGUMENT_KEYS.into_iter().find(has_value).unwrap_or(ARGUMENT_KEYS[0]);
        for record in wrapped.iter().chain([&outer]) {
            add_unread_keys(record, &["id", "type", "index", "function", "name", arguments_key], unread_keys);
        }
        let name = call.text(Some("name"))?.ok_or_else(|| bad_dataset("has no name".to_owned()))?;
        let arguments = call.nested(Some(arguments_key))?.map_or("{}".to_owned(), String::from);
        serde_json::from_str::<serde::de::IgnoredAny>(&arguments)
            .map_err(|cause| bad_dataset(format!("has arguments that are not JSON: {cause}")))?;
        Ok(Self { id, name, arguments })
    }

    fn read_all(json: &str, unread_keys: &mut Vec<String>) -> Result<Vec<Self>> {
        let each = if json.starts_with('{') { vec![json] } else { items(json)? };
        each.into_iter()
            .map(|json| Self::read(json, unread_keys))
            .collect::<Result<_>>()
            .map_err(|error| error.at("a tool call"))
    }
}

/// The first stretch between two marks: with them, and without.
pub fn enclosed<'a>(text: &'a str, [open, close]: [&str; 2]) -> Option<[&'a str; 2]> {
    let from = &text[text.find(open)?..];
    let len = from[open.len()..].find(close)?;
    Some([&from[..open.len() + len + close.len()], &from[open.len()..][..len]])
}

/// Returns the key that says whether a message is trained, and what it says. Of several, one that says no wins.
fn training_flag(record: &Record) -> Result<Option<(&'static str, bool)>> {
    let mut found = None;
    for key in TRAINING_KEYS {
        let Some(json) = record.get(Some(key))? else { continue };
        let is_trained = match json.trim_matches('"').to_ascii_lowercase().as_str() {
            "1" | "1.0" | "true" => true,
            "0" | "0.0" | "false" => false,
            _ => return Err(bad_dataset(format!("has the {key} {json:.40}; expected 0 or 1, or false or true"))),
        };
        if found.is_none() || !is_trained {
            found = Some((key, is_trained));
        }
    }
    Ok(found)
}

impl Message {
    pub fn new(role: Role, text: String) -> Self {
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
        let mut unread_inner_keys = Vec::new();
        let text = record.get(key("content_tag"))?.map(|json| content(json, &mut unread_inner_keys)).transpose();
        let mut text = text.map_err(|error| about_column(key("content_tag"), error))?;
        // Whatever is not named here in the end is one of the message's other keys.
        let mut read_keys: Vec<&str> = [key("role_tag"), key("content_tag")].into_iter().flatten().collect();
        let mut calls = Vec::new();
        for key in CALL_KEYS {
            if let Some(json) = record.nested(Some(key))?.filter(|_| calls.is_empty()) {
                calls = ToolCall::read_all(&json, &mut unread_inner_keys)?;
                read_keys.push(key);
            }
        }
        let before_calls = if calls.is_empty() || text.as_ref().is_none_or(String::is_empty) { "" } else { "\n" };
        if let Some(said) = text.take_if(|_| is("function_tag") && calls.is_empty()) {
            // The calls are JSON, between marks or after a thought.
            let (json, rest) = match (enclosed(&said, TOOL_CALL_TAGS), enclosed(&said, THINK_TAGS)) {
                (Some([whole, json]), _) => (json.to_owned(), said.replace(whole, "")),
                (None, Some([thought, _])) => (said.replace(thought, ""), thought.to_owned()),
                (None, None) => (said.clone(), String::new()),
            };
            calls = ToolCall::read_all(json.trim(), &mut unread_inner_keys)?;
            text = Some(rest);
        }
        if text.is_none() && calls.is_empty() {
            return Ok(Err("a message's content is missing".to_owned()));
        } else if role != Role::Assistant && !calls.is_empty() {
            return Ok(Err("a message has tool_calls, but is not a reply of the assistant".to_owned()));
        }
        let training_flag = training_flag(&record)?;
        // A prompt cannot be trained by a key of its own, so such a key is reported like any other that is not read.
        if role == Role::Assistant || training_flag.is_none_or(|(_, is_trained)| !is_trained) {
            read_keys.extend(TRAINING_KEYS);
        }
        let mut reasoning = None;
        for key in REASONING_KEYS.into_iter().filter(|_| role == Role::Assistant) {
            let thought = record.get(Some(key))?.filter(|json| kind(json) == "text").map(record::text).transpose()?;
            if let Some(thought) = thought.filter(|thought| !thought.is_empty())
                && *reasoning.get_or_insert_with(|| thought.clone()) == thought
            {
                read_keys.push(key);
            }
        }
        read_keys.extend(["tool_call_id", "name"]);
        let is_other =
            |(key, json): &(&str, &str)| !is_blank(json) && !read_keys.iter().any(|read| is_same_name(read, key));
        Ok(Ok(Self {
            role,
            text: text.unwrap_or_default(),
            reasoning,
            calls,
            before_calls,
            tool_call_id: record.text(Some("tool_call_id"))?,
            name: record.text(Some("name"))?.filter(|name| !name.is_empty()),
            is_untrained: training_flag.is_some_and(|(_, is_trained)| !is_trained),
            unread_inner_keys,
            other_keys: record
                .members()
                .filter(is_other)
                .map(|(key, json)| (key.to_owned(), json.to_owned()))
                .collect(),
        }))
    }

    /// Returns the reasoning, under a key of its own or at the start of the text, and the answer that follows it.
    pub fn reasoning_and_answer(&self) -> (Option<&str>, &str) {
        if self.role != Role::Assistant {
            return (None, &self.text);
        }
        let (thought, answer) = match (&self.reasoning, self.text.split_once(THINK_TAGS[1].trim())) {
            (Some(thought), _) => (thought.as_str(), self.text.as_str()),
            // A dataset may leave the opening tag to the prompt.
            (None, Some((before, answer))) => {
                let thought = before.trim_start().strip_prefix(THINK_TAGS[0].trim()).unwrap_or(before);
                (thought, answer.trim_start_matches('\n'))
            }
            (None, None) => return (None, &self.text),
        };
        (Some(thought.trim_matches('\n')).filter(|thought| !thought.trim().is_empty()), answer)
    }
}
