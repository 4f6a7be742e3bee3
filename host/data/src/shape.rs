//! Which columns of a row mean what: as an entry of `dataset_info.json` says, or as their names suggest.

use fthost_config::RowKind;
use fthost_types::Result;

use crate::bad_dataset;
use crate::chat::Chat;
use crate::message::{Message, Role, Tags};
use crate::record::{self, Dropped, Record, about, is_blank, is_same_name, items, kind};

/// Columns of messages, and of a prompt and its response, in the order in which they are tried.
const MESSAGES: [&str; 3] = ["messages", "conversations", "conversation"];
const PAIRS: [[&str; 2]; 8] = [
    ["instruction", "output"],
    ["instruction", "response"],
    ["prompt", "completion"],
    ["prompt", "response"],
    ["question", "answer"],
    ["query", "response"],
    ["user", "assistant"],
    ["input", "output"],
];
const OPTIONAL: [&str; 5] = ["input", "context", "history", "system", "tools"];
/// Other tools read these columns into a chat. A row that has one is likely to be trained wrongly without it.
const READ_ELSEWHERE: [&str; 13] = [
    "system_prompt",
    "system_message",
    "response",
    "completion",
    "trainable",
    "training",
    "functions",
    "documents",
    "chat_template_kwargs",
    "weight",
    "loss",
    "train",
    "rejected",
];
/// A column whose name has one of these words is likely to hold a reply's reasoning.
const REASONING_WORDS: [&str; 6] = ["reasoning", "thinking", "thought", "thoughts", "rationale", "cot"];
const MEDIA: [&str; 4] = ["image", "images", "videos", "audios"];
const TEXT: &str = "text";

/// The column that plays each role.
#[derive(Clone, Default)]
pub struct Shape {
    pub prompt: Option<String>,
    pub query: Option<String>,
    pub response: Option<String>,
    pub history: Option<String>,
    /// A column of messages takes the place of the four above.
    pub messages: Option<String>,
    pub tags: Tags,
    pub system: Option<String>,
    pub tools: Option<String>,
    /// In a ranking dataset, where `response` is the chosen reply.
    pub rejected: Option<String>,
    /// A document that has neither a prompt nor a query.
    pub text: Option<String>,
}

pub enum Content {
    /// With the rejected reply, in a ranking dataset.
    Chat(Chat, Option<Box<Message>>),
    Document(String),
}

fn named(name: &str) -> Option<String> {
    Some(name.to_owned())
}

impl Shape {
    /// Returns the shape of an entry that names no columns.
    pub fn usual(has_messages: bool) -> Self {
        match has_messages {
            true => Self { messages: named("conversations"), ..Self::default() },
            false => Self {
                prompt: named("instruction"),
                query: named("input"),
                response: named("output"),
                text: named(TEXT),
                ..Self::default()
            },
        }
    }

    /// What a row's columns suggest, if anything.
    pub fn recognise(record: &Record, row_kind: RowKind) -> Option<Self> {
        let shape = Self { system: named("system"), tools: named("tools"), ..Self::default() };
        let pair = PAIRS.iter().find(|pair| pair.iter().all(|name| record.has(name)));
        match (MESSAGES.iter().find(|name| record.has(name)), pair) {
            _ if row_kind == RowKind::Document && record.has(TEXT) => {
                Some(Self { text: named(TEXT), ..Self::default() })
            }
            (Some(messages), _) => Some(Self { messages: named(messages), ..shape }),
            (None, Some([prompt, response])) => Some(Self {
                // Where `input` stands alone, a later row may still have an instruction.
                prompt: named(if *prompt == "input" { "instruction" } else { prompt }),
                query: named(if record.has("context") && !record.has("input") { "context" } else { "input" }),
                response: named(response),
                history: named("history"),
                ..shape
            }),
            (None, None) => None,
        }
    }

    fn columns(&self, row_kind: RowKind) -> impl Iterator<Item = &str> {
        let of_chats = [&self.response, &self.history, &self.messages, &self.system, &self.tools, &self.rejected];
        let all = [&self.prompt, &self.query, &self.text].into_iter();
        all.chain(of_chats.into_iter().filter(move |_| row_kind == RowKind::Chat)).flatten().map(String::as_str)
    }

    /// Whether the row has any column that holds its content.
    pub fn suits(&self, record: &Record, row_kind: RowKind) -> bool {
        let main =
            if row_kind == RowKind::Document { [&self.prompt, &self.text] } else { [&self.response, &self.messages] };
        main.into_iter().flatten().any(|name| record.has(name))
    }

