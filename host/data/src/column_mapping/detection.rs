//! Finds which column plays which role from the columns' names, and from the key `dataset_columns`.

use fthost_config::{ColumnRole, NamedColumns, RowKind};

use super::{ColumnMapping, Origin, column};
use crate::pretokenized::{self, INPUT_IDS, LABELS};
use crate::record::{JsonType, Record, is_blank, is_same_name};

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
/// The names of a prompt's column and of a response's, for when the other column has none of the names above.
const PROMPT_COLUMNS: [&str; 6] = ["prompt", "instruction", "question", "query", "user", "input"];
const RESPONSE_COLUMNS: [&str; 5] = ["completion", "output", "response", "answer", "assistant"];
/// The names of a chosen reply's column and a rejected reply's column.
const PAIR_COLUMNS: [[&str; 2]; 4] = [
    ["chosen", "rejected"],
    ["chosen_response", "rejected_response"],
    ["response_chosen", "response_rejected"],
    ["response", "rejected_response"],
];
/// The names of the column that says whether a reply is desirable.
pub const FEEDBACK_COLUMNS: [&str; 2] = ["label", "kto_tag"];
const OPTIONAL_COLUMNS: [&str; 5] = ["input", "context", "history", "system", "tools"];
/// Other tools read these columns into a chat. A row that has one is likely to be trained wrongly without it.
const OTHER_TOOLS_COLUMNS: [&str; 16] = [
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
    INPUT_IDS,
    "position_ids",
    "seq_lengths",
];
/// A column whose name has one of these words is likely to hold a reply's reasoning.
const REASONING_WORDS: [&str; 6] = ["reasoning", "thinking", "thought", "thoughts", "rationale", "cot"];
/// A column whose name has one of these words is likely to describe its row, and to hold nothing to train on.
const METADATA_WORDS: [&str; 22] = [
    "id",
    "idx",
    "index",
    "uuid",
    "unnamed",
    "url",
    "source",
    "origin",
    "dataset",
    "subset",
    "split",
    "meta",
    "metadata",
    "date",
    "timestamp",
    "model",
    "score",
    "rating",
    "lang",
    "language",
    "license",
    "title",
];
pub const TEXT_COLUMN: &str = "text";

pub(super) fn has_word(name: &str, words: &[&str]) -> bool {
    name.split(['_', ' ', '-', ':']).any(|word| words.iter().any(|known| known.eq_ignore_ascii_case(word)))
}

pub(super) fn is_metadata(name: &str) -> bool {
    name.trim().is_empty() || has_word(name, &METADATA_WORDS)
}

fn is_among(name: &str, lists: &[&[&str]]) -> bool {
    lists.iter().copied().flatten().any(|known| is_same_name(known, name))
}

