//! Measures, merges and removes folders.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use cap_std::fs::Dir;
use fthost_types::Bytes;
use walkdir::{DirEntry, WalkDir};

use crate::limits::{MAX_FOLDER_DEPTH, MIN_ENTRY_SIZE, UNMEASURABLE_SIZE};

/// Returns what one file counts against the disk quota. The holes of a sparse file count, since a download fills them.
pub fn billed_file_size(metadata: &Metadata) -> Bytes {
    let allocated = metadata.blocks().saturating_mul(512);
    Bytes(metadata.len().max(allocated)).max(MIN_ENTRY_SIZE)
}

/// Returns what `folders` and their contents count against the disk quota, or `None` if they are nested too deeply to
/// be measured.
pub fn usage<'a>(folders: impl IntoIterator<Item = &'a Path>) -> Option<Bytes> {
    let mut total = Bytes::ZERO;
    for folder in folders {
        for entry in WalkDir::new(folder).follow_root_links(false) {
            match entry.and_then(measure_entry) {
                Ok(Some(size)) => total += size,
                // A running job may have moved the entry, so it is skipped. A path that is too long is another matter.
                Err(cause) if cause.io_error().is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidFilename) => {}
                Ok(None) | Err(_) => return None,
            }
        }
    }
    Some(total)
}

/// Returns what one entry counts against the disk quota, or `None` if it lies too deep.
fn measure_entry(entry: DirEntry) -> walkdir::Result<Option<Bytes>> {
    let metadata = entry.metadata()?;
    Ok((entry.depth() <= 2 * MAX_FOLDER_DEPTH).then(|| billed_file_size(&metadata)))
}

/// Returns the [`usage`] of `folders`. Folders that cannot be measured count as more than any quota.
pub(crate) fn billed_usage<'a>(folders: impl IntoIterator<Item = &'a Path>) -> Bytes {
    usage(folders).unwrap_or(UNMEASURABLE_SIZE)
}

/// Moves `from` to `to`. If both are folders, the entries that only `to` has stay. Each file is replaced atomically.
pub fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !(from.is_dir() && to.is_dir()) {
        return fs::rename(from, to);
    }
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        merge(&entry.path(), &to.join(entry.file_name()))?;
    }
    sync(to)
}

/// Flushes a file, or a folder's list of entries, to the disk.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Removes whatever is at `path`, if anything.
///
/// It runs `rm`, because a guest can nest folders more deeply than the standard library's recursion can follow.
pub fn remove(path: &Path) -> io::Result<()> {
    run_rm(&mut Command::new("rm"), path)
}

/// Removes the entry `name` of the open folder `parent`, as [`remove`] does.
pub(crate) fn remove_entry(parent: &Dir, name: &Path) -> io::Result<()> {
    // The child process still has the descriptor when it changes its directory.
    run_rm(Command::new("rm").current_dir(format!("/proc/self/fd/{}", parent.as_raw_fd())), name)
}

fn run_rm(rm: &mut Command, path: &Path) -> io::Result<()> {
    let status = rm.args(["-rf", "--"]).arg(path).stdin(Stdio::null()).stderr(Stdio::null()).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other("some of it could not be removed")) }
}

/// Removes all that is in `folder`, if it exists. The folder itself stays, since a full disk could not create it again.
pub(crate) fn remove_contents(folder: &Path) -> io::Result<()> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        result => result?,
    };
    for entry in entries {
        remove(&entry?.path())?;
    }
    Ok(())
}
