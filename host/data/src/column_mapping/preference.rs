//! Reads the rows of the preference stages: a pair of a chosen and a rejected reply, or one reply with its feedback.
//!
//! Each of the columns may hold a text or messages, and a reply's column may repeat the prompt. So every side is first
//! made a whole list of messages, and then divided where the replies that count begin.

use fthost_config::RowKind;
use fthost_types::Result;

use super::{ColumnMapping, Origin, RowContent, RowResult, add_history, bad_ending};
use crate::chat::{Chat, Completion};
use crate::message::{Message, Role};
use crate::record::{self, DropReason, JsonType, Record, about_column, is_blank, list_items};
use crate::{bad_dataset, transcript};

/// The spellings of a label, in lower case. A spreadsheet writes a boolean in the language of its user.
const TRUE_LABELS: [&str; 15] = [
    "true",
    "t",
    "yes",
    "y",
    "wahr",
    "vrai",
    "verdadero",
    "verdadeiro",
    "vero",
    "waar",
    "sant",
    "sand",
    "prawda",
    "истина",
    "doğru",
];
const FALSE_LABELS: [&str; 13] =
    ["false", "f", "no", "n", "falsch", "faux", "falso", "onwaar", "falskt", "falsk", "fałsz", "ложь", "yanliş"];

/// The two sides of a preference pair.
pub enum Pair {
    Chats {
        chosen: Box<Completion>,
        rejected: Box<Completion>,
    },
    /// Two texts that continue the start which they share. They have no turns for a template to mark.
    Texts {
        chosen: String,
        rejected: String,
    },
}

/// Returns the boolean that a JSON value spells, if it spells one.
pub fn parse_label(json: &str) -> Option<bool> {
    const LONGEST_LABEL: usize = 128;
    if json.len() > LONGEST_LABEL {
        return None;
    }
    let spelling = record::text(json).unwrap_or_else(|_| json.to_owned()).trim().to_lowercase();
    // Some spreadsheets write the number one as `1,0`.
    match spelling.replace(',', ".").parse::<f64>() {
        Ok(1.0) => Some(true),
        Ok(0.0) => Some(false),
        _ if TRUE_LABELS.contains(&spelling.as_str()) => Some(true),
        _ if FALSE_LABELS.contains(&spelling.as_str()) => Some(false),
        _ => None,
    }
}

/// The content of a column.
enum Cell {
    Text(String),
    Messages(Vec<Message>),
}

/// Says what becomes of a row whose reply is there, but is empty.
#[derive(Clone, Copy, PartialEq)]
enum EmptyReply {
    Dropped,
    Kept,
}

/// What the prompt's columns hold. It has no messages if the row has none of those columns.
#[derive(Clone, Default)]
struct Prompt {
    messages: Vec<Message>,
    spelling: Spelling,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Spelling {
    #[default]
    Text,
    Transcript,
    Messages,
}

/// A prompt and one reply to it, as one list of messages.
struct Side {
    messages: Vec<Message>,
    /// The number of messages that the prompt's columns gave. It is absent if the reply's column has them all.
    prompt_len: Option<usize>,
    /// Whether the prompt's columns have a text that is in none of the messages.
    lacks_prompt_column: bool,
}

fn first_user_text(messages: &[Message]) -> Option<&str> {
    let before_reply = messages.iter().take_while(|message| message.role != Role::Assistant);
    before_reply.filter(|message| message.role == Role::User).map(|message| message.text.trim()).next()
}

fn is_empty_reply(reply: &Message) -> bool {
    reply.text.is_empty() && reply.calls.is_empty() && reply.reasoning_content.is_none()
}

fn drop_because<T>(reason: &str, detail: String) -> Result<T, DropReason> {
    Err(DropReason { reason: reason.to_owned(), detail })
}

impl Side {
    /// Appends `reply` to `prompt`, unless it is a whole conversation that has the prompt already.
    fn join(prompt: Prompt, reply: Cell) -> Result<Self, DropReason> {
        let Prompt { messages: mut asked, spelling } = prompt;
        let mut messages = match reply {
            // After a transcript's `Assistant:`, the space belongs to the marker.
            Cell::Text(text) if spelling == Spelling::Transcript => {
                vec![Message::new(Role::Assistant, text.trim().to_owned())]
            }
            Cell::Text(text) => vec![Message::new(Role::Assistant, text)],
            Cell::Messages(messages) => messages,
        };
        let is_whole = first_user_text(&messages)
            .is_some_and(|first| spelling == Spelling::Text || first_user_text(&asked) == Some(first));
        if is_whole {
            let starts_with_system =
                |messages: &[Message]| messages.first().is_some_and(|first| first.role == Role::System);
            if starts_with_system(&asked) && !starts_with_system(&messages) {
                messages.insert(0, asked.remove(0));
            }
            let is_repeated = |asked: &Message| messages.iter().any(|message| message.text.contains(asked.text.trim()));
            let lacks_prompt_column = !asked.last().is_none_or(is_repeated);
            return Ok(Self { messages, prompt_len: None, lacks_prompt_column });
        }
        let is_reply = |message: Option<&Message>| message.is_some_and(|message| message.role == Role::Assistant);
        if is_reply(asked.last()) && is_reply(messages.first()) {
            return Err(bad_ending("a prompt", asked.len()));
        }
        let prompt_len = Some(asked.len());
        asked.append(&mut messages);
        Ok(Self { messages: asked, prompt_len, lacks_prompt_column: false })
    }

