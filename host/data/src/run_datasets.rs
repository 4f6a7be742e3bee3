//! A run's datasets: every row is tokenized before training starts, and then mixed, held out and packed.

use std::ops::Range;

use fthost_config::RowKind;
use fthost_types::{Result, Split};

use crate::column_mapping::{ColumnMapping, Pair, RowContent, RowResult};
use crate::disk_vec::DiskVec;
use crate::encoder::Encoder;
use crate::example::{EncodingReport, Example};
use crate::holdout::HoldoutSplit;
use crate::mismatch::FeedbackRows;
use crate::mixing::RowOrder;
use crate::row_store::RowStore;
use crate::source::Reader;
use crate::sources::{PerSplit, Sources};
use crate::stats::RowStats;
use crate::token_file::{GroupKind, RowEntry, TokenFile, TokenWriter, Totals};
use crate::{bad_dataset, packing, pretokenized};

/// A document that is tokenized already is labelled and written this many tokens at a time.
const DOCUMENT_PIECE_LEN: usize = 1 << 16;

/// The rows as a run trains and evaluates on them. A split is empty if the config names no rows for it.
pub struct Datasets {
    pub train: TokenFile,
    pub eval: TokenFile,
    /// Under `eval_on_each_dataset`, the rows of `eval` that each name in `eval_dataset` has. Otherwise this is empty.
    pub eval_sets: Vec<EvalSet>,
    /// This is present if `val_size` has shuffled rows that are not packed. For each row in file order, it holds one
    /// more than the row's index in `train`, or zero if the row was dropped or held out.
    train_positions: Option<DiskVec<1>>,
}

/// One of several datasets that are evaluated apart.
pub struct EvalSet {
    /// The dataset's name, as `eval_dataset` spells it.
    pub name: String,
    /// The indices of its rows in [`Datasets::eval`].
    pub rows: Range<u64>,
}

impl Datasets {
    /// Yields the rows of `train` in the order of their files, as `mix_strategy` has mixed them. Packed rows come in
    /// the order in which they are stored.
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

/// The rows of one split's datasets, in the order in which they were read.
struct ReadRows {
    tokens: TokenFile,
    /// This has the rows' JSON if they are feedback, whose mismatched sequences depend on the final order.
    store: RowStore,
}

impl Sources<'_> {
    /// Tokenizes every row, mixes the datasets, holds out the rows for `val_size`, and packs each split if the config
    /// says so. `notify` hears what was dropped or truncated. A token id of `vocab_size` or more is refused.
    pub fn tokenize(
        mut self,
        encoder: &Encoder,
        vocab_size: usize,
        mut notify: impl FnMut(String),
    ) -> Result<Datasets> {
        for notice in encoder.take_notices() {
            notify(notice);
        }
        let read = self.tokenize_in_file_order(encoder, vocab_size, &mut notify)?;
        let datasets = if self.rearranges_rows() {
            self.rearrange(&read, encoder, vocab_size, notify)?
        } else {
            Datasets { train: read.train.tokens, eval: read.eval.tokens, eval_sets: Vec::new(), train_positions: None }
        };

        let row_kind = self.settings.row_kind();
        if self.has_train_datasets() {
            check_has_labels(datasets.train.totals, "train on", row_kind)?;
        }
        if self.settings.has_eval_rows() {
            check_has_labels(datasets.eval.totals, "evaluate", row_kind)?;
        }
        Ok(datasets)
    }

    /// Whether the rows are written a second time, and not used as they were read.
    fn rearranges_rows(&self) -> bool {
        let settings = self.settings;
        settings.holdout.is_some()
            || settings.packing.is_some()
            || settings.interleaving.is_some()
            || settings.evaluates_each_dataset
            || settings.row_kind() == RowKind::Feedback
    }

    fn tokenize_in_file_order(
        &mut self,
        encoder: &Encoder,
        vocab_size: usize,
        notify: &mut impl FnMut(String),
    ) -> Result<PerSplit<ReadRows>> {
        // As in LLaMA-Factory, a dropped row keeps its position until rows have been mixed, held out and packed. It is
        // stored as a row with no tokens until then.
        let stores_dropped_rows = self.rearranges_rows();
        let stores_json = self.settings.row_kind() == RowKind::Feedback;
        let mut writers = PerSplit::try_new(TokenWriter::new)?;
        let mut stores = PerSplit::try_new(RowStore::new)?;
        self.read(Reader::Run, encoder, notify, |row| {
            let writer = writers.get_mut(row.split);
            let json = row.content.is_some().then_some(row.json);
            let kept = match row.content {
                Some(content) => write_row(content, encoder, vocab_size, writer)?,
                None if stores_dropped_rows => writer.end_row().map(|()| Ok(RowStats::default()))?,
                None => Ok(RowStats::default()),
            };
            if stores_json && kept.is_ok() {
                stores.get_mut(row.split).push(json, row.dataset)?;
            }
            Ok(kept)
        })?;
        Ok(PerSplit {
            train: ReadRows { tokens: writers.train.finish()?, store: stores.train },
            eval: ReadRows { tokens: writers.eval.finish()?, store: stores.eval },
        })
    }

