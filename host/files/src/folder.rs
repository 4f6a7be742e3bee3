//! A folder to read files from, such as a model's or a dataset's.

use std::fmt;
use std::path::{Path, PathBuf};

use fthost_types::{Access, Error, Reason, Result};

use crate::grants::Files;
use crate::input::InputFile;
use crate::lfs;

/// The path of a folder, with the grants under which its files are opened. It displays as its path.
#[derive(Clone)]
pub struct Folder {
    files: Files,
    path: PathBuf,
    /// The `reason` of the error for a file that is a Git LFS pointer.
    pointer_reason: Reason,
}

impl Files {
    /// Returns the folder at `path`, which must exist and be granted for reading.
    pub fn folder(&self, path: &Path) -> Result<Folder> {
        self.dir(path, Access::Read)?;
        Ok(Folder::new(self.clone(), path))
    }

    /// Returns the current folder, whether or not it is granted. Each file that is opened through it is still checked.
    pub fn here(&self) -> Folder {
        Folder::new(self.clone(), Path::new(""))
    }
}

impl Folder {
    pub(crate) fn new(files: Files, path: &Path) -> Self {
        Self { files, path: path.to_owned(), pointer_reason: Reason::BadFile }
    }

    /// Sets the `reason` of the error for a Git LFS pointer in this folder, such as `bad-model`.
    pub fn with_pointer_reason(self, reason: Reason) -> Self {
        Self { pointer_reason: reason, ..self }
    }

    /// Returns the folder at `path`, relative to this one. It does not check that the folder exists.
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(path), ..self.clone() }
    }

    /// Opens the regular file `name` for reading. A Git LFS pointer is refused.
    pub fn open(&self, name: &str) -> Result<InputFile> {
        let input = self.files.open_allowing_lfs_pointer(&self.path.join(name))?;
        lfs::refuse_lfs_pointer(&input.read_if_pointer_sized()?, &input.name)
            .map_err(|error| Error::invalid(self.pointer_reason.clone(), error.message))?;
        Ok(input)
    }

    /// Returns the names of the folder's entries, sorted. Names that are not UTF-8 are left out.
    pub fn list(&self) -> Result<Vec<String>> {
        let dir = self.files.dir(&self.path, Access::Read)?;
        let entries = dir.entries().map_err(|cause| Error::io(self, &cause))?;
        let mut names: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// Opens the file `name` as [`Self::open`] does, but returns `None` if it does not exist.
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
        let is_pointer = lfs::is_pointer(&input.read_if_pointer_sized()?);
        Ok(if is_pointer { None } else { Some(input) })
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
