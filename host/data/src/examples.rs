//! A trainer's datasets: rows in file order, kept as text in unlinked files and tokenized when they are asked for.

use fthost_config::DataSettings;
use fthost_files::Files;
use fthost_types::{EncodedRow, Result, RowCounts, RowDetails, Split};
use rand_mt::Mt;
use serde_json::value::RawValue;

use crate::example::{Cut, Losses};
use crate::record::Record;
use crate::shape::{Content, Shape};
use crate::spool::Spool;
use crate::table::Table;
use crate::{Encoder, Hub, Sources, bad_dataset, holdout};

/// Where a row's text starts, its length (zero if it was dropped), and the index of its dataset.
type Entry = [u64; 3];

pub struct Examples {
    texts: Spool,
    /// For `train` and for `eval`.
    splits: [Table<3>; 2],
    shapes: Vec<Shape>,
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
        let mut texts = Spool::new()?;
        let mut all = [Table::new()?, Table::new()?];
        let mut shapes = Vec::new();
        let Sources { train, eval, .. } = Sources::open(files, settings, hub, true)?;
        let mut random = Mt::new(settings.seed as u32);
        for (sources, table) in [train, eval].into_iter().zip(&mut all) {
            for mut source in sources {
                let tally = source.read(settings, encoder.clone()?, &mut random, |text, content| {
                    let [start, len] = texts.push(if content.is_some() { text } else { "" })?;
                    table.push([start, len, shapes.len() as u64]).map(|()| Losses::default())
                })?;
                tally.report(&source.name, settings.cutoff_len, &mut notify)?;
                shapes.push(source.shape);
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
        Ok(Self { texts, splits, shapes })
    }

    pub fn rows(&self) -> RowCounts {
        RowCounts { train: self.splits[0].len(), eval: self.splits[1].len() }
    }

    pub fn get(&self, split: Split, index: u64, encoder: &Encoder) -> Result<EncodedRow> {
        let [start, len, dataset] = self.splits[split as usize].get(index)?;
        let text =
            RawValue::from_string(self.texts.get([start, len])?).map_err(|cause| bad_dataset(cause.to_string()))?;
        let content = self.shapes[dataset as usize].read(&Record::parse(text.get())?, encoder.settings.row_kind())?;
        let (example, rejected, losses) = match content.map_err(|dropped| bad_dataset(dropped.reason))? {
            Content::Document(text) => {
                encoder.whole_document(&text).map(|(example, cut)| (example, None, cut.into()))?
            }
            Content::Chat(chat, None) => encoder.encode(chat).map(|(example, losses)| (example, None, losses))?,
            Content::Chat(chat, Some(rejected)) => {
                encoder.encode_pair(chat, *rejected).map(|([chosen, other], losses)| (chosen, Some(other), losses))?
            }
        };
        let Losses { cut, omissions } = losses;
        encoder.report(omissions);
        let details =
            RowDetails { truncated: cut != Cut::Nothing, rejected: rejected.map(Into::into), columns: Some(text) };
        Ok(EncodedRow { example: example.into(), details })
    }
}
