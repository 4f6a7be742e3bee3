//! A trainer's datasets: rows in file order, kept as text in unlinked files and tokenized when they are asked for.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use fthost_config::{DataSettings, Stage};
use fthost_files::Files;
use fthost_protocol::{EncodedRow, Result, RowCounts, RowDetails, Split};
use serde_json::value::RawValue;

use crate::alpaca::{Columns, Record};
use crate::dataset::Tally;
use crate::example::Cut;
use crate::table::Table;
use crate::{Encoder, bad_dataset, catalog, holdout, rows, scratch_error};

/// Where a row's text starts, its length (zero if it was dropped), and the index of its dataset.
type Entry = [u64; 3];

pub struct Examples {
    texts: File,
    /// For `train` and for `eval`.
    splits: [Table<3>; 2],
    columns: Vec<Columns>,
}

impl Examples {
    /// Checks every row, and says through `notify` which were dropped.
    pub fn open(files: &Files, settings: &DataSettings, mut notify: impl FnMut(String)) -> Result<Self> {
        let (texts, mut all, mut end) =
            (tempfile::tempfile().map_err(scratch_error)?, [Table::new()?, Table::new()?], 0);
        let mut all_columns = Vec::new();
        for (names, table) in [&settings.datasets, &settings.eval_datasets].into_iter().zip(&mut all) {
            for name in names {
                let ((input, columns), mut tally) = (catalog::open(files, settings, name)?, Tally::default());
                rows::for_each(&input, |number, text| {
                    let record = Record::parse(text)?;
                    let found = match settings.stage {
                        Stage::Sft => record.conversation(&columns)?.map(drop),
                        Stage::Pt => record.document(&columns)?.map(drop),
                    };
                    let text =
                        if tally.count(number, &record, &columns, found.map(|()| Cut::Nothing)) { text } else { "" };
                    texts.write_all_at(text.as_bytes(), end).map_err(scratch_error)?;
                    table.push([end, text.len() as u64, all_columns.len() as u64])?;
                    end += text.len() as u64;
                    Ok(if settings.max_samples == Some(number) {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    })
                })?;
                tally.report(&input.name, settings.cutoff_len, &mut notify)?;
                all_columns.push(columns);
            }
        }

        let held = settings.holdout.map(|holdout| holdout::marks(all[0].len(), holdout, settings.seed)).transpose()?;
        let mut splits = [Table::new()?, Table::new()?];
        for (split, table) in all.iter().enumerate() {
            for index in 0..table.len() {
                let (entry @ [_, len, _], mark): (Entry, _) =
                    (table.get(index)?, held.as_ref().map(|held| held.get(index)).transpose()?);
                if len > 0 {
                    splits[mark.map_or(split, |[mark]| mark as usize)].push(entry)?;
                }
            }
        }
        Ok(Self { texts, splits, columns: all_columns })
    }

    pub fn rows(&self) -> RowCounts {
        RowCounts { train: self.splits[0].len(), eval: self.splits[1].len() }
    }

    pub fn get(&self, split: Split, index: u64, encoder: &Encoder) -> Result<EncodedRow> {
        let [start, len, dataset] = self.splits[split as usize].get(index)?;
        let (mut text, columns) = (vec![0; len as usize], &self.columns[dataset as usize]);
        self.texts.read_exact_at(&mut text, start).map_err(scratch_error)?;
        let text: Box<RawValue> = serde_json::from_slice(&text).map_err(|cause| bad_dataset(cause.to_string()))?;

        let record = Record::parse(text.get())?;
        let (example, rejected, cut) = match (encoder.settings.stage, record.rejected(columns)?) {
            (Stage::Pt, _) => {
                let (example, cut) = encoder.whole_document(&record.document(columns)?.map_err(bad_dataset)?)?;
                (example, None, cut)
            }
            (Stage::Sft, rejected) => {
                let conversation = record.conversation(columns)?.map_err(bad_dataset)?;
                match rejected {
                    Some(rejected) => encoder
                        .encode_pair(&conversation, rejected)
                        .map(|([chosen, other], cut)| (chosen, Some(other), cut))?,
                    None => encoder.encode(&conversation).map(|(example, cut)| (example, None, cut))?,
                }
            }
        };
        let details =
            RowDetails { truncated: cut != Cut::Nothing, rejected: rejected.map(Into::into), columns: Some(text) };
        Ok(EncodedRow { example: example.into(), details })
    }
}
