//! Packs folders into tar streams, and unpacks untrusted tar streams into folders.
//!
//! Only files and folders go in or come out. A hard link is unpacked as a copy of its file.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use fthost_types::{Bytes, Error, Reason, Result};
use rustix::fs::OFlags;
use tar::{Archive, Builder, EntryType, Header};
use walkdir::WalkDir;

use crate::disk;
use crate::limits::{MAX_FOLDER_DEPTH, MAX_PATH_BYTES, MIN_ENTRY_SIZE};

/// The limit on all that precedes an entry's contents. The tar crate reads a long name into memory whole.
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// How much of a file is read, charged to the quota and written at a time.
const CHUNK_BYTES: u64 = 1 << 18;

/// Returns `path` without its `.` components. Refuses a path that is absolute, has `..`, or is too deep or too long.
pub fn safe_relative_path(path: &Path) -> Result<PathBuf> {
    let components = || path.components().filter(|component| *component != Component::CurDir);
    let problem = if !components().all(|component| matches!(component, Component::Normal(_))) {
        "is absolute or has `..`; expected a path that only leads downwards".to_owned()
    } else if components().count() > MAX_FOLDER_DEPTH || path.as_os_str().len() > MAX_PATH_BYTES {
        format!("is past the limit of {MAX_FOLDER_DEPTH} levels and 1,024 bytes")
    } else {
        return Ok(components().collect());
    };
    Err(Error::invalid(Reason::BadPath, format!("{path:?}: {problem}")))
}

/// A reader that fails once more than `remaining` bytes were read. The limit can be reset while the tar crate owns it.
struct LimitedReader<'a, R> {
    inner: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let Some(remaining) = self.remaining.get().checked_sub(count as u64) else {
            return Err(io::Error::other("an entry's header is too long"));
        };
        self.remaining.set(remaining);
        Ok(count)
    }
}

/// Converts a failure to receive or to store `name`. An error that did not come from the system is blamed on the
/// upload.
pub fn upload_error(name: impl std::fmt::Debug, cause: &io::Error) -> Error {
    if cause.raw_os_error().is_some() {
        Error::io(format_args!("{name:?}"), cause)
    } else {
        Error::invalid(Reason::BadUpload, format!("{name:?}: is damaged, cut short or stalled: {cause}"))
    }
}

/// Writes `source` to a new file at `path`, syncs it, and returns its size.
///
/// `charge_quota` is called before each chunk goes to the disk, and can refuse it.
pub fn receive_file(
    mut source: impl Read,
    path: &Path,
    charge_quota: &mut impl FnMut(Bytes) -> Result<()>,
) -> Result<u64> {
    let to_error = |cause| upload_error(path.file_name().unwrap_or_default(), &cause);
    let billed_size = |size: u64| Bytes(size).max(MIN_ENTRY_SIZE);
    charge_quota(MIN_ENTRY_SIZE)?;
    let mut file = File::create(path).map_err(to_error)?;
    let mut chunk = Vec::new();
    let mut size = 0;
    while source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(to_error)? > 0 {
        let new_size = size + chunk.len() as u64;
        charge_quota(billed_size(new_size) - billed_size(size))?;
        size = new_size;
        file.write_all(&chunk).map_err(to_error)?;
        chunk.clear();
    }
    file.sync_all().map_err(to_error)?;
    Ok(size)
}

