//! Reads a row that is tokenized already: its `input_ids`, and any `labels` and masks, as transformers and TRL name
//! them.
//!
//! The lists are read side by side, a number at a time, so only the tokens that are kept take memory.

use std::borrow::Cow;
use std::ops::Range;

use fthost_config::{DataSettings, RowKind};
use fthost_types::{Error, Result};

use crate::bad_dataset;
use crate::column_mapping::{RowContent, RowResult};
use crate::example::{EncodingReport, Example, Truncation};
use crate::omission::Omission;
use crate::record::{Record, about_column};

pub const INPUT_IDS: &str = "input_ids";
pub const LABELS: &str = "labels";
/// A token is padding, and is removed, where this column has a zero.
pub const ATTENTION_MASK: &str = "attention_mask";
/// A token is not trained where one of these columns has a zero.
pub const LOSS_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];
/// transformers gives this label to a token that is not trained.
const IGNORE_INDEX: f64 = -100.0;

/// A column that holds a list of numbers.
struct Numbers<'a> {
    column: &'a str,
    list: Cow<'a, str>,
    /// The part of `list` between its brackets that has not been read.
    unread: Range<usize>,
}

fn is_separator(letter: char) -> bool {
    letter == ',' || letter.is_whitespace()
}

/// Returns the text between a list's brackets, if it is one. A tokenizer that returns tensors puts it inside another.
fn items_of(list: &str) -> Option<&str> {
    let inner = list.strip_prefix('[')?.strip_suffix(']')?.trim();
    Some(inner.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(inner))
}

impl<'a> Numbers<'a> {
    fn open(record: &Record<'a>, column: Option<&'a str>) -> Result<Option<Self>> {
        let (Some(column), Some(list)) = (column, record.nested(column)?) else { return Ok(None) };
        let Some(items) = items_of(&list) else {
            let message = format!("is {list:.40}; expected a list with a number for each token");
            return Err(about_column(Some(column), bad_dataset(message)));
        };
        let start = items.as_ptr().addr() - list.as_ptr().addr();
        let unread = start..start + items.len();
        Ok(Some(Self { column, list, unread }))
    }

    fn error(&self, message: String) -> Error {
        about_column(Some(self.column), bad_dataset(message))
    }

    fn unread(&self) -> &str {
        &self.list[self.unread.clone()]
    }

    fn len(&self) -> usize {
        self.unread().split(is_separator).filter(|item| !item.is_empty()).count()
    }

    /// Reads the next item with `convert`. NumPy separates items by spaces, and so does a CSV file of `datasets`.
    fn next<T>(&mut self, expected: &str, convert: impl FnOnce(f64) -> Option<T>) -> Result<T> {
        let rest = self.unread().trim_start_matches(is_separator);
        let (item, rest) = rest.split_at(rest.find(is_separator).unwrap_or(rest.len()));
        let number = match item {
            "true" | "True" => Some(1.0),
            "false" | "False" => Some(0.0),
            _ => item.parse().ok(),
        };
        let value =
            number.and_then(convert).ok_or_else(|| self.error(format!("has {item:.40}; expected {expected}")))?;
        self.unread.start = self.unread.end - rest.len();
        Ok(value)
    }

    fn next_flag(&mut self) -> Result<bool> {
        self.next("0 or 1", |number| (number == 0.0 || number == 1.0).then_some(number == 1.0))
    }

    fn next_label(&mut self) -> Result<Option<u32>> {
        self.next(
            "a token's id, or -100",
            |number| if number == IGNORE_INDEX { Some(None) } else { as_id(number).map(Some) },
        )
    }
}

fn as_id(number: f64) -> Option<u32> {
    let id = number as u32;
    (f64::from(id) == number).then_some(id)
}

/// The lists of one row.
struct Lists<'a> {
    ids: Numbers<'a>,
    labels: Option<Numbers<'a>>,
    attention_mask: Option<Numbers<'a>>,
    loss_masks: Vec<Numbers<'a>>,
}

