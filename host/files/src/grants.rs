//! Creates grants, and resolves paths under them.
//!
//! A path is opened relative to the granted folder, through cap-std. So neither `..` nor a symbolic link can lead
//! out of that folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt as _};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, MetadataExt as _, OpenOptions, OpenOptionsExt};
use fthost_types::{Access, Error, ErrorCode, Grant, Grants, Reason, Result};
use rustix::fs::OFlags;

use crate::input::InputFile;
use crate::lfs::refuse_lfs_pointer;

/// The flag with which input files are opened. Without it, opening a named pipe would wait for a writer.
const O_NONBLOCK: i32 = OFlags::NONBLOCK.bits() as i32;

/// Grants the folder at `path`. The guest finds it under that same path, and under its canonical path on the host.
pub fn grant(path: &str, access: Access) -> Result<Grant> {
    let grant = grant_as(path, path.as_ref(), access)?;
    Ok(Grant { full_path: grant.host_path.clone(), ..grant })
}

/// Grants `folder` under another `name`. The guest also finds it as `/job/<name>`, as if its current folder were
/// `/job`.
pub fn grant_as(name: &str, folder: &Path, access: Access) -> Result<Grant> {
    let inspect_folder = || -> io::Result<Grant> {
        let host_path = fs::canonicalize(folder)?;
        let metadata = fs::metadata(&host_path)?;
        if !metadata.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let full_path = without_dots(&Path::new("/job").join(name));
        let identity = (Some(metadata.dev()), metadata.ino());
        Ok(Grant { guest_path: normalize_folder_name(name), full_path, host_path, access, identity })
    };
    inspect_folder().map_err(|cause| Error::io(name, &cause))
}

/// Normalizes a folder's name to the spelling that grants use, with no `.` components and no extra slashes. The current
/// folder is `.`.
pub fn normalize_folder_name(name: &str) -> String {
    match without_dots(Path::new(name)).to_str() {
        None | Some("") => ".".to_owned(),
        Some(normalized) => normalized.to_owned(),
    }
}

/// Removes the `.` components of `path`. It keeps `..`, whose meaning depends on symbolic links.
fn without_dots(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

/// The part of the file system that some grants allow. A path outside them is a `denied` error.
#[derive(Clone)]
pub struct Files(Arc<Grants>);

impl Files {
    pub fn new(grants: Grants) -> Self {
        Self(Arc::new(grants))
    }

    /// Opens a regular file for reading. A Git LFS pointer is refused, so that no reader takes it for its data.
    pub fn open(&self, path: &Path) -> Result<InputFile> {
        let input = self.open_allowing_lfs_pointer(path)?;
        refuse_lfs_pointer(&input.read_if_pointer_sized()?, &input.name)?;
        Ok(input)
    }

    /// Opens a regular file for reading, even if it is a Git LFS pointer.
    pub(crate) fn open_allowing_lfs_pointer(&self, path: &Path) -> Result<InputFile> {
        let file = self.resolve(
            path,
            Access::Read,
            || File::options().read(true).custom_flags(O_NONBLOCK).open(path),
            |root, rest| Ok(root.open_with(rest, OpenOptions::new().read(true).custom_flags(O_NONBLOCK))?.into_std()),
        )?;
        InputFile::new(file, path.display().to_string())
    }

    /// Returns the nearest existing folder at or above `path`, with its inode. Machines that share that folder see the
    /// same inode.
    pub fn nearest_folder_inode(&self, path: &Path) -> Option<(PathBuf, u64)> {
        let ancestors = path.ancestors().filter(|folder| *folder != Path::new(""));
        for folder in ancestors.chain([Path::new(".")]) {
            if let Ok(dir) = self.dir(folder, Access::Read)
                && let Ok(metadata) = dir.dir_metadata()
            {
                return Some((folder.to_owned(), metadata.ino()));
            }
        }
        None
    }

    /// Creates the file `name` in `folder`, and the folder too if it is missing. The file must not exist yet.
    pub fn create(&self, folder: &Path, name: &str) -> Result<File> {
        self.create_dir_all(folder)?;
        let dir = self.dir(folder, Access::Write)?;
        create_new(&dir, name).map_err(|cause| Error::io(folder.join(name).display(), &cause))
    }

    /// Opens the folder at `path`, which a grant must allow this `access` to.
    pub(crate) fn dir(&self, path: &Path, access: Access) -> Result<Dir> {
        let ambient = || Dir::open_ambient_dir(path, ambient_authority());
        self.resolve(path, access, ambient, |root, rest| root.open_dir(rest))
    }

    /// Creates the folder at `path` and any missing parents, under a grant that allows writing.
    pub(crate) fn create_dir_all(&self, path: &Path) -> Result<()> {
        let inside = |root: &Dir, rest: &Path| match root.open_dir(rest) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => root.create_dir_all(rest),
            opened => opened.map(drop),
        };
        self.resolve(path, Access::Write, || fs::create_dir_all(path), inside)
    }

    /// Performs an operation on `path`, if a grant allows this `access` to it.
    ///
    /// Under [`Grants::Everything`] it calls `unrestricted`. Otherwise it calls `inside` with a granted folder and the
    /// rest of the path, for the most specific grant that the path does not leave.
    fn resolve<T>(
        &self,
        path: &Path,
        access: Access,
        unrestricted: impl FnOnce() -> io::Result<T>,
        inside: impl Fn(&Dir, &Path) -> io::Result<T>,
    ) -> Result<T> {
        let io_error = |cause| Error::io(path.display(), &cause);
        let Grants::Only(grants) = &*self.0 else { return unrestricted().map_err(io_error) };

        let normalized = without_dots(path);
        let mut candidates = Vec::new();
        for grant in grants.iter().filter(|grant| grant.access >= access) {
            // The guest knows each granted folder under two names.
            for prefix in [without_dots(Path::new(&grant.guest_path)), grant.full_path.clone()] {
                if let Ok(rest) = normalized.strip_prefix(prefix)
                    && rest.is_relative()
                {
                    candidates.push((grant, rest));
                }
            }
        }
        candidates.sort_by_key(|(_, rest)| rest.components().count());

        for (grant, rest) in candidates {
            let Some(root) = reopen(grant) else { continue };
            let rest = if rest.as_os_str().is_empty() { Path::new(".") } else { rest };
            match inside(&root, rest) {
                // The path leaves this grant, but a wider one may still hold it.
                Err(cause) if is_escape(&cause) => {}
                result => return result.map_err(io_error),
            }
        }
        Err(denied_error(path, access, grants))
    }
}

