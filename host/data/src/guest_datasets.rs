//! The datasets of a guest's trainer: rows stay in file order as JSON, and each is tokenized when the guest asks for
//! it.

use fthost_config::{DataSettings, RowKind};
use fthost_files::Files;
use fthost_types::{EncodedRow, Result, RowCounts, RowDetails, Split};
use serde_json::value::RawValue;

use crate::column_mapping::{ColumnMapping, RowContent, RowResult};
use crate::disk_vec::DiskVec;
use crate::encoder::Encoder;
use crate::example::{EncodingReport, Example, Truncation};
use crate::holdout::HoldoutSplit;
use crate::row_store::RowStore;
use crate::selection::Hub;
use crate::source::Reader;
use crate::sources::{PerSplit, Sources};
use crate::stats::RowStats;
use crate::{bad_dataset, pretokenized};

/// The rows that a guest's trainer reads by their split and index. They are kept in unlinked files.
pub struct Examples {
    /// The rows of `dataset` and those of `eval_dataset`, as they were read.
    stores: PerSplit<RowStore>,
    /// For each example of a split, the number of its row in a store.
    rows: PerSplit<DiskVec<1>>,
    /// The store of the evaluation rows, which is that of `dataset` if `val_size` holds them out.
    eval_source: Split,
    /// The column mapping of each dataset.
    mappings: Vec<ColumnMapping>,
}

/// A row's tokens, before they take the form in which a guest gets them.
#[derive(Default)]
struct Encoded {
    example: Example,
    rejected: Option<Example>,
    label: Option<bool>,
    report: EncodingReport,
}

fn encode(content: RowContent, encoder: &Encoder) -> RowResult<Encoded> {
    let alone = |(example, report)| Encoded { example, report, ..Encoded::default() };
    Ok(match content {
        RowContent::Chat(chat) => Ok(alone(encoder.encode_dialogue(chat)?)),
        RowContent::Document(text) => {
            let (example, truncation) = encoder.document_example(&text)?;
            Ok(alone((example, truncation.into())))
        }
        RowContent::DocumentIds(ids) => Ok(alone((encoder.label_document(&ids), EncodingReport::default()))),
        RowContent::Tokens(example, report) => Ok(alone((example, report))),
        RowContent::Pair(pair) => encoder.encode_pair(pair)?.map(|(pair, report)| Encoded {
            example: pair.chosen,
            rejected: Some(pair.rejected),
            label: None,
            report,
        }),
        RowContent::Feedback { completion, is_desirable } => {
            encoder.encode_feedback(completion)?.map(|encoded| Encoded { label: Some(is_desirable), ..alone(encoded) })
        }
    })
}

/// Finds out whether a row is kept. Only a row of a preference stage has to be encoded for that.
fn check_row(content: RowContent, encoder: &Encoder, token_count: usize) -> RowResult<()> {
    match content {
        RowContent::Pair(_) if encoder.settings.row_kind() != RowKind::Pair => {}
        RowContent::Pair(_) | RowContent::Feedback { .. } => return Ok(encode(content, encoder)?.map(drop)),
        RowContent::Tokens(example, _) => {
            pretokenized::check_in_vocabulary(&example, token_count)?;
            if example.has_labels_other_than_ids() {
                let found = "has a label that is not its token's id, which a trainer's example cannot hold";
                return Err(bad_dataset(format!("{found}; give each token its own id or -100, without a shift")));
            }
        }
        RowContent::Chat(_) | RowContent::Document(_) | RowContent::DocumentIds(_) => {}
    }
    Ok(Ok(()))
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
        let mut stores = PerSplit::try_new(RowStore::new)?;
        let mut sources = Sources::open(files, settings, hub, true)?;
        if !sources.is_empty() {
            let encoder = encoder?;
            let token_count = encoder.tokenizer().id_count();
            sources.read(Reader::Guest, encoder, &mut notify, |row| {
                let json = row.content.is_some().then_some(row.json);
                if let Some(content) = row.content
                    && let Err(dropped) = check_row(content, encoder, token_count)?
                {
                    return Ok(Err(dropped));
                }
                stores.get_mut(row.split).push(json, row.dataset)?;
                // What encoding leaves out is reported when the guest asks for the row.
                Ok(Ok(RowStats::default()))
            })?;
        }

        let mut rows = PerSplit::try_new(DiskVec::new)?;
        for split in [Split::Train, Split::Eval] {
            let order = sources.row_order(split, &mut notify)?;
            let held_out_flags = match settings.holdout.filter(|_| split == Split::Train) {
                Some(holdout) => Some(HoldoutSplit::new(order.len(), holdout, settings.seed)?.held_out_flags()?),
                None => None,
            };
            for position in 0..order.len() {
                let row = order.row_at(position)?;
                let is_held_out = match &held_out_flags {
                    Some(flags) => flags.get(position)? == [1],
                    None => false,
                };
                if stores.get(split).json_len(row)? > 0 {
                    rows.get_mut(if is_held_out { Split::Eval } else { split }).push([row])?;
                }
            }
        }
        let eval_source = if settings.holdout.is_some() { Split::Train } else { Split::Eval };
        Ok(Self { stores, rows, eval_source, mappings: sources.mappings() })
    }

    pub fn rows(&self) -> RowCounts {
        RowCounts { train: self.rows.train.len(), eval: self.rows.eval.len() }
    }

    /// Encodes one row. Its details hold the row's JSON, the rejected example of a pair, and the label of feedback.
    pub fn get(&self, split: Split, index: u64, encoder: &Encoder) -> Result<EncodedRow> {
        let [row] = self.rows.get(split).get(index)?;
        let stored = self.stores.get(if split == Split::Eval { self.eval_source } else { split }).get(row)?;
        let encoded = encode(stored.content(&self.mappings, &encoder.settings)?, encoder)?;
        let Encoded { example, rejected, label, report } = encoded.map_err(|dropped| bad_dataset(dropped.reason))?;
        encoder.queue_omission_notices(report.omissions);
        let details = RowDetails {
            truncated: report.truncation != Truncation::None,
            rejected: rejected.map(Into::into),
            label,
            columns: Some(RawValue::from_string(stored.json).map_err(|cause| bad_dataset(cause.to_string()))?),
        };
        Ok(EncodedRow { example: example.into(), details })
    }
}
