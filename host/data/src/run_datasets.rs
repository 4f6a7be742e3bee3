//! A run's datasets: every row is tokenized before training starts, and then held out and packed.

use std::ops::Range;

use fthost_config::{DataSettings, RowKind};
use fthost_types::{Result, Split};

use crate::column_mapping::RowContent;
use crate::disk_vec::DiskVec;
use crate::encoder::Encoder;
use crate::example::{EncodingReport, Example};
use crate::holdout::HoldoutSplit;
use crate::sources::Sources;
use crate::stats::RowStats;
use crate::token_file::{RowEntry, TokenFile, TokenWriter};
use crate::{bad_dataset, packing};

/// The rows as a run trains and evaluates on them. A split is empty if the config names no rows for it.
pub struct Datasets {
    pub train: TokenFile,
    pub eval: TokenFile,
    /// This is present if `val_size` has shuffled rows that are not packed. For each row in file order, it holds one
    /// more than the row's index in `train`, or zero if the row was dropped or held out.
    train_positions: Option<DiskVec<1>>,
}

impl Datasets {
    /// Yields the rows of `train` in the order of their files. Packed rows come in the order in which they are stored.
    pub fn in_file_order(&self) -> impl Iterator<Item = Result<RowEntry>> {
        let rows = self.train_positions.as_ref().map_or(self.train.rows(), DiskVec::len);
        (0..rows).filter_map(|index| self.train_row_at_file_index(index).transpose())
    }

    fn train_row_at_file_index(&self, index: u64) -> Result<Option<RowEntry>> {
        let Some(positions) = &self.train_positions else { return self.train.row(index).map(Some) };
        match positions.get(index)? {
            [0] => Ok(None),
            [position] => self.train.row(position - 1).map(Some),
        }
    }
}

impl Sources<'_> {
    /// Tokenizes every row, holds out the rows for `val_size`, and packs each split if the config says so. `notify`
    /// hears what was dropped or truncated. A token id of `vocab_size` or more is refused.
    pub fn tokenize(
        mut self,
        encoder: &Encoder,
        vocab_size: usize,
        mut notify: impl FnMut(String),
    ) -> Result<Datasets> {
        for notice in encoder.take_notices() {
            notify(notice);
        }
        let settings = self.settings;
        let Datasets { mut train, mut eval, mut train_positions } =
            self.tokenize_in_file_order(encoder, vocab_size, &mut notify)?;

        let mut packer = Packer { settings, encoder, notify };
        if let Some(holdout) = settings.holdout {
            let all = train;
            let split = HoldoutSplit::new(all.rows(), holdout, settings.seed)?;
            let shuffled_row = |position| all.row(split.row_at(position)?);
            if settings.packing.is_none() {
                train_positions = Some(positions_in_train(&all, &split)?);
            }
            train = packer.copy_and_pack(&all, split.train_positions(), shuffled_row)?;
            eval = packer.copy_and_pack(&all, split.eval_positions(), shuffled_row)?;
        } else if settings.packing.is_some() {
            train = packer.copy_and_pack(&train, 0..train.rows(), |index| train.row(index))?;
            eval = packer.copy_and_pack(&eval, 0..eval.rows(), |index| eval.row(index))?;
        }

        if self.has_train_datasets() {
            check_has_labels(&train, "train on", settings.row_kind())?;
        }
        if settings.has_eval_rows() {
            check_has_labels(&eval, "evaluate", settings.row_kind())?;
        }
        Ok(Datasets { train, eval, train_positions })
    }

    fn tokenize_in_file_order(
        &mut self,
        encoder: &Encoder,
        vocab_size: usize,
        notify: &mut impl FnMut(String),
    ) -> Result<Datasets> {
        // As in LLaMA-Factory, a dropped row keeps its position until rows have been held out and packed. It is stored
        // as a row with no tokens until then.
        let stores_dropped_rows = self.settings.holdout.is_some() || self.settings.packing.is_some();
        let mut train = TokenWriter::new()?;
        let mut eval = TokenWriter::new()?;
        self.read(encoder, notify, |row| {
            let writer = match row.split {
                Split::Train => &mut train,
                Split::Eval => &mut eval,
            };
            if let Some(content) = row.content {
                return write_row(content, encoder, vocab_size, writer);
            }
            if stores_dropped_rows {
                writer.end_row()?;
            }
            Ok(RowStats::default())
        })?;
        Ok(Datasets { train: train.finish()?, eval: eval.finish()?, train_positions: None })
    }
}

