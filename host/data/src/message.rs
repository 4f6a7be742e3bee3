//! One message of a chat, and how it is read from the JSON of OpenAI's and ShareGPT's formats.

use std::collections::BTreeMap;

use fthost_types::Result;

use crate::record::{self, JsonType, Record, about_column, list_items};
use crate::tag_pair::TagPair;
use crate::{bad_dataset, media};

/// These tags surround a reply's reasoning.
pub const THINK_TAGS: TagPair = TagPair { open: "<think>\n", close: "\n</think>\n\n" };
/// These take the place of [`THINK_TAGS`] in LLaMA-Factory's templates for Gemma 4 and for gpt-oss.
pub const GEMMA4_THINK_TAGS: TagPair = TagPair { open: "<|channel>thought\n", close: "<channel|>" };
pub const GPT_OSS_THINK_TAGS: TagPair =
    TagPair { open: "<|channel|>analysis<|message|>", close: "<|end|><|start|>assistant<|channel|>final<|message|>" };
/// Either pair of tags may surround the JSON in a ShareGPT `function_call` message. The second is LFM2's.
const TOOL_CALL_TAGS: [TagPair; 2] = [
    TagPair { open: "<tool_call>", close: "</tool_call>" },
    TagPair { open: "<|tool_call_start|>", close: "<|tool_call_end|>" },
];
/// The keys under which datasets and chat templates keep a reply's reasoning.
pub const REASONING_KEYS: [&str; 4] = ["reasoning_content", "reasoning", "thinking", "thought"];
/// The keys with which datasets say whether a reply is trained.
const TRAINING_KEYS: [&str; 5] = ["weight", "loss", "train", "trainable", "training"];
/// The keys under which OpenAI, LangChain, Llama 3 and Anthropic keep a call's arguments.
const ARGUMENT_KEYS: [&str; 4] = ["arguments", "args", "parameters", "input"];
/// The most unread keys that are remembered from the tool calls and content parts of one message.
const MAX_INNER_KEYS: usize = 16;
/// The keys under which a reply keeps its tool calls. `function_call` is OpenAI's older key for a single call.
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
    /// The arguments, as JSON text.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub text: String,
    /// The reasoning, if the message has it under one of [`REASONING_KEYS`]. It may be inside `text` instead.
    pub reasoning_content: Option<String>,
    pub calls: Vec<ToolCall>,
    /// The separator that a named template puts between the text and the calls.
    pub before_calls: &'static str,
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
    /// Whether the message says not to train on it, as with OpenAI's `weight: 0`.
    pub is_untrained: bool,
    /// The keys that fthost gives no meaning, each with its JSON. Only a model's own template may use them.
    pub other_keys: Vec<(String, String)>,
    /// The unread keys inside the message's tool calls and content parts. No template is given these.
    pub unread_inner_keys: Vec<String>,
}

/// The `tags` of an entry in `dataset_info.json`, which name a message's keys and roles. If the entry has none, the
/// names of both ShareGPT and OpenAI are accepted.
#[derive(Clone, Default)]
pub struct ShareGptTags(pub Option<BTreeMap<String, String>>);

impl ShareGptTags {
    pub const DEFAULTS: [(&str, &[&str]); 7] = [
        ("role_tag", &["from", "role"]),
        ("content_tag", &["value", "content"]),
        ("user_tag", &["human", "user"]),
        ("assistant_tag", &["gpt", "assistant", "model"]),
        ("observation_tag", &["observation", "tool", "function", "ipython"]),
        ("function_tag", &["function_call"]),
        ("system_tag", &["system", "developer"]),
    ];

    /// Whether `record` has a key for a role, and so is a message.
    pub fn has_role(&self, record: &Record) -> bool {
        self.key_in(record, "role_tag").is_some()
    }

    /// Whether `record` has keys for both a role and a content.
    pub fn is_whole_message(&self, record: &Record) -> bool {
        self.has_role(record) && self.key_in(record, "content_tag").is_some()
    }

