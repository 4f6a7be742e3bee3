//! Tokenized rows in two unlinked files, which cost no memory and vanish with the process.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fthost_types::Result;
use twox_hash::XxHash3_64;

use crate::disk_vec::DiskVec;
use crate::{Example, scratch_error};

const IGNORE_LABEL: u32 = u32::MAX;
/// Marks the id that begins each example of a pack.
const STARTS_EXAMPLE: u32 = 1 << 31;

/// An id and its label.
type Token = [u32; 2];
/// For each row: its first token, its length and its count of labels.
type Index = DiskVec<3>;

/// Where an example is, and its size.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    start: u64,
    pub tokens: usize,
    /// Its labels, counting one in the first position, which nothing predicts.
    pub labels: usize,
}

impl Row {
    /// Some of its tokens, to read.
    pub(crate) fn part(self, tokens: Range<usize>) -> Self {
        Self { start: self.start + tokens.start as u64, tokens: tokens.len(), ..self }
    }
}

/// What a token file holds in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub rows: u64,
    pub tokens: u64,
    /// The labels that something predicts.
    pub trained: u64,
    /// Of every id, label and length. Checkpoints hold it, so what goes into it must stay.
    pub hash: u64,
}

pub(crate) struct TokenWriter {
    tokens: BufWriter<File>,
    index: Index,
    /// The row that is being written.
    pub row: Row,
    pub totals: Totals,
    hash: XxHash3_64,
}

impl TokenWriter {
    pub fn new() -> Result<Self> {
        let tokens = tempfile::tempfile().map(BufWriter::new).map_err(scratch_error)?;
        let row = Row { start: 0, tokens: 0, labels: 0 };
        Ok(Self { tokens, index: Index::new()?, row, totals: Totals::default(), hash: XxHash3_64::new() })
    }

    /// Adds to the current row. If `is_part`, it is one example of a pack.
    pub fn extend(&mut self, example: &Example, is_part: bool) -> Result<()> {
        let pair = |(id, label): (&u32, &Option<u32>)| [*id, label.unwrap_or(IGNORE_LABEL)];
        let mut tokens: Vec<Token> = example.ids.iter().zip(&example.labels).map(pair).collect();
        if let Some([id, _]) = tokens.first_mut().filter(|_| is_part) {
            *id |= STARTS_EXAMPLE;
        }
        self.hash.write(bytemuck::cast_slice(&tokens));
        self.totals.trained += example.labels.iter().skip(usize::from(self.row.tokens == 0)).flatten().count() as u64;
        self.row.tokens += tokens.len();
        self.row.labels += example.labels.iter().flatten().count();
        self.tokens.write_all(bytemuck::cast_slice(&tokens)).map_err(scratch_error)
    }

    pub fn end_row(&mut self) -> Result<()> {
        let entry = [self.row.start, self.row.tokens as u64, self.row.labels as u64];
        self.hash.write(&entry[1].to_le_bytes());
        self.totals.tokens += entry[1];
        self.totals.rows += 1;
        self.row = Row { start: self.totals.tokens, tokens: 0, labels: 0 };
        self.index.push(entry)
    }

    pub fn push(&mut self, example: &Example) -> Result<()> {
        self.extend(example, false).and_then(|()| self.end_row())
    }

    pub fn finish(self) -> Result<TokenFile> {
        let tokens = self.tokens.into_inner().map_err(io::Error::from).map_err(scratch_error)?;
        let totals = Totals { hash: self.hash.finish(), ..self.totals };
        Ok(TokenFile { tokens, index: self.index, totals })
    }
}

pub struct TokenFile {
    tokens: File,
    pub(crate) index: Index,
    pub totals: Totals,
}

impl TokenFile {
    pub fn rows(&self) -> u64 {
        self.totals.rows
    }

    pub fn row(&self, index: u64) -> Result<Row> {
        let [start, tokens, labels] = self.index.get(index)?;
        Ok(Row { start, tokens: tokens as usize, labels: labels as usize })
    }

    pub fn read(&self, row: Row) -> Result<Example> {
        let mut tokens = vec![Token::default(); row.tokens];
        let offset = row.start * size_of::<Token>() as u64;
        self.tokens.read_exact_at(bytemuck::cast_slice_mut(&mut tokens), offset).map_err(scratch_error)?;
        let parts = tokens.chunk_by(|_, [id, _]| id & STARTS_EXAMPLE == 0).map(<[Token]>::len).collect();
        let unpair = |[id, label]: Token| (id & !STARTS_EXAMPLE, (label != IGNORE_LABEL).then_some(label));
        let (ids, labels) = tokens.into_iter().map(unpair).unzip();
        Ok(Example { ids, labels, parts })
    }
}
