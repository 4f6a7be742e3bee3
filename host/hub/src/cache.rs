//! One repository's folder in the hub's cache. All but `fthost/` is laid out as `huggingface_hub` does it.
//!
//! ```text
//! blobs/<etag>                    a file's contents; `<etag>.incomplete` until they are verified
//! snapshots/<commit>/<file>       a link to the blob
//! refs/<revision>                 the commit that a branch or tag stood at
//! .no_exist/<commit>/<file>       marks a file that the hub does not have
//! trees/<commit>.json             Python's listing of all files, which fthost only reads
//! fthost/listings/<commit>.json   fthost's listing of a model's files
//! fthost/verified/<commit>/<file> the size and time that the file had when it was verified
//! fthost/splits/                  which files make up each split of a dataset
//! fthost/damaged/                 small files that failed verification
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fthost_files::{Files, Folder};
use fthost_types::{Bytes, Error, Grants, Result};
use rustix::fs::Access;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::Reporter;
use crate::checksum::Checksum;
use crate::environment;
use crate::progress::FileProgress;
use crate::repo::{Repo, is_safe_name, is_safe_path};

/// The version of all that fthost adds to the cache.
pub const FORMAT_VERSION: u64 = 1;
const PYTHON_TREE_VERSION: u64 = 1;
const PARTIAL_SUFFIX: &str = ".incomplete";
/// A file up to this size is quick to hash and cheap to keep. Every tokenizer is one.
const SMALL_FILE: Bytes = Bytes::mib(64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileState {
    /// The file is there, and has passed its checks.
    Verified,
    /// The file is there, but only the hub can say what it should hold.
    Unverified,
    /// The file is there, and does not match its hash.
    Damaged,
    /// The hub has the file, and the cache does not.
    NotDownloaded,
    /// The hub has no such file.
    NotOnHub,
    /// The cache does not record whether the hub has the file.
    Unknown,
}

impl FileState {
    /// Whether the hub need never be asked about the file again.
    pub fn is_resolved(self) -> bool {
        matches!(self, Self::Verified | Self::NotOnHub)
    }
}

#[derive(Clone)]
pub struct RepoCache {
    pub repo: Repo,
    pub folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn of(repo: &Repo) -> Self {
        let root = environment::cache_root();
        let name = format!("{}--{}", repo.kind.plural(), repo.name.replace('/', "--"));
        Self { repo: repo.clone(), folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    /// Why nothing can be downloaded into this cache, if that is so. The text continues a sentence.
    pub fn offline_reason(&self) -> Option<String> {
        if let Some(variable) = environment::offline_variable() {
            return Some(format!("{variable} is set"));
        }
        let is_read_only = self.folder.exists() && rustix::fs::access(&self.folder, Access::WRITE_OK).is_err();
        is_read_only.then(|| format!("{} is read-only", self.folder.display()))
    }

    /// The commit that `revision` stood at when it was first downloaded.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        match fs::read_to_string(self.folder.join("refs").join(revision)) {
            Ok(commit) => Some(commit.trim().to_owned()).filter(|commit| is_safe_name(commit)),
            Err(_) => self.folder.join("snapshots").join(revision).is_dir().then(|| revision.to_owned()),
        }
    }

    pub fn write_ref(&self, revision: &str, commit: &str) -> Result<()> {
        self.write(&self.folder.join("refs").join(revision), commit)
    }

    pub fn at_commit(&self, commit: &str) -> CommitCache {
        #[derive(Deserialize)]
        struct PythonTree {
            format_version: u64,
            files: BTreeMap<String, IgnoredAny>,
        }
        let tree = read_json::<PythonTree>(&self.folder.join(format!("trees/{commit}.json")))
            .filter(|tree| tree.format_version == PYTHON_TREE_VERSION);
        let has_python_tree = tree.is_some();
        let listing = match tree {
            Some(tree) => Some(tree.files.into_keys().collect()),
            None => read_json::<SavedListing>(&self.listing_path(commit))
                .filter(|saved| saved.format_version == FORMAT_VERSION)
                .map(|saved| saved.files),
        };
        let listing = listing.filter(|files: &BTreeSet<String>| files.iter().all(|file| is_safe_path(file)));
        let is_listing_final = has_python_tree && listing.is_some();
        CommitCache { repo_cache: self.clone(), commit: commit.to_owned(), listing, is_listing_final }
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(format!("fthost/listings/{commit}.json"))
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}{PARTIAL_SUFFIX}"))
    }

    /// Opens the file that a process locks while it downloads the blob. Python locks the same one.
    pub fn open_lock(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        File::options().create(true).append(true).open(&path).map_err(|cause| Error::io(path.display(), &cause))
    }

    /// Removes the partial files that no process is downloading. One that cannot be removed harms no run.
    pub fn remove_abandoned_partials(&self) {
        for entry in fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(PARTIAL_SUFFIX)) else { continue };
            // Python calls its own `<etag>.<random>.incomplete`.
            let etag = stem.split('.').next().filter(|first| Checksum::of_etag(first).is_some()).unwrap_or(stem);
            if let Ok(lock) = self.open_lock(etag)
                && lock.try_lock().is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Replaces the file at `path` whole or not at all.
    pub fn write(&self, path: &Path, contents: &str) -> Result<()> {
        create_parent(path)?;
        let write = || -> io::Result<()> {
            let staging = self.folder.join("fthost");
            fs::create_dir_all(&staging)?;
            // The umask decides who may read it, as for any other file in a shared cache.
            let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(staging)?;
            file.write_all(contents.as_bytes())?;
            file.persist(path)?;
            Ok(())
        };
        write().map_err(|cause| Error::io(path.display(), &cause))
    }
}