    /// Returns the first name for `tag` that `matches`.
    fn find(&self, tag: &str, matches: impl Fn(&str) -> bool) -> Option<&str> {
        if let Some(given) = &self.0 {
            return given.get(tag).map(String::as_str).filter(|name| matches(name));
        }
        let (_, names) = Self::DEFAULTS.iter().find(|(known, _)| *known == tag)?;
        names.iter().copied().find(|name| matches(name))
    }

    /// Returns the name for `tag` that is a key of `record`.
    fn key_in(&self, record: &Record, tag: &str) -> Option<&str> {
        self.find(tag, |name| record.has(name))
    }

    /// Whether `role_name`, as a message spells it, is a name for `tag`.
    fn is_role(&self, role_name: &str, tag: &str) -> bool {
        self.find(tag, |name| name.eq_ignore_ascii_case(role_name.trim())).is_some()
    }

    fn role(&self, role_name: &str) -> Option<Role> {
        const ROLES: [(&str, Role); 5] = [
            ("user_tag", Role::User),
            ("assistant_tag", Role::Assistant),
            ("function_tag", Role::Assistant),
            ("observation_tag", Role::Tool),
            ("system_tag", Role::System),
        ];
        ROLES.into_iter().find_map(|(tag, role)| self.is_role(role_name, tag).then_some(role))
    }
}

/// Adds to `unread` the keys of `record` that hold something and are not among `read`.
fn add_unread_keys(record: &Record, read: &[&str], unread: &mut Vec<String>) {
    let free = MAX_INNER_KEYS.saturating_sub(unread.len());
    unread.extend(record.unread_members(read).take(free).map(|(key, _)| key.to_owned()));
}

/// Reads a message's content, which is a string or a list of parts. The parts are joined.
fn read_content(json: &str, unread_keys: &mut Vec<String>) -> Result<String> {
    if JsonType::of(json) != JsonType::List {
        return record::text(json);
    }
    list_items(json)?.into_iter().map(|part| read_content_part(part, unread_keys)).collect()
}

/// Reads a string, or an object such as `{"type": "text", "text": "Hi"}`.
fn read_content_part(json: &str, unread_keys: &mut Vec<String>) -> Result<String> {
    if JsonType::of(json) != JsonType::Object {
        return record::text(json);
    }
    let part = Record::parse(json)?;
    let kind = part.text("type")?;
    let not_text = || {
        let kind = kind.as_deref().unwrap_or_default();
        bad_dataset(format!("has a part of type {kind:?}; only text is supported"))
    };
    if !matches!(kind.as_deref(), None | Some("text" | "input_text" | "output_text")) {
        return Err(not_text());
    }
    media::check_members(&part, media::is_media_name)?;
    add_unread_keys(&part, &["type", "text"], unread_keys);
    part.text("text")?.ok_or_else(not_text)
}

impl ToolCall {
    /// Reads a call, which OpenAI's format wraps in `{"function": ...}`.
    fn read(json: &str, unread_keys: &mut Vec<String>) -> Result<Self> {
        let outer = Record::parse(json)?;
        let id = outer.text("id")?;
        let wrapped = outer.get("function")?.map(Record::parse).transpose()?;
        let call = wrapped.as_ref().unwrap_or(&outer);
        let has_value = |key: &&str| call.get(*key).is_ok_and(|json| json.is_some());
        let arguments_key = ARGUMENT_KEYS.into_iter().find(has_value).unwrap_or(ARGUMENT_KEYS[0]);

        let read_keys = ["id", "type", "index", "function", "name", arguments_key];
        if let Some(wrapped) = &wrapped {
            add_unread_keys(wrapped, &read_keys, unread_keys);
        }
        add_unread_keys(&outer, &read_keys, unread_keys);

        let name = call.text("name")?.ok_or_else(|| bad_dataset("has no name".to_owned()))?;
        let arguments = call.nested(arguments_key)?.map_or("{}".to_owned(), String::from);
        serde_json::from_str::<serde::de::IgnoredAny>(&arguments)
            .map_err(|cause| bad_dataset(format!("has arguments that are not JSON: {cause}")))?;
        Ok(Self { id, name, arguments })
    }

