//! A regular file that is open for reading.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;

use fthost_types::{Bytes, Error, Reason, Result};
use serde::de::DeserializeOwned;

use crate::lfs::MAX_POINTER_BYTES;
use crate::text::read_text;

/// The size limit of a JSON file of settings, such as `config.json`, which is read whole.
pub const MAX_SETTINGS_FILE: Bytes = Bytes::mib(2);

/// A regular file that is open for reading.
pub struct InputFile {
    pub file: File,
    /// The file's path as error messages give it.
    pub name: String,
    /// The file's size in bytes when it was opened.
    pub len: u64,
}

impl InputFile {
    /// Wraps an open `file`, and refuses a folder, a pipe or a device.
    pub(crate) fn new(file: File, name: String) -> Result<Self> {
        let metadata = file.metadata().map_err(|cause| Error::io(&name, &cause))?;
        if !metadata.is_file() {
            let found = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
            return Err(Error::invalid(Reason::BadFile, format!("{name}: is {found}; expected a file")));
        }
        Ok(Self { file, name, len: metadata.len() })
    }

    /// Returns the whole file if it is small enough to be a Git LFS pointer, and otherwise no bytes. It does not move
    /// the file's position.
    pub(crate) fn read_if_pointer_sized(&self) -> Result<Vec<u8>> {
        if self.len > MAX_POINTER_BYTES as u64 {
            return Ok(Vec::new());
        }
        let mut contents = vec![0; self.len as usize];
        self.file.read_exact_at(&mut contents, 0).map_err(|cause| Error::io(&self.name, &cause))?;
        Ok(contents)
    }

    /// Copies the file to an unlinked temporary file, which later writes to the original cannot change.
    pub fn snapshot(self) -> Result<Self> {
        let copy_to_temp = || -> io::Result<File> {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut &self.file, &mut copy)?;
            copy.rewind()?;
            Ok(copy)
        };
        let copy =
            copy_to_temp().map_err(|cause| Error::io(format_args!("{}, copied to TMPDIR", self.name), &cause))?;
        Self::new(copy, self.name)
    }

    /// Parses the file as JSON of at most [`MAX_SETTINGS_FILE`]. A parse error is `invalid`, with the given `reason`.
    pub fn json<T: DeserializeOwned>(&self, reason: Reason) -> Result<T> {
        let text = read_text(&self.file, &self.name, MAX_SETTINGS_FILE)?;
        serde_json::from_str(&text).map_err(|cause| Error::invalid(reason, format!("{}: {cause}", self.name)))
    }
}
