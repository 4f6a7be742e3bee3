//! Counts how many of a dataset's rows were kept, dropped or truncated, and words the notices that say so.

use std::collections::BTreeSet;

use fthost_config::{ColumnRole, DataSettings, RowKind};
use fthost_types::Result;
use indexmap::{IndexMap, IndexSet};

use crate::bad_dataset;
use crate::column_mapping::{ColumnMapping, FEEDBACK_COLUMNS, Origin, RowContent, advice, parse_label};
use crate::example::{EncodingReport, Truncation};
use crate::omission::OmissionCounts;
use crate::record::{DropReason, Record};
use crate::source::Reader;

/// The most reasons for dropping rows that are counted apart. Any others are counted together.
const MAX_DROP_REASONS: usize = 6;
/// The most unread columns that the notices name.
const MAX_UNREAD_COLUMNS: usize = 24;

/// What encoding found out about a row that is kept.
#[derive(Default)]
pub struct RowStats {
    pub encoding: EncodingReport,
    pub has_no_trained_token: bool,
    /// In a row of feedback, whether the reply is desirable.
    pub is_desirable: Option<bool>,
}

/// The rows that were dropped for one reason.
struct DroppedRows {
    count: u64,
    /// This text says which row was the first, and what was wrong with it.
    first: String,
}

#[derive(Default)]
pub struct DatasetStats {
    kept: u64,
    /// The dropped rows by their reason, in the order in which the reasons first came up.
    dropped: IndexMap<String, DroppedRows>,
    without_trained_token: u64,
    /// The rows that are only predicted, and whose last reply is missing or empty.
    without_reply: u64,
    truncated: u64,
    truncated_in_prompt: u64,
    omissions: OmissionCounts,
    /// The columns that look as if they should be read, and are not.
    unread_columns: IndexSet<String>,
    /// What to do if every row is dropped, judging by the first.
    advice: Option<String>,
    /// What has decided the columns.
    origin: Origin,
    /// The roles in `dataset_columns` whose column some row has had.
    found_roles: BTreeSet<ColumnRole>,
    feedback: LabelCounts,
    /// The values in a chat's column `label`, which stage sft does not read.
    unread_labels: LabelCounts,
}

#[derive(Default)]
struct LabelCounts {
    desirable: u64,
    undesirable: u64,
    /// The rows with a label that is not a boolean.
    others: u64,
}

impl LabelCounts {
    fn count(&mut self, is_desirable: Option<bool>) {
        match is_desirable {
            Some(true) => self.desirable += 1,
            Some(false) => self.undesirable += 1,
            None => self.others += 1,
        }
    }
}

impl DatasetStats {
    /// Returns the number of rows read so far, kept or dropped.
    pub fn rows(&self) -> u64 {
        self.kept + self.dropped.values().map(|dropped| dropped.count).sum::<u64>()
    }

    /// Notes the columns of a row that suggest a mistake in the config.
    pub fn check_columns(&mut self, record: &Record, mapping: &ColumnMapping, settings: &DataSettings, reader: Reader) {
        let row_kind = settings.row_kind();
        for column in mapping.suspicious_unread_columns(record, row_kind) {
            if self.unread_columns.len() < MAX_UNREAD_COLUMNS && !self.unread_columns.contains(column) {
                self.unread_columns.insert(column.to_owned());
            }
        }
        if self.rows() == 0 {
            self.advice = advice::for_dropped_rows(record, mapping, row_kind);
        }
        self.origin = mapping.origin;
        self.found_roles.extend(settings.columns.iter().filter(|(_, name)| record.has(name)).map(|(role, _)| *role));
        if reader == Reader::Run && row_kind == RowKind::Chat && mapping.input_ids.is_none() {
            let unread = FEEDBACK_COLUMNS.into_iter().filter(|name| !mapping.reads_column(name, row_kind));
            if let Some(json) = unread.filter_map(|name| record.get(name).ok()?).next() {
                self.unread_labels.count(parse_label(json));
            }
        }
    }

    /// Counts a row that is only predicted, if it has no reply to compare with.
    pub fn check_reply(&mut self, content: &RowContent) {
        let RowContent::Chat(chat) = content else { return };
        let is_empty = chat.messages().last().is_some_and(|last| last.text.is_empty() && last.calls.is_empty());
        self.without_reply += u64::from(is_empty);
    }

