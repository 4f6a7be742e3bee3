//! Reads CSV and TSV files, as spreadsheets and pandas save them.

use std::cmp::Reverse;
use std::io::{self, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};
use fthost_types::{Error, Result};

use super::json_buffer::JsonBuffer;
use super::{MAX_ESCAPED_ROW, RowSink, as_text, row_too_long, unreadable};
use crate::record::MAX_COLUMNS;
use crate::{MAX_ROW, bad_dataset};

/// The header is looked for in this many bytes at the start of the file.
const HEADER_SEARCH_BYTES: u64 = 64 << 10;
/// The header is looked for in this many rows, because a spreadsheet may have a title above it.
const HEADER_SEARCH_ROWS: usize = 20;

fn reader<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

fn records(text: impl Read, delimiter: u8) -> impl Iterator<Item = csv::Result<ByteRecord>> {
    reader(text, delimiter).into_byte_records()
}

/// How a file is laid out.
struct Dialect {
    delimiter: u8,
    /// The index of the row that names the columns.
    header_row: usize,
}

/// Finds the delimiter and the row that together give the most known column names. Of equals, the earliest row wins,
/// and then the delimiter that the file's extension suggests.
fn sniff_dialect(sample: &[u8], is_tsv: bool, is_known_column: &dyn Fn(&str) -> bool) -> Dialect {
    let default_delimiter = if is_tsv { b'\t' } else { b',' };
    let mut candidates = Vec::new();
    for delimiter in [default_delimiter, b',', b';', b'\t', b'|'] {
        for (header_row, record) in records(sample, delimiter).flatten().take(HEADER_SEARCH_ROWS).enumerate() {
            let known = record.iter().filter(|name| is_known_column(&String::from_utf8_lossy(name))).count();
            candidates.push((known, Dialect { delimiter, header_row }));
        }
    }
    match candidates.into_iter().min_by_key(|(known, dialect)| (Reverse(*known), dialect.header_row)) {
        Some((_, dialect)) => dialect,
        None => Dialect { delimiter: default_delimiter, header_row: 0 },
    }
}

pub fn read(
    mut text: impl Read,
    is_tsv: bool,
    is_known_column: &dyn Fn(&str) -> bool,
    rows: &mut RowSink,
) -> Result<()> {
    let mut sample = Vec::new();
    text.by_ref().take(HEADER_SEARCH_BYTES).read_to_end(&mut sample).map_err(unreadable)?;
    let Dialect { delimiter, header_row } = sniff_dialect(&sample, is_tsv, is_known_column);
    let names = records(&sample[..], delimiter).flatten().nth(header_row).unwrap_or_default();
    let skips_leading_spaces = names.iter().skip(1).all(|name| name.starts_with(b" "));
    let mut table = reader(QuoteChecker::new(sample.chain(text), delimiter, skips_leading_spaces), delimiter);
    let mut header = Vec::new();
    for index in 0.. {
        // Each row has a record of its own, so that a long one is freed before it is tokenized.
        let mut record = ByteRecord::new();
        if !table.read_byte_record(&mut record).map_err(read_error)? {
            break;
        }
        let cells = record.iter().map(as_text).collect::<Result<Vec<_>>>()?;
        if index == header_row {
            let named = cells.iter().rposition(|name| is_filled(name)).map_or(0, |last| last + 1);
            header = cells[..named].iter().map(|name| name.to_string()).collect();
        }
        let repeats_header = header.iter().eq(cells.iter().take(header.len()));
        if index <= header_row || repeats_header || !cells.iter().any(|cell| is_filled(cell)) {
            rows.number += 1;
            continue;
        }
        if cells.iter().skip(header.len()).any(|cell| is_filled(cell)) {
            let found = cells.len();
            let expected = header.len();
            let delimiter = char::from(delimiter);
            return Err(bad_dataset(format!(
                "has {found} fields, and the header has {expected}; put quotes around a text that holds {delimiter:?}"
            )));
        }
        let json = row_json(&header, &cells)?;
        drop(record);
        if !rows.push(&json)? {
            break;
        }
    }
    Ok(())
}

/// Recovers the error that a [`QuoteChecker`] has passed through the csv crate, or describes the crate's own.
fn read_error(cause: csv::Error) -> Error {
    match cause.into_kind() {
        csv::ErrorKind::Io(cause) => cause.downcast::<Error>().unwrap_or_else(unreadable),
        other => unreadable(format_args!("{other:?}")),
    }
}

