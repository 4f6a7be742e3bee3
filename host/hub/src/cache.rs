//! One repository's folder in the hub's cache. Apart from `fthost/`, the layout is that of `huggingface_hub`.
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

use crate::checksum::Checksum;
use crate::environment;
use crate::progress::FileProgress;
use crate::repo::{Repo, is_safe_name, is_safe_path};
use crate::reporter::Reporter;

/// The format version of all the files that fthost adds to the cache.
pub const FORMAT_VERSION: u64 = 1;
/// The format version of Python's `trees/<commit>.json` that fthost can read.
const PYTHON_TREE_VERSION: u64 = 1;
const PARTIAL_SUFFIX: &str = ".incomplete";
/// The size up to which a file is quick to hash and cheap to keep. Every tokenizer is within it.
const SMALL_FILE: Bytes = Bytes::mib(64);

/// What the cache knows about one file of a commit.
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
    /// Returns whether the hub need never be asked about the file again.
    pub fn is_resolved(self) -> bool {
        matches!(self, Self::Verified | Self::NotOnHub)
    }
}

/// One repository's folder in the cache. The folder may not exist yet.
#[derive(Clone)]
pub struct RepoCache {
    pub repo: Repo,
    pub folder: PathBuf,
    /// The folder of the lock files for this repository's blobs.
    locks: PathBuf,
}

impl RepoCache {
    pub fn of(repo: &Repo) -> Self {
        let root = environment::cache_root();
        let name = format!("{}--{}", repo.kind.plural(), repo.name.replace('/', "--"));
        Self { repo: repo.clone(), folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    /// Returns why nothing can be downloaded into this cache, as a clause that follows "while", or `None` if downloads
    /// are possible.
    pub fn offline_reason(&self) -> Option<String> {
        if let Some(variable) = environment::offline_variable() {
            return Some(format!("{variable} is set"));
        }
        let is_read_only = self.folder.exists() && !self.is_writable();
        is_read_only.then(|| format!("{} is read-only", self.folder.display()))
    }

    fn is_writable(&self) -> bool {
        rustix::fs::access(&self.folder, Access::WRITE_OK).is_ok()
    }

    /// Returns the commit that `revision` pointed to when it was first downloaded, or `None` if it is not cached.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        match fs::read_to_string(self.folder.join("refs").join(revision)) {
            Ok(commit) => Some(commit.trim().to_owned()).filter(|commit| is_safe_name(commit)),
            // A revision with no ref may be a commit itself.
            Err(_) => self.folder.join("snapshots").join(revision).is_dir().then(|| revision.to_owned()),
        }
    }

    /// Records that the branch or tag `revision` points to `commit`.
    pub fn write_ref(&self, revision: &str, commit: &str) -> Result<()> {
        self.write(&self.folder.join("refs").join(revision), commit)
    }

    /// Returns the cache of one commit, with its listing of files if Python or fthost saved one.
    pub fn at_commit(&self, commit: &str) -> CommitCache {
        let python_listing = self.read_python_listing(commit);
        let has_python_listing = python_listing.is_some();
        let listing = python_listing.or_else(|| self.read_own_listing(commit));
        let listing = listing.filter(|files| files.iter().all(|file| is_safe_path(file)));
        let is_listing_final = has_python_listing && listing.is_some();
        CommitCache { repo_cache: self.clone(), commit: commit.to_owned(), listing, is_listing_final }
    }

    fn read_python_listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct PythonTree {
            format_version: u64,
            files: BTreeMap<String, IgnoredAny>,
        }
        let tree: PythonTree = read_json(&self.folder.join(format!("trees/{commit}.json")))?;
        (tree.format_version == PYTHON_TREE_VERSION).then(|| tree.files.into_keys().collect())
    }

    fn read_own_listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        let saved: SavedListing = read_json(&self.listing_path(commit))?;
        (saved.format_version == FORMAT_VERSION).then_some(saved.files)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(format!("fthost/listings/{commit}.json"))
    }

    /// Returns the path of the file contents that have this ETag.
    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Returns the path that a blob has while it is being downloaded.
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
        let Ok(entries) = fs::read_dir(self.folder.join("blobs")) else { return };
        for entry in entries.flatten() {
            let name = entry.file_name();
            let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(PARTIAL_SUFFIX)) else { continue };
            // Python names its partial files `<etag>.<random>.incomplete`.
            let etag = stem.split('.').next().filter(|first| Checksum::of_etag(first).is_some()).unwrap_or(stem);
            if let Ok(lock) = self.open_lock(etag)
                && lock.try_lock().is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Replaces the file at `path` atomically.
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

