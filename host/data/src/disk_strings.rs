//! Keeps the JSON text of rows in an unlinked file, so that they can be read again in any order.

use std::fs::File;
use std::os::unix::fs::FileExt;

use fthost_types::Result;

use crate::scratch_error;

/// The place of one string in a [`DiskStrings`], in bytes.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

/// Strings that lie end to end in a file. The caller remembers where each one is.
pub struct DiskStrings {
    file: File,
    end: u64,
}

impl DiskStrings {
    pub fn new() -> Result<Self> {
        Ok(Self { file: tempfile::tempfile().map_err(scratch_error)?, end: 0 })
    }

    pub fn push(&mut self, text: &str) -> Result<Span> {
        let span = Span { start: self.end, len: text.len() as u64 };
        self.file.write_all_at(text.as_bytes(), span.start).map_err(scratch_error)?;
        self.end += span.len;
        Ok(span)
    }

    pub fn get(&self, span: Span) -> Result<String> {
        let mut bytes = vec![0; span.len as usize];
        self.file.read_exact_at(&mut bytes, span.start).map_err(scratch_error)?;
        String::from_utf8(bytes).map_err(|cause| scratch_error(std::io::Error::other(cause)))
    }
}
