//! Reads a row as a chat or a document, given which of its columns plays which role. An entry of `dataset_info.json`
//! says that, or else the columns' names suggest it.

use fthost_config::RowKind;
use fthost_types::Result;

use crate::bad_dataset;
use crate::chat::Chat;
use crate::media;
use crate::message::{Message, Role, ShareGptTags};
use crate::record::{self, DropReason, JsonType, Record, about_column, is_blank, is_same_name, list_items};

/// The names of a column of messages, in the order in which they are tried.
const MESSAGE_COLUMNS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The names of a prompt's column and its response's column, in the order in which they are tried.
const PROMPT_RESPONSE_COLUMNS: [[&str; 2]; 8] = [
    ["instruction", "output"],
    ["instruction", "response"],
    ["prompt", "completion"],
    ["prompt", "response"],
    ["question", "answer"],
    ["query", "response"],
    ["user", "assistant"],
    ["input", "output"],
];
const OPTIONAL_COLUMNS: [&str; 5] = ["input", "context", "history", "system", "tools"];
/// Other tools read these columns into a chat. A row that has one is likely to be trained wrongly without it.
const OTHER_TOOLS_COLUMNS: [&str; 13] = [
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
const TEXT_COLUMN: &str = "text";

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
    /// Only a ranking dataset has a rejected reply. `response` is then the chosen one.
    pub rejected: Option<String>,
    /// A document is read from this column if the row has neither a prompt nor a query.
    pub text: Option<String>,
    /// The columns that an entry names for images, videos and audio. They must be empty in every row.
    pub media: Vec<String>,
}

pub enum RowContent {
    Chat {
        chat: Chat,
        /// In a ranking dataset, the rejected alternative to the chat's last reply.
        rejected: Option<Box<Message>>,
    },
    Document(String),
}

/// The outer error refuses the whole dataset. The inner one drops only the row.
type RowResult<T> = Result<Result<T, DropReason>>;

fn column(name: &str) -> Option<String> {
    Some(name.to_owned())
}

impl ColumnMapping {
    /// Returns the default columns of `formatting: alpaca`.
    pub fn alpaca() -> Self {
        Self {
            prompt: column("instruction"),
            query: column("input"),
            response: column("output"),
            text: column(TEXT_COLUMN),
            ..Self::default()
        }
    }

    /// Returns the default columns of `formatting: sharegpt`.
    pub fn sharegpt() -> Self {
        Self { messages: column("conversations"), ..Self::default() }
    }

    /// Returns the mapping that the names of a row's columns suggest, if they are familiar.
    pub fn detect(record: &Record, row_kind: RowKind) -> Option<Self> {
        if row_kind == RowKind::Document && record.has(TEXT_COLUMN) {
            return Some(Self { text: column(TEXT_COLUMN), ..Self::default() });
        }
        let any_chat = Self { system: column("system"), tools: column("tools"), ..Self::default() };
        if let Some(messages) = MESSAGE_COLUMNS.iter().find(|name| record.has(name)) {
            return Some(Self { messages: column(messages), ..any_chat });
        }
        let [prompt, response] =
            PROMPT_RESPONSE_COLUMNS.iter().find(|pair| pair.iter().all(|name| record.has(name)))?;
        Some(Self {
            // Where `input` stands alone, a later row may still have an instruction.
            prompt: column(if *prompt == "input" { "instruction" } else { prompt }),
            query: column(if record.has("context") && !record.has("input") { "context" } else { "input" }),
            response: column(response),
            history: column("history"),
            ..any_chat
        })
    }

    /// Whether the column `name` is read into this kind of row.
    fn reads_column(&self, name: &str, row_kind: RowKind) -> bool {
        let is_name = |column: &Option<String>| column.as_deref().is_some_and(|column| is_same_name(column, name));
        let of_any_row = [&self.prompt, &self.query, &self.text];
        let of_chats = [&self.response, &self.history, &self.messages, &self.system, &self.tools, &self.rejected];
        of_any_row.into_iter().any(is_name) || (row_kind == RowKind::Chat && of_chats.into_iter().any(is_name))
    }

    /// Whether the row has a column from which this mapping reads its main content.
    pub fn matches(&self, record: &Record, row_kind: RowKind) -> bool {
        let has = |column: &Option<String>| column.as_deref().is_some_and(|name| record.has(name));
        match row_kind {
            RowKind::Chat | RowKind::Pair | RowKind::Feedback => has(&self.response) || has(&self.messages),
            RowKind::Document => has(&self.prompt) || has(&self.text),
        }
    }

    /// Whether a column of this name may be trained on, under this mapping or one that [`detect`](Self::detect) finds.
    pub fn is_known_column(&self, name: &str) -> bool {
        let familiar = [PROMPT_RESPONSE_COLUMNS.as_flattened(), &MESSAGE_COLUMNS, &OPTIONAL_COLUMNS, &[TEXT_COLUMN]];
        self.reads_column(name, RowKind::Chat) || is_among(name, &familiar)
    }

