//! Writes results and checkpoints atomically: each replaces an earlier one whole, or not at all.
//!
//! 1. The files are written to a staging folder, and synced.
//! 2. Renaming that folder commits them.
//! 3. The committed files are moved into place, one by one.
//!
//! After a crash, the next process to lock the output folder discards a staging folder, and finishes moving a committed
//! one.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, MetadataExt, OpenOptions};
use fthost_types::{Access, Bytes, Error, Reason, Result};

use crate::folder::Folder;
use crate::grants::{Files, create_new};

/// The folder for files that are still being written, and for folders that are being removed.
const STAGING_DIR: &str = ".fthost-staging";
/// The name that the staging folder gets once all its files are complete.
const COMMITTED_DIR: &str = ".fthost-committed";

/// A run's `output_dir`. It is locked against other runs until this value is dropped.
pub struct OutputDir {
    dir: Dir,
    /// A second handle on the folder, which can be locked and synced as `dir` cannot.
    handle: File,
    path: PathBuf,
    /// The output folder as a [`Folder`], for reading its files.
    pub folder: Folder,
}

impl OutputDir {
    /// Locks the folder at `path`, and first creates it if it is missing.
    pub fn create(files: &Files, path: &Path) -> Result<Self> {
        files.create_dir_all(path)?;
        Self::lock(files, path)
    }

    /// Locks the folder at `path`, or returns `None` if it does not exist. A path that the grants do not allow writing
    /// to is an error either way.
    pub fn open_if_exists(files: &Files, path: &Path) -> Result<Option<Self>> {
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

    /// Discards any staged files, and moves any committed files into place.
    fn finish_pending_work(&self) -> io::Result<()> {
        self.clear_staging()?;
        if !self.contains(COMMITTED_DIR) {
            return Ok(());
        }
        let committed = self.dir.open_dir(COMMITTED_DIR)?;
        for entry in committed.entries()? {
            let entry = entry?;
            let name = entry.file_name();
            // A rename cannot replace a folder that has files, so the old one is moved aside and removed afterwards.
            if entry.metadata()?.is_dir() && self.contains(&name) {
                self.dir.rename(&name, &self.dir, STAGING_DIR)?;
            }
            committed.rename(&name, &self.dir, &name)?;
            self.clear_staging()?;
        }
        self.dir.remove_dir(COMMITTED_DIR)?;
        self.handle.sync_all()
    }

    fn clear_staging(&self) -> io::Result<()> {
        match self.dir.symlink_metadata(STAGING_DIR) {
            Ok(found) if found.is_dir() => self.dir.remove_dir_all(STAGING_DIR),
            Ok(_) => self.dir.remove_file(STAGING_DIR),
            Err(_) => Ok(()),
        }
    }

    /// Removes the folder `name`, if there is one. It is renamed first, so that a crash never leaves a part of it under
    /// that name.
    pub fn remove_folder(&self, name: &str) -> Result<()> {
        if !self.contains(name) {
            return Ok(());
        }
        let io_error = |cause| Error::io(self.display_path(name), &cause);
        self.dir.rename(name, &self.dir, STAGING_DIR).map_err(io_error)?;
        self.clear_staging().map_err(io_error)
    }

    /// Returns the path of the entry `name` in this folder, as text for messages and reports.
    pub fn display_path(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }

    /// Returns whether the folder has an entry `name` of any kind, even a broken link.
    pub fn contains(&self, name: impl AsRef<Path>) -> bool {
        self.dir.symlink_metadata(name).is_ok()
    }

    /// Calls `read` on the name of each entry, in no particular order, and collects the values that it returns.
    pub fn list<T>(&self, read: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let entries = self.dir.entries().map_err(|cause| Error::io(self.path.display(), &cause))?;
        Ok(entries.flatten().filter_map(|entry| read(entry.file_name().to_str()?)).collect())
    }

    /// Checks that the disk has `needed` free, so that a run fails now and not after hours of training. It reserves
    /// nothing.
    pub fn check_free_space(&self, needed: Bytes) -> Result<()> {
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

    /// Removes the file `name` if there is one, and ignores any failure.
    pub fn remove_file(&self, name: &str) {
        let _ = self.dir.remove_file(name);
    }

    /// Creates the file `name` without staging, so that others can read it as it grows. It replaces any file or link of
    /// that name.
    pub fn create_file(&self, name: &str) -> Result<File> {
        self.remove_file(name);
        create_new(&self.dir, name).map_err(|cause| Error::io(self.display_path(name), &cause))
    }

    /// Opens the regular file `name` for appending. If there is none, it creates one as [`Self::create_file`] does.
    pub fn append_file(&self, name: &str) -> Result<File> {
        if !self.dir.symlink_metadata(name).is_ok_and(|found| found.is_file()) {
            return self.create_file(name);
        }
        match self.dir.open_with(name, OpenOptions::new().append(true)) {
            Ok(file) => Ok(file.into_std()),
            Err(cause) => Err(Error::io(self.display_path(name), &cause)),
        }
    }

    /// Returns whether `path` leads to this folder, by comparing device numbers and inodes.
    pub fn is_at(&self, files: &Files, path: &Path) -> bool {
        let identity = |dir: &Dir| dir.dir_metadata().ok().map(|found| (found.dev(), found.ino()));
        files.dir(path, Access::Write).is_ok_and(|other| identity(&other) == identity(&self.dir))
    }

    /// Starts a set of files that [`Staging::publish`] will put in place together.
    ///
    /// With a `folder`, they go into a subfolder that replaces any other of its name. With `None`, they go directly
    /// into the output folder.
    pub fn stage(&self, folder: Option<&str>) -> Result<Staging<'_>> {
        let staged = match folder {
            Some(folder) => Path::new(STAGING_DIR).join(folder),
            None => PathBuf::from(STAGING_DIR),
        };
        match self.dir.create_dir_all(&staged).and_then(|()| self.dir.open_dir(&staged)) {
            Ok(dir) => Ok(Staging { output: self, dir, folder: folder.unwrap_or_default().into() }),
            Err(cause) => {
                let _ = self.clear_staging();
                Err(Error::io(self.path.display(), &cause))
            }
        }
    }
}

/// A set of files that will appear in the output folder together. Dropping it unpublished discards them.
pub struct Staging<'a> {
    output: &'a OutputDir,
    /// The folder that the files are written to meanwhile.
    dir: Dir,
    /// The folder that the files will be published in, relative to the output folder.
    folder: PathBuf,
}

impl Staging<'_> {
    /// Creates the staged file `name`, lets `fill` write its contents, and syncs it to the disk.
    pub fn write(&self, name: &str, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        let destination = self.folder.join(name);
        let write = || {
            // A file cannot replace a folder, and after the commit it would be too late to fail.
            if self.output.dir.symlink_metadata(&destination).is_ok_and(|found| found.is_dir()) {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            let mut writer = BufWriter::new(create_new(&self.dir, name)?);
            fill(&mut writer)?;
            writer.into_inner()?.sync_all()
        };
        write().map_err(|cause| Error::io(self.output.path.join(&destination).display(), &cause))
    }

    /// Commits the staged files, and moves them into place.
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
        // After `publish` there is no staging folder. If one cannot be removed, the next process to lock tries again.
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
        OutputDir::open_if_exists(&Files::new(Grants::Everything), root.path()).unwrap();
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
