//! Reads the file formats of datasets. Each format streams its rows as JSON objects, with one in memory at a time.

mod delimited;
mod ipc;
mod json;
mod json_buffer;
mod lines;
mod parquet;
mod record_batch;

use std::io::{BufReader, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use flate2::read::MultiGzDecoder;
use fthost_config::DataSettings;
use fthost_files::{InputFile, decoded};
use fthost_types::{Bytes, Error, Reason, Result};

use crate::{MAX_ROW, bad_dataset};

/// The end of a message that tells the user which files are read.
pub const SUPPORTED_EXTENSIONS: &str = ".json, .jsonl, .csv, .tsv, .txt (each may be .gz), .parquet or .arrow";

/// Pages or a record batch of up to this size fit in [`ROW_ALLOWANCE`](crate::ROW_ALLOWANCE), and add nothing to a
/// plan.
const BLOCK_ALLOWANCE: Bytes = Bytes::mib(8);
/// The longest schema, header of a record batch, or footer of an Arrow file. These are read while a run is planned.
const MAX_METADATA: Bytes = Bytes::mib(8);
/// The longest JSON that a line of text or a row of a table may become. Escaping a quote or a newline doubles it.
const MAX_ESCAPED_ROW: Bytes = Bytes(2 * MAX_ROW.0);

/// The memory that reading a file takes besides [`ROW_ALLOWANCE`](crate::ROW_ALLOWANCE).
/// Of several costs, the greatest has the most bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReadingCost {
    pub bytes: Bytes,
    /// A sentence for a refusal, which names the file and says how to avoid the cost. It is absent if there is no cost.
    pub note: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Parquet,
    Arrow,
    Json,
    /// CSV or TSV.
    Delimited,
    Text,
}

/// Takes a row's number and its JSON, and says whether to go on.
pub type RowVisitor<'a> = &'a mut dyn FnMut(u64, &str) -> Result<ControlFlow<()>>;

/// Hands the rows of one file to a visitor, and numbers them.
pub struct RowSink<'a> {
    visit: RowVisitor<'a>,
    /// The number of the row that is being read, from one. In a CSV file the header counts too, as in a spreadsheet.
    number: u64,
    /// Whether the visitor has asked for no more rows.
    is_stopped: bool,
}

impl RowSink<'_> {
    /// Hands over the next row, and returns whether more are wanted.
    fn push(&mut self, json: &str) -> Result<bool> {
        self.is_stopped = (self.visit)(self.number, json)?.is_break();
        self.number += 1;
        Ok(!self.is_stopped)
    }
}

impl Format {
    /// Returns the format that a file's extension stands for.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        match (name.trim_end_matches(".gz").rsplit_once('.')?.1, name.ends_with(".gz")) {
            ("json" | "jsonl" | "ndjson", _) => Some(Self::Json),
            ("csv" | "tsv", _) => Some(Self::Delimited),
            ("txt", _) => Some(Self::Text),
            ("parquet", false) => Some(Self::Parquet),
            ("arrow" | "feather", false) => Some(Self::Arrow),
            _ => None,
        }
    }

    /// Finds what reading the file takes from its own structure, without decoding any row.
    pub fn reading_cost(self, input: &InputFile) -> ReadingCost {
        let mut peak = Bytes::ZERO;
        // An error is ignored here. A damaged file is reported when its rows are read, with the row at which the damage
        // begins.
        let blocks = match self {
            Self::Parquet => {
                _ = parquet::peak_bytes(input, &mut peak);
                "pages"
            }
            Self::Arrow => {
                _ = ipc::peak_bytes(input, &mut peak);
                "record batches"
            }
            Self::Json | Self::Delimited | Self::Text => return ReadingCost::default(),
        };
        if peak <= BLOCK_ALLOWANCE {
            return ReadingCost::default();
        }
        // Large blocks are where the longest rows are found, so those keep the whole row allowance.
        let bytes = Bytes::mib(peak.ceil_mib());
        let note = format!(
            "Reading {} takes {bytes} of the plan, because its {blocks} and dictionaries are each decoded whole. \
             The same rows in a .jsonl file take none.",
            input.name
        );
        ReadingCost { bytes, note: Some(note) }
    }

    /// Calls `visit` with each row's number and JSON. Any error is prefixed with the file and the row.
    ///
    /// `is_known_column` says whether a column of that name may be trained on. That finds the header of a CSV file, and
    /// the binary columns that hold text.
    pub fn for_each(
        self,
        input: InputFile,
        settings: &DataSettings,
        is_known_column: &dyn Fn(&str) -> bool,
        visit: RowVisitor,
    ) -> Result<ControlFlow<()>> {
        let InputFile { file, name, .. } = &input;
        let text = || {
            let is_gzipped = name.to_lowercase().ends_with(".gz");
            let bytes: Box<dyn Read> = if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
            BufReader::new(decoded(bytes, settings.encoding))
        };
        let rows = &mut RowSink { visit, number: 1, is_stopped: false };
        let read = match self {
            Self::Parquet => parquet::read(&input, is_known_column, rows),
            Self::Arrow => ipc::read(&input, is_known_column, rows),
            Self::Json => json::read(text(), rows),
            Self::Delimited => delimited::read(text(), name.to_lowercase().contains(".tsv"), is_known_column, rows),
            Self::Text => lines::read(text(), rows),
        };
        read.map_err(|error| error.at(format_args!("{name}, row {}", rows.number)))?;
        Ok(if rows.is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}

fn row_too_long() -> Error {
    Error::invalid(Reason::TooLarge, format!("is longer than the limit of {MAX_ROW} for one row"))
}

fn not_utf8() -> Error {
    bad_dataset(
        "is not UTF-8; save the file as UTF-8, or name its encoding, as in `dataset_encoding: windows-1252`".into(),
    )
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    bad_dataset(format!("cannot be read: {cause}"))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    bad_dataset(format!("is damaged, cut short or in another format: {cause}"))
}

/// Checks that the bytes of a text file are UTF-8. A NUL is the sign of UTF-16 without its byte-order mark.
fn as_text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(not_utf8)
}

/// Reads a schema, a header or a footer, whose length the file itself gave.
fn read_metadata(input: &InputFile, start: u64, len: u64) -> Result<Vec<u8>> {
    if start.saturating_add(len) > input.len {
        return Err(damaged("its metadata ends past the end of the file"));
    }
    if Bytes(len) > MAX_METADATA {
        let found = format!("has {} of metadata in one piece, past the limit of {MAX_METADATA}", Bytes(len));
        return Err(Error::invalid(Reason::TooLarge, format!("{found}; save its rows as a .jsonl file")));
    }
    let mut metadata = vec![0; len as usize];
    input.file.read_exact_at(&mut metadata, start).map_err(unreadable)?;
    Ok(metadata)
}
