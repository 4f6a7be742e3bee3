//! The datasets of a guest's trainer: rows stay in file order as JSON, and each is tokenized when the guest asks for
//! it.

use fthost_config::DataSettings;
use fthost_files::Files;
use fthost_types::{EncodedRow, Result, RowCounts, RowDetails, Split};
use serde_json::value::RawValue;

use crate::bad_dataset;
use crate::column_mapping::{ColumnMapping, RowContent};
use crate::disk_strings::{DiskStrings, Span};
use crate::disk_vec::DiskVec;
use crate::encoder::Encoder;
use crate::example::{EncodingReport, Truncation};
use crate::holdout::HoldoutSplit;
use crate::record::Record;
use crate::selection::Hub;
use crate::sources::Sources;
use crate::stats::RowStats;

/// An index of the rows of both splits. An entry is `[start, len, dataset]`: the [`Span`] of the row's JSON, which is
/// empty if the row was dropped, and the index of its dataset.
struct RowIndex {
    train: DiskVec<3>,
    eval: DiskVec<3>,
}

impl RowIndex {
    fn new() -> Result<Self> {
        Ok(Self { train: DiskVec::new()?, eval: DiskVec::new()? })
    }

    fn entries(&self, split: Split) -> &DiskVec<3> {
        match split {
            Split::Train => &self.train,
            Split::Eval => &self.eval,
        }
    }

    fn push(&mut self, split: Split, entry: [u64; 3]) -> Result<()> {
        match split {
            Split::Train => self.train.push(entry),
            Split::Eval => self.eval.push(entry),
        }
    }

    /// Moves the rows that `val_size` holds out to the evaluation split, and leaves out the dropped rows.
    fn into_final_splits(self, settings: &DataSettings) -> Result<Self> {
        let held_out_flags = match settings.holdout {
            Some(holdout) => Some(HoldoutSplit::new(self.train.len(), holdout, settings.seed)?.held_out_flags()?),
            None => None,
        };
        let mut kept = Self::new()?;
        for split in [Split::Train, Split::Eval] {
            let entries = self.entries(split);
            for index in 0..entries.len() {
                let entry @ [_, len, _] = entries.get(index)?;
                if len == 0 {
                    continue;
                }
                let is_held_out = match (split, &held_out_flags) {
                    (Split::Train, Some(flags)) => flags.get(index)? == [1],
                    _ => false,
                };
                kept.push(if is_held_out { Split::Eval } else { split }, entry)?;
            }
        }
        Ok(kept)
    }
}

/// The rows that a guest's trainer reads by their split and index. They are kept in unlinked files.
pub struct Examples {
    texts: DiskStrings,
    index: RowIndex,
    /// The column mapping of each dataset.
    mappings: Vec<ColumnMapping>,
}

impl Examples {
    /// Checks every row, and tells `notify` which were dropped. An error in place of the `encoder` matters only if the
    /// config names a dataset.
    pub fn open(
        files: &Files,
        settings: &DataSettings,
        encoder: Result<&Encoder>,
        hub: Hub,
        mut notify: impl FnMut(String),
    ) -> Result<Self> {
        let mut texts = DiskStrings::new()?;
        let mut index = RowIndex::new()?;
        let mut sources = Sources::open(files, settings, hub, true)?;
        if !sources.is_empty() {
            sources.read(encoder?, &mut notify, |row| {
                let span = texts.push(if row.content.is_some() { row.json } else { "" })?;
                index.push(row.split, [span.start, span.len, row.dataset as u64])?;
                // Nothing is encoded yet, so there is nothing to count.
                Ok(RowStats::default())
            })?;
        }
        Ok(Self { texts, index: index.into_final_splits(settings)?, mappings: sources.into_mappings() })
    }

    pub fn rows(&self) -> RowCounts {
        RowCounts { train: self.index.train.len(), eval: self.index.eval.len() }
    }

    /// Encodes one row. Its details hold the row's JSON, and the rejected example if the row is a preference pair.
    pub fn get(&self, split: Split, index: u64, encoder: &Encoder) -> Result<EncodedRow> {
        let [start, len, dataset] = self.index.entries(split).get(index)?;
        let json = self.texts.get(Span { start, len })?;
        let json = RawValue::from_string(json).map_err(|cause| bad_dataset(cause.to_string()))?;
        let mapping = &self.mappings[dataset as usize];
        let content = mapping.read(&Record::parse(json.get())?, encoder.settings.row_kind())?;

        let (example, rejected, report) = match content.map_err(|dropped| bad_dataset(dropped.reason))? {
            RowContent::Document(text) => {
                let (example, truncation) = encoder.document_example(&text)?;
                (example, None, EncodingReport::from(truncation))
            }
            RowContent::Chat { chat, rejected: None } => {
                let (example, report) = encoder.encode_dialogue(chat)?;
                (example, None, report)
            }
            RowContent::Chat { chat, rejected: Some(rejected) } => {
                let (pair, report) = encoder.encode_pair(chat, *rejected)?;
                (pair.chosen, Some(pair.rejected), report)
            }
        };
        encoder.queue_omission_notices(report.omissions);
        let details = RowDetails {
            truncated: report.truncation != Truncation::None,
            rejected: rejected.map(Into::into),
            columns: Some(json),
            label: None,
        };
        Ok(EncodedRow { example: example.into(), details })
    }
}
