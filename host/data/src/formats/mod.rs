//! Files of rows. Each format streams them as JSON objects, one in memory at a time.

mod columnar;
mod delimited;
mod json;

use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use flate2::read::MultiGzDecoder;
use fthost_config::DataSettings;
use fthost_files::{InputFile, decoded};
use fthost_protocol::{Bytes, Error, Result};
use serde_json::json;

use crate::{MAX_ROW, bad_dataset};

pub const ENDINGS: &str = ".json, .jsonl, .csv, .tsv, .txt (each may be .gz), .parquet or .arrow";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Parquet,
    Arrow,
    Json,
    Delimited,
    Text,
}

/// Hands rows to a visitor, and counts them.
pub struct Rows<'a> {
    visit: &'a mut dyn FnMut(u64, &str) -> Result<ControlFlow<()>>,
    /// Of the row that is being read, from one. In a table it counts the header too, as a spreadsheet does.
    number: u64,
    is_ended: bool,
}

impl Rows<'_> {
    /// Returns whether more are wanted.
    fn push(&mut self, json: &str) -> Result<bool> {
        self.is_ended = (self.visit)(self.number, json)?.is_break();
        self.number += 1;
        Ok(!self.is_ended)
    }
}

impl Format {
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

    /// About the most that must be in memory at once, from the file's own index.
    pub fn block_bytes(self, input: InputFile) -> Bytes {
        match self {
            Self::Parquet => columnar::parquet_block(input.file),
            Self::Arrow => columnar::arrow_block(&input.file),
            _ => None,
        }
        .unwrap_or_default()
    }

    /// Calls `visit` with each row's number and text. An error is given the file and the row as its place.
    /// A table's header is the first row in which `is_known` knows a name.
    pub fn for_each(
        self,
        input: InputFile,
        settings: &DataSettings,
        is_known: &dyn Fn(&str) -> bool,
        visit: &mut dyn FnMut(u64, &str) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let (InputFile { file, name, .. }, mut start) = (input, [0; 23]);
        if file.read_exact_at(&mut start, 0).is_ok() && &start == b"version https://git-lfs" {
            return Err(bad_dataset(format!("{name}: is a Git LFS pointer, not the data; run `git lfs pull`")));
        }
        let text = |file| {
            let is_packed = name.to_lowercase().ends_with(".gz");
            let bytes: Box<dyn Read> = if is_packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
            BufReader::new(decoded(bytes, settings.encoding))
        };
        let rows = &mut Rows { visit, number: 1, is_ended: false };
        let read = match self {
            Self::Parquet => columnar::parquet(file, rows),
            Self::Arrow => columnar::arrow(file, rows),
            Self::Json => json::read(text(file), rows),
            Self::Delimited => delimited::read(text(file), name.to_lowercase().contains(".tsv"), is_known, rows),
            Self::Text => lines(text(file), rows),
        };
        read.map_err(|error| error.at(format_args!("{name}, row {}", rows.number)))?;
        Ok(if rows.is_ended { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}

fn too_long() -> Error {
    Error::invalid("too-large", format!("is longer than the limit of {MAX_ROW} for one row"))
}

fn not_utf8() -> Error {
    bad_dataset(
        "is not UTF-8; save the file as UTF-8, or name its encoding, as in `dataset_encoding: windows-1252`".into(),
    )
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    bad_dataset(format!("cannot be read: {cause}"))
}

/// Lines end as on Unix, whatever saved them. A NUL is the sign of UTF-16 without its mark.
fn plain(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(not_utf8)?;
    Ok(text.replace("\r\n", "\n"))
}

/// Each line that is not blank is the `text` of a row.
fn lines(mut text: impl BufRead, rows: &mut Rows) -> Result<()> {
    let mut line = Vec::new();
    while io::Read::take(&mut text, MAX_ROW.0 + 1).read_until(b'\n', &mut line).map_err(unreadable)? > 0 {
        if Bytes::from(line.len()) > MAX_ROW {
            return Err(too_long());
        }
        for text in plain(&std::mem::take(&mut line))?.trim_end_matches('\n').split('\r') {
            if text.trim().is_empty() {
                rows.number += 1;
            } else if !rows.push(&json!({ "text": text }).to_string())? {
                return Ok(());
            }
        }
    }
    Ok(())
}
