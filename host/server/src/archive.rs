//! Folders as tar streams. Only files and folders go in or come out, and a hard link becomes a copy of its file.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use fthost_types::{Bytes, Error, Reason, Result};
use rustix::fs::OFlags;
use tar::{Archive, Builder, EntryType, Header};

use crate::disk;
use crate::limits::{DEPTH, MIN_ENTRY_SIZE};

/// The tar crate reads a long name whole, so all that precedes an entry's contents has a limit.
const HEADERS: u64 = 64 << 10;

/// `path` without its `.` parts, if it leads only downwards.
pub fn plain(path: &Path) -> Result<PathBuf> {
    let parts = || path.components().filter(|part| *part != Component::CurDir);
    let found = if !parts().all(|part| matches!(part, Component::Normal(_))) {
        "is absolute or has `..`; expected a path that only leads downwards".to_owned()
    } else if parts().count() > DEPTH || path.as_os_str().len() > 1024 {
        format!("is past the limit of {DEPTH} levels and 1,024 bytes")
    } else {
        return Ok(parts().collect());
    };
    Err(Error::invalid(Reason::BadPath, format!("{path:?}: {found}")))
}

struct LimitedReader<'a, R> {
    inner: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self
            .left
            .get()
            .checked_sub(count as u64)
            .ok_or_else(|| io::Error::other("an entry's header is too long"))?;
        self.left.set(left);
        Ok(count)
    }
}

/// A failure to receive or to store `place`.
pub fn broken(place: impl std::fmt::Debug, cause: &io::Error) -> Error {
    match cause.raw_os_error() {
        Some(_) => Error::io(format_args!("{place:?}"), cause),
        None => Error::invalid(Reason::BadUpload, format!("{place:?}: is damaged, cut short or stalled: {cause}")),
    }
}

/// Writes and syncs a new file. `admit` is asked before each piece goes to the disk.
pub fn receive(mut from: impl Read, to: &Path, admit: &mut impl FnMut(Bytes) -> Result<()>) -> Result<u64> {
    let io_error = |cause| broken(to.file_name().unwrap_or_default(), &cause);
    admit(MIN_ENTRY_SIZE)?;
    let mut file = File::create(to).map_err(io_error)?;
    let mut piece = Vec::new();
    let mut written = 0;
    while from.by_ref().take(1 << 18).read_to_end(&mut piece).map_err(io_error)? > 0 {
        admit(Bytes(written + piece.len() as u64).max(MIN_ENTRY_SIZE) - Bytes(written).max(MIN_ENTRY_SIZE))?;
        written += piece.len() as u64;
        file.write_all(&piece).map_err(io_error)?;
        piece.clear();
    }
    file.sync_all().map_err(io_error).map(|()| written)
}

/// Fills `folder`, which must hold no links.
pub fn unpack(from: impl Read, folder: &Path, admit: &mut impl FnMut(Bytes) -> Result<()>) -> Result<()> {
    let left = Cell::new(HEADERS);
    let damaged = |cause| broken("the archive", &cause);
    let mut archive = Archive::new(LimitedReader { inner: from, left: &left });
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let name = plain(&entry.path().map_err(damaged)?)?;
        let kind = entry.header().entry_type();
        let size = entry.size();
        let holder = match kind {
            EntryType::Directory => &name,
            EntryType::Regular | EntryType::Link | EntryType::XGlobalHeader => name.parent().unwrap_or(&name),
            _ => {
                return Err(Error::invalid(
                    Reason::BadUpload,
                    format!(
                        "{name:?}: is a link or a special file; only files, folders and hard links can be uploaded"
                    ),
                ));
            }
        };
        let missing = holder.ancestors().take_while(|above| !folder.join(above).exists()).count();
        admit(Bytes(MIN_ENTRY_SIZE.0 * missing as u64))?;
        fs::create_dir_all(folder.join(holder)).map_err(|cause| broken(holder, &cause))?;
        if kind == EntryType::Regular {
            left.set(size);
            if receive(&mut entry, &folder.join(&name), admit)? != size {
                return Err(broken(name, &io::ErrorKind::UnexpectedEof.into()));
            }
        } else if kind == EntryType::Link {
            let target = entry.link_name().map_err(damaged)?.unwrap_or_default();
            copy_link_target(folder, &name, &target, admit)?;
        }
        left.set(HEADERS);
    }
    // The padding after the last entry, and the stream's own verdict on whether it is whole.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(damaged)?;
    let folders = walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_dir());
    folders.into_iter().try_for_each(|entry| disk::sync(entry.path())).map_err(damaged)
}

/// Unpacks a hard link, as which `tar` stores each further name of a file. It becomes a copy, so that the quota counts
/// what a download would give, and a write to one name leaves the others alone.
fn copy_link_target(
    folder: &Path,
    name: &Path,
    target: &Path,
    admit: &mut impl FnMut(Bytes) -> Result<()>,
) -> Result<()> {
    let Some(source) = plain(target).ok().filter(|source| folder.join(source).is_file()) else {
        let message = format!("{name:?}: is a link to {target:?}; expected a file that comes earlier in the archive");
        return Err(Error::invalid(Reason::BadUpload, message));
    };
    // `tar` stores a file that was named twice as a link to itself.
    if source == name {
        return Ok(());
    }
    let file = File::open(folder.join(&source)).map_err(|cause| broken(&source, &cause))?;
    receive(file, &folder.join(name), admit).map(drop)
}

/// Writes the entry `name` of `parent`, and all that is in it. Links are left out.
pub fn pack(parent: &Dir, name: &Path, known_as: &Path, to: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(to);
    add(&mut archive, parent, name, known_as).and_then(|()| archive.into_inner()?.flush())
}

/// Opens a file without following a link that a running job has just put in its place.
pub fn open_file(parent: &Dir, name: &Path) -> io::Result<File> {
    Ok(parent.open_with(name, OpenOptions::new().read(true).custom_flags(OFlags::NOFOLLOW.bits() as i32))?.into_std())
}

fn add(archive: &mut Builder<impl Write>, parent: &Dir, name: &Path, known_as: &Path) -> io::Result<()> {
    let found = parent.symlink_metadata(name)?;
    let mut header = Header::new_gnu();
    if found.is_file() {
        let file = open_file(parent, name)?;
        header.set_metadata(&file.metadata()?);
        let size = header.size()?;
        // Exactly what the header says, even if a running job changes the file.
        archive.append_data(&mut header, known_as, file.chain(io::repeat(0)).take(size))?;
    } else if found.is_dir() && known_as.components().count() <= DEPTH {
        let folder = parent.open_dir(name)?;
        header.set_metadata(&folder.try_clone()?.into_std_file().metadata()?);
        archive.append_data(&mut header, known_as, io::empty())?;
        for entry in folder.entries()? {
            let name = entry?.file_name();
            match add(archive, &folder, name.as_ref(), &known_as.join(&name)) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                added => added?,
            }
        }
    } else if found.is_dir() {
        return Err(io::Error::other(format!("{known_as:?} is deeper than the limit of {DEPTH} levels")));
    }
    Ok(())
}
