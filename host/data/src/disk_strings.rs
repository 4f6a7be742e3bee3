//! Rows as text in an unlinked file, to be read again in any order.

use std::fs::File;
use std::os::unix::fs::FileExt;

use fthost_types::Result;

use crate::scratch_error;

pub struct DiskStrings {
    file: File,
    end: u64,
}

impl DiskStrings {
    pub fn new() -> Result<Self> {
        Ok(Self { file: tempfile::tempfile().map_err(scratch_error)?, end: 0 })
    }

    /// Returns its start and its length.
    pub fn push(&mut self, text: &str) -> Result<[u64; 2]> {
        self.file.write_all_at(text.as_bytes(), self.end).map_err(scratch_error)?;
        self.end += text.len() as u64;
        Ok([self.end - text.len() as u64, text.len() as u64])
    }

    pub fn get(&self, [start, len]: [u64; 2]) -> Result<String> {
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, start).map_err(scratch_error)?;
        String::from_utf8(bytes).map_err(|cause| scratch_error(std::io::Error::other(cause)))
    }
}