    /// Reads one call or a list of calls.
    fn read_all(json: &str, unread_keys: &mut Vec<String>) -> Result<Vec<Self>> {
        let calls = if JsonType::of(json) == JsonType::Object { vec![json] } else { list_items(json)? };
        let read = |json| Self::read(json, unread_keys).map_err(|error| error.at("a tool call"));
        calls.into_iter().map(read).collect()
    }
}

/// Splits the content of a ShareGPT `function_call` message into the JSON of its calls and the rest of its text. The
/// JSON stands alone, or between tags such as `<tool_call>`, or beside a block of reasoning.
fn split_function_call(content: String) -> (String, String) {
    let find = |pairs: &[TagPair]| pairs.iter().find_map(|tags| tags.find_in(&content));
    if serde_json::from_str::<serde::de::IgnoredAny>(&content).is_ok() {
        (content, String::new())
    } else if let Some(calls) = find(&TOOL_CALL_TAGS) {
        (calls.inner.to_owned(), content.replace(calls.with_tags, ""))
    } else if let Some(reasoning) = find(&[THINK_TAGS, GEMMA4_THINK_TAGS, GPT_OSS_THINK_TAGS]) {
        (content.replace(reasoning.with_tags, ""), reasoning.with_tags.to_owned())
    } else {
        (content, String::new())
    }
}

/// Returns the reasoning under the first of [`REASONING_KEYS`] that has any, and adds the keys that hold the same text
/// to `read_keys`.
fn read_reasoning(record: &Record, read_keys: &mut Vec<&str>) -> Result<Option<String>> {
    let mut reasoning = None;
    for key in REASONING_KEYS {
        let Some(json) = record.get(key)?.filter(|json| JsonType::of(json) == JsonType::String) else { continue };
        let text = record::text(json)?;
        if text.is_empty() {
            continue;
        }
        match &reasoning {
            None => reasoning = Some(text),
            Some(first) if *first == text => {}
            Some(_) => continue,
        }
        read_keys.push(key);
    }
    Ok(reasoning)
}

/// Returns whether a message is trained, if any of its [`TRAINING_KEYS`] says. Of several, one that says no wins.
fn training_flag(record: &Record) -> Result<Option<bool>> {
    let mut flag = None;
    for key in TRAINING_KEYS {
        let Some(json) = record.get(key)? else { continue };
        let is_trained = match json.trim_matches('"').to_ascii_lowercase().as_str() {
            "1" | "1.0" | "true" => true,
            "0" | "0.0" | "false" => false,
            _ => return Err(bad_dataset(format!("has the {key} {json:.40}; expected 0 or 1, or false or true"))),
        };
        flag = Some(is_trained && flag.unwrap_or(true));
    }
    Ok(flag)
}

impl Message {
    pub fn new(role: Role, text: String) -> Self {
        Self { role, text, ..Self::default() }
    }

