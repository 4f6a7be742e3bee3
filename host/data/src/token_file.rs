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
/// The index has an entry `[start, tokens, labels, kind, first_tokens, first_labels]` for each [`RowEntry`]. The last
/// three are its [`Group`], and are zero in a row of one sequence.
type Index = DiskVec<6>;

/// Says what the two sequences of a row are. The numbers go into the hash of the rows, so they must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKind {
    /// The prompt with its chosen reply, and then with its rejected reply.
    Pair = 1,
    /// The prompt with a desirable reply, and then with another row's reply, for KTO's estimate of the KL divergence.
    Desirable = 2,
    /// The same as `Desirable`, but the row's own reply is undesirable.
    Undesirable = 3,
}

impl GroupKind {
    const ALL: [Self; 3] = [Self::Pair, Self::Desirable, Self::Undesirable];
}

/// Says how a row divides into two sequences, which are stored one after the other.
#[derive(Clone, Copy, Debug)]
struct Group {
    kind: GroupKind,
    first_tokens: u32,
    first_labels: u32,
}

/// The place and the size of one row of a [`TokenFile`], or of one sequence of a row.
///
/// A row of a preference stage is a group of two [`sequences`](Self::sequences). Its counts are the sums over both.
#[derive(Clone, Copy, Debug)]
pub struct RowEntry {
    /// The number of tokens in the file before this row.
    start: u64,
    pub tokens: usize,
    /// The number of tokens with a label. That includes a label in the first position, which nothing predicts.
    pub labels: usize,
    group: Option<Group>,
}

impl RowEntry {
    fn empty_at(start: u64) -> Self {
        Self { start, tokens: 0, labels: 0, group: None }
    }

    /// Returns what the row's sequences are, unless it has only one.
    pub fn group_kind(self) -> Option<GroupKind> {
        self.group.map(|group| group.kind)
    }

    /// Yields the sequences of the row, to pass to [`TokenFile::read`]: two for a group, and otherwise the row itself.
    pub fn sequences(self) -> impl Iterator<Item = Self> {
        let Some(group) = self.group else { return std::iter::once(self).chain(None) };
        let first = Self {
            start: self.start,
            tokens: group.first_tokens as usize,
            labels: group.first_labels as usize,
            group: None,
        };
        let second = Self {
            start: self.start + first.tokens as u64,
            tokens: self.tokens - first.tokens,
            labels: self.labels - first.labels,
            group: None,
        };
        std::iter::once(first).chain(Some(second))
    }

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
    /// The number of labels that are trained, which is all but those in the first position of a sequence. KTO's
    /// mismatched sequences are not trained.
    pub trained: u64,
    /// A hash of every id, label and row length, and of each group's kind and division. Checkpoints store it, so what
    /// goes into it must never change.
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
        let row = RowEntry::empty_at(0);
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
        let mut entry = [self.row.start, len, self.row.labels as u64, 0, 0, 0];
        if let Some(Group { kind, first_tokens, first_labels }) = self.row.group {
            entry[3..].copy_from_slice(&[kind as u64, first_tokens.into(), first_labels.into()]);
            self.hash.write(&[kind as u8]);
            self.hash.write(&first_tokens.to_le_bytes());
        }
        self.hash.write(&len.to_le_bytes());
        self.totals.tokens += len;
        self.totals.rows += 1;
        self.row = RowEntry::empty_at(self.totals.tokens);
        self.index.push(entry)
    }

    /// Writes `example` as a whole row.
    pub fn push(&mut self, example: &Example) -> Result<()> {
        self.extend(example)?;
        self.end_row()
    }

    /// Writes two sequences as one row.
    pub fn push_group(&mut self, kind: GroupKind, first: &Example, second: &Example) -> Result<()> {
        self.extend(first)?;
        self.row.group =
            Some(Group { kind, first_tokens: self.row.tokens as u32, first_labels: self.row.labels as u32 });
        let trained_in_first = self.totals.trained;
        self.extend(second)?;
        let trained_in_second = match kind {
            GroupKind::Pair => second.labels.iter().skip(1).flatten().count() as u64,
            GroupKind::Desirable | GroupKind::Undesirable => 0,
        };
        self.totals.trained = trained_in_first + trained_in_second;
        self.end_row()
    }

    /// Writes a row of another file as it is.
    pub fn copy(&mut self, file: &TokenFile, row: RowEntry) -> Result<()> {
        let sequences = row.sequences().map(|sequence| file.read(sequence)).collect::<Result<Vec<_>>>()?;
        match row.group_kind() {
            Some(kind) => self.push_group(kind, &sequences[0], &sequences[1]),
            None => self.push(&sequences[0]),
        }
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
        let [start, tokens, labels, kind, first_tokens, first_labels] = self.index.get(index)?;
        let kind = GroupKind::ALL.into_iter().find(|known| *known as u64 == kind);
        let group =
            kind.map(|kind| Group { kind, first_tokens: first_tokens as u32, first_labels: first_labels as u32 });
        Ok(RowEntry { start, tokens: tokens as usize, labels: labels as usize, group })
    }

    /// Reads a row of one sequence, or one of the [`sequences`](RowEntry::sequences) of a group.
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
