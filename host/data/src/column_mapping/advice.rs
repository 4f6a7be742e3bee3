//! Says what to change when no row of a dataset has the columns that the stage reads.

use fthost_config::RowKind;

use super::detection::{TEXT_COLUMN, has_word, is_metadata};
use super::preference::parse_label;
use super::{ColumnMapping, Origin};
use crate::record::{JsonType, Record, is_same_name};

/// A column whose name has one of these words is likely to hold what a classifier is to answer.
const CLASS_WORDS: [&str; 12] = [
    "label",
    "labels",
    "class",
    "category",
    "target",
    "sentiment",
    "intent",
    "topic",
    "tag",
    "emotion",
    "answer",
    "summary",
];
/// A column whose name has one of these words is likely to hold the better reply of a pair, or else the worse one.
const CHOSEN_WORDS: [&str; 8] = ["chosen", "good", "better", "best", "preferred", "accepted", "winner", "positive"];
const REJECTED_WORDS: [&str; 7] = ["rejected", "bad", "worse", "worst", "dispreferred", "loser", "negative"];

/// The name and the JSON of a column.
type Column<'a> = (&'a str, &'a str);

/// Returns the stages that read this kind of row, to follow "these rows suit".
pub fn stages_for(row_kind: RowKind) -> &'static str {
    match row_kind {
        RowKind::Chat => "`stage: sft`",
        RowKind::Document => "`stage: pt`",
        RowKind::Pair => "`stage: dpo` or `stage: rm`",
        RowKind::Feedback => "`stage: kto`",
    }
}

/// Returns the advice for a dataset whose rows are all dropped, and are like `record`. There is none if the row has the
/// right columns.
pub fn for_dropped_rows(record: &Record, mapping: &ColumnMapping, row_kind: RowKind) -> Option<String> {
    if mapping.has_main_columns(record, row_kind) {
        return None;
    }
    let columns = content_columns(record);
    let fitting = fitting_kind(record, &columns).filter(|kind| *kind != row_kind);
    let stage = fitting.map(|kind| format!("these rows suit {}", stages_for(kind)));
    if mapping.origin == Origin::Entry {
        return stage.or_else(|| Some("name the right columns in dataset_info.json".to_owned()));
    }
    // Only the columns of a chat may be those of a pair, or of feedback, under other names.
    let may_be_renamed = fitting.is_none() || (fitting == Some(RowKind::Chat) && row_kind != RowKind::Document);
    let guess = guess_columns(columns, mapping, row_kind).filter(|_| may_be_renamed);
    Some(match (stage, guess) {
        (Some(stage), Some(guess)) => format!("{stage}; or name {guess}"),
        (Some(stage), None) => stage,
        (None, Some(guess)) => format!("name {guess}"),
        (None, None) if mapping.origin == Origin::Key && row_kind == RowKind::Chat => {
            "name the prompt's column and the reply's with dataset_columns; only a row of eval_dataset may lack its \
             reply, under `do_predict: true` and `do_eval: false`"
                .to_owned()
        }
        (None, None) => "name the columns with dataset_columns".to_owned(),
    })
}

/// Returns the columns that may hold something to train on, in the order of the file.
fn content_columns<'a>(record: &'a Record) -> Vec<Column<'a>> {
    let columns = record.members_in_order();
    let is_content = |(name, _): &Column| !is_metadata(name) && !is_same_name(name, "system");
    let content: Vec<_> = columns.iter().copied().filter(is_content).collect();
    // In a file such as `review,rating`, what looks like a description of the row is the answer.
    if content.len() < 2 && columns.len() == 2 && !record.has(TEXT_COLUMN) { columns } else { content }
}