    /// Returns the index of the first reply from the message at `start` on. The side must end with a reply.
    fn reply_from(&self, start: usize) -> usize {
        let last = self.messages.len() - 1;
        (start..last).find(|index| self.messages[*index].role == Role::Assistant).unwrap_or(last)
    }

    /// Adds the messages to `chat`. The replies before the message at `first_reply` are part of the prompt.
    fn into_completion(self, mut chat: Chat, first_reply: usize) -> Completion {
        chat.replaced_prompt = self.lacks_prompt_column;
        let mut first_turn = 0;
        for (index, mut message) in self.messages.into_iter().enumerate() {
            if index < first_reply && message.role == Role::Assistant {
                message.is_untrained = true;
                first_turn += 1;
            }
            chat.add(message, index);
        }
        Completion { chat, first_turn }
    }
}

/// Returns the index of the message at which the replies of a pair begin.
fn first_reply_of_pair(chosen: &Side, rejected: &Side) -> Result<usize, DropReason> {
    let shared = chosen.messages.iter().zip(&rejected.messages).take_while(|(a, b)| a.says_the_same(b)).count();
    let start = chosen.prompt_len.or(rejected.prompt_len).unwrap_or(shared);
    let first_reply = chosen.reply_from(start);
    if first_reply > shared || rejected.reply_from(start) != first_reply {
        return drop_because(
            "the two sides do not have the same prompt",
            format!("they part at message {}", shared + 1),
        );
    }
    Ok(first_reply)
}

/// Unwraps the inner result of a [`RowResult`], or returns its reason for dropping the row.
macro_rules! or_drop {
    ($kept:expr) => {
        match $kept {
            Ok(value) => value,
            Err(dropped) => return Ok(Err(dropped)),
        }
    };
}

impl ColumnMapping {
    pub(super) fn read_pair(&self, record: &Record, row_kind: RowKind) -> RowResult<RowContent> {
        // A guest in stage sft has a loss of its own, and decides itself which pairs teach nothing.
        let empty = if row_kind == RowKind::Pair { EmptyReply::Dropped } else { EmptyReply::Kept };
        let chosen = or_drop!(self.read_reply(record, self.response.as_deref(), empty)?);
        let rejected = or_drop!(self.read_reply(record, self.rejected.as_deref(), empty)?);
        let prompt = or_drop!(self.read_prompt(record)?);
        let (chosen, rejected) = match (chosen, rejected) {
            (Cell::Text(chosen), Cell::Text(rejected)) if self.has_implicit_prompt && prompt.messages.is_empty() => {
                return self.pair_of_texts(record, chosen, rejected).map(Ok);
            }
            cells => cells,
        };
        let chosen = or_drop!(self.side(record, prompt.clone(), chosen, self.response.as_deref(), empty));
        let rejected = or_drop!(self.side(record, prompt, rejected, self.rejected.as_deref(), empty));
        let first_reply = or_drop!(first_reply_of_pair(&chosen, &rejected));
        let chat = self.chat_without_turns(record)?;
        let pair = Pair::Chats {
            chosen: chosen.into_completion(chat.clone(), first_reply).into(),
            rejected: rejected.into_completion(chat, first_reply).into(),
        };
        Ok(Ok(RowContent::Pair(pair)))
    }