#[derive(Serialize, Deserialize)]
struct SavedListing {
    format_version: u64,
    files: BTreeSet<String>,
}

/// What the cache holds and knows of one commit.
pub struct CommitCache {
    pub repo_cache: RepoCache,
    pub commit: String,
    /// The names of the commit's files, if they are known.
    pub listing: Option<BTreeSet<String>>,
    /// Whether a file that is not listed counts as absent. Python records absence in no other way after it has
    /// downloaded a whole repository. Under fthost's own listing, the hub is still asked for the file by name.
    is_listing_final: bool,
}

impl CommitCache {
    fn path_under(&self, top: &str, file: &str) -> PathBuf {
        self.repo_cache.folder.join(top).join(&self.commit).join(file)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.path_under("snapshots", file)
    }

    pub fn folder(&self) -> Result<Folder> {
        Files::new(Grants::Everything).folder(&self.repo_cache.folder.join("snapshots").join(&self.commit))
    }

    pub fn create_folders(&self) -> Result<()> {
        create_parent(&self.path("any"))?;
        create_parent(&self.repo_cache.blob("any"))
    }

    pub fn is_listed(&self, file: &str) -> bool {
        self.listing.as_ref().is_some_and(|listing| listing.contains(file))
    }

    pub fn save_listing(&mut self, files: BTreeSet<String>) -> Result<()> {
        let saved = SavedListing { format_version: FORMAT_VERSION, files };
        self.repo_cache.write(&self.repo_cache.listing_path(&self.commit), &serde_json::json!(saved).to_string())?;
        self.listing = Some(saved.files);
        Ok(())
    }