fn first_present(record: &Record, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| record.has(name))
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

    /// Returns the columns that are expected of a row until one has familiar names.
    pub fn expected(row_kind: RowKind) -> Self {
        let with_prompt = Self { prompt: column("prompt"), ..Self::any_chat() };
        match row_kind {
            RowKind::Chat | RowKind::Document => Self { origin: Origin::Names, ..Self::alpaca() },
            RowKind::Pair => Self { response: column("chosen"), rejected: column("rejected"), ..with_prompt },
            RowKind::Feedback => Self { response: column("completion"), label: column("label"), ..with_prompt },
        }
    }

    fn any_chat() -> Self {
        Self { system: column("system"), tools: column("tools"), origin: Origin::Names, ..Self::default() }
    }

    /// Returns the mapping that the names of a row's columns suggest, if they are familiar.
    pub fn detect(record: &Record, row_kind: RowKind) -> Option<Self> {
        match row_kind {
            RowKind::Document if record.has(TEXT_COLUMN) => {
                Some(Self { text: column(TEXT_COLUMN), origin: Origin::Names, ..Self::default() })
            }
            RowKind::Chat | RowKind::Document => Self::detect_chat(record).or_else(|| Self::detect_ids(record)),
            RowKind::Pair => Self::detect_pair(record),
            RowKind::Feedback => {
                let label = first_present(record, &FEEDBACK_COLUMNS)?;
                Some(Self { label: column(label), ..Self::detect_chat(record)? })
            }
        }
    }

    fn detect_chat(record: &Record) -> Option<Self> {
        if let Some(messages) = first_present(record, &MESSAGE_COLUMNS) {
            return Some(Self { messages: column(messages), ..Self::any_chat() });
        }
        let [prompt, response] =
            PROMPT_RESPONSE_COLUMNS.iter().find(|pair| pair.iter().all(|name| record.has(name)))?;
        Some(Self { response: column(response), ..Self::with_prompt(record, prompt) })
    }

    /// Returns a mapping with the column `prompt`, and the columns that may go with it.
    fn with_prompt(record: &Record, prompt: &str) -> Self {
        Self {
            // Where `input` stands alone, a later row may still have an instruction.
            prompt: column(if prompt == "input" { "instruction" } else { prompt }),
            query: column(if record.has("context") && !record.has("input") { "context" } else { "input" }),
            history: column("history"),
            ..Self::any_chat()
        }
    }

    fn detect_ids(record: &Record) -> Option<Self> {
        record.has(INPUT_IDS).then(|| Self::of_ids(record))
    }

    fn of_ids(record: &Record) -> Self {
        let labels = column(LABELS).filter(|_| record.has(LABELS));
        Self { input_ids: column(INPUT_IDS), labels, origin: Origin::Names, ..Self::default() }
    }

    fn detect_pair(record: &Record) -> Option<Self> {
        let [chosen, rejected] = PAIR_COLUMNS.iter().find(|pair| pair.iter().all(|name| record.has(name)))?;
        let mut mapping = Self { response: column(chosen), rejected: column(rejected), ..Self::lone_prompt(record) };
        // A text in a column with an unfamiliar name may well be the prompt, and must not be left out without a word.
        let may_be_prompt = |(name, json): (&str, &str)| {
            JsonType::of(json) == JsonType::String && !is_metadata(name) && !mapping.reads_column(name, RowKind::Pair)
        };
        if record.members().any(may_be_prompt) {
            mapping.has_implicit_prompt = false;
        }
        Some(mapping)
    }

    /// Returns a mapping with the prompt that a row has under a familiar name, whatever the replies' names are. Without
    /// one, the prompt is implicit.
    fn lone_prompt(record: &Record) -> Self {
        if let Some(prompt) = first_present(record, &PROMPT_COLUMNS) {
            Self::with_prompt(record, prompt)
        } else if let Some(messages) = first_present(record, &MESSAGE_COLUMNS) {
            Self { messages: column(messages), ..Self::any_chat() }
        } else {
            Self { prompt: column("prompt"), has_implicit_prompt: true, ..Self::any_chat() }
        }
    }

    /// Returns a mapping for rows that are only predicted, if they have a prompt under a familiar name.
    pub fn detect_prompt_alone(record: &Record) -> Option<Self> {
        let prompt = first_present(record, &PROMPT_COLUMNS)?;
        let response = first_present(record, &RESPONSE_COLUMNS).and_then(column);
        Some(Self { response, ..Self::with_prompt(record, prompt) })
    }

    /// A single name in `dataset_columns` stands for messages. This takes it as the prompt if it holds a plain text.
    pub fn take_plain_messages_as_prompt(&mut self, record: &Record) {
        let json = record.get(self.messages.as_deref()).ok().flatten();
        let is_plain = json.is_some_and(|json| JsonType::of(json) == JsonType::String && !json.starts_with("\"[{"));
        if is_plain && self.origin == Origin::Key {
            self.prompt = self.messages.take();
        }
    }

    /// Returns the mapping that `dataset_columns` gives. A role that the row needs and the key leaves out goes to a
    /// column of `record` with a familiar name.
    pub fn named(named: &NamedColumns, record: &Record, row_kind: RowKind) -> Self {
        let unnamed = record.without(|name| named.values().any(|taken| is_same_name(taken, name)));
        let mut mapping = Self::for_unnamed_roles(named, &unnamed, row_kind);
        // One column plays one role, so a named column is not also read as `input` or `system`.
        for optional in [&mut mapping.query, &mut mapping.history, &mut mapping.system, &mut mapping.tools] {
            optional.take_if(|name| named.values().any(|taken| is_same_name(taken, name)));
        }
        for (role, name) in named {
            let slot = match role {
                ColumnRole::Prompt if row_kind == RowKind::Document => &mut mapping.text,
                ColumnRole::Prompt => &mut mapping.prompt,
                ColumnRole::Query => &mut mapping.query,
                ColumnRole::Response | ColumnRole::Chosen => &mut mapping.response,
                ColumnRole::Rejected => &mut mapping.rejected,
                ColumnRole::History => &mut mapping.history,
                ColumnRole::Messages => &mut mapping.messages,
                ColumnRole::System => &mut mapping.system,
                ColumnRole::Tools => &mut mapping.tools,
                ColumnRole::Label => &mut mapping.label,
                ColumnRole::Text => &mut mapping.text,
                ColumnRole::InputIds => &mut mapping.input_ids,
                ColumnRole::Labels => &mut mapping.labels,
            };
            *slot = column(name);
        }
        Self { origin: Origin::Key, ..mapping }
    }

    /// Chooses among the columns of `record`, none of which `dataset_columns` names, for the roles that it leaves out.
    fn for_unnamed_roles(named: &NamedColumns, record: &Record, row_kind: RowKind) -> Self {
        let names = |role| named.contains_key(&role);
        if names(ColumnRole::InputIds) || names(ColumnRole::Labels) {
            return Self::of_ids(record);
        }
        if row_kind == RowKind::Document {
            return Self::default();
        }
        let mut mapping = if names(ColumnRole::Prompt) || names(ColumnRole::Messages) {
            Self::any_chat()
        } else if row_kind == RowKind::Pair {
            Self::lone_prompt(record)
        } else if let Some(chat) = Self::detect_chat(record).filter(|_| !names(ColumnRole::Response)) {
            chat
        } else {
            Self { has_implicit_prompt: false, ..Self::lone_prompt(record) }
        };
        if row_kind == RowKind::Pair {
            mapping.response = column("chosen");
            mapping.rejected = column("rejected");
        } else if mapping.response.is_none() && mapping.messages.is_none() && !names(ColumnRole::Messages) {
            mapping.response = column(first_present(record, &RESPONSE_COLUMNS).unwrap_or(RESPONSE_COLUMNS[0]));
        }
        if row_kind == RowKind::Feedback {
            mapping.label = column(first_present(record, &FEEDBACK_COLUMNS).unwrap_or(FEEDBACK_COLUMNS[0]));
        }
        mapping
    }

    /// Whether a column of this name may be trained on, under this mapping or one that [`detect`](Self::detect) finds.
    pub fn is_known_column(&self, name: &str) -> bool {
        let familiar = [PROMPT_RESPONSE_COLUMNS.as_flattened(), &MESSAGE_COLUMNS, &OPTIONAL_COLUMNS, &[TEXT_COLUMN]];
        self.reads_column(name, RowKind::Chat)
            || is_among(name, &familiar)
            || is_among(name, &[PAIR_COLUMNS.as_flattened()])
    }

    /// Yields the columns with content that are not read, though their names suggest that they are meant to be.
    pub fn suspicious_unread_columns<'a>(
        &'a self,
        record: &'a Record,
        row_kind: RowKind,
    ) -> impl Iterator<Item = &'a str> {
        let unread = record.members().filter(move |(name, json)| !is_blank(json) && !self.reads_column(name, row_kind));
        unread.map(|(name, _)| name).filter(move |name| self.suggests_training_content(name, row_kind))
    }

    /// Whether a column's name suggests that its content belongs in the row.
    fn suggests_training_content(&self, name: &str, row_kind: RowKind) -> bool {
        let is_pair = self.rejected.is_some();
        if is_pair && is_same_name(name, "messages") {
            // Datasets such as UltraFeedback repeat the chosen conversation under this name.
            return false;
        }
        let trains_whole_text = row_kind == RowKind::Document || self.input_ids.is_some();
        is_among(name, &[&["instruction", "output"], &OPTIONAL_COLUMNS, &MESSAGE_COLUMNS, &OTHER_TOOLS_COLUMNS])
            || has_word(name, &REASONING_WORDS)
            || is_among(name, &[&pretokenized::LOSS_MASKS])
            || (is_pair && is_same_name(name, "margin"))
            || (trains_whole_text && is_same_name(name, "label"))
    }
}
