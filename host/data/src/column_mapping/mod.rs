//! Reads a row, given which of its columns plays which role. An entry of `dataset_info.json` says that, or the key
//! `dataset_columns` does, or else the columns' names suggest it (`detection`).
//!
//! This file reads chats and documents, and `preference` reads pairs and feedback.

pub mod advice;
mod detection;
mod preference;

use fthost_config::{DataSettings, RowKind};
use fthost_types::Result;

pub use self::detection::FEEDBACK_COLUMNS;
use self::detection::TEXT_COLUMN;
pub use self::preference::{Pair, parse_label};
use crate::chat::{Chat, Completion};
use crate::example::{EncodingReport, Example};
use crate::message::{Message, Role, ShareGptTags};
use crate::record::{self, DropReason, JsonType, Record, about_column, is_blank, is_same_name, list_items};
use crate::{bad_dataset, media, pretokenized};

/// Says what has decided a mapping.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Origin {
    /// The dataset's entry in `dataset_info.json` has.
    #[default]
    Entry,
    /// The key `dataset_columns` has.
    Key,
    /// The names of the columns have.
    Names,
}

/// The name of the column that plays each role. The roles are those of LLaMA-Factory's `columns`.
#[derive(Clone, Default)]
pub struct ColumnMapping {
    pub prompt: Option<String>,
    /// The query is appended to the prompt, on a new line.
    pub query: Option<String>,
    pub response: Option<String>,
    pub history: Option<String>,
    /// A column of messages takes the place of the four above.
    pub messages: Option<String>,
    pub tags: ShareGptTags,
    pub system: Option<String>,
    pub tools: Option<String>,
    /// Only a preference pair has a rejected reply. `response` is then the chosen one.
    pub rejected: Option<String>,
    /// Whether a pair of texts may do without a prompt, as in TRL's implicit format.
    pub has_implicit_prompt: bool,
    /// Whether a chat without its last reply gets an empty one, because the row is only predicted.
    pub has_optional_reply: bool,
    /// Only a row of feedback has a label, which says whether its reply is desirable.
    pub label: Option<String>,
    /// The ids of a row that is tokenized already take the place of all the columns above.
    pub input_ids: Option<String>,
    pub labels: Option<String>,
    /// A document is read from this column if the row has neither a prompt nor a query.
    pub text: Option<String>,
    /// The columns that an entry names for images, videos and audio. They must be empty in every row.
    pub media: Vec<String>,
    pub origin: Origin,
}

pub enum RowContent {
    Chat(Chat),
    Document(String),
    Pair(Pair),
    Feedback {
        completion: Completion,
        is_desirable: bool,
    },
    /// A row that is tokenized already, cut to one row's length.
    Tokens(Example, EncodingReport),
    /// A whole document that is tokenized already, and is to be packed.
    DocumentIds(Vec<u32>),
}

impl RowContent {
    /// Returns the chats in the row that go through the template.
    pub fn chats(&self) -> Vec<&Chat> {
        match self {
            Self::Chat(chat) | Self::Feedback { completion: Completion { chat, .. }, .. } => vec![chat],
            Self::Pair(Pair::Chats { chosen, rejected }) => vec![&chosen.chat, &rejected.chat],
            Self::Pair(Pair::Texts { .. }) | Self::Document(_) | Self::Tokens(..) | Self::DocumentIds(_) => Vec::new(),
        }
    }
}

/// The outer error refuses the whole dataset. The inner one drops only the row.
pub type RowResult<T> = Result<Result<T, DropReason>>;

fn column(name: &str) -> Option<String> {
    Some(name.to_owned())
}

impl ColumnMapping {
    /// Whether the column `name` is read into this kind of row.
    pub fn reads_column(&self, name: &str, row_kind: RowKind) -> bool {
        let is_name = |column: &Option<String>| column.as_deref().is_some_and(|column| is_same_name(column, name));
        let of_any_row = [&self.prompt, &self.query, &self.text, &self.input_ids, &self.labels];
        let of_chats =
            [&self.response, &self.history, &self.messages, &self.system, &self.tools, &self.rejected, &self.label];
        let is_mask = || pretokenized::LOSS_MASKS.iter().any(|mask| is_same_name(mask, name));
        of_any_row.into_iter().any(is_name)
            || (row_kind != RowKind::Document && of_chats.into_iter().any(is_name))
            || (self.input_ids.is_some() && is_mask())
    }

    /// Whether the row has a column from which the defaults of an entry read a chat's reply, or a document.
    pub fn matches(&self, record: &Record, row_kind: RowKind) -> bool {
        let has = |column: &Option<String>| column.as_deref().is_some_and(|name| record.has(name));
        match row_kind {
            RowKind::Chat => has(&self.response) || has(&self.messages),
            RowKind::Document => has(&self.prompt) || has(&self.text),
            RowKind::Pair | RowKind::Feedback => false,
        }
    }

