//! Reads a JSON array or JSON Lines. The file's first byte says which it is, whatever its extension.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::io::{self, BufRead, Read};

use fthost_types::Result;
use serde::Deserializer as _;
use serde::de::{self, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{RowSink, not_utf8, row_too_long, unreadable};
use crate::{MAX_ROW, bad_dataset};

pub fn read(mut text: impl BufRead, rows: &mut RowSink) -> Result<()> {
    let mut whitespace = Vec::new();
    let is_array = skip_whitespace(&mut text, &mut whitespace).map_err(unreadable)? == Some(b'[');
    // A NUL is the sign of UTF-16 without its byte-order mark.
    if text.fill_buf().map_err(unreadable)?.iter().take(2).any(|byte| *byte == 0) {
        return Err(not_utf8());
    }
    // The white space goes back in, so that the parser counts lines from the start of the file.
    let bytes = whitespace.chain(text).bytes();
    let bytes_left = Cell::new(MAX_ROW.0);
    let source =
        RowBytes { bytes, bytes_left: &bytes_left, pending: VecDeque::new(), in_string: false, is_escaped: false };
    let mut json = serde_json::Deserializer::from_reader(source);
    // The parser can only be stopped with an error of its own, so the real outcome waits here.
    let mut stopped: Option<Result<()>> = None;
    let mut on_row = |row: Box<RawValue>| {
        bytes_left.set(MAX_ROW.0);
        stopped = match rows.push(row.get()) {
            Ok(true) => return Ok(()),
            Ok(false) => Some(Ok(())),
            Err(error) => Some(Err(error)),
        };
        Err(de::Error::custom("ended early"))
    };
    let parsed = if is_array {
        json.deserialize_seq(ArrayVisitor(&mut on_row)).and_then(|()| json.end())
    } else {
        json.into_iter().try_for_each(|row| on_row(row?))
    };
    if let Some(outcome) = stopped {
        return outcome;
    }
    parsed.map_err(|cause| {
        if bytes_left.get() == 0 {
            row_too_long()
        } else if cause.to_string().starts_with("invalid unicode") {
            not_utf8()
        } else {
            bad_dataset(format!("is not valid JSON: {cause}"))
        }
    })
}

/// Moves white space into `whitespace`, and returns the byte that follows it.
fn skip_whitespace(text: &mut impl BufRead, whitespace: &mut Vec<u8>) -> io::Result<Option<u8>> {
    loop {
        match text.fill_buf()?.first().copied() {
            Some(byte) if byte.is_ascii_whitespace() && (whitespace.len() as u64) < MAX_ROW.0 => whitespace.push(byte),
            other => return Ok(other),
        }
        text.consume(1);
    }
}

/// A reader that gives the parser one byte at a time, and turns Python's bare `NaN` into `null`.
struct RowBytes<'a, R> {
    bytes: io::Bytes<R>,
    /// The reader fails when this reaches zero. It is reset after each row, and so limits a row's length.
    bytes_left: &'a Cell<u64>,
    /// The rest of a `null` that stands for `NaN`.
    pending: VecDeque<u8>,
    in_string: bool,
    is_escaped: bool,
}

impl<R: BufRead> Read for RowBytes<'_, R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.bytes_left.set(self.bytes_left.get().checked_sub(1).ok_or(io::ErrorKind::FileTooLarge)?);
        if !self.pending.is_empty() {
            return self.pending.read(buf);
        }
        let Some(byte) = self.bytes.next().transpose()? else { return Ok(0) };
        if byte == b'N' && !self.in_string {
            let rest = self.bytes.by_ref().take(2).collect::<io::Result<Vec<_>>>()?;
            self.pending.extend(if rest == b"aN" { &b"null"[..] } else { b"N" });
            return self.pending.read(buf);
        }
        self.in_string ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        (&[byte][..]).read(buf)
    }
}

struct ArrayVisitor<F>(F);

impl<'de, F: FnMut(Box<RawValue>) -> serde_json::Result<()>> Visitor<'de> for ArrayVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut rows: A) -> Result<(), A::Error> {
        while let Some(row) = rows.next_element()? {
            self.0(row).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}
