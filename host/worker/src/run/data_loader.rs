//! Picks the rows of each training step and of an evaluation. Every rank picks the same rows.

use std::ops::Range;

use fthost_config::Settings;
use fthost_data::{EpochOrder, RowEntry, TokenFile};
use fthost_engine::{Row, RowSize, Rows};
use fthost_types::Result;

/// An evaluation takes this many rows at a time, and the engine packs those into micro-batches.
const EVAL_BATCH_ROWS: u64 = 1024;

/// Cuts a range of evaluation rows into batches, in file order.
pub fn eval_batches(rows: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = rows.end;
    rows.step_by(EVAL_BATCH_ROWS as usize).map(move |first| first..end.min(first + EVAL_BATCH_ROWS))
}

/// Some rows of a token file, for the engine to read.
pub struct TokenBatch<'a> {
    file: &'a TokenFile,
    pub rows: Vec<RowEntry>,
    neat_packing: bool,
}

impl<'a> TokenBatch<'a> {
    pub fn new(settings: &Settings, file: &'a TokenFile, indices: impl Iterator<Item = u64>) -> Result<Self> {
        let rows = indices.map(|index| file.row(index)).collect::<Result<_>>()?;
        Ok(Self { file, rows, neat_packing: settings.data.packing.is_some_and(|packing| packing.neat) })
    }

    /// Makes a batch of single sequences, which are never packed.
    pub fn of_sequences(file: &'a TokenFile, rows: Vec<RowEntry>) -> Self {
        Self { file, rows, neat_packing: false }
    }

    /// Returns a batch of other `rows` of the same file.
    pub fn with_rows(&self, rows: Vec<RowEntry>) -> Self {
        Self { rows, ..*self }
    }

    pub fn tokens(&self) -> u64 {
        self.rows.iter().map(|row| row.tokens as u64).sum()
    }
}

impl Rows for TokenBatch<'_> {
    fn count(&self) -> usize {
        self.rows.len()
    }

    fn size(&self, index: usize) -> RowSize {
        let RowEntry { tokens, labels, .. } = self.rows[index];
        RowSize { tokens, labels }
    }

    fn read(&self, index: usize) -> Result<Row> {
        let example = self.file.read(self.rows[index])?;
        Ok(Row {
            ids: example.ids,
            labels: example.labels,
            packed_lens: example.parts,
            isolate_packed: self.neat_packing,
        })
    }
}

pub struct DataLoader<'a> {
    settings: &'a Settings,
    train_rows: u64,
    /// The rows that are left of the current epoch.
    rest_of_epoch: Option<EpochOrder>,
}

impl<'a> DataLoader<'a> {
    pub fn new(settings: &'a Settings, train_rows: u64) -> Self {
        Self { settings, train_rows, rest_of_epoch: None }
    }

    /// Returns the indices of the batch that starts at `position`, which counts rows over all epochs. The last batch of
    /// an epoch may be short. After the first call, each must go on where the one before it ended.
    pub fn train_batch(&mut self, position: u64) -> Result<Vec<u64>> {
        let epoch = position / self.train_rows;
        let done_in_epoch = position % self.train_rows;
        let mut order = match self.rest_of_epoch.take() {
            Some(order) if done_in_epoch > 0 => order,
            _ => self.epoch_order(epoch, done_in_epoch)?,
        };
        let indices = order.by_ref().take(self.settings.train.global_batch_size() as usize).collect();
        self.rest_of_epoch = Some(order);
        indices
    }

    /// Shuffles the rows for `epoch`, and skips the first `done` of them.
    fn epoch_order(&self, epoch: u64, done: u64) -> Result<EpochOrder> {
        let seed = self.settings.train.shuffle_seed.map(|seed| seed + epoch);
        let mut order = EpochOrder::new(self.train_rows, seed)?;
        for skipped in order.by_ref().take(done as usize) {
            skipped?;
        }
        Ok(order)
    }
}