    /// Reads a message. The outer error refuses the whole dataset. The inner one is the reason for dropping only this
    /// row.
    pub fn read(json: &str, tags: &ShareGptTags) -> Result<Result<Self, String>> {
        let record = Record::parse(json)?;
        let role_key = tags.key_in(&record, "role_tag");
        let content_key = tags.key_in(&record, "content_tag");
        media::check_members(&record, |key| media::is_media_name(key) && Some(key) != content_key)?;
        // Any key that is not listed here in the end is one of the message's `other_keys`.
        let mut read_keys = vec!["tool_call_id", "name"];
        read_keys.extend(role_key);
        read_keys.extend(content_key);
        let mut unread_inner_keys = Vec::new();

        let Some(role_name) = record.text(role_key)? else { return Ok(Err("a message has no role".to_owned())) };
        let Some(role) = tags.role(&role_name) else {
            return Ok(Err(format!("a message has the role {role_name:.40?}, which is not among its tags")));
        };
        let text = record.get(content_key)?.map(|json| read_content(json, &mut unread_inner_keys)).transpose();
        let mut text = text.map_err(|error| about_column(content_key, error))?;

        let mut calls = Vec::new();
        for key in CALL_KEYS {
            if let Some(json) = record.nested(key)?
                && calls.is_empty()
            {
                calls = ToolCall::read_all(&json, &mut unread_inner_keys)?;
                read_keys.push(key);
            }
        }
        let has_text = text.as_ref().is_some_and(|text| !text.is_empty());
        let before_calls = if has_text && !calls.is_empty() { "\n" } else { "" };
        if calls.is_empty()
            && tags.is_role(&role_name, "function_tag")
            && let Some(content) = text.take()
        {
            let (calls_json, rest) = split_function_call(content);
            calls = ToolCall::read_all(calls_json.trim(), &mut unread_inner_keys)?;
            text = Some(rest);
        }
        if text.is_none() && calls.is_empty() {
            return Ok(Err("a message's content is missing".to_owned()));
        }
        if role != Role::Assistant && !calls.is_empty() {
            return Ok(Err("a message has tool_calls, but is not a reply of the assistant".to_owned()));
        }

        let training_flag = training_flag(&record)?;
        // A prompt cannot be trained by a key of its own, so such a key is reported like any other that is not read.
        if role == Role::Assistant || training_flag != Some(true) {
            read_keys.extend(TRAINING_KEYS);
        }
        let reasoning_content = if role == Role::Assistant { read_reasoning(&record, &mut read_keys)? } else { None };
        Ok(Ok(Self {
            role,
            text: text.unwrap_or_default(),
            reasoning_content,
            calls,
            before_calls,
            tool_call_id: record.text("tool_call_id")?,
            name: record.text("name")?.filter(|name| !name.is_empty()),
            is_untrained: training_flag == Some(false),
            unread_inner_keys,
            other_keys: record
                .unread_members(&read_keys)
                .map(|(key, json)| (key.to_owned(), json.to_owned()))
                .collect(),
        }))
    }

    /// Whether two messages have the same role, text, reasoning and tool calls. Their other keys may differ.
    pub fn says_the_same(&self, other: &Self) -> bool {
        let same_call = |(a, b): (&ToolCall, &ToolCall)| a.name == b.name && a.arguments == b.arguments;
        (self.role, &self.text, &self.reasoning_content) == (other.role, &other.text, &other.reasoning_content)
            && self.calls.len() == other.calls.len()
            && self.calls.iter().zip(&other.calls).all(same_call)
    }

    /// Returns the reasoning, which is under a key of its own or at the start of the text, and the answer that follows
    /// it.
    pub fn reasoning_and_answer(&self) -> (Option<&str>, &str) {
        if self.role != Role::Assistant {
            return (None, &self.text);
        }
        let (reasoning, answer) = if let Some(reasoning) = &self.reasoning_content {
            (reasoning.as_str(), self.text.as_str())
        } else if let Some((before, answer)) = self.text.split_once(THINK_TAGS.close.trim()) {
            // A dataset may leave the opening tag to the prompt.
            let reasoning = before.trim_start().strip_prefix(THINK_TAGS.open.trim()).unwrap_or(before);
            (reasoning, answer.trim_start_matches('\n'))
        } else {
            return (None, &self.text);
        };
        let is_blank = reasoning.trim().is_empty();
        ((!is_blank).then(|| reasoning.trim_matches('\n')), answer)
    }

    pub fn reasoning(&self) -> Option<&str> {
        self.reasoning_and_answer().0
    }

    /// Whether the text itself begins with reasoning, which `</think>` ends.
    pub fn has_reasoning_in_text(&self) -> bool {
        self.reasoning_content.is_none() && self.reasoning().is_some()
    }

    /// Returns the text without any reasoning at its start.
    pub fn answer(&self) -> &str {
        self.reasoning_and_answer().1
    }
}