    /// Whether the row has every column without which this mapping drops it. The columns may be empty.
    pub fn has_main_columns(&self, record: &Record, row_kind: RowKind) -> bool {
        let has = |column: &Option<String>| column.as_deref().is_some_and(|name| record.has(name));
        if self.input_ids.is_some() {
            return has(&self.input_ids);
        }
        if row_kind == RowKind::Document {
            return has(&self.prompt) || has(&self.query) || has(&self.text);
        }
        let has_prompt = has(&self.prompt) || has(&self.query) || has(&self.messages) || self.has_implicit_prompt;
        has_prompt && [&self.response, &self.rejected, &self.label].iter().all(|column| column.is_none() || has(column))
    }

    /// Whether the entry names a column for media, or else its name suggests them and it is not read as text.
    fn is_media_column(&self, name: &str) -> bool {
        self.media.iter().any(|column| is_same_name(column, name))
            || (media::is_media_name(name) && !self.reads_column(name, RowKind::Chat))
    }

    /// Reads a row. A row with an image, a video or audio refuses its dataset.
    pub fn read(&self, record: &Record, settings: &DataSettings) -> RowResult<RowContent> {
        media::check_members(record, |name| self.is_media_column(name))?;
        if let Some(input_ids) = &self.input_ids {
            pretokenized::read(record, input_ids, self.labels.as_deref(), settings)
        } else if settings.row_kind() == RowKind::Document {
            self.read_document(record)
        } else if self.rejected.is_some() {
            self.read_pair(record, settings.row_kind())
        } else if self.label.is_some() {
            self.read_feedback(record)
        } else {
            self.read_chat(record)
        }
    }

    /// Returns the prompt and the query joined by a newline, or whichever of them the row has.
    fn prompt_with_query(&self, record: &Record) -> Result<Option<String>> {
        let query = record.text(self.query.as_deref())?.filter(|query| !query.is_empty());
        Ok(match (record.text(self.prompt.as_deref())?, query) {
            (Some(prompt), Some(query)) if !prompt.is_empty() => Some([prompt, query].join("\n")),
            (prompt, query) => query.or(prompt),
        })
    }

    fn read_document(&self, record: &Record) -> RowResult<RowContent> {
        if let Some(text) = self.prompt_with_query(record)? {
            return Ok(Ok(RowContent::Document(text)));
        }
        if let Some(text) = record.text(self.text.as_deref())? {
            return Ok(Ok(RowContent::Document(text)));
        }
        let expected = [&self.text, &self.prompt, &self.query].into_iter().find_map(Option::as_deref);
        Ok(Err(record.missing_column(expected.or(Some(TEXT_COLUMN)))))
    }

    /// Returns a chat with the row's system text and tools.
    fn chat_without_turns(&self, record: &Record) -> Result<Chat> {
        let system = record.text(self.system.as_deref())?;
        let mut chat = Chat::with_tools_of(record, self.tools.as_deref())?;
        chat.system = system.unwrap_or_default();
        Ok(chat)
    }

    fn read_chat(&self, record: &Record) -> RowResult<RowContent> {
        let mut chat = self.chat_without_turns(record)?;
        let added = if self.messages.is_some() {
            self.add_sharegpt_turns(record, &mut chat)?
        } else if self.is_trl_conversation(record)? {
            self.add_trl_turns(record, &mut chat)?
        } else {
            self.add_alpaca_turns(record, &mut chat)?
        };
        Ok(added.map(|()| RowContent::Chat(chat)))
    }

