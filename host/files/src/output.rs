//! A result or a checkpoint replaces an earlier one whole or not at all. Its files are written to a staging
//! folder and synced. Renaming that folder commits them, and then they move into place.
//! Whoever next holds the lock discards a staging folder, and finishes moving a committed one.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, MetadataExt, OpenOptions};
use fthost_types::{Access, Bytes, Error, Reason, Result};

use crate::{Files, Folder};

const STAGING_DIR: &str = ".fthost-staging";
const COMMITTED_DIR: &str = ".fthost-committed";

/// A run's `output_dir`, locked against other runs for as long as this lives.
pub struct OutputDir {
    dir: Dir,
    /// The same folder, open in a way that can be locked and synced.
    handle: File,
    path: PathBuf,
    /// The same folder, to read from.
    pub folder: Folder,
}

impl OutputDir {
    /// Locks the folder, creating it if need be.
    pub fn create(files: &Files, path: &Path) -> Result<Self> {
        files.create_dir_all(path)?;
        Self::lock(files, path)
    }

    /// Locks the folder if it exists. A folder that may not be written is an error either way.
    pub fn existing(files: &Files, path: &Path) -> Result<Option<Self>> {
        match Self::lock(files, path) {
            Err(error) if error.is_not_found() => Ok(None),
            locked => locked.map(Some),
        }
    }

    fn lock(files: &Files, path: &Path) -> Result<Self> {
        let io_error = |cause| Error::io(path.display(), &cause);
        let dir = files.dir(path, Access::Write)?;
        let handle = dir.open(".").map_err(io_error)?.into_std();
        match handle.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let message = format!("{}: another run is writing here; give each its own output_dir", path.display());
                return Err(Error::invalid(Reason::OutputInUse, message));
            }
            Err(TryLockError::Error(cause)) => return Err(io_error(cause)),
        }
        let output = Self { dir, handle, path: path.to_owned(), folder: Folder::new(files.clone(), path) };
        output.finish_pending_work().map_err(io_error)?;
        Ok(output)
    }

    fn finish_pending_work(&self) -> io::Result<()> {
        self.clear_staging()?;
        if self.contains(COMMITTED_DIR) {
            let committed = self.dir.open_dir(COMMITTED_DIR)?;
            for entry in committed.entries()? {
                let (name, is_folder) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?.is_dir())))?;
                if is_folder && self.contains(&name) {
                    self.dir.rename(&name, &self.dir, STAGING_DIR)?;
                }
                committed.rename(&name, &self.dir, &name)?;
                self.clear_staging()?;
            }
            self.dir.remove_dir(COMMITTED_DIR)?;
            self.handle.sync_all()?;
        }
        Ok(())
    }

    fn clear_staging(&self) -> io::Result<()> {
        match self.dir.symlink_metadata(STAGING_DIR) {
            Ok(found) if found.is_dir() => self.dir.remove_dir_all(STAGING_DIR),
            Ok(_) => self.dir.remove_file(STAGING_DIR),
            Err(_) => Ok(()),
        }
    }

    /// Removes the folder `name`, if there is one. A part of it is never left under that name.
    pub fn remove_folder(&self, name: &str) -> Result<()> {
        let remove = || self.dir.rename(name, &self.dir, STAGING_DIR).and_then(|()| self.clear_staging());
        if self.contains(name) { remove().map_err(|cause| Error::io(self.place(name), &cause)) } else { Ok(()) }
    }

    /// How messages name the file `name` in here.
    pub fn place(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }

    pub fn contains(&self, name: impl AsRef<Path>) -> bool {
        self.dir.symlink_metadata(name).is_ok()
    }

    /// What `read` makes of each name in here that it accepts.
    pub fn list<T>(&self, read: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let entries = self.dir.entries().map_err(|cause| Error::io(self.path.display(), &cause))?;
        Ok(entries.flatten().filter_map(|entry| read(entry.file_name().to_str()?)).collect())
    }

    /// Fails now, not after hours of training, if the disk cannot take `needed` more.
    pub fn ensure_room(&self, needed: Bytes) -> Result<()> {
        let place = self.path.display();
        let disk = rustix::fs::fstatvfs(&self.handle).map_err(|cause| Error::io(&place, &cause.into()))?;
        let free = Bytes(disk.f_bavail.saturating_mul(disk.f_frsize));
        // Some network and FUSE file systems report no size at all.
        if disk.f_blocks > 0 && free < needed {
            let message =
                format!("{place}: no room on the disk: the results need {needed} and {free} is free; free some space");
            return Err(Error::failed(Reason::DiskFull, message));
        }
        Ok(())
    }

    /// Removes the file `name`, if there is one.
    pub fn discard(&self, name: &str) {
        let _ = self.dir.remove_file(name);
    }

    /// Creates a file that others may read as it grows, in place of any file or link of that name.
    pub fn start_file(&self, name: &str) -> Result<File> {
        self.discard(name);
        create_new(&self.dir, name).map_err(|cause| Error::io(self.place(name), &cause))
    }

    /// The same, but an earlier file is added to.
    pub fn continue_file(&self, name: &str) -> Result<File> {
        if !self.dir.symlink_metadata(name).is_ok_and(|found| found.is_file()) {
            return self.start_file(name);
        }
        let opened = self.dir.open_with(name, OpenOptions::new().append(true));
        Ok(opened.map_err(|cause| Error::io(self.place(name), &cause))?.into_std())
    }

    /// Whether `path` leads to this folder.
    pub fn is_at(&self, files: &Files, path: &Path) -> bool {
        let identity = |dir: &Dir| dir.dir_metadata().ok().map(|found| (found.dev(), found.ino()));
        files.dir(path, Access::Write).is_ok_and(|other| identity(&other) == identity(&self.dir))
    }

    /// For files at the top, or in a `folder` that replaces any other of its name.
    pub fn stage(&self, folder: Option<&str>) -> Result<Staging<'_>> {
        let staged = folder.map_or(STAGING_DIR.into(), |folder| Path::new(STAGING_DIR).join(folder));
        match self.dir.create_dir_all(&staged).and_then(|()| self.dir.open_dir(&staged)) {
            Ok(dir) => Ok(Staging { output: self, dir, folder: folder.unwrap_or_default().into() }),
            Err(cause) => {
                let _ = self.clear_staging();
                Err(Error::io(self.path.display(), &cause))
            }
        }
    }
}

