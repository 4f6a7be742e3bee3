//! The rows of a batch, as a client gives them to the engine.

use fthost_types::Result;

/// One sequence of a batch.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub ids: Vec<u32>,
    /// `labels[i]` is what position `i - 1` should predict, if anything. Nothing predicts `labels[0]`.
    pub labels: Vec<Option<u32>>,
    /// The lengths of the examples that are packed into the row. Each one's positions start from zero.
    /// This is empty if the row is not packed.
    pub packed_lens: Vec<usize>,
    /// Whether attention stops at the boundaries of the packed examples, as with `neat_packing`.
    pub isolate_packed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct RowSize {
    pub tokens: usize,
    pub labels: usize,
}

/// The rows of one batch. Every rank is given the whole batch, and reads only its own share, a micro-batch at a time.
pub trait Rows {
    fn count(&self) -> usize;

    /// Returns the size of a row without reading it. No row may be longer than the plan's `cutoff_len`.
    fn size(&self, index: usize) -> RowSize;

    fn read(&self, index: usize) -> Result<Row>;
}

/// The log-probability of each predicted label of one row, or `None` if another rank has the row.
pub type RowLogProbs = Option<Vec<f32>>;