    fn pair_of_texts(&self, record: &Record, chosen: String, rejected: String) -> Result<RowContent> {
        for column in [self.system.as_deref(), self.tools.as_deref()] {
            if record.get(column)?.is_some_and(|json| !is_blank(json)) {
                let message = "has no place in a pair without a prompt; name the prompt with dataset_columns";
                return Err(about_column(column, bad_dataset(message.to_owned())));
            }
        }
        Ok(RowContent::Pair(Pair::Texts { chosen, rejected }))
    }

    pub(super) fn read_feedback(&self, record: &Record) -> RowResult<RowContent> {
        let (prompt, reply, column) = if self.response.is_some() {
            let reply = or_drop!(self.read_reply(record, self.response.as_deref(), EmptyReply::Dropped)?);
            (or_drop!(self.read_prompt(record)?), reply, self.response.as_deref())
        } else {
            let mut prompt = or_drop!(self.read_prompt(record)?);
            let Some(reply) = prompt.messages.pop() else {
                return Ok(Err(record.missing_column(self.messages.as_deref())));
            };
            (prompt, Cell::Messages(vec![reply]), self.messages.as_deref())
        };
        let is_desirable = or_drop!(self.read_label(record)?);
        let side = or_drop!(self.side(record, prompt, reply, column, EmptyReply::Dropped));
        let first_reply = side.reply_from(side.prompt_len.unwrap_or(usize::MAX));
        let completion = side.into_completion(self.chat_without_turns(record)?, first_reply);
        Ok(Ok(RowContent::Feedback { completion, is_desirable }))
    }

    fn read_label(&self, record: &Record) -> RowResult<bool> {
        let column = self.label.as_deref();
        let Some(json) = record.get(column)?.filter(|json| !is_blank(json)) else {
            return Ok(Err(record.missing_column(column)));
        };
        let expected = "expected true or 1 for a desirable reply, and false or 0 for an undesirable one";
        parse_label(json).map(Ok).ok_or_else(|| about_column(column, bad_dataset(format!("is {json:.40}; {expected}"))))
    }

    /// Joins a prompt and the `reply` from `column`, and checks that the row has both.
    fn side(
        &self,
        record: &Record,
        prompt: Prompt,
        reply: Cell,
        column: Option<&str>,
        empty: EmptyReply,
    ) -> Result<Side, DropReason> {
        let side = Side::join(prompt, reply)?;
        let Some(last) = side.messages.last() else { return Err(record.missing_column(column)) };
        if last.role != Role::Assistant {
            return Err(bad_ending("a reply of the assistant", side.messages.len()));
        }
        if empty == EmptyReply::Dropped && is_empty_reply(last) {
            return Err(record.missing_column(column));
        }
        if side.prompt_len == Some(0) {
            return Err(record.missing_column(self.prompt_column()));
        }
        Ok(side)
    }

    fn prompt_column(&self) -> Option<&str> {
        [&self.messages, &self.prompt, &self.query].into_iter().find_map(Option::as_deref)
    }

    fn read_reply(&self, record: &Record, column: Option<&str>, empty: EmptyReply) -> RowResult<Cell> {
        let is_kept_text = |json: &str| empty == EmptyReply::Kept && JsonType::of(json) == JsonType::String;
        if record.get(column)?.is_none_or(|json| is_blank(json) && !is_kept_text(json)) {
            return Ok(Err(record.missing_column(column)));
        }
        if let Some(messages) = self.read_message_cell(record, column)? {
            return Ok(messages.map(Cell::Messages));
        }
        let text = record.answer(column)?.unwrap_or_default();
        Ok(Ok(self.as_transcript(&text, column)?.map_or(Cell::Text(text), Cell::Messages)))
    }

    /// Reads the reply that follows a column of messages in a chat.
    pub(super) fn read_reply_as_messages(&self, record: &Record, column: &str) -> RowResult<Vec<Message>> {
        Ok(self.read_reply(record, Some(column), EmptyReply::Dropped)?.map(|cell| match cell {
            Cell::Text(text) => vec![Message::new(Role::Assistant, text)],
            Cell::Messages(messages) => messages,
        }))
    }