/// Returns the kind of row that the names of the columns suggest.
fn fitting_kind(record: &Record, columns: &[Column]) -> Option<RowKind> {
    let has_feedback = |mapping: ColumnMapping| {
        record.get(mapping.label.as_deref()).ok().flatten().is_some_and(|json| parse_label(json).is_some())
    };
    if ColumnMapping::detect(record, RowKind::Pair).is_some() {
        Some(RowKind::Pair)
    } else if ColumnMapping::detect(record, RowKind::Feedback).is_some_and(has_feedback) {
        Some(RowKind::Feedback)
    } else if ColumnMapping::detect(record, RowKind::Chat).is_some() {
        Some(RowKind::Chat)
    } else {
        // Stage pt would leave out the labels of a classifier's rows.
        let has_labels = columns.len() == 2 || columns.iter().any(|(name, _)| has_word(name, &CLASS_WORDS));
        (record.has(TEXT_COLUMN) && !has_labels).then_some(RowKind::Document)
    }
}

/// Removes the first column that `is_wanted`, and returns it.
fn take_first<'a>(columns: &mut Vec<Column<'a>>, is_wanted: impl Fn(&Column) -> bool) -> Option<Column<'a>> {
    columns.iter().position(is_wanted).map(|index| columns.remove(index))
}

fn longest_text<'a>(columns: &[Column<'a>]) -> Option<Column<'a>> {
    columns
        .iter()
        .copied()
        .filter(|(_, json)| JsonType::of(json) == JsonType::String)
        .max_by_key(|(_, json)| json.len())
}

/// Guesses the columns that the stage needs, and returns the words that follow "name".
fn guess_columns(mut columns: Vec<Column>, mapping: &ColumnMapping, row_kind: RowKind) -> Option<String> {
    let holds_messages = |(_, json): &Column| mapping.messages_in(json).is_some();
    columns.retain(|column| {
        !matches!(JsonType::of(column.1), JsonType::List | JsonType::Object) || holds_messages(column)
    });
    let roles: Vec<(&str, Column)> = match row_kind {
        RowKind::Document => vec![("text", longest_text(&columns)?)],
        RowKind::Chat => guess_chat(columns, holds_messages)?,
        RowKind::Pair => {
            let chosen = take_first(&mut columns, |(name, _)| has_word(name, &CHOSEN_WORDS));
            let rejected = take_first(&mut columns, |(name, _)| has_word(name, &REJECTED_WORDS));
            let mut others = columns.into_iter().filter(|(_, json)| parse_label(json).is_none());
            let prompt = others.next()?;
            let chosen = chosen.or_else(|| others.next())?;
            vec![("prompt", prompt), ("chosen", chosen), ("rejected", rejected.or_else(|| others.next())?)]
        }
        RowKind::Feedback => {
            let label = columns.iter().rposition(|(_, json)| parse_label(json).is_some())?;
            let label = columns.remove(label);
            [guess_chat(columns, holds_messages)?, vec![("label", label)]].concat()
        }
    };
    let names: Vec<_> = roles.iter().map(|(_, (name, _))| *name).collect();
    let is_plain = |name: &&str| name.chars().all(|letter| letter.is_alphanumeric() || "_- ".contains(letter));
    let value = if names.iter().all(is_plain) {
        names.join(",")
    } else {
        let members: Vec<_> =
            roles.iter().map(|(role, (name, _))| format!("{role}: {}", serde_json::Value::from(*name))).collect();
        format!("{{{}}}", members.join(", "))
    };
    let role_names: Vec<_> = roles.iter().map(|(role, _)| *role).collect();
    Some(format!("the columns ({}) with a line such as `dataset_columns: {value}`", role_names.join(", ")))
}

fn guess_chat<'a>(
    mut columns: Vec<Column<'a>>,
    holds_messages: impl Fn(&Column) -> bool,
) -> Option<Vec<(&'static str, Column<'a>)>> {
    if let [messages] = columns.iter().copied().filter(holds_messages).collect::<Vec<_>>()[..] {
        return Some(vec![("messages", messages)]);
    }
    let (prompt, response) = match take_first(&mut columns, |(name, _)| has_word(name, &CLASS_WORDS)) {
        Some(class) => (longest_text(&columns)?, class),
        None => (*columns.first()?, *columns.get(1)?),
    };
    Some(vec![("prompt", prompt), ("response", response)])
}
