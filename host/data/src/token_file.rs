//! Stores tokenized rows and their index in two unlinked files, which cost no memory and vanish with the process.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fthost_types::Result;
use twox_hash::XxHash3_64;

use crate::disk_vec::DiskVec;
use crate::example::Example;
use crate::scratch_error;

/// The label of a token that is not trained, like PyTorch's `ignore_index`.
const IGNORE_LABEL: u32 = u32::MAX;
/// This bit is set in the first id of each example in a packed row.
const STARTS_EXAMPLE: u32 = 1 << 31;

/// A token as it is stored and hashed: `[id, label]`.
type Token = [u32; 2];
/// The index has an entry `[start, tokens, labels]` for each [`RowEntry`].
type Index = DiskVec<3>;

/// The place and the size of one row of a [`TokenFile`].
#[derive(Clone, Copy, Debug)]
pub struct RowEntry {
    /// The number of tokens in the file before this row.
    start: u64,
    pub tokens: usize,
    /// The number of tokens with a label. That includes a label in the first position, which nothing predicts.
    pub labels: usize,
}

impl RowEntry {
    /// Returns a range of this row's tokens, to pass to [`TokenFile::read`]. `labels` still counts the whole row.
    pub(crate) fn slice(self, tokens: Range<usize>) -> Self {
        Self { start: self.start + tokens.start as u64, tokens: tokens.len(), ..self }
    }
}

/// The sums over all the rows of a token file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub rows: u64,
    pub tokens: u64,
    /// The number of labels that are trained, which is all but those in the first position of a row.
    pub trained: u64,
    /// A hash of every id, label and row length. Checkpoints store it, so what goes into it must never change.
    pub hash: u64,
}

/// Writes a [`TokenFile`], one row after another.
pub(crate) struct TokenWriter {
    tokens: BufWriter<File>,
    index: Index,
    /// The row that is being written.
    row: RowEntry,
    pub totals: Totals,
    hash: XxHash3_64,
}

impl TokenWriter {
    pub fn new() -> Result<Self> {
        let tokens = tempfile::tempfile().map(BufWriter::new).map_err(scratch_error)?;
        let row = RowEntry { start: 0, tokens: 0, labels: 0 };
        Ok(Self { tokens, index: Index::new()?, row, totals: Totals::default(), hash: XxHash3_64::new() })
    }

    /// Appends tokens to the current row.
    pub fn extend(&mut self, example: &Example) -> Result<()> {
        self.write_tokens(example, false)
    }

    /// Appends one example of a packed row, and marks where it starts.
    pub fn extend_packed(&mut self, example: &Example) -> Result<()> {
        self.write_tokens(example, true)
    }

    fn write_tokens(&mut self, example: &Example, marks_start: bool) -> Result<()> {
        let stored = |(id, label): (&u32, &Option<u32>)| [*id, label.unwrap_or(IGNORE_LABEL)];
        let mut tokens: Vec<Token> = example.ids.iter().zip(&example.labels).map(stored).collect();
        if marks_start && let Some([id, _]) = tokens.first_mut() {
            *id |= STARTS_EXAMPLE;
        }
        self.hash.write(bytemuck::cast_slice(&tokens));
        // Nothing predicts the first token of a row.
        let unpredicted = usize::from(self.row.tokens == 0);
        self.totals.trained += example.labels.iter().skip(unpredicted).flatten().count() as u64;
        self.row.tokens += tokens.len();
        self.row.labels += example.labels.iter().flatten().count();
        self.tokens.write_all(bytemuck::cast_slice(&tokens)).map_err(scratch_error)
    }

    pub fn end_row(&mut self) -> Result<()> {
        let len = self.row.tokens as u64;
        let entry = [self.row.start, len, self.row.labels as u64];
        self.hash.write(&len.to_le_bytes());
        self.totals.tokens += len;
        self.totals.rows += 1;
        self.row = RowEntry { start: self.totals.tokens, tokens: 0, labels: 0 };
        self.index.push(entry)
    }

    /// Writes `example` as a whole row.
    pub fn push(&mut self, example: &Example) -> Result<()> {
        self.extend(example)?;
        self.end_row()
    }

    pub fn finish(self) -> Result<TokenFile> {
        let tokens = self.tokens.into_inner().map_err(io::Error::from).map_err(scratch_error)?;
        let totals = Totals { hash: self.hash.finish(), ..self.totals };
        Ok(TokenFile { tokens, index: self.index, totals })
    }
}

/// The tokenized rows of one split, which can be read in any order.
pub struct TokenFile {
    tokens: File,
    index: Index,
    pub totals: Totals,
}

impl TokenFile {
    pub fn rows(&self) -> u64 {
        self.totals.rows
    }

    pub fn row(&self, index: u64) -> Result<RowEntry> {
        let [start, tokens, labels] = self.index.get(index)?;
        Ok(RowEntry { start, tokens: tokens as usize, labels: labels as usize })
    }

    pub fn read(&self, row: RowEntry) -> Result<Example> {
        let mut tokens = vec![Token::default(); row.tokens];
        let offset = row.start * size_of::<Token>() as u64;
        self.tokens.read_exact_at(bytemuck::cast_slice_mut(&mut tokens), offset).map_err(scratch_error)?;
        let parts = tokens.chunk_by(|_, [id, _]| id & STARTS_EXAMPLE == 0).map(<[Token]>::len).collect();
        let unpack = |[id, label]: Token| (id & !STARTS_EXAMPLE, (label != IGNORE_LABEL).then_some(label));
        let (ids, labels) = tokens.into_iter().map(unpack).unzip();
        Ok(Example { ids, labels, parts })
    }
}