/// Opens the granted folder. Returns `None` if it is gone, or if something else now stands at its path.
fn reopen(grant: &Grant) -> Option<Dir> {
    let dir = Dir::open_ambient_dir(&grant.host_path, ambient_authority()).ok()?;
    let metadata = dir.dir_metadata().ok()?;
    let (device, inode) = grant.identity;
    let is_same_folder = metadata.ino() == inode && device.is_none_or(|device| metadata.dev() == device);
    is_same_folder.then_some(dir)
}

/// Creates the file `name` in `dir`, open for reading and writing. It fails if anything has that name, even a link.
pub(crate) fn create_new(dir: &Dir, name: &str) -> io::Result<File> {
    let file = dir.open_with(name, OpenOptions::new().read(true).write(true).create_new(true))?;
    Ok(file.into_std())
}

/// Returns whether `cause` says that a path leaves its folder. cap-std reports that as a permission error with no error
/// number.
fn is_escape(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::PermissionDenied && cause.raw_os_error().is_none()
}

/// Returns the error for a `path` that no grant allows, with the flag that would allow it.
fn denied_error(path: &Path, access: Access, grants: &[Grant]) -> Error {
    let (verb, flag) = match access {
        Access::Read => ("read", "--dir"),
        Access::Write => ("write", "--write"),
    };
    let usable: Vec<_> = grants.iter().filter(|grant| grant.access >= access).map(|grant| &grant.guest_path).collect();
    // A path with an extension probably names a file, so the advice is to grant its folder.
    let folder = match (access, path.extension(), path.parent()) {
        (Access::Read, Some(_), Some(parent)) if !parent.as_os_str().is_empty() => parent,
        _ => path,
    };
    let message = format!(
        "{}: the experiment may {verb} only inside {usable:?}; add `{flag} {}`. If a symbolic link leads out of that \
         folder, grant one that holds both the link and its target, or grant and name the real path",
        path.display(),
        folder.display()
    );
    Error::new(ErrorCode::Denied, Reason::NotGranted, message)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn granted(root: &Path, name: &str, access: Access) -> Grant {
        Grant { guest_path: name.to_owned(), ..grant(root.join(name).to_str().unwrap(), access).unwrap() }
    }

    #[test]
    fn paths_stay_inside_their_grants() {
        let outer = tempfile::tempdir().unwrap();
        let work = outer.path().join("work");
        fs::create_dir_all(work.join("saves")).unwrap();
        fs::write(work.join("mine"), "1").unwrap();
        fs::write(outer.path().join("secret"), "2").unwrap();
        symlink("../secret", work.join("relative")).unwrap();
        symlink(outer.path(), work.join("saves/absolute")).unwrap();
        let grants = vec![granted(&work, ".", Access::Read), granted(&work, "saves", Access::Write)];
        let files = Files::new(Grants::Only(grants));

        let absolute = work.canonicalize().unwrap().join("mine");
        for path in ["mine", "./mine", "saves/../mine", absolute.to_str().unwrap()] {
            assert!(files.open(Path::new(path)).is_ok(), "{path}");
        }
        for path in ["../secret", "../absent", "relative", "saves/absolute/secret", "/etc/hostname"] {
            assert_eq!(files.open(Path::new(path)).err().unwrap().code, ErrorCode::Denied, "{path}");
        }
        for path in ["out", "saves/../out", "saves/absolute", "saves/absolute/out"] {
            assert_eq!(files.create_dir_all(Path::new(path)).unwrap_err().code, ErrorCode::Denied, "{path}");
        }
        files.create_dir_all(Path::new("saves/a/b")).unwrap();
        assert!(work.join("saves/a/b").is_dir());
    }

    #[test]
    fn a_grant_swapped_for_a_link_is_void() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("data")).unwrap();
        fs::write(root.path().join("secret"), "2").unwrap();
        let files = Files::new(Grants::Only(vec![granted(root.path(), "data", Access::Read)]));
        fs::rename(root.path().join("data"), root.path().join("moved")).unwrap();
        symlink(root.path(), root.path().join("data")).unwrap();
        assert_eq!(files.open(Path::new("data/secret")).err().unwrap().code, ErrorCode::Denied);
    }
}
