//! Builds the JSON text of one row, for the formats that are not JSON themselves.

use std::io::{self, Write};

use fthost_types::{Bytes, Result};

use super::{row_too_long, unreadable};

/// A buffer that refuses to grow past a limit. A value can be far longer as JSON than in its file, so the limit is
/// checked before each piece is copied.
pub struct JsonBuffer {
    json: Vec<u8>,
    limit: Bytes,
}

impl JsonBuffer {
    pub fn new(limit: Bytes) -> Self {
        Self { json: Vec::new(), limit }
    }

    /// Appends text that is JSON already.
    pub fn push_json(&mut self, json: &[u8]) -> Result<()> {
        self.write_all(json).map_err(|_| row_too_long())
    }

    /// Appends `text` as a JSON string.
    pub fn push_string(&mut self, text: &str) -> Result<()> {
        serde_json::to_writer(self, text).map_err(|_| row_too_long())
    }

    /// Appends the name of an object's member, after a comma unless it is the first member.
    pub fn push_key(&mut self, name: &str) -> Result<()> {
        if self.json.last() != Some(&b'{') {
            self.push_json(b",")?;
        }
        self.push_string(name)?;
        self.push_json(b":")
    }

    pub fn len(&self) -> usize {
        self.json.len()
    }

    /// Takes back what was appended since the text had this length.
    pub fn truncate(&mut self, len: usize) {
        self.json.truncate(len);
    }

    pub fn finish(self) -> Result<String> {
        String::from_utf8(self.json).map_err(unreadable)
    }
}

impl Write for JsonBuffer {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        if Bytes::from(self.json.len() + piece.len()) > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.json.extend_from_slice(piece);
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