/// Encodes one row into `writer`. A document is written a piece at a time, so its tokens are never all in memory.
fn write_row(content: RowContent, encoder: &Encoder, vocab_size: usize, writer: &mut TokenWriter) -> Result<RowStats> {
    let trained_before = writer.totals.trained;
    let mut write = |example: &Example| {
        check_in_vocabulary(example, vocab_size)?;
        writer.extend(example)
    };
    let encoding = match content {
        RowContent::Chat { chat, .. } => {
            let (example, report) = encoder.encode_dialogue(chat)?;
            write(&example)?;
            report
        }
        RowContent::Document(text) => {
            let truncation = encoder.encode_document(&text, &mut |ids| write(&encoder.label_document(ids)))?;
            EncodingReport::from(truncation)
        }
    };
    writer.end_row()?;
    Ok(RowStats { encoding, has_no_trained_token: writer.totals.trained == trained_before })
}

fn check_in_vocabulary(example: &Example, vocab_size: usize) -> Result<()> {
    let mut ids_and_labels = example.ids.iter().chain(example.labels.iter().flatten());
    if let Some(id) = ids_and_labels.find(|id| **id as usize >= vocab_size) {
        let cause = "its tokenizer does not match its weights";
        return Err(bad_dataset(format!("has the token {id}, past the model's {vocab_size}: {cause}")));
    }
    Ok(())
}

/// Refuses a split in which no token is trained. `purpose` completes "no row has a token to".
fn check_has_labels(split: &TokenFile, purpose: &str, row_kind: RowKind) -> Result<()> {
    if split.totals.trained > 0 {
        return Ok(());
    }
    let remedy = match row_kind {
        RowKind::Document if split.rows() == 0 => {
            "the documents do not fill one block; lower cutoff_len, or set `packing: false`"
        }
        RowKind::Document => "check the documents",
        RowKind::Chat | RowKind::Pair | RowKind::Feedback => "check the replies, and raise cutoff_len",
    };
    Err(bad_dataset(format!("no row has a token to {purpose}; {remedy}")))
}

/// Builds [`Datasets::train_positions`] for `all` the rows, in file order, that `split` divides.
fn positions_in_train(all: &TokenFile, split: &HoldoutSplit) -> Result<DiskVec<1>> {
    let positions = DiskVec::zeroed(all.rows())?;
    let mut kept = 0;
    for position in split.train_positions() {
        let index = split.row_at(position)?;
        if all.row(index)?.tokens > 0 {
            kept += 1;
            positions.set(index, [kept])?;
        }
    }
    Ok(positions)
}

/// Writes a split's final token file.
struct Packer<'a, N> {
    settings: &'a DataSettings,
    encoder: &'a Encoder,
    notify: N,
}

impl<N: FnMut(String)> Packer<'_, N> {
    /// Copies the rows of `all` that `row_at` gives for `positions`. It leaves out dropped rows, and packs the others
    /// if the config says so.
    fn copy_and_pack(
        &mut self,
        all: &TokenFile,
        positions: Range<u64>,
        row_at: impl Fn(u64) -> Result<RowEntry>,
    ) -> Result<TokenFile> {
        let row_len = self.settings.row_len();
        let mut writer = TokenWriter::new()?;
        let mut left_over = 0;
        for batch in packing::batches(positions, self.settings.packing) {
            let mut rows = batch.map(&row_at).collect::<Result<Vec<_>>>()?;
            rows.retain(|row| row.tokens > 0);
            if self.settings.packing.is_none() {
                for row in rows {
                    writer.push(&all.read(row)?)?;
                }
                continue;
            }
            match self.settings.row_kind() {
                RowKind::Chat | RowKind::Pair | RowKind::Feedback => {
                    packing::pack_chats(all, &rows, row_len, &mut writer)?
                }
                RowKind::Document => left_over += packing::pack_documents(all, &rows, self.encoder, &mut writer)?,
            }
        }
        let blocks = writer.totals.rows;
        if left_over > 0 && blocks > 0 {
            (self.notify)(format!(
                "packing made {blocks} blocks of {row_len} tokens, and left out {left_over} that filled none"
            ));
        }
        writer.finish()
    }
}
