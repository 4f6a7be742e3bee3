//! The worker's view of one cached commit. It decides when the hub must be asked, and what may be used offline.

use std::cell::Cell;
use std::fs;

use fthost_data::TOKENIZER_FILES;
use fthost_types::{Error, Reason, Result};
use serde_json::Value;

use crate::cache::{CommitCache, FileState, RepoCache, read_json};
use crate::repo::Repo;
use crate::reporter::Reporter;
use crate::request::{DownloadRequest, FileSelection, is_listed_extra};

/// The tokenizer files that are not read if there is a `tokenizer.json`. Other clients often leave them out.
const OTHER_VOCABULARIES: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];
/// The most bytes of file names in one request, which has to fit in a command-line argument.
const MAX_REQUEST_BYTES: usize = 100_000;
/// The offline reason for a hub that accepts no connection.
pub const HUB_UNREACHABLE: &str = "the hub cannot be reached";

/// Returns the error for a repository that needs a download which is impossible. `offline_reason` is a clause that
/// follows "while".
pub fn not_cached_error(repo: &Repo, offline_reason: &str) -> Error {
    let message = format!("{repo}: is not a folder, and not wholly in the hub's cache while {offline_reason}");
    Error::invalid(Reason::NotFound, message)
}

/// One commit of a repository in the cache, which downloads its missing files on demand.
pub struct Snapshot {
    pub cache: CommitCache,
    /// Whether this run has already found that the hub accepts no connection.
    is_unreachable: Cell<bool>,
}

/// The config and tokenizer files that a snapshot lacks.
#[derive(Default)]
struct MissingFiles {
    /// Whether every file is verified or known not to exist, so that the hub need not be asked.
    is_resolved: bool,
    /// The first file that a run needs, and that is missing or damaged.
    required: Option<(String, FileState)>,
    /// The files that would matter if the hub has them, and missing code that only an export needs.
    uncertain: Vec<String>,
}

impl Snapshot {
    pub fn at(cache: CommitCache) -> Self {
        Self { cache, is_unreachable: Cell::new(false) }
    }

    /// Returns the snapshot of a model or an adapter at `revision`, after downloading any of its small files that are
    /// missing. Those are `config`, the tokenizer's files, and those of `others` that exist.
    pub fn with_config_files(
        repo: &Repo,
        revision: &str,
        config: &str,
        others: &[&str],
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let repo_cache = RepoCache::of(repo);
        let optional: Vec<_> = others.iter().copied().chain(TOKENIZER_FILES).map(str::to_owned).collect();
        let inspect_cache = || -> Result<Option<(Self, MissingFiles)>> {
            let Some(commit) = repo_cache.commit_of(revision) else { return Ok(None) };
            let snapshot = Self::at(repo_cache.at_commit(&commit));
            let missing = snapshot.missing_files(config, &optional, reporter)?;
            Ok(Some((snapshot, missing)))
        };

        match (inspect_cache()?, repo_cache.offline_reason()) {
            (Some((snapshot, missing)), _) if missing.is_resolved => return Ok(snapshot),
            (Some((snapshot, missing)), Some(offline_reason)) => {
                return snapshot.use_offline(missing, &offline_reason, reporter);
            }
            (None, Some(offline_reason)) => return Err(not_cached_error(repo, &offline_reason)),
            (_, None) => {}
        }

        let selection = FileSelection::ConfigFiles {
            revision: revision.to_owned(),
            config: config.to_owned(),
            optional: optional.clone(),
        };
        let downloaded = DownloadRequest { repo: repo.clone(), selection }.run(reporter);
        match (downloaded, inspect_cache()?) {
            (Ok(()), Some((snapshot, _))) => Ok(snapshot),
            (Ok(()), None) => Err(Error::failed(Reason::Hub, format!("{repo}: was removed from the cache meanwhile"))),
            (Err(failure), Some((snapshot, missing))) if failure.is_unreachable && missing.required.is_none() => {
                snapshot.is_unreachable.set(true);
                snapshot.use_offline(missing, HUB_UNREACHABLE, reporter)
            }
            // A cache that another client filled goes on working if, say, its token is no longer set.
            (Err(failure), Some((snapshot, missing)))
                if missing.required.is_none() && missing.uncertain.is_empty() && snapshot.cache.listing.is_none() =>
            {
                reporter.notice(format!("{}. The cached files are used as they are", failure.error));
                Ok(snapshot)
            }
            (Err(failure), Some((snapshot, _))) if failure.error.is_not_found() => {
                let message = format!(
                    "{}. The cache has the commit {} in part; to take the newest instead, remove {}",
                    failure.error,
                    snapshot.cache.commit,
                    repo_cache.folder.display()
                );
                Err(Error { message, ..failure.error })
            }
            (Err(failure), _) => Err(failure.error),
        }
    }

