//! What became of one dataset's rows.

use fthost_config::RowKind;
use fthost_types::Result;
use indexmap::{IndexMap, IndexSet};

use crate::bad_dataset;
use crate::example::{Cut, Losses};
use crate::omission::OmissionCounts;
use crate::record::{Dropped, Record};
use crate::shape::Shape;

/// Any more are counted together.
const REASONS: usize = 6;
/// Any more columns that are not read than these are not named.
const MAX_OVERLOOKED: usize = 24;

#[derive(Default)]
pub struct Tally {
    kept: u64,
    /// For each reason: the count, and what is known of the first.
    dropped: IndexMap<String, (u64, String)>,
    pub untrained: u64,
    cut: u64,
    cut_in_prompt: u64,
    omissions: OmissionCounts,
    /// The columns that look as if they should be read, and are not.
    overlooked: IndexSet<String>,
    /// The other stage, if the rows look as if they were made for it.
    other_stage: Option<&'static str>,
}

impl Tally {
    pub fn rows(&self) -> u64 {
        self.kept + self.dropped.values().map(|(count, _)| count).sum::<u64>()
    }

    pub fn look_at(&mut self, record: &Record, shape: &Shape, row_kind: RowKind) {
        for column in shape.overlooked(record, row_kind) {
            if self.overlooked.len() < MAX_OVERLOOKED && !self.overlooked.contains(column) {
                self.overlooked.insert(column.to_owned());
            }
        }
        self.other_stage = match row_kind {
            _ if self.kept > 0 => None,
            RowKind::Chat => record.has("text").then_some("pt"),
            RowKind::Document => Shape::recognise(record, RowKind::Chat).map(|_| "sft"),
        };
    }

    pub fn keep(&mut self, Losses { cut, omissions }: Losses) {
        self.kept += 1;
        self.omissions.count(omissions);
        self.cut += u64::from(cut != Cut::Nothing);
        self.cut_in_prompt += u64::from(cut == Cut::Prompt);
    }

    pub fn drop_row(&mut self, number: u64, Dropped { mut reason, detail }: Dropped) {
        if self.dropped.len() >= REASONS && !self.dropped.contains_key(&reason) {
            reason = "of something else".to_owned();
        }
        self.dropped.entry(reason).or_insert_with(|| (0, format!("the first is row {number}: {detail}"))).0 += 1;
    }

    pub fn report(self, name: &str, cutoff_len: usize, notify: &mut impl FnMut(String)) -> Result<()> {
        let Self { kept, cut, cut_in_prompt, .. } = &self;
        let rows = self.rows();
        let reasons = self.dropped.iter().map(|(reason, (count, first))| format!("{count} because {reason} ({first})"));
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        if rows == 0 {
            return Err(bad_dataset(format!("{name}: has no rows")));
        } else if *kept == 0 {
            let remedy = match self.other_stage {
                Some(stage) => format!("these rows suit `stage: {stage}`"),
                None => "name the right columns in dataset_info.json".to_owned(),
            };
            return Err(bad_dataset(format!("{name}: all {rows} rows were dropped: {reasons}; {remedy}")));
        } else if *kept < rows {
            notify(format!("{name}: dropped {} of {rows} rows: {reasons}", rows - kept));
        }
        if *cut > 0 {
            let prompts = (*cut_in_prompt > 0)
                .then(|| format!("; {cut_in_prompt} lost the end of a prompt, and so a reply's header"));
            notify(format!("{name}: cutoff_len {cutoff_len} cut {cut} of {kept} rows{}", prompts.unwrap_or_default()));
        }
        for (omission, count) in self.omissions.iter() {
            notify(format!("{name}: in {count} of {kept} rows, {}", omission.description()));
        }
        if self.untrained > 0 {
            notify(format!("{name}: {} of {kept} rows have no token to train on", self.untrained));
        }
        for column in &self.overlooked {
            notify(format!(
                "{name}: the column {column:?} is not read; dataset_info.json and the stage decide which columns are"
            ));
        }
        Ok(())
    }
}
