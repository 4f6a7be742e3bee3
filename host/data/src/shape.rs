//! Which columns of a row mean what: as an entry of `dataset_info.json` says, or as their names suggest.

use fthost_config::Stage;
use fthost_protocol::Result;

use crate::bad_dataset;
use crate::chat::{Chat, Message, Role, Tags};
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
const MEDIA: [&str; 4] = ["image", "images", "videos", "audios"];
const TEXT: &str = "text";

/// The column that plays each role.
#[derive(Clone, Default)]
pub struct Shape {
    pub prompt: Option<String>,
    pub query: Option<String>,
    pub response: Option<String>,
    pub history: Option<String>,
    /// In place of those four.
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
    /// That of an entry that names no columns.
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
    pub fn recognise(record: &Record, stage: Stage) -> Option<Self> {
        let shape = Self { system: named("system"), tools: named("tools"), ..Self::default() };
        let pair = PAIRS.iter().find(|pair| pair.iter().all(|name| record.has(name)));
        match (MESSAGES.iter().find(|name| record.has(name)), pair) {
            _ if stage == Stage::Pt && record.has(TEXT) => Some(Self { text: named(TEXT), ..Self::default() }),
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

    fn columns(&self, stage: Stage) -> impl Iterator<Item = &str> {
        let of_chats = [&self.response, &self.history, &self.messages, &self.system, &self.tools, &self.rejected];
        let all = [&self.prompt, &self.query, &self.text].into_iter();
        all.chain(of_chats.into_iter().filter(move |_| stage == Stage::Sft)).flatten().map(String::as_str)
    }

    /// Whether the row has any column that holds its content.
    pub fn suits(&self, record: &Record, stage: Stage) -> bool {
        let main = if stage == Stage::Pt { [&self.prompt, &self.text] } else { [&self.response, &self.messages] };
        main.into_iter().flatten().any(|name| record.has(name))
    }

    /// Whether a table's header might hold `name`.
    pub fn knows(&self, name: &str) -> bool {
        let usual = PAIRS.as_flattened().iter().chain(&MESSAGES).chain(&OPTIONAL).chain([&TEXT]).copied();
        self.columns(Stage::Sft).chain(usual).any(|known| is_same_name(known, name))
    }

    /// A column with content that is not read, though its name suggests that it is meant to be.
    pub fn overlooked<'a>(&self, record: &'a Record, stage: Stage) -> Option<&'a str> {
        let is_telling =
            |name| ["instruction", "output"].iter().chain(&OPTIONAL).any(|known| is_same_name(known, name));
        let is_read = |name| self.columns(stage).any(|read| is_same_name(read, name));
        record
            .members()
            .find(|(name, value)| is_telling(*name) && !is_read(*name) && !is_blank(value))
            .map(|(name, _)| name)
    }

    /// The prompt and the query together.
    fn request(&self, record: &Record) -> Result<Option<String>> {
        let query = record.text(self.query.as_deref())?.filter(|query| !query.is_empty());
        Ok(match (record.text(self.prompt.as_deref())?, query) {
            (Some(prompt), Some(query)) if !prompt.is_empty() => Some([prompt, query].join("\n")),
            (prompt, query) => query.or(prompt),
        })
    }

    pub fn read(&self, record: &Record, stage: Stage) -> Result<Result<Content, Dropped>> {
        if let Some((name, _)) = record.members().find(|(name, value)| MEDIA.contains(name) && !is_blank(value)) {
            return Err(bad_dataset(format!("has {name:?}; only text is supported")));
        } else if stage == Stage::Pt {
            let text =
                self.request(record)?.map_or_else(|| record.text(self.text.as_deref()), |text| Ok(Some(text)))?;
            let column = [&self.text, &self.prompt, &self.query].into_iter().find_map(Option::as_deref);
            return Ok(text.map(Content::Document).ok_or_else(|| record.lacks(column.or(Some(TEXT)))));
        }
        let (system, tools) = (record.text(self.system.as_deref())?, record.nested(self.tools.as_deref())?);
        let mut chat = Chat { system: system.unwrap_or_default(), tools: tools.map(String::from), turns: Vec::new() };
        let filled = if self.messages.is_some() {
            self.fill_messages(record, &mut chat)
        } else {
            self.fill_pairs(record, &mut chat)
        };
        match (filled?, &self.rejected) {
            (Err(dropped), _) => Ok(Err(dropped)),
            (Ok(()), None) => Ok(Ok(Content::Chat(chat, None))),
            (Ok(()), column) => Ok(self.reply(record, column)?.map(|other| Content::Chat(chat, Some(other.into())))),
        }
    }

    /// A text, or beside messages also a message.
    fn reply(&self, record: &Record, column: &Option<String>) -> Result<Result<Message, Dropped>> {
        Ok(match record.get(column.as_deref())? {
            None => Err(record.lacks(column.as_deref())),
            Some(json) if self.messages.is_some() && kind(json) == "an object" => Message::read(json, &self.tags)?
                .map_err(|reason| Dropped { reason, detail: "it is a ranked reply".to_owned() }),
            Some(_) => Ok(Message::of(Role::Assistant, record.text(column.as_deref())?.unwrap_or_default())),
        })
    }

    fn fill_pairs(&self, record: &Record, chat: &mut Chat) -> Result<Result<(), Dropped>> {
        let (response, user) = match (self.reply(record, &self.response)?, self.request(record)?) {
            (Ok(response), Some(user)) => (response.text, user),
            (Err(dropped), _) => return Ok(Err(dropped)),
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
        for (index, json) in all.iter().enumerate() {
            let message =
                Message::read(json, &self.tags).map_err(|error| error.at(format_args!("message {}", index + 1)))?;
            if let Err(reason) = message.and_then(|message| chat.add(message, index == 0)) {
                return Ok(Err(Dropped { reason, detail: format!("it is message {}", index + 1) }));
            }
        }
        let malformed =
            |reason: &str| Dropped { reason: reason.to_owned(), detail: format!("it has {} messages", all.len()) };
        Ok(match (chat.turns.last_mut().map(|turn| &mut turn.reply), self.rejected.is_some()) {
            (Some(Some(_)), false) => Ok(()),
            (Some(open @ None), true) => self.reply(record, &self.response)?.map(|chosen| *open = Some(chosen)),
            (_, false) => Err(malformed("the messages do not end with a reply of the assistant")),
            (_, true) => Err(malformed("the messages do not end with a prompt")),
        })
    }
}