    /// Returns the JSON of each message, if `json` is a message or a list of them.
    fn messages_in<'a>(&self, json: &'a str) -> Option<Vec<&'a str>> {
        let messages = match JsonType::of(json) {
            JsonType::Object => vec![json],
            JsonType::List => list_items(json).ok()?,
            _ => return None,
        };
        let first = Record::parse(messages.first()?).ok()?;
        self.tags.has_role(&first).then_some(messages)
    }

    /// Whether the prompt or the response holds messages, as in TRL's conversational format. In a CSV file the messages
    /// are JSON inside a string. Then both columns must hold messages, because a plain prompt may well quote some.
    fn is_trl_conversation(&self, record: &Record) -> Result<bool> {
        let mut quoted_lists = 0;
        for column in [self.prompt.as_deref(), self.response.as_deref()] {
            let Some(json) = record.get(column)? else { return Ok(false) };
            if self.messages_in(json).is_some() {
                return Ok(true);
            }
            if json.starts_with("\"[") && record.nested(column)?.is_some_and(|cell| self.messages_in(&cell).is_some()) {
                quoted_lists += 1;
            }
        }
        Ok(quoted_lists == 2)
    }

    /// Adds the messages of the prompt, and then those of the completion. Replies inside the prompt are not trained.
    fn add_trl_turns(&self, record: &Record, chat: &mut Chat) -> RowResult<()> {
        let mut count = 0;
        for (column, role) in [(self.prompt.as_deref(), Role::User), (self.response.as_deref(), Role::Assistant)] {
            let cell = record.nested(column)?.unwrap_or_default();
            let messages = match self.messages_in(&cell) {
                Some(list) => match self.read_messages(&list, count)? {
                    Ok(messages) => messages,
                    Err(dropped) => return Ok(Err(dropped)),
                },
                None => vec![Message::new(role, record.answer(column)?.unwrap_or_default())],
            };
            let is_prompt = role == Role::User;
            for mut message in messages {
                message.is_untrained |= is_prompt;
                chat.add(message, count);
                count += 1;
            }
        }
        self.check_nothing_beside_messages(record)?;
        Ok(check_ending(chat, count))
    }

    fn check_nothing_beside_messages(&self, record: &Record) -> Result<()> {
        for column in [self.query.as_deref(), self.history.as_deref()] {
            if record.get(column)?.is_some_and(|json| !is_blank(json)) {
                return Err(about_column(column, bad_dataset("has no place beside a prompt of messages".to_owned())));
            }
        }
        Ok(())
    }

    /// Adds the pairs of the history, and then the prompt and the response.
    fn add_alpaca_turns(&self, record: &Record, chat: &mut Chat) -> RowResult<()> {
        let response = record.answer(self.response.as_deref())?.or(self.has_optional_reply.then(String::new));
        let prompt = self.prompt_with_query(record)?;
        let Some(response) = response else { return Ok(Err(record.missing_column(self.response.as_deref()))) };
        let Some(prompt) = prompt else {
            return Ok(Err(record.missing_column(self.prompt.as_deref().or(self.query.as_deref()))));
        };
        if let Some(history) = record.nested(self.history.as_deref())? {
            add_history(&history, chat).map_err(|error| about_column(self.history.as_deref(), error))?;
        }
        chat.add_pair(prompt, response);
        Ok(Ok(()))
    }

    /// Adds the column of messages. They end with a reply, unless `dataset_columns` names a column for it.
    fn add_sharegpt_turns(&self, record: &Record, chat: &mut Chat) -> RowResult<()> {
        self.check_nothing_beside_messages(record)?;
        let column = self.messages.as_deref();
        let Some(json) = record.nested(column)? else { return Ok(Err(record.missing_column(column))) };
        let list = list_items(&json).map_err(|mut error| {
            if self.origin == Origin::Key && self.response.is_none() {
                error.message += "; if it holds prompts, name the column of replies too, as in `dataset_columns: a,b`";
            }
            about_column(column, error)
        })?;
        let messages = match self.read_messages(&list, 0)? {
            Ok(messages) => messages,
            Err(dropped) => return Ok(Err(dropped)),
        };
        for (index, message) in messages.into_iter().enumerate() {
            chat.add(message, index);
        }
        let awaits_reply = chat.turns.last().is_some_and(|turn| turn.reply.is_none());
        if self.has_optional_reply && awaits_reply && record.get(self.response.as_deref())?.is_none_or(is_blank) {
            chat.add(Message::new(Role::Assistant, String::new()), list.len());
            return Ok(Ok(()));
        }
        let Some(response) = self.response.as_deref() else { return Ok(check_ending(chat, list.len())) };
        if !awaits_reply {
            return Ok(Err(bad_ending("a prompt", list.len())));
        }
        let reply = match self.read_reply_as_messages(record, response)? {
            Ok(reply) => reply,
            Err(dropped) => return Ok(Err(dropped)),
        };
        let count = list.len() + reply.len();
        for (index, message) in (list.len()..).zip(reply) {
            chat.add(message, index);
        }
        Ok(check_ending(chat, count))
    }

    /// Reads a list of messages. `before` counts the row's messages that come before these, so that errors number them.
    fn read_messages(&self, list: &[&str], before: usize) -> RowResult<Vec<Message>> {
        let mut messages = Vec::new();
        for (number, json) in (before + 1..).zip(list) {
            match Message::read(json, &self.tags).map_err(|error| error.at(format_args!("message {number}")))? {
                Ok(message) => messages.push(message),
                Err(reason) => return Ok(Err(DropReason { reason, detail: format!("it is message {number}") })),
            }
        }
        Ok(Ok(messages))
    }
}

/// Checks that a chat ends with a reply. One without any reply has nothing to train on, and is dropped. One that goes
/// on after its last reply only has its messages out of order, which a model's own template may allow.
fn check_ending(chat: &mut Chat, messages: usize) -> Result<(), DropReason> {
    if chat.turns.last().is_some_and(|turn| turn.reply.is_some()) {
        return Ok(());
    }
    let dropped = bad_ending("a reply of the assistant", messages);
    if chat.turns.len() < 2 {
        return Err(dropped);
    }
    chat.order_violation.get_or_insert(dropped);
    Ok(())
}

/// Adds Alpaca's `history`, which is a JSON list of `[user, assistant]` pairs.
fn add_history(json: &str, chat: &mut Chat) -> Result<()> {
    for pair in list_items(json)? {
        let [user, assistant] = list_items(pair)?[..] else {
            return Err(bad_dataset("has an item that is not a pair of [user, assistant]".to_owned()));
        };
        chat.add_pair(record::text(user)?, record::text(assistant)?);
    }
    Ok(())
}

fn bad_ending(expected: &str, messages: usize) -> DropReason {
    DropReason {
        reason: format!("the messages do not end with {expected}"),
        detail: format!("it has {messages} messages"),
    }
}
