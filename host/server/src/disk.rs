//! Measuring, merging and removing folders.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use cap_std::fs::Dir;
use fthost_types::Bytes;
use walkdir::WalkDir;

use crate::limits::{DEPTH, MIN_ENTRY_SIZE, UNMEASURABLE_SIZE};

/// What a file counts as. Holes count, since a download would fill them.
pub fn charge(metadata: &Metadata) -> Bytes {
    Bytes(metadata.len().max(metadata.blocks().saturating_mul(512))).max(MIN_ENTRY_SIZE)
}

/// What these folders count as, with all that is in them. None if some of it lies too deep to be seen.
pub fn usage<'a>(folders: impl IntoIterator<Item = &'a Path>) -> Option<Bytes> {
    let each = |entry: walkdir::Result<walkdir::DirEntry>| match entry
        .and_then(|entry| Ok((entry.depth(), entry.metadata()?)))
    {
        Ok((depth, metadata)) => (depth <= 2 * DEPTH).then(|| charge(&metadata)),
        // A job may be moving its files meanwhile.
        Err(cause) => {
            cause.io_error().is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidFilename).then_some(Bytes::ZERO)
        }
    };
    folders.into_iter().flat_map(|folder| WalkDir::new(folder).follow_root_links(false)).map(each).sum()
}

/// The same against a quota, which folders that cannot be measured use up.
pub(crate) fn billed_usage<'a>(folders: impl IntoIterator<Item = &'a Path>) -> Bytes {
    usage(folders).unwrap_or(UNMEASURABLE_SIZE)
}

/// Moves `from` to `to`. Where both are folders, what only `to` has stays. Each file is replaced whole or not at all.
pub fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !(from.is_dir() && to.is_dir()) {
        return fs::rename(from, to);
    }
    fs::read_dir(from)?
        .try_for_each(|entry| entry.and_then(|entry| merge(&entry.path(), &to.join(entry.file_name()))))?;
    sync(to)
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Removes whatever is at `path`, if anything. A guest can nest folders deeper than the standard library's recursion can follow.
pub fn remove(path: &Path) -> io::Result<()> {
    run_rm(&mut Command::new("rm"), path)
}

/// The same for the entry `name` of an open folder.
pub(crate) fn remove_entry(parent: &Dir, name: &Path) -> io::Result<()> {
    // The child still has the descriptor when it changes its directory.
    run_rm(Command::new("rm").current_dir(format!("/proc/self/fd/{}", parent.as_raw_fd())), name)
}

fn run_rm(rm: &mut Command, path: &Path) -> io::Result<()> {
    let removed = rm.args(["-rf", "--"]).arg(path).stdin(Stdio::null()).stderr(Stdio::null()).status()?;
    if removed.success() { Ok(()) } else { Err(io::Error::other("some of it could not be removed")) }
}

/// Removes all that is in `folder`, if that exists. The folder stays, since a full disk could not make it again.
pub(crate) fn empty(folder: &Path) -> io::Result<()> {
    match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        entries => entries?.try_for_each(|entry| remove(&entry?.path())),
    }
}