    fn rearrange(
        &self,
        read: &PerSplit<ReadRows>,
        encoder: &Encoder,
        vocab_size: usize,
        mut notify: impl FnMut(String),
    ) -> Result<Datasets> {
        let settings = self.settings;
        let train_order = self.row_order(Split::Train, &mut notify)?;
        let eval_order = self.row_order(Split::Eval, &mut notify)?;
        let mut copier = Copier { encoder, vocab_size, mappings: self.mappings(), notify };
        let mut train = TokenWriter::new()?;
        let mut eval = TokenWriter::new()?;
        let mut eval_sets = Vec::new();
        let mut train_positions = None;

        if let Some(holdout) = settings.holdout {
            let split = HoldoutSplit::new(train_order.len(), holdout, settings.seed)?;
            let shuffled_row = |position| train_order.row_at(split.row_at(position)?);
            if settings.packing.is_none() {
                train_positions = Some(positions_in_train(&read.train.tokens, &train_order, &split)?);
            }
            copier.copy(&read.train, split.train_positions(), shuffled_row, &mut train)?;
            copier.copy(&read.train, split.eval_positions(), shuffled_row, &mut eval)?;
        } else {
            copier.copy(&read.train, 0..train_order.len(), |position| train_order.row_at(position), &mut train)?;
            if settings.evaluates_each_dataset {
                for (name, rows) in settings.eval_datasets.iter().zip(&self.row_ranges.eval) {
                    let before = eval.totals;
                    copier.copy(&read.eval, rows.clone(), Ok, &mut eval)?;
                    let rows = before.rows..eval.totals.rows;
                    let trained = eval.totals.trained - before.trained;
                    let added = Totals { rows: rows.end - rows.start, trained, ..Totals::default() };
                    check_has_labels(added, "evaluate", settings.row_kind()).map_err(|error| error.at(name))?;
                    eval_sets.push(EvalSet { name: name.clone(), rows });
                }
            } else {
                copier.copy(&read.eval, 0..eval_order.len(), |position| eval_order.row_at(position), &mut eval)?;
            }
        }
        Ok(Datasets { train: train.finish()?, eval: eval.finish()?, eval_sets, train_positions })
    }
}

/// Encodes one row into `writer`, unless encoding finds a reason to drop it. A document is written a piece at a time,
/// so its tokens are never all in memory.
fn write_row(
    content: RowContent,
    encoder: &Encoder,
    vocab_size: usize,
    writer: &mut TokenWriter,
) -> RowResult<RowStats> {
    let trained_before = writer.totals.trained;
    let mut is_desirable = None;
    let mut write = |example: &Example| {
        check_in_vocabulary(example, vocab_size)?;
        writer.extend(example)
    };
    let encoding = match content {
        RowContent::Chat(chat) => {
            let encode =
                if encoder.settings.last_reply_only { Encoder::encode_last_reply } else { Encoder::encode_dialogue };
            let (example, report) = encode(encoder, chat)?;
            write(&example)?;
            report
        }
        RowContent::Document(text) => {
            let truncation = encoder.encode_document(&text, &mut |ids| write(&encoder.label_document(ids)))?;
            EncodingReport::from(truncation)
        }
        RowContent::Tokens(example, report) => {
            pretokenized::check_in_vocabulary(&example, vocab_size)?;
            write(&example)?;
            report
        }
        RowContent::DocumentIds(ids) => {
            for piece in ids.chunks(DOCUMENT_PIECE_LEN) {
                let example = encoder.label_document(piece);
                pretokenized::check_in_vocabulary(&example, vocab_size)?;
                write(&example)?;
            }
            EncodingReport::default()
        }
        RowContent::Feedback { completion, is_desirable: label } => {
            let (example, report) = match encoder.encode_feedback(completion)? {
                Ok(encoded) => encoded,
                Err(dropped) => return Ok(Err(dropped)),
            };
            is_desirable = Some(label);
            write(&example)?;
            report
        }
        RowContent::Pair(pair) => return write_pair(pair, encoder, vocab_size, writer),
    };
    writer.end_row()?;
    Ok(Ok(RowStats { encoding, has_no_trained_token: writer.totals.trained == trained_before, is_desirable }))
}

