//! CSV and TSV, as spreadsheets and pandas save them.

use std::cmp::Reverse;
use std::io::{self, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};
use fthost_types::{Error, Result};

use super::json_buffer::JsonBuffer;
use super::{MAX_ESCAPED_ROW, RowSink, as_text, row_too_long, unreadable};
use crate::record::MAX_COLUMNS;
use crate::{MAX_ROW, bad_dataset};

/// The header is looked for in so many bytes and rows.
const HEADER_SEARCH_BYTES: u64 = 64 << 10;
const HEADER_SEARCH_ROWS: usize = 20;

fn reader<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

fn records(text: impl Read, delimiter: u8) -> impl Iterator<Item = csv::Result<ByteRecord>> {
    reader(text, delimiter).into_byte_records()
}

/// The delimiter and the row that give the most known names.
fn find_header(sample: &[u8], is_tsv: bool, is_known_column: &dyn Fn(&str) -> bool) -> (u8, usize) {
    let default_delimiter = if is_tsv { b'\t' } else { b',' };
    let candidates = [default_delimiter, b',', b';', b'\t', b'|'].into_iter().flat_map(|delimiter| {
        records(sample, delimiter).flatten().take(HEADER_SEARCH_ROWS).enumerate().map(move |(row, record)| {
            let known = record.iter().filter(|name| is_known_column(&String::from_utf8_lossy(name))).count();
            (Reverse(known), row, delimiter)
        })
    });
    candidates
        .min_by_key(|(known, row, _)| (*known, *row))
        .map_or((default_delimiter, 0), |(_, row, delimiter)| (delimiter, row))
}

pub fn read(
    mut text: impl Read,
    is_tsv: bool,
    is_known_column: &dyn Fn(&str) -> bool,
    rows: &mut RowSink,
) -> Result<()> {
    let mut sample = Vec::new();
    text.by_ref().take(HEADER_SEARCH_BYTES).read_to_end(&mut sample).map_err(unreadable)?;
    let (delimiter, header_row) = find_header(&sample, is_tsv, is_known_column);
    let names = records(&sample[..], delimiter).flatten().nth(header_row).unwrap_or_default();
    let skips_leading_spaces = names.iter().skip(1).all(|name| name.starts_with(b" "));
    let text = sample.chain(text);
    let state = FieldState::Start;
    let text = QuoteChecker { text, delimiter, skips_leading_spaces, state, len: 0, fields: 0, pending_error: None };
    let mut table = reader(text, delimiter);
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

fn read_error(cause: csv::Error) -> Error {
    match cause.into_kind() {
        csv::ErrorKind::Io(cause) => cause.downcast::<Error>().unwrap_or_else(unreadable),
        other => unreadable(format_args!("{other:?}")),
    }
}

fn is_filled(cell: &str) -> bool {
    !["", "NaN", "nan"].contains(&cell.trim())
}

/// The cells that have a name, as a JSON object. Lines end as on Unix, whatever saved them.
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

#[derive(Clone, Copy, PartialEq)]
enum FieldState {
    Start,
    Unquoted,
    Quoted,
    /// Just after a quote inside quotes.
    AfterQuote,
}

/// The csv crate takes any quotes without a word, and one that is never closed swallows the rows after it.
/// This passes the bytes on as far as the first fault.
struct QuoteChecker<R> {
    text: R,
    delimiter: u8,
    /// The header has spaces after its delimiters, so they are layout in the rows too, and are left out.
    skips_leading_spaces: bool,
    state: FieldState,
    /// Of the current row.
    len: u64,
    fields: usize,
    pending_error: Option<Error>,
}

impl<R> QuoteChecker<R> {
    /// Takes no byte at the end. Says whether the byte is passed on.
    fn step(&mut self, byte: Option<u8>) -> Result<bool> {
        let stray = || {
            let remedy = "put quotes around the whole field, and double those inside it";
            Err(bad_dataset(format!("has a field that begins with a quote, and does not end with one; {remedy}")))
        };
        self.len += 1;
        let is_padding =
            self.skips_leading_spaces && self.fields > 0 && (self.state, byte) == (FieldState::Start, Some(b' '));
        self.state = match (self.state, byte) {
            _ if is_padding => FieldState::Start,
            (FieldState::Quoted, None) => return stray(),
            (FieldState::Quoted, Some(b'"')) => FieldState::AfterQuote,
            (FieldState::Quoted, _) | (FieldState::Start | FieldState::AfterQuote, Some(b'"')) => FieldState::Quoted,
            (_, None | Some(b'\r' | b'\n')) => {
                self.len = 0;
                self.fields = 0;
                FieldState::Start
            }
            _ if byte == Some(self.delimiter) => {
                self.fields += 1;
                FieldState::Start
            }
            (FieldState::AfterQuote, _) => return stray(),
            _ => FieldState::Unquoted,
        };
        match self.fields {
            MAX_COLUMNS.. => Err(bad_dataset(format!("has more than the limit of {MAX_COLUMNS} columns"))),
            _ if self.len > MAX_ROW.0 => Err(row_too_long()),
            _ => Ok(!is_padding),
        }
    }
}

impl<R: Read> Read for QuoteChecker<R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut kept = 0;
        while kept == 0 {
            self.pending_error.take().map_or(Ok(()), |pending_error| Err(io::Error::other(pending_error)))?;
            let count = self.text.read(buf)?;
            if count == 0 {
                return self.step(None).map(|_| 0).map_err(io::Error::other);
            }
            for at in 0..count {
                match self.step(Some(buf[at])) {
                    Ok(true) => (buf[kept], kept) = (buf[at], kept + 1),
                    Ok(false) => {}
                    Err(pending_error) => {
                        self.pending_error = Some(pending_error);
                        break;
                    }
                }
            }
        }
        Ok(kept)
    }
}
