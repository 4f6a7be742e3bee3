//! Counts how many of a dataset's rows were kept, dropped or truncated, and words the notices that say so.

use fthost_config::RowKind;
use fthost_types::Result;
use indexmap::{IndexMap, IndexSet};

use crate::bad_dataset;
use crate::column_mapping::ColumnMapping;
use crate::example::{EncodingReport, Truncation};
use crate::omission::OmissionCounts;
use crate::record::{DropReason, Record};

/// The most reasons for dropping rows that are counted apart. Any others are counted together.
const MAX_DROP_REASONS: usize = 6;
/// The most unread columns that the notices name.
const MAX_UNREAD_COLUMNS: usize = 24;

/// What encoding found out about a row that is kept.
#[derive(Default)]
pub struct RowStats {
    pub encoding: EncodingReport,
    pub has_no_trained_token: bool,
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
    truncated: u64,
    truncated_in_prompt: u64,
    omissions: OmissionCounts,
    /// The columns that look as if they should be read, and are not.
    unread_columns: IndexSet<String>,
    /// The stage to advise if every row is dropped, because the rows look as if they were made for it.
    suggested_stage: Option<&'static str>,
}

impl DatasetStats {
    /// Returns the number of rows read so far, kept or dropped.
    pub fn rows(&self) -> u64 {
        self.kept + self.dropped.values().map(|dropped| dropped.count).sum::<u64>()
    }

    /// Notes the columns of a row that suggest a mistake in the config.
    pub fn check_columns(&mut self, record: &Record, mapping: &ColumnMapping, row_kind: RowKind) {
        for column in mapping.suspicious_unread_columns(record, row_kind) {
            if self.unread_columns.len() < MAX_UNREAD_COLUMNS && !self.unread_columns.contains(column) {
                self.unread_columns.insert(column.to_owned());
            }
        }
        self.suggested_stage = match row_kind {
            _ if self.kept > 0 => None,
            RowKind::Chat | RowKind::Pair | RowKind::Feedback => record.has("text").then_some("pt"),
            RowKind::Document => ColumnMapping::detect(record, RowKind::Chat).map(|_| "sft"),
        };
    }

    pub fn count_kept(&mut self, row: RowStats) {
        self.kept += 1;
        self.without_trained_token += u64::from(row.has_no_trained_token);
        self.truncated += u64::from(row.encoding.truncation != Truncation::None);
        self.truncated_in_prompt += u64::from(row.encoding.truncation == Truncation::Prompt);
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
    pub fn report(self, name: &str, cutoff_len: usize, notify: &mut impl FnMut(String)) -> Result<()> {
        let Self { kept, truncated, truncated_in_prompt, without_trained_token, .. } = self;
        let rows = self.rows();
        if rows == 0 {
            return Err(bad_dataset(format!("{name}: has no rows")));
        }
        let reasons = self.describe_dropped();
        if kept == 0 {
            let remedy = match self.suggested_stage {
                Some(stage) => format!("these rows suit `stage: {stage}`"),
                None => "name the right columns in dataset_info.json".to_owned(),
            };
            return Err(bad_dataset(format!("{name}: all {rows} rows were dropped: {reasons}; {remedy}")));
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
        for column in &self.unread_columns {
            notify(format!(
                "{name}: the column {column:?} is not read; dataset_info.json and the stage decide which columns are"
            ));
        }
        Ok(())
    }
}