    /// Yields the columns with content that are not read, though their names suggest that they are meant to be.
    pub fn suspicious_unread_columns<'a>(
        &'a self,
        record: &'a Record,
        row_kind: RowKind,
    ) -> impl Iterator<Item = &'a str> {
        let unread = record.members().filter(move |(name, json)| !is_blank(json) && !self.reads_column(name, row_kind));
        unread.map(|(name, _)| name).filter(|name| suggests_training_content(name))
    }

    /// Whether the entry names a column for media, or else its name suggests them and it is not read as text.
    fn is_media_column(&self, name: &str) -> bool {
        self.media.iter().any(|column| is_same_name(column, name))
            || (media::is_media_name(name) && !self.reads_column(name, RowKind::Chat))
    }

    /// Reads a row. A row with an image, a video or audio refuses its dataset.
    pub fn read(&self, record: &Record, row_kind: RowKind) -> RowResult<RowContent> {
        media::check_members(record, |name| self.is_media_column(name))?;
        match row_kind {
            RowKind::Chat | RowKind::Pair | RowKind::Feedback => self.read_chat(record),
            RowKind::Document => self.read_document(record),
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

    fn read_chat(&self, record: &Record) -> RowResult<RowContent> {
        let system = record.text(self.system.as_deref())?;
        let mut chat = Chat::with_tools_of(record, self.tools.as_deref())?;
        chat.system = system.unwrap_or_default();
        let added = if self.messages.is_some() {
            self.add_sharegpt_turns(record, &mut chat)?
        } else if self.is_trl_conversation(record)? {
            self.add_trl_turns(record, &mut chat)?
        } else {
            self.add_alpaca_turns(record, &mut chat)?
        };
        if let Err(dropped) = added {
            return Ok(Err(dropped));
        }
        if self.rejected.is_none() {
            return Ok(Ok(RowContent::Chat { chat, rejected: None }));
        }
        let rejected = self.read_ranked_reply(record, self.rejected.as_deref())?;
        Ok(rejected.map(|rejected| RowContent::Chat { chat, rejected: Some(Box::new(rejected)) }))
    }

    /// Reads a chosen or a rejected reply, which is a text, a message, or a list of one message.
    fn read_ranked_reply(&self, record: &Record, column: Option<&str>) -> RowResult<Message> {
        let Some(json) = record.get(column)? else { return Ok(Err(record.missing_column(column))) };
        if let Some([message]) = self.messages_in(json).as_deref() {
            let message = Message::read(message, &self.tags)?;
            return Ok(message.map_err(|reason| DropReason { reason, detail: "it is a ranked reply".to_owned() }));
        }
        Ok(Ok(Message::new(Role::Assistant, record.text(column)?.unwrap_or_default())))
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
                None => vec![Message::new(role, record.text(column)?.unwrap_or_default())],
            };
            let is_prompt = role == Role::User;
            for mut message in messages {
                message.is_untrained |= is_prompt;
                chat.add(message, count);
                count += 1;
            }
        }
        for column in [self.query.as_deref(), self.history.as_deref()] {
            if record.get(column)?.is_some_and(|json| !is_blank(json)) {
                return Err(about_column(column, bad_dataset("has no place beside a prompt of messages".to_owned())));
            }
        }
        Ok(self.check_ending(chat, count))
    }

    /// Adds the pairs of the history, and then the prompt and the response.
    fn add_alpaca_turns(&self, record: &Record, chat: &mut Chat) -> RowResult<()> {
        let response = record.text(self.response.as_deref())?;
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

    /// Adds the column of messages. In a ranking dataset they end with a prompt, and the chosen reply follows.
    fn add_sharegpt_turns(&self, record: &Record, chat: &mut Chat) -> RowResult<()> {
        let column = self.messages.as_deref();
        let Some(json) = record.nested(column)? else { return Ok(Err(record.missing_column(column))) };
        let list = list_items(&json).map_err(|error| about_column(column, error))?;
        let messages = match self.read_messages(&list, 0)? {
            Ok(messages) => messages,
            Err(dropped) => return Ok(Err(dropped)),
        };
        for (index, message) in messages.into_iter().enumerate() {
            chat.add(message, index);
        }
        if self.rejected.is_none() {
            return Ok(self.check_ending(chat, list.len()));
        }

        let Some(last_turn) = chat.turns.last_mut().filter(|turn| turn.reply.is_none()) else {
            return Ok(Err(bad_ending("a prompt", list.len())));
        };
        match self.read_ranked_reply(record, self.response.as_deref())? {
            Ok(chosen) => last_turn.reply = Some(chosen),
            Err(dropped) => return Ok(Err(dropped)),
        }
        Ok(Ok(()))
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

    /// Checks that a chat ends with a reply. One without any reply has nothing to train on, and is dropped. One that
    /// goes on after its last reply only has its messages out of order, which a model's own template may allow.
    fn check_ending(&self, chat: &mut Chat, messages: usize) -> Result<(), DropReason> {
        if chat.turns.last().is_some_and(|turn| turn.reply.is_some()) {
            return Ok(());
        }
        let dropped = bad_ending("a reply of the assistant", messages);
        if chat.turns.len() < 2 || self.rejected.is_some() {
            return Err(dropped);
        }
        chat.order_violation.get_or_insert(dropped);
        Ok(())
    }
}

fn is_among(name: &str, lists: &[&[&str]]) -> bool {
    lists.iter().copied().flatten().any(|known| is_same_name(known, name))
}

/// Whether a column's name suggests that its content belongs in the chat.
fn suggests_training_content(name: &str) -> bool {
    let is_reasoning_word = |word: &str| REASONING_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word));
    is_among(name, &[&["instruction", "output"], &OPTIONAL_COLUMNS, &MESSAGE_COLUMNS, &OTHER_TOOLS_COLUMNS])
        || name.split(['_', ' ', '-']).any(is_reasoning_word)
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
