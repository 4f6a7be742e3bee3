//! Reads plain text, in which each line that is not blank is the `text` of a row.

use std::io::BufRead;

use fthost_types::{Bytes, Result};

use super::json_buffer::JsonBuffer;
use super::{MAX_ESCAPED_ROW, RowSink, as_text, row_too_long, unreadable};
use crate::MAX_ROW;

pub fn read(mut text: impl BufRead, rows: &mut RowSink) -> Result<()> {
    while let Some(line) = next_line(&mut text)? {
        if as_text(&line)?.trim().is_empty() {
            rows.number += 1;
        } else if !rows.push(&into_json(line)?)? {
            break;
        }
    }
    Ok(())
}

/// Reads up to the next `\n`, `\r\n` or `\r`, and leaves that ending out.
fn next_line(text: &mut impl BufRead) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    loop {
        let buffered = text.fill_buf().map_err(unreadable)?;
        if buffered.is_empty() {
            return Ok(Some(line).filter(|line| !line.is_empty()));
        }
        let len = buffered.iter().position(|byte| matches!(byte, b'\n' | b'\r')).unwrap_or(buffered.len());
        let ending = buffered.get(len).copied();
        line.extend_from_slice(&buffered[..len]);
        text.consume(len);
        if Bytes::from(line.len()) > MAX_ROW {
            return Err(row_too_long());
        }
        if let Some(ending) = ending {
            text.consume(1);
            if ending == b'\r' && text.fill_buf().map_err(unreadable)?.starts_with(b"\n") {
                text.consume(1);
            }
            return Ok(Some(line));
        }
    }
}

/// Returns the line as a row. It takes the line by value, so that the line is freed before the row is tokenized.
fn into_json(line: Vec<u8>) -> Result<String> {
    let mut json = JsonBuffer::new(MAX_ESCAPED_ROW);
    json.push_json(b"{")?;
    json.push_key("text")?;
    json.push_string(as_text(&line)?)?;
    json.push_json(b"}")?;
    json.finish()
}