pub(crate) fn create_new(dir: &Dir, name: &str) -> io::Result<File> {
    Ok(dir.open_with(name, OpenOptions::new().read(true).write(true).create_new(true))?.into_std())
}

/// Files that will appear together. Dropping it discards them.
pub struct Staging<'a> {
    output: &'a OutputDir,
    dir: Dir,
    /// Where the files will be, within the output.
    folder: PathBuf,
}

impl Staging<'_> {
    pub fn write(&self, name: &str, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        let place = self.folder.join(name);
        let write = || {
            if self.output.dir.symlink_metadata(&place).is_ok_and(|found| found.is_dir()) {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            let mut writer = BufWriter::new(create_new(&self.dir, name)?);
            fill(&mut writer)?;
            writer.into_inner()?.sync_all()
        };
        write().map_err(|cause| Error::io(self.output.path.join(&place).display(), &cause))
    }

    pub fn publish(self) -> Result<()> {
        let OutputDir { dir, handle, path, .. } = self.output;
        let publish = || {
            self.dir.open(".")?.sync_all()?;
            dir.open(STAGING_DIR)?.sync_all()?;
            dir.rename(STAGING_DIR, dir, COMMITTED_DIR)?;
            handle.sync_all()?;
            self.output.finish_pending_work()
        };
        publish().map_err(|cause| Error::io(path.display(), &cause))
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        // Gone already after `publish`. If it cannot be removed, the next holder tries again.
        let _ = self.output.clear_staging();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use fthost_types::Grants;

    use super::*;

    fn listing(path: &Path) -> Vec<(String, String)> {
        let describe =
            |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap());
        let mut files: Vec<_> = fs::read_dir(path).unwrap().flatten().map(describe).collect();
        files.sort();
        files
    }

    #[test]
    fn a_failed_write_leaves_the_earlier_result() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("a"), "old").unwrap();
        let output = OutputDir::create(&Files::new(Grants::Everything), root.path()).unwrap();
        let staging = output.stage(None).unwrap();
        staging.write("a", |file| file.write_all(b"new")).unwrap();
        let error = staging.write("b", |_| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
        drop(staging);
        assert_eq!(error.reason, Reason::DiskFull);
        assert_eq!(listing(root.path()), [("a".into(), "old".into())]);
    }

    #[test]
    fn locking_finishes_a_committed_result_and_discards_a_staged_one() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("a"), "old").unwrap();
        for (folder, name) in [(COMMITTED_DIR, "a"), (STAGING_DIR, "b")] {
            fs::create_dir(root.path().join(folder)).unwrap();
            fs::write(root.path().join(folder).join(name), "new").unwrap();
        }
        OutputDir::existing(&Files::new(Grants::Everything), root.path()).unwrap();
        assert_eq!(listing(root.path()), [("a".into(), "new".into())]);
    }

    #[test]
    fn a_folder_replaces_another_whole() {
        let root = tempfile::tempdir().unwrap();
        let output = OutputDir::create(&Files::new(Grants::Everything), root.path()).unwrap();
        for name in ["a", "b"] {
            let staging = output.stage(Some("inner")).unwrap();
            staging.write(name, |file| file.write_all(b"text")).unwrap();
            staging.publish().unwrap();
            assert_eq!(listing(&root.path().join("inner")), [(name.into(), "text".into())]);
        }
        output.remove_folder("inner").unwrap();
        assert_eq!(listing(root.path()), []);
    }

    #[test]
    fn two_runs_cannot_lock_one_folder() {
        let root = tempfile::tempdir().unwrap();
        let files = Files::new(Grants::Everything);
        let _first = OutputDir::create(&files, root.path()).unwrap();
        assert_eq!(OutputDir::create(&files, root.path()).err().unwrap().reason, Reason::OutputInUse);
    }
}