/// The contents of `fthost/listings/<commit>.json`.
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
    /// Returns the path `<top>/<commit>/<file>` in the repository's folder.
    fn path_under(&self, top: &str, file: &str) -> PathBuf {
        self.repo_cache.folder.join(top).join(&self.commit).join(file)
    }

    /// Returns the path of `file` in the snapshot, whether or not it exists.
    pub fn path(&self, file: &str) -> PathBuf {
        self.path_under("snapshots", file)
    }

    /// Returns the snapshot's folder, to read from without any grant.
    pub fn folder(&self) -> Result<Folder> {
        Files::new(Grants::Everything).folder(&self.repo_cache.folder.join("snapshots").join(&self.commit))
    }

    /// Creates the folders for the snapshot and for the blobs.
    pub fn create_folders(&self) -> Result<()> {
        create_parent(&self.path("any"))?;
        create_parent(&self.repo_cache.blob("any"))
    }

    /// Returns the names of the commit's files, or none if there is no listing.
    pub fn listed_files(&self) -> impl Iterator<Item = &String> {
        self.listing.iter().flatten()
    }

    /// Returns whether there is a listing, and it has `file`.
    pub fn is_listed(&self, file: &str) -> bool {
        self.listing.as_ref().is_some_and(|listing| listing.contains(file))
    }

    /// Records that `files` are all the files of this commit.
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
        let etag = linked_etag(&path);
        let Some(checksum) = etag.as_deref().and_then(Checksum::of_etag) else { return Ok(FileState::Unverified) };
        // In a read-only cache the result cannot be recorded, and every run would hash all the weights again.
        if !self.repo_cache.is_writable() && Bytes(metadata.len()) > SMALL_FILE {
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

    /// Records that `file` is verified, so that it is not hashed again until its size or its time changes.
    pub fn mark_verified(&self, file: &str) -> Result<()> {
        let path = self.path(file);
        let metadata = fs::metadata(&path).map_err(|cause| Error::io(path.display(), &cause))?;
        self.repo_cache.write(&self.path_under("fthost/verified", file), &verification_stamp(&metadata))
    }

    /// Records that the hub has no such file at this commit.
    pub fn mark_absent(&self, file: &str) -> Result<()> {
        self.repo_cache.write(&self.path_under(".no_exist", file), "")
    }

    /// Makes `file` a link to a verified blob.
    pub fn link(&self, file: &str, etag: &str) -> Result<()> {
        let path = self.path(file);
        // The link is relative, so it climbs out of the file's own folders and then out of `snapshots/<commit>`.
        let depth = file.matches('/').count();
        let target = PathBuf::from(format!("../../{}blobs/{etag}", "../".repeat(depth)));
        create_parent(&path)?;
        if fs::read_link(&path).is_ok_and(|present| present != target) {
            remove_if_present(&path)?;
        }
        match symlink(&target, &path) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(Error::io(path.display(), &cause)),
            _ => self.mark_verified(file),
        }
    }

    /// Removes the wrong contents of `file` from the cache. A small file may hold a user's edit, so it is backed up
    /// first, and the path of the backup is returned.
    pub fn discard(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.path(file);
        let is_small = fs::metadata(&path).is_ok_and(|metadata| Bytes(metadata.len()) <= SMALL_FILE);
        let backup = is_small.then(|| self.path_under("fthost/damaged", file));
        if let Some(backup) = &backup {
            create_parent(backup)?;
            fs::copy(&path, backup).map_err(|cause| Error::io(backup.display(), &cause))?;
        }
        match linked_etag(&path) {
            Some(etag) if self.repo_cache.blob(&etag).exists() => remove_if_present(&self.repo_cache.blob(&etag))?,
            _ => remove_if_present(&path)?,
        }
        Ok(backup)
    }
}

/// Returns the ETag of the blob that `path` links to, or `None` if it is not a link.
fn linked_etag(path: &Path) -> Option<String> {
    let blob = fs::read_link(path).ok()?;
    Some(blob.file_name()?.to_str()?.to_owned())
}

/// Returns the text that records a file's size and modification time when it is verified.
fn verification_stamp(metadata: &Metadata) -> String {
    format!("{FORMAT_VERSION} {} {}.{:09}", metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

/// Reads a JSON record from the cache. Returns `None` if it is missing or unreadable, since the hub can always give it
/// again.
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
