use std::fmt;
use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fthost_types::{Access, Bytes, Error, Reason, Result};
use serde::de::DeserializeOwned;

use crate::{Files, lfs, read_text};

/// The largest JSON file of settings, such as `config.json`, that is read whole.
pub const MAX_SETTINGS_FILE: Bytes = Bytes::mib(2);

/// An open regular file, with the name that messages give it.
pub struct InputFile {
    pub file: File,
    pub name: String,
    pub len: u64,
}

impl InputFile {
    pub(crate) fn new(file: File, name: String) -> Result<Self> {
        let metadata = file.metadata().map_err(|cause| Error::io(&name, &cause))?;
        if !metadata.is_file() {
            let found = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
            return Err(Error::invalid(Reason::BadFile, format!("{name}: is {found}; expected a file")));
        }
        Ok(Self { file, name, len: metadata.len() })
    }

    /// The whole file if it is small enough to be a Git LFS pointer, and otherwise nothing. Its position stays.
    pub(crate) fn read_if_pointer_sized(&self) -> Result<Vec<u8>> {
        let mut contents = vec![0; if self.len <= lfs::MAX_POINTER_BYTES as u64 { self.len as usize } else { 0 }];
        self.file.read_exact_at(&mut contents, 0).map_err(|cause| Error::io(&self.name, &cause))?;
        Ok(contents)
    }

    /// An unlinked copy, which stays as it is whatever is written to this file.
    pub fn snapshot(self) -> Result<Self> {
        let copy = tempfile::tempfile()
            .and_then(|mut copy| std::io::copy(&mut &self.file, &mut copy).and_then(|_| copy.rewind()).map(|()| copy));
        Self::new(copy.map_err(|cause| Error::io(format_args!("{}, copied to TMPDIR", self.name), &cause))?, self.name)
    }

    /// Parses a file of settings. One that does not parse is `invalid` for `reason`.
    pub fn json<T: DeserializeOwned>(&self, reason: Reason) -> Result<T> {
        let text = read_text(&self.file, &self.name, MAX_SETTINGS_FILE)?;
        serde_json::from_str(&text).map_err(|cause| Error::invalid(reason, format!("{}: {cause}", self.name)))
    }
}

/// A folder whose files are opened under the same grants as the folder was.
#[derive(Clone)]
pub struct Folder {
    files: Files,
    path: PathBuf,
    /// The `reason` of the error for a file that is a Git LFS pointer.
    pointer_reason: Reason,
}

impl Folder {
    pub(crate) fn new(files: Files, path: &Path) -> Self {
        Self { files, path: path.to_owned(), pointer_reason: Reason::BadFile }
    }

    /// Makes a Git LFS pointer in this folder an error for `reason`, such as `bad-model`.
    pub fn with_pointer_reason(self, reason: Reason) -> Self {
        Self { pointer_reason: reason, ..self }
    }

    /// The folder at `path` from here, which may not exist.
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(path), ..self.clone() }
    }

    pub fn open(&self, name: &str) -> Result<InputFile> {
        let input = self.files.open_allowing_lfs_pointer(&self.path.join(name))?;
        lfs::refuse_lfs_pointer(&input.read_if_pointer_sized()?, &input.name)
            .map_err(|error| Error::invalid(self.pointer_reason.clone(), error.message))?;
        Ok(input)
    }

    /// The names in it, in order.
    pub fn list(&self) -> Result<Vec<String>> {
        let entries = self.files.dir(&self.path, Access::Read)?.entries().map_err(|cause| Error::io(self, &cause))?;
        let mut names: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }

    pub fn open_if_present(&self, name: &str) -> Result<Option<InputFile>> {
        match self.open(name) {
            Err(error) if error.is_not_found() => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Opens a file that the caller can do without. `None` means that it is absent, or is only a Git LFS pointer.
    pub fn open_unless_lfs_pointer(&self, name: &str) -> Result<Option<InputFile>> {
        let input = match self.files.open_allowing_lfs_pointer(&self.path.join(name)) {
            Err(error) if error.is_not_found() => return Ok(None),
            opened => opened?,
        };
        Ok((!lfs::is_pointer(&input.read_if_pointer_sized()?)).then_some(input))
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