fn write_pair(pair: Pair, encoder: &Encoder, vocab_size: usize, writer: &mut TokenWriter) -> RowResult<RowStats> {
    let (pair, encoding) = match encoder.encode_pair(pair)? {
        Ok(encoded) => encoded,
        Err(dropped) => return Ok(Err(dropped)),
    };
    check_in_vocabulary(&pair.chosen, vocab_size)?;
    check_in_vocabulary(&pair.rejected, vocab_size)?;
    writer.push_group(GroupKind::Pair, &pair.chosen, &pair.rejected)?;
    Ok(Ok(RowStats { encoding, ..RowStats::default() }))
}

fn check_in_vocabulary(example: &Example, vocab_size: usize) -> Result<()> {
    if let Some(id) = example.first_id_from(vocab_size) {
        let cause =
            "its tokenizer does not match its weights; if the tokenizer has gained tokens, set `resize_vocab: true`";
        return Err(bad_dataset(format!("has the token {id}, past the model's {vocab_size}: {cause}")));
    }
    Ok(())
}

/// Refuses a split in which no token is trained. `purpose` completes "no row has a token to".
fn check_has_labels(split: Totals, purpose: &str, row_kind: RowKind) -> Result<()> {
    if split.trained > 0 {
        return Ok(());
    }
    let remedy = match row_kind {
        RowKind::Document if split.rows == 0 => {
            "the documents do not fill one block; lower cutoff_len, or set `packing: false`"
        }
        RowKind::Document => "check the documents",
        RowKind::Chat | RowKind::Pair | RowKind::Feedback => "check the replies, and raise cutoff_len",
    };
    Err(bad_dataset(format!("no row has a token to {purpose}; {remedy}")))
}

/// Builds [`Datasets::train_positions`] for `all` the rows, which `order` mixes and `split` then divides.
fn positions_in_train(all: &TokenFile, order: &RowOrder, split: &HoldoutSplit) -> Result<DiskVec<1>> {
    let positions = DiskVec::zeroed(order.len())?;
    let mut kept = 0;
    for position in split.train_positions() {
        let index = split.row_at(position)?;
        if all.row(order.row_at(index)?)?.tokens > 0 {
            kept += 1;
            positions.set(index, [kept])?;
        }
    }
    Ok(positions)
}

/// Writes rows into a split's final token file.
struct Copier<'a, N> {
    encoder: &'a Encoder,
    vocab_size: usize,
    mappings: Vec<ColumnMapping>,
    notify: N,
}

impl<N: FnMut(String)> Copier<'_, N> {
    /// Copies the rows that `row_at` gives for `positions`, and leaves out the dropped ones. It packs the rows if the
    /// config says so, and gives rows of feedback their mismatched sequences.
    fn copy(
        &mut self,
        ReadRows { tokens, store }: &ReadRows,
        positions: Range<u64>,
        row_at: impl Fn(u64) -> Result<u64>,
        writer: &mut TokenWriter,
    ) -> Result<()> {
        let settings = &self.encoder.settings;
        let row_len = settings.row_len();
        let feedback = FeedbackRows {
            tokens,
            store,
            mappings: &self.mappings,
            encoder: self.encoder,
            vocab_size: self.vocab_size,
        };
        let rows_before = writer.totals.rows;
        let mut left_over = 0;
        for batch in packing::batches(positions, settings.preprocessing) {
            let mut numbers = Vec::new();
            let mut rows = Vec::new();
            for position in batch {
                let number = row_at(position)?;
                let row = tokens.row(number)?;
                if row.tokens > 0 {
                    numbers.push(number);
                    rows.push(row);
                }
            }
            match (settings.row_kind(), settings.packing) {
                (RowKind::Feedback, _) => feedback.write_batch(&numbers, writer)?,
                (RowKind::Pair, _) | (_, None) => rows.into_iter().try_for_each(|row| writer.copy(tokens, row))?,
                (RowKind::Chat, Some(_)) => packing::pack_chats(tokens, &rows, row_len, writer)?,
                (RowKind::Document, Some(_)) => {
                    left_over += packing::pack_documents(tokens, &rows, self.encoder, writer)?
                }
            }
        }
        let blocks = writer.totals.rows - rows_before;
        if left_over > 0 && blocks > 0 {
            (self.notify)(format!(
                "packing made {blocks} blocks of {row_len} tokens, and left out {left_over} that filled none"
            ));
        }
        Ok(())
    }
}