/// Whether a cell holds a value. pandas writes a missing one as `NaN`.
fn is_filled(cell: &str) -> bool {
    !["", "NaN", "nan"].contains(&cell.trim())
}

/// Returns the cells that have a name, as a JSON object. Lines inside a cell end as on Unix, whatever saved them.
fn row_json(header: &[String], cells: &[&str]) -> Result<String> {
    let mut json = JsonBuffer::new(MAX_ESCAPED_ROW);
    json.push_json(b"{")?;
    for (name, cell) in header.iter().zip(cells).filter(|(name, _)| is_filled(name)) {
        json.push_key(&name.replace("\r\n", "\n"))?;
        if is_filled(cell) {
            json.push_string(&cell.replace("\r\n", "\n"))?;
        } else {
            json.push_json(b"null")?;
        }
    }
    json.push_json(b"}")?;
    json.finish()
}

/// The position of a byte within a field.
#[derive(Clone, Copy, PartialEq)]
enum FieldState {
    Start,
    Unquoted,
    Quoted,
    /// The byte follows a quote inside quotes. That quote either closed the field, or is the first of a doubled pair.
    AfterQuote,
}

/// A reader that checks a file's quotes and the size of its rows, and passes its bytes on up to the first error.
///
/// The csv crate accepts any quotes silently, and one that is never closed swallows the rows after it.
struct QuoteChecker<R> {
    text: R,
    delimiter: u8,
    /// Whether the header has a space after each delimiter. Such spaces are then padding in the rows too, and are left
    /// out.
    skips_leading_spaces: bool,
    state: FieldState,
    /// The number of bytes in the current row so far.
    row_bytes: u64,
    /// The number of delimiters in the current row so far.
    row_delimiters: usize,
    /// An error waits here until the bytes before it have been read, so that it is reported for the right row.
    pending_error: Option<Error>,
}

impl<R> QuoteChecker<R> {
    fn new(text: R, delimiter: u8, skips_leading_spaces: bool) -> Self {
        let state = FieldState::Start;
        Self { text, delimiter, skips_leading_spaces, state, row_bytes: 0, row_delimiters: 0, pending_error: None }
    }

    /// Checks the next byte, which is `None` at the end of the file. Returns whether the byte is passed on.
    fn step(&mut self, byte: Option<u8>) -> Result<bool> {
        let stray_quote = || {
            let remedy = "put quotes around the whole field, and double those inside it";
            Err(bad_dataset(format!("has a field that begins with a quote, and does not end with one; {remedy}")))
        };
        self.row_bytes += 1;
        let is_padding = self.skips_leading_spaces
            && self.row_delimiters > 0
            && (self.state, byte) == (FieldState::Start, Some(b' '));
        self.state = match (self.state, byte) {
            _ if is_padding => FieldState::Start,
            (FieldState::Quoted, None) => return stray_quote(),
            (FieldState::Quoted, Some(b'"')) => FieldState::AfterQuote,
            (FieldState::Quoted, _) | (FieldState::Start | FieldState::AfterQuote, Some(b'"')) => FieldState::Quoted,
            (_, None | Some(b'\r' | b'\n')) => {
                self.row_bytes = 0;
                self.row_delimiters = 0;
                FieldState::Start
            }
            _ if byte == Some(self.delimiter) => {
                self.row_delimiters += 1;
                FieldState::Start
            }
            (FieldState::AfterQuote, _) => return stray_quote(),
            _ => FieldState::Unquoted,
        };
        if self.row_delimiters >= MAX_COLUMNS {
            return Err(bad_dataset(format!("has more than the limit of {MAX_COLUMNS} columns")));
        }
        if self.row_bytes > MAX_ROW.0 {
            return Err(row_too_long());
        }
        Ok(!is_padding)
    }
}

impl<R: Read> Read for QuoteChecker<R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut kept = 0;
        while kept == 0 {
            if let Some(error) = self.pending_error.take() {
                return Err(io::Error::other(error));
            }
            let count = self.text.read(buf)?;
            if count == 0 {
                return self.step(None).map(|_| 0).map_err(io::Error::other);
            }
            for at in 0..count {
                match self.step(Some(buf[at])) {
                    Ok(true) => {
                        buf[kept] = buf[at];
                        kept += 1;
                    }
                    Ok(false) => {}
                    Err(error) => {
                        self.pending_error = Some(error);
                        break;
                    }
                }
            }
        }
        Ok(kept)
    }
}
