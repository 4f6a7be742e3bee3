//! A JSON array or JSON Lines, whatever the file is called.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::io::{self, BufRead, Read};

use fthost_types::Result;
use serde::Deserializer as _;
use serde::de::{self, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Rows, not_utf8, too_long, unreadable};
use crate::{MAX_ROW, bad_dataset};

pub fn read(mut text: impl BufRead, rows: &mut Rows) -> Result<()> {
    let mut blank = Vec::new();
    let is_array = first_mark(&mut text, &mut blank).map_err(unreadable)? == Some(b'[');
    if text.fill_buf().map_err(unreadable)?.iter().take(2).any(|byte| *byte == 0) {
        return Err(not_utf8());
    }
    // The blanks go back in, so that the parser counts lines from the start.
    let bytes = blank.chain(text).bytes();
    let room = Cell::new(MAX_ROW.0);
    let source = Source { bytes, room: &room, ahead: VecDeque::new(), in_text: false, is_escaped: false };
    let mut json = serde_json::Deserializer::from_reader(source);
    let mut ended = None;
    let mut on_row = |row: Box<RawValue>| {
        room.set(MAX_ROW.0);
        ended = Some(rows.push(row.get())).filter(|pushed| *pushed != Ok(true));
        if ended.is_some() { Err(de::Error::custom("ended early")) } else { Ok(()) }
    };
    let parsed = if is_array {
        json.deserialize_seq(EachRow(&mut on_row)).and_then(|()| json.end())
    } else {
        json.into_iter().try_for_each(|row| on_row(row?))
    };
    ended.map(|pushed| pushed.map(drop)).unwrap_or_else(|| {
        parsed.map_err(|cause| match room.get() {
            0 => too_long(),
            _ if cause.to_string().starts_with("invalid unicode") => not_utf8(),
            _ => bad_dataset(format!("is not valid JSON: {cause}")),
        })
    })
}

/// Moves white space into `blank`, and returns the byte that follows it.
fn first_mark(text: &mut impl BufRead, blank: &mut Vec<u8>) -> io::Result<Option<u8>> {
    loop {
        match text.fill_buf()?.first().copied() {
            Some(byte) if byte.is_ascii_whitespace() && (blank.len() as u64) < MAX_ROW.0 => blank.push(byte),
            other => return Ok(other),
        }
        text.consume(1);
    }
}

/// Gives a byte at a time, with Python's bare `NaN` as `null`. It fails once it has given `room` of them.
struct Source<'a, R> {
    bytes: io::Bytes<R>,
    room: &'a Cell<u64>,
    ahead: VecDeque<u8>,
    in_text: bool,
    is_escaped: bool,
}

impl<R: BufRead> Read for Source<'_, R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.room.set(self.room.get().checked_sub(1).ok_or(io::ErrorKind::FileTooLarge)?);
        if !self.ahead.is_empty() {
            return self.ahead.read(buf);
        }
        let Some(byte) = self.bytes.next().transpose()? else { return Ok(0) };
        if byte == b'N' && !self.in_text {
            let rest = self.bytes.by_ref().take(2).collect::<io::Result<Vec<_>>>()?;
            self.ahead.extend(if rest == b"aN" { &b"null"[..] } else { b"N" });
            return self.ahead.read(buf);
        }
        self.in_text ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        (&[byte][..]).read(buf)
    }
}

struct EachRow<F>(F);

impl<'de, F: FnMut(Box<RawValue>) -> serde_json::Result<()>> Visitor<'de> for EachRow<F> {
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