    pub fn count_kept(&mut self, row: RowStats) {
        self.kept += 1;
        self.without_trained_token += u64::from(row.has_no_trained_token);
        self.truncated += u64::from(row.encoding.truncation != Truncation::None);
        self.truncated_in_prompt += u64::from(row.encoding.truncation == Truncation::Prompt);
        if row.is_desirable.is_some() {
            self.feedback.count(row.is_desirable);
        }
        self.omissions.count(row.encoding.omissions);
    }

    pub fn count_dropped(&mut self, row_number: u64, DropReason { mut reason, detail }: DropReason) {
        if self.dropped.len() >= MAX_DROP_REASONS && !self.dropped.contains_key(&reason) {
            reason = "of something else".to_owned();
        }
        let start_count = || DroppedRows { count: 0, first: format!("the first is row {row_number}: {detail}") };
        self.dropped.entry(reason).or_insert_with(start_count).count += 1;
    }

    fn describe_dropped(&self) -> String {
        let mut reasons = Vec::new();
        for (reason, DroppedRows { count, first }) in &self.dropped {
            reasons.push(format!("{count} because {reason} ({first})"));
        }
        reasons.join("; ")
    }

    /// Gives `notify` a notice for each finding about the dataset `name`. A dataset that has kept no row is an error.
    pub fn report(self, name: &str, settings: &DataSettings, notify: &mut impl FnMut(String)) -> Result<()> {
        let cutoff_len = settings.cutoff_len;
        let Self { kept, truncated, truncated_in_prompt, without_trained_token, .. } = self;
        let rows = self.rows();
        if rows == 0 {
            return Err(bad_dataset(format!("{name}: has no rows")));
        }
        let reasons = self.describe_dropped();
        if kept == 0 {
            let remedy = self.advice.map_or(String::new(), |advice| format!("; {advice}"));
            return Err(bad_dataset(format!("{name}: all {rows} rows were dropped: {reasons}{remedy}")));
        }

        if kept < rows {
            notify(format!("{name}: dropped {} of {rows} rows: {reasons}", rows - kept));
        }
        if truncated > 0 {
            let mut notice = format!("{name}: cutoff_len {cutoff_len} cut {truncated} of {kept} rows");
            if truncated_in_prompt > 0 {
                notice += &format!("; {truncated_in_prompt} lost the end of a prompt, and so a reply's header");
            }
            notify(notice);
        }
        for (omission, count) in self.omissions.iter() {
            notify(format!("{name}: in {count} of {kept} rows, {}", omission.description()));
        }
        if without_trained_token > 0 {
            notify(format!("{name}: {without_trained_token} of {kept} rows have no token to train on"));
        }
        if self.without_reply > 0 {
            let found = format!("{} of {kept} rows have no reply", self.without_reply);
            notify(format!("{name}: {found}, so their predictions are scored against an empty text"));
        }
        self.report_labels(name, notify);
        self.report_columns(name, settings, notify);
        Ok(())
    }

    fn report_labels(&self, name: &str, notify: &mut impl FnMut(String)) {
        let LabelCounts { desirable, undesirable, .. } = self.feedback;
        if (desirable == 0) != (undesirable == 0) {
            let kind = if desirable == 0 { "undesirable" } else { "desirable" };
            notify(format!("{name}: every reply is {kind}, but KTO learns best from both kinds"));
        }
        if let LabelCounts { undesirable: undesirable @ 1.., others: 0, .. } = self.unread_labels {
            notify(format!(
                "{name}: {undesirable} of {} rows are labelled false, but stage sft trains on their replies like the \
                 others; if the label marks a bad reply, these rows suit `stage: kto`",
                self.rows()
            ));
        }
    }

    fn report_columns(&self, name: &str, settings: &DataSettings, notify: &mut impl FnMut(String)) {
        if self.origin == Origin::Key {
            for (_, column) in settings.columns.iter().filter(|(role, _)| !self.found_roles.contains(role)) {
                notify(format!("{name}: no row has the column {column:?}, which dataset_columns names"));
            }
        } else if !settings.columns.is_empty() {
            let cause = match self.origin {
                Origin::Entry => "its entry in dataset_info.json decides its columns",
                _ => "it lacks those columns and has familiar ones",
            };
            notify(format!("{name}: dataset_columns is not applied to it, because {cause}"));
        }
        for column in &self.unread_columns {
            notify(format!(
                "{name}: the column {column:?} is not read; dataset_columns, dataset_info.json and the stage decide \
                 which columns are"
            ));
        }
    }
}