    /// Finds the state of `file`. A file is hashed only if it is new to fthost, or has changed since.
    pub fn inspect(&self, file: &str, reporter: &dyn Reporter) -> Result<FileState> {
        let path = self.path(file);
        let metadata = match fs::metadata(&path) {
            Ok(metadata) => metadata,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(self.state_of_uncached(file)),
            Err(cause) => return Err(Error::io(path.display(), &cause)),
        };
        let stamp_path = self.path_under("fthost/verified", file);
        if fs::read_to_string(stamp_path).is_ok_and(|saved| saved == verification_stamp(&metadata)) {
            return Ok(FileState::Verified);
        }
        let etag = fs::read_link(&path).ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
        let Some(checksum) = etag.as_deref().and_then(Checksum::of_etag) else { return Ok(FileState::Unverified) };
        // In a read-only cache the result cannot be recorded, and every run would hash all the weights again.
        let is_read_only = rustix::fs::access(&self.repo_cache.folder, Access::WRITE_OK).is_err();
        if is_read_only && Bytes(metadata.len()) > SMALL_FILE {
            return Ok(FileState::Unverified);
        }
        let mut progress =
            FileProgress::new(reporter, format!("checking {}/{file}", self.repo_cache.repo), Bytes::ZERO);
        let matches = checksum.matches(&path, || progress.report_if_due(Bytes::ZERO));
        if !matches.map_err(|cause| Error::io(path.display(), &cause))? {
            return Ok(FileState::Damaged);
        }
        // If the result cannot be recorded, as on a full disk, the next run only hashes the file again.
        let _ = self.mark_verified(file);
        Ok(FileState::Verified)
    }

    fn state_of_uncached(&self, file: &str) -> FileState {
        // A link with no blob is what remains of a damaged file.
        if self.is_listed(file) || self.path(file).is_symlink() {
            FileState::NotDownloaded
        } else if self.is_listing_final || self.path_under(".no_exist", file).exists() {
            FileState::NotOnHub
        } else {
            FileState::Unknown
        }
    }

    pub fn mark_verified(&self, file: &str) -> Result<()> {
        let path = self.path(file);
        let metadata = fs::metadata(&path).map_err(|cause| Error::io(path.display(), &cause))?;
        self.repo_cache.write(&self.path_under("fthost/verified", file), &verification_stamp(&metadata))
    }

    pub fn mark_absent(&self, file: &str) -> Result<()> {
        self.repo_cache.write(&self.path_under(".no_exist", file), "")
    }

    /// Makes `file` a link to a verified blob.
    pub fn link(&self, file: &str, etag: &str) -> Result<()> {
        let path = self.path(file);
        let target = PathBuf::from(format!("../../{}blobs/{etag}", "../".repeat(file.matches('/').count())));
        create_parent(&path)?;
        if fs::read_link(&path).is_ok_and(|present| present != target) {
            remove_if_present(&path)?;
        }
        match symlink(&target, &path) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(Error::io(path.display(), &cause)),
            _ => self.mark_verified(file),
        }
    }

    /// Takes the wrong contents of `file` out of the cache. A small file may hold a user's edit, so it is kept, and
    /// its new path is returned.
    pub fn discard(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.path(file);
        let is_small = fs::metadata(&path).is_ok_and(|metadata| Bytes(metadata.len()) <= SMALL_FILE);
        let kept = is_small.then(|| self.path_under("fthost/damaged", file));
        if let Some(kept) = &kept {
            create_parent(kept)?;
            fs::copy(&path, kept).map_err(|cause| Error::io(kept.display(), &cause))?;
        }
        match fs::read_link(&path).ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned())) {
            Some(etag) if self.repo_cache.blob(&etag).exists() => remove_if_present(&self.repo_cache.blob(&etag))?,
            _ => remove_if_present(&path)?,
        }
        Ok(kept)
    }
}

fn verification_stamp(metadata: &Metadata) -> String {
    format!("{FORMAT_VERSION} {} {}.{:09}", metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

/// Returns `None` for a record that is missing or unreadable. The hub can always give it again.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()
}

fn create_parent(path: &Path) -> Result<()> {
    let Some(parent) = path.parent() else { return Ok(()) };
    fs::create_dir_all(parent).map_err(|cause| Error::io(parent.display(), &cause))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io(path.display(), &cause)),
        _ => Ok(()),
    }
}