    /// Finds which of `config`, the `optional` files and the listed extras the cache lacks.
    fn missing_files(&self, config: &str, optional: &[String], reporter: &dyn Reporter) -> Result<MissingFiles> {
        let cache = &self.cache;
        let mut missing = MissingFiles { is_resolved: cache.listing.is_some(), ..MissingFiles::default() };
        let has_tokenizer_json = cache.path("tokenizer.json").exists();
        let extras = cache.listed_files().filter(|file| is_listed_extra(file));
        for file in [config].into_iter().chain(optional.iter().chain(extras).map(String::as_str)) {
            // The config is required, so it counts as missing even if the hub may not have it.
            let state = match cache.inspect(file, reporter)? {
                FileState::NotOnHub | FileState::Unknown if file == config => FileState::NotDownloaded,
                state => state,
            };
            missing.is_resolved &= state.is_resolved();
            match state {
                FileState::Verified | FileState::Unverified | FileState::NotOnHub => {}
                FileState::NotDownloaded | FileState::Unknown
                    if has_tokenizer_json && OTHER_VOCABULARIES.contains(&file) => {}
                FileState::Unknown if cache.listing.is_some() => {}
                FileState::Unknown => missing.uncertain.push(file.to_owned()),
                FileState::NotDownloaded if file.ends_with(".py") => missing.uncertain.push(file.to_owned()),
                FileState::NotDownloaded | FileState::Damaged => {
                    missing.required.get_or_insert((file.to_owned(), state));
                }
            }
        }
        if cache.listing.is_none() && self.lacks_code(config) {
            missing.uncertain.push("the .py files that an export carries".to_owned());
        }
        Ok(missing)
    }

    /// Returns whether `config` refers to the model's own Python code, and the snapshot has none.
    fn lacks_code(&self, config: &str) -> bool {
        let names_code = read_json::<Value>(&self.cache.path(config)).is_some_and(|keys| keys["auto_map"].is_object());
        let mut entries = fs::read_dir(self.cache.path("")).into_iter().flatten().flatten();
        names_code && !entries.any(|entry| entry.file_name().to_string_lossy().ends_with(".py"))
    }

    /// Accepts the snapshot as it is, unless a required file is missing. Uncertain files get a notice.
    fn use_offline(self, missing: MissingFiles, offline_reason: &str, reporter: &dyn Reporter) -> Result<Self> {
        if let Some((file, state)) = missing.required {
            return Err(self.unusable_error(&file, state, offline_reason));
        }
        if !missing.uncertain.is_empty() {
            reporter.notice(format!(
                "{}: the hub may have files that the cache lacks, and they are left out while {offline_reason}: \
                 {}. One run with the hub settles this",
                self.cache.repo_cache.repo,
                missing.uncertain.join(", ")
            ));
        }
        Ok(self)
    }

    /// Returns the error for a required `file` that is missing or damaged, and cannot be downloaded.
    fn unusable_error(&self, file: &str, state: FileState, offline_reason: &str) -> Error {
        let error = not_cached_error(&self.cache.repo_cache.repo, offline_reason);
        let fault = if state == FileState::Damaged { "does not match its hash" } else { "is missing" };
        let message = format!("{error}: {} {fault}. One run with the hub repairs it", self.cache.path(file).display());
        Error { message, ..error }
    }

    /// Returns why the hub cannot be asked, as a clause that follows "while", or `None` if it can be.
    pub fn offline_reason(&self) -> Option<String> {
        let unreachable = || self.is_unreachable.get().then(|| HUB_UNREACHABLE.to_owned());
        self.cache.repo_cache.offline_reason().or_else(unreachable)
    }

    /// Downloads and verifies `file` if the hub has it. Returns whether the cache now has it.
    pub fn fetch_if_exists(&self, file: &str, reporter: &dyn Reporter) -> Result<bool> {
        self.download_unresolved(&[file.to_owned()], reporter)?;
        Ok(self.cache.path(file).exists())
    }

    /// Downloads and verifies all of `files`. One that is still missing afterwards is an error.
    pub fn require(&self, files: &[String], reporter: &dyn Reporter) -> Result<()> {
        self.download_unresolved(files, reporter)?;
        let Some(file) = files.iter().find(|file| !self.cache.path(file).exists()) else { return Ok(()) };
        Err(match self.offline_reason() {
            Some(offline_reason) => self.unusable_error(file, FileState::NotDownloaded, &offline_reason),
            None => {
                Error::invalid(Reason::NotFound, format!("{}: the hub has no file {file}", self.cache.repo_cache.repo))
            }
        })
    }

    /// Downloads those of `files` that are not resolved. If the hub cannot be asked, a file that is known to be missing
    /// or damaged is an error.
    pub fn download_unresolved(&self, files: &[String], reporter: &dyn Reporter) -> Result<()> {
        let mut unresolved = Vec::new();
        let mut required = None;
        for file in files {
            let state = self.cache.inspect(file, reporter)?;
            if !state.is_resolved() {
                unresolved.push(file.clone());
            }
            if matches!(state, FileState::NotDownloaded | FileState::Damaged) {
                required.get_or_insert((file, state));
            }
        }
        if let Some(offline_reason) = self.offline_reason() {
            if let Some((file, state)) = required {
                return Err(self.unusable_error(file, state, &offline_reason));
            }
            return Ok(());
        }
        let longest = unresolved.iter().map(String::len).max().unwrap_or_default();
        // In JSON, each name also takes two quotes and a comma.
        let files_per_request = (MAX_REQUEST_BYTES / (longest + 3)).max(1);
        for batch in unresolved.chunks(files_per_request) {
            let selection = FileSelection::Files { commit: self.cache.commit.clone(), files: batch.to_vec() };
            let request = DownloadRequest { repo: self.cache.repo_cache.repo.clone(), selection };
            match request.run(reporter) {
                Ok(()) => {}
                Err(failure) if failure.is_unreachable && required.is_none() => {
                    self.is_unreachable.set(true);
                    break;
                }
                Err(failure) => return Err(failure.error),
            }
        }
        Ok(())
    }
}