/// Unpacks the tar stream `source` into `folder`, which must hold no links, and syncs the result.
///
/// `charge_quota` is called before anything goes to the disk, and can refuse it.
pub fn unpack(source: impl Read, folder: &Path, charge_quota: &mut impl FnMut(Bytes) -> Result<()>) -> Result<()> {
    let read_limit = Cell::new(MAX_HEADER_BYTES);
    let archive_error = |cause| upload_error("the archive", &cause);
    let mut archive = Archive::new(LimitedReader { inner: source, remaining: &read_limit });
    for entry in archive.entries().map_err(archive_error)? {
        let mut entry = entry.map_err(archive_error)?;
        let name = safe_relative_path(&entry.path().map_err(archive_error)?)?;
        let kind = entry.header().entry_type();
        let size = entry.size();

        let needed_folder = match kind {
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
        let new_folders = needed_folder.ancestors().take_while(|ancestor| !folder.join(ancestor).exists()).count();
        charge_quota(Bytes(MIN_ENTRY_SIZE.0 * new_folders as u64))?;
        fs::create_dir_all(folder.join(needed_folder)).map_err(|cause| upload_error(needed_folder, &cause))?;

        if kind == EntryType::Regular {
            read_limit.set(size);
            let received = receive_file(&mut entry, &folder.join(&name), charge_quota)?;
            if received != size {
                return Err(upload_error(name, &io::ErrorKind::UnexpectedEof.into()));
            }
        } else if kind == EntryType::Link {
            let target = entry.link_name().map_err(archive_error)?.unwrap_or_default();
            copy_link_target(folder, &name, &target, charge_quota)?;
        }
        read_limit.set(MAX_HEADER_BYTES);
    }
    // Reading on past the padding after the last entry lets the stream report whether it was cut short.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(archive_error)?;

    for entry in WalkDir::new(folder).into_iter().flatten() {
        if entry.file_type().is_dir() {
            disk::sync(entry.path()).map_err(archive_error)?;
        }
    }
    Ok(())
}

/// Unpacks a hard link, which is how `tar` stores each further name of a file.
///
/// The link becomes a copy, so that the quota counts what a download would give, and so that a write to one name leaves
/// the others alone.
fn copy_link_target(
    folder: &Path,
    name: &Path,
    target: &Path,
    charge_quota: &mut impl FnMut(Bytes) -> Result<()>,
) -> Result<()> {
    let Some(source) = safe_relative_path(target).ok().filter(|source| folder.join(source).is_file()) else {
        let message = format!("{name:?}: is a link to {target:?}; expected a file that comes earlier in the archive");
        return Err(Error::invalid(Reason::BadUpload, message));
    };
    // `tar` stores a file that was named twice as a link to itself.
    if source == name {
        return Ok(());
    }
    let file = File::open(folder.join(&source)).map_err(|cause| upload_error(&source, &cause))?;
    receive_file(file, &folder.join(name), charge_quota)?;
    Ok(())
}

/// Writes the entry `name` of `parent`, and all that is in it, as a tar stream that calls it `archived_as`.
/// Links are left out.
pub fn pack(parent: &Dir, name: &Path, archived_as: &Path, out: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(out);
    append_recursively(&mut archive, parent, name, archived_as)?;
    archive.into_inner()?.flush()
}

/// Opens a file for reading. It fails on a link, which a running job may have just put in the file's place.
pub fn open_no_follow(parent: &Dir, name: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(OFlags::NOFOLLOW.bits() as i32);
    Ok(parent.open_with(name, &options)?.into_std())
}

fn append_recursively(
    archive: &mut Builder<impl Write>,
    parent: &Dir,
    name: &Path,
    archived_as: &Path,
) -> io::Result<()> {
    let metadata = parent.symlink_metadata(name)?;
    let mut header = Header::new_gnu();
    if metadata.is_file() {
        let file = open_no_follow(parent, name)?;
        header.set_metadata(&file.metadata()?);
        // A running job may resize the file, so the contents are cut or padded to the size in the header.
        let contents = file.chain(io::repeat(0)).take(header.size()?);
        archive.append_data(&mut header, archived_as, contents)?;
    } else if metadata.is_dir() {
        if archived_as.components().count() > MAX_FOLDER_DEPTH {
            return Err(io::Error::other(format!(
                "{archived_as:?} is deeper than the limit of {MAX_FOLDER_DEPTH} levels"
            )));
        }
        let folder = parent.open_dir(name)?;
        header.set_metadata(&folder.try_clone()?.into_std_file().metadata()?);
        archive.append_data(&mut header, archived_as, io::empty())?;
        for entry in folder.entries()? {
            let name = entry?.file_name();
            match append_recursively(archive, &folder, name.as_ref(), &archived_as.join(&name)) {
                // A running job may have removed the entry since it was listed.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                result => result?,
            }
        }
    }
    Ok(())
}
