//! A trainer's datasets: rows in file order, kept as text in unlinked files and tokenized when they are asked for.

use fthost_config::DataSettings;
use fthost_files::Files;
use fthost_types::{EncodedRow, Result, RowCounts, RowDetails, Split};
use rand_mt::Mt;
use serde_json::value::RawValue;

use crate::column_mapping::{ColumnMapping, RowContent};
use crate::disk_strings::DiskStrings;
use crate::disk_vec::DiskVec;
use crate::example::{EncodingReport, Truncation};
use crate::record::Record;
use crate::{Encoder, Hub, Sources, bad_dataset, holdout};

/// Where a row's text starts, its length (zero if it was dropped), and the index of its dataset.
type Entry = [u64; 3];

pub struct Examples {
    texts: DiskStrings,
    /// For `train` and for `eval`.
    splits: [DiskVec<3>; 2],
    mappings: Vec<ColumnMapping>,
}

impl Examples {
    /// Checks every row, and says through `notify` which were dropped. The `encoder` may have failed if the config
    /// names no dataset.
    pub fn open(
        files: &Files,
        settings: &DataSettings,
        encoder: Result<&Encoder>,
        hub: Hub,
        mut notify: impl FnMut(String),
    ) -> Result<Self> {
        let mut texts = DiskStrings::new()?;
        let mut all = [DiskVec::new()?, DiskVec::new()?];
        let mut mappings = Vec::new();
        let Sources { train, eval, .. } = Sources::open(files, settings, hub, true)?;
        let mut random = Mt::new(settings.seed as u32);
        for (sources, table) in [train, eval].into_iter().zip(&mut all) {
            for mut source in sources {
                let stats = source.read(settings, encoder.clone()?, &mut random, |text, content| {
                    let [start, len] = texts.push(if content.is_some() { text } else { "" })?;
                    table.push([start, len, mappings.len() as u64]).map(|()| EncodingReport::default())
                })?;
                stats.report(&source.name, settings.cutoff_len, &mut notify)?;
                mappings.push(source.mapping);
            }
        }

        let held = settings
            .holdout
            .map(|holdout| holdout::held_out_flags(all[0].len(), holdout, settings.seed))
            .transpose()?;
        let mut splits = [DiskVec::new()?, DiskVec::new()?];
        for (split, table) in all.iter().enumerate() {
            for index in 0..table.len() {
                let (entry @ [_, len, _], mark): (Entry, _) =
                    (table.get(index)?, held.as_ref().map(|held| held.get(index)).transpose()?);
                if len > 0 {
                    splits[mark.map_or(split, |[mark]| mark as usize)].push(entry)?;
                }
            }
        }
        Ok(Self { texts, splits, mappings })
    }

    pub fn rows(&self) -> RowCounts {
        RowCounts { train: self.splits[0].len(), eval: self.splits[1].len() }
    }

    pub fn get(&self, split: Split, index: u64, encoder: &Encoder) -> Result<EncodedRow> {
        let [start, len, dataset] = self.splits[split as usize].get(index)?;
        let text =
            RawValue::from_string(self.texts.get([start, len])?).map_err(|cause| bad_dataset(cause.to_string()))?;
        let content = self.mappings[dataset as usize].read(&Record::parse(text.get())?, encoder.settings.row_kind())?;
        let (example, rejected, report) = match content.map_err(|dropped| bad_dataset(dropped.reason))? {
            RowContent::Document(text) => {
                encoder.document_example(&text).map(|(example, truncation)| (example, None, truncation.into()))?
            }
            RowContent::Chat(chat, None) => encoder.encode(chat).map(|(example, report)| (example, None, report))?,
            RowContent::Chat(chat, Some(rejected)) => {
                encoder.encode_pair(chat, *rejected).map(|([chosen, other], report)| (chosen, Some(other), report))?
            }
        };
        let EncodingReport { truncation, omissions } = report;
        encoder.queue_omission_notices(omissions);
        let details = RowDetails {
            truncated: truncation != Truncation::None,
            rejected: rejected.map(Into::into),
            columns: Some(text),
        };
        Ok(EncodedRow { example: example.into(), details })
    }
}