    /// Whether a table's header might hold `name`.
    pub fn knows(&self, name: &str) -> bool {
        let usual = PAIRS.as_flattened().iter().chain(&MESSAGES).chain(&OPTIONAL).chain([&TEXT]).copied();
        self.columns(RowKind::Chat).chain(usual).any(|known| is_same_name(known, name))
    }

    /// Returns the columns with content that are not read, though their names suggest that they are meant to be.
    pub fn overlooked<'a>(&'a self, record: &'a Record, row_kind: RowKind) -> impl Iterator<Item = &'a str> {
        let is_telling = |name: &str| {
            let mut telling = ["instruction", "output"].iter().chain(&OPTIONAL).chain(&MESSAGES).chain(&READ_ELSEWHERE);
            let is_about_reasoning = |word: &str| REASONING_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word));
            telling.any(|known| is_same_name(known, name)) || name.split(['_', ' ', '-']).any(is_about_reasoning)
        };
        let is_read = move |name: &str| self.columns(row_kind).any(|read| is_same_name(read, name));
        let unread =
            record.members().filter(move |(name, value)| !is_blank(value) && !is_read(name) && is_telling(name));
        unread.map(|(name, _)| name)
    }

    /// The prompt and the query together.
    fn request(&self, record: &Record) -> Result<Option<String>> {
        let query = record.text(self.query.as_deref())?.filter(|query| !query.is_empty());
        Ok(match (record.text(self.prompt.as_deref())?, query) {
            (Some(prompt), Some(query)) if !prompt.is_empty() => Some([prompt, query].join("\n")),
            (prompt, query) => query.or(prompt),
        })
    }

    pub fn read(&self, record: &Record, row_kind: RowKind) -> Result<Result<Content, Dropped>> {
        if let Some((name, _)) = record.members().find(|(name, value)| MEDIA.contains(name) && !is_blank(value)) {
            return Err(bad_dataset(format!("has {name:?}; only text is supported")));
        } else if row_kind == RowKind::Document {
            let text =
                self.request(record)?.map_or_else(|| record.text(self.text.as_deref()), |text| Ok(Some(text)))?;
            let column = [&self.text, &self.prompt, &self.query].into_iter().find_map(Option::as_deref);
            return Ok(text.map(Content::Document).ok_or_else(|| record.lacks(column.or(Some(TEXT)))));
        }
        let system = record.text(self.system.as_deref())?;
        let tools = record.nested(self.tools.as_deref())?;
        let mut chat = Chat { system: system.unwrap_or_default(), tools: tools.map(String::from), ..Chat::default() };
        let filled = if self.messages.is_some() {
            self.fill_messages(record, &mut chat)
        } else if self.has_message_lists(record)? {
            self.fill_prompt_and_completion(record, &mut chat)
        } else {
            self.fill_pairs(record, &mut chat)
        };
        match (filled?, &self.rejected) {
            (Err(dropped), _) => Ok(Err(dropped)),
            (Ok(()), None) => Ok(Ok(Content::Chat(chat, None))),
            (Ok(()), column) => Ok(self.reply(record, column)?.map(|other| Content::Chat(chat, Some(other.into())))),
        }
    }

    /// Reads a ranked reply: a text, a message, or a list of one message.
    fn reply(&self, record: &Record, column: &Option<String>) -> Result<Result<Message, Dropped>> {
        let column = column.as_deref();
        let Some(json) = record.get(column)? else { return Ok(Err(record.lacks(column))) };
        let message = match (kind(json), self.messages_in(json).as_deref()) {
            ("an object" | "a list", Some([message])) => *message,
            _ => return Ok(Ok(Message::of(Role::Assistant, record.text(column)?.unwrap_or_default()))),
        };
        let read = Message::read(message, &self.tags)?;
        Ok(read.map_err(|reason| Dropped { reason, detail: "it is a ranked reply".to_owned() }))
    }

    /// Returns the JSON of each message, if `json` is a message or a list of them.
    fn messages_in<'a>(&self, json: &'a str) -> Option<Vec<&'a str>> {
        let all = match kind(json) {
            "an object" => vec![json],
            "a list" => items(json).ok()?,
            _ => return None,
        };
        let has_role = |json: &&str| Record::parse(json).is_ok_and(|message| self.tags.has_role(&message));
        all.first().is_some_and(has_role).then_some(all)
    }

    /// Whether the prompt or the response holds messages, as in TRL's conversational format. In a table they are cells
    /// of JSON. Then both must hold messages, because a plain prompt may well quote some.
    fn has_message_lists(&self, record: &Record) -> Result<bool> {
        let mut spelled = 0;
        for column in [self.prompt.as_deref(), self.response.as_deref()] {
            let Some(json) = record.get(column)? else { return Ok(false) };
            if self.messages_in(json).is_some() {
                return Ok(true);
            }
            if json.starts_with("\"[") && record.nested(column)?.is_some_and(|cell| self.messages_in(&cell).is_some()) {
                spelled += 1;
            }
        }
        Ok(spelled == 2)
    }

    /// Joins the messages of the prompt and of the completion. Replies inside the prompt are not trained.
    fn fill_prompt_and_completion(&self, record: &Record, chat: &mut Chat) -> Result<Result<(), Dropped>> {
        let mut count = 0;
        for (column, role) in [(self.prompt.as_deref(), Role::User), (self.response.as_deref(), Role::Assistant)] {
            let cell = record.nested(column)?.unwrap_or_default();
            let messages = match self.messages_in(&cell) {
                Some(all) => self.read_messages(&all, count)?,
                None => Ok(vec![Message::of(role, record.text(column)?.unwrap_or_default())]),
            };
            let messages = match messages {
                Ok(messages) => messages,
                Err(dropped) => return Ok(Err(dropped)),
            };
            for mut message in messages {
                message.is_untrained |= role == Role::User;
                chat.add(message, count);
                count += 1;
            }
        }
        for column in [self.query.as_deref(), self.history.as_deref()] {
            if record.get(column)?.is_some_and(|json| !is_blank(json)) {
                return Err(about(column, bad_dataset("has no place beside a prompt of messages".to_owned())));
            }
        }
        Ok(self.check_ending(chat, count))
    }

    fn fill_pairs(&self, record: &Record, chat: &mut Chat) -> Result<Result<(), Dropped>> {
        let (response, user) = match (record.text(self.response.as_deref())?, self.request(record)?) {
            (Some(response), Some(user)) => (response, user),
            (None, _) => return Ok(Err(record.lacks(self.response.as_deref()))),
            (_, None) => return Ok(Err(record.lacks(self.prompt.as_deref().or(self.query.as_deref())))),
        };
        let history = record.nested(self.history.as_deref())?;
        let add = |pair| match items(pair)?[..] {
            [user, assistant] => record::text(user).and_then(|user| Ok((user, record::text(assistant)?))),
            _ => Err(bad_dataset("has an item that is not a pair of [user, assistant]".to_owned())),
        };
        let pairs = items(history.as_deref().unwrap_or("[]")).and_then(|pairs| pairs.into_iter().map(add).collect());
        let pairs: Vec<_> = pairs.map_err(|error| about(self.history.as_deref(), error))?;
        pairs.into_iter().chain([(user, response)]).for_each(|(user, assistant)| chat.add_pair(user, assistant));
        Ok(Ok(()))
    }

    fn fill_messages(&self, record: &Record, chat: &mut Chat) -> Result<Result<(), Dropped>> {
        let column = self.messages.as_deref();
        let Some(list) = record.nested(column)? else { return Ok(Err(record.lacks(column))) };
        let all = items(&list).map_err(|error| about(column, error))?;
        match self.read_messages(&all, 0)? {
            Ok(messages) => (0..).zip(messages).for_each(|(index, message)| chat.add(message, index)),
            Err(dropped) => return Ok(Err(dropped)),
        }
        if self.rejected.is_none() {
            return Ok(self.check_ending(chat, all.len()));
        }
        Ok(match chat.turns.last_mut().map(|turn| &mut turn.reply) {
            Some(open @ None) => self.reply(record, &self.response)?.map(|chosen| *open = Some(chosen)),
            _ => Err(bad_ending("a prompt", all.len())),
        })
    }

    /// `before` counts the row's messages that come before these.
    fn read_messages(&self, all: &[&str], before: usize) -> Result<Result<Vec<Message>, Dropped>> {
        let mut messages = Vec::new();
        for (number, json) in (before + 1..).zip(all) {
            match Message::read(json, &self.tags).map_err(|error| error.at(format_args!("message {number}")))? {
                Ok(message) => messages.push(message),
                Err(reason) => return Ok(Err(Dropped { reason, detail: format!("it is message {number}") })),
            }
        }
        Ok(Ok(messages))
    }

    /// A chat that goes on after its last reply is out of turn. One without any reply has nothing to train on.
    fn check_ending(&self, chat: &mut Chat, messages: usize) -> Result<(), Dropped> {
        if chat.turns.last().is_some_and(|turn| turn.reply.is_some()) {
            return Ok(());
        }
        let dropped = bad_ending("a reply of the assistant", messages);
        if chat.turns.len() < 2 || self.rejected.is_some() {
            return Err(dropped);
        }
        chat.out_of_turn.get_or_insert(dropped);
        Ok(())
    }
}

fn bad_ending(expected: &str, messages: usize) -> Dropped {
    Dropped {
        reason: format!("the messages do not end with {expected}"),
        detail: format!("it has {messages} messages"),
    }
}