impl Lists<'_> {
    /// Calls `on_token` with the id and the label of each token that is not padding.
    fn for_each(mut self, mut on_token: impl FnMut(u32, Option<u32>) -> Result<()>) -> Result<()> {
        let len = self.ids.len();
        for other in self.labels.iter().chain(&self.attention_mask).chain(&self.loss_masks) {
            if other.len() != len {
                return Err(other.error(format!("has {} items, but {:?} has {len}", other.len(), self.ids.column)));
            }
        }
        for _ in 0..len {
            let id = self.ids.next("a token's id", as_id)?;
            let mut label = self.labels.as_mut().map_or(Ok(Some(id)), Numbers::next_label)?;
            for mask in &mut self.loss_masks {
                if !mask.next_flag()? {
                    label = None;
                }
            }
            if self.attention_mask.as_mut().map_or(Ok(true), Numbers::next_flag)? {
                on_token(id, label)?;
            }
        }
        Ok(())
    }

    /// Reads the ids of a document that is to be packed into blocks, all of whose tokens are trained.
    fn into_document(self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.for_each(|id, label| {
            if label != Some(id) && !ids.is_empty() {
                let found = "has labels or a mask of its own, which packing in stage pt would lose";
                return Err(bad_dataset(format!("{found}; set `packing: false`")));
            }
            ids.push(id);
            Ok(())
        })?;
        Ok(ids)
    }

    /// Reads as many tokens as fit in one row.
    fn into_example(self, settings: &DataSettings) -> Result<(Example, EncodingReport)> {
        let mut example = Example::default();
        let mut report = EncodingReport::default();
        self.for_each(|id, label| {
            if example.ids.len() < settings.row_len() {
                example.ids.push(id);
                example.labels.push(label);
            } else {
                report.truncation = Truncation::Reply;
            }
            Ok(())
        })?;
        if example.has_labels_other_than_ids() {
            report.omissions.add(Omission::LabelsOtherThanIds);
        }
        if settings.train_on_prompt || settings.mask_history {
            report.omissions.add(Omission::MaskingKeys);
        }
        Ok((example, report))
    }
}

/// Reads the row whose ids are in `ids_column`. There is a `labels_column` if the dataset is known to have labels.
pub fn read<'a>(
    record: &Record<'a>,
    ids_column: &'a str,
    labels_column: Option<&'a str>,
    settings: &DataSettings,
) -> RowResult<RowContent> {
    let missing_ids = || Ok(Err(record.missing_column(Some(ids_column))));
    let Some(ids) = Numbers::open(record, Some(ids_column))? else { return missing_ids() };
    let labels = Numbers::open(record, labels_column.or(Some(LABELS)))?;
    // In a dataset with labels, a row without them must not have its prompt trained.
    if labels.is_none() && labels_column.is_some() {
        return Ok(Err(record.missing_column(labels_column)));
    }
    let mut loss_masks = Vec::new();
    for column in LOSS_MASKS {
        loss_masks.extend(Numbers::open(record, Some(column))?);
    }
    let lists = Lists { ids, labels, attention_mask: Numbers::open(record, Some(ATTENTION_MASK))?, loss_masks };

    if settings.row_kind() == RowKind::Document && settings.packing.is_some() {
        let ids = lists.into_document()?;
        return if ids.is_empty() { missing_ids() } else { Ok(Ok(RowContent::DocumentIds(ids))) };
    }
    let (example, report) = lists.into_example(settings)?;
    if example.ids.is_empty() { missing_ids() } else { Ok(Ok(RowContent::Tokens(example, report))) }
}

/// Refuses a row's own ids if one of them is `vocab_size` or more.
pub fn check_in_vocabulary(example: &Example, vocab_size: usize) -> Result<()> {
    let Some(id) = example.first_id_from(vocab_size) else { return Ok(()) };
    let remedy = "tokenize the rows with this model's tokenizer";
    Err(bad_dataset(format!("has the token {id}, but the vocabulary has only {vocab_size} tokens; {remedy}")))
}