    fn read_prompt(&self, record: &Record) -> RowResult<Prompt> {
        if let Some(column) = self.messages.as_deref() {
            self.check_nothing_beside_messages(record)?;
            let Some(json) = record.nested(column)? else { return Ok(Ok(Prompt::default())) };
            let list = list_items(&json).map_err(|error| about_column(Some(column), error))?;
            return Ok(self.read_messages(&list, 0)?.map(|messages| Prompt { messages, spelling: Spelling::Messages }));
        }
        let column = self.prompt.as_deref();
        if let Some(messages) = self.read_message_cell(record, column)? {
            self.check_nothing_beside_messages(record)?;
            return Ok(messages.map(|messages| Prompt { messages, spelling: Spelling::Messages }));
        }
        // Some datasets have their prompt of messages under `input`, which is otherwise the query.
        if record.get(column)?.is_none()
            && let Some(messages) = self.read_message_cell(record, self.query.as_deref())?
        {
            return Ok(messages.map(|messages| Prompt { messages, spelling: Spelling::Messages }));
        }
        let Some(text) = self.prompt_with_query(record)? else { return Ok(Ok(Prompt::default())) };

        let mut history = Chat::default();
        if let Some(json) = record.nested(self.history.as_deref())? {
            add_history(&json, &mut history).map_err(|error| about_column(self.history.as_deref(), error))?;
        }
        let mut messages: Vec<_> =
            history.turns.into_iter().flat_map(|turn| turn.prompt.into_iter().chain(turn.reply)).collect();
        let Some(mut turns) = self.as_transcript(&text, column)? else {
            messages.push(Message::new(Role::User, text));
            return Ok(Ok(Prompt { messages, spelling: Spelling::Text }));
        };
        turns.pop_if(|last| last.role == Role::Assistant && last.text.is_empty());
        messages.append(&mut turns);
        Ok(Ok(Prompt { messages, spelling: Spelling::Transcript }))
    }

    /// Returns the messages of a text that is a transcript. Under an entry, a text is one message, as in LLaMA-Factory.
    fn as_transcript(&self, text: &str, column: Option<&str>) -> Result<Option<Vec<Message>>> {
        if self.origin == Origin::Entry {
            return Ok(None);
        }
        transcript::parse(text).map_err(|error| about_column(column, error))
    }

    /// Reads a column if it holds messages. A cell of a CSV file holds their JSON as a string.
    fn read_message_cell(
        &self,
        record: &Record,
        column: Option<&str>,
    ) -> Result<Option<Result<Vec<Message>, DropReason>>> {
        let Some(json) = record.get(column)? else { return Ok(None) };
        let is_quoted = JsonType::of(json) == JsonType::String;
        let start = json.trim_start_matches(['"', ' ']);
        if is_quoted && !start.starts_with(['[', '{']) {
            return Ok(None);
        }
        if ["[{'role':", "[{'content':", "[{'from':"].iter().any(|python| start.starts_with(python)) {
            let message = "has messages as Python prints them; write them as JSON, or save the rows as JSON Lines";
            return Err(about_column(column, bad_dataset(message.to_owned())));
        }
        let cell = record.nested(column)?.unwrap_or_default();
        let Some(list) = self.messages_in(&cell) else { return Ok(None) };
        // A text may be JSON that only looks like a message, such as an email with a key `from`.
        if is_quoted && !Record::parse(list[0]).is_ok_and(|first| self.tags.is_whole_message(&first)) {
            return Ok(None);
        }
        self.read_messages(&list, 0).map(Some).map_err(|error| about_column(column, error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_read_as_programs_and_spreadsheets_write_them() {
        for json in ["true", "1", "1.0", r#""TRUE""#, r#""True ""#, r#""1""#, r#""1,0""#, r#""yes""#, r#""WAHR""#] {
            assert_eq!(parse_label(json), Some(true), "{json}");
        }
        for json in ["false", "0", "0.0", r#""FALSE""#, r#""0""#, r#""No""#, r#""FAUX""#, r#""ЛОЖЬ""#] {
            assert_eq!(parse_label(json), Some(false), "{json}");
        }
        for json in ["2", "-1", "0.5", r#""good""#, "[true]", "null"] {
            assert_eq!(parse_label(json), None, "{json}");
        }
    }
}
