//! The main code of the download process, which serves one [`DownloadRequest`]. It also exits if its worker does.

use std::collections::BTreeSet;

use fthost_data::HubDataset;
use fthost_types::{Bytes, Error, Reason, Result};

use crate::cache::{CommitCache, FileState, RepoCache};
use crate::client::Client;
use crate::reporter::Reporter;
use crate::request::{DownloadRequest, FileSelection, is_listed_extra};
use crate::split_manifest::SplitManifest;
use crate::transfer::{Transfer, check_disk};

/// Downloads the files that `request` asks for. `request` is the JSON that a worker passed to this process.
pub fn serve(request: &str, reporter: &dyn Reporter) -> Result<()> {
    let DownloadRequest { repo, selection } = serde_json::from_str(request)
        .map_err(|cause| Error::failed(Reason::Internal, format!("the download process got a bad request: {cause}")))?;
    let download = Download { client: Client::new(&repo, reporter)?, repo_cache: RepoCache::of(&repo), reporter };
    match selection {
        FileSelection::ConfigFiles { revision, config, optional } => {
            download.fetch_config_files(&revision, &config, &optional)
        }
        FileSelection::Files { commit, files } => download.fetch_files(&download.repo_cache.at_commit(&commit), &files),
        FileSelection::Split { commit, dataset } => download.fetch_split(commit.as_deref(), &dataset),
    }
}

/// The download from one repository into its cache.
struct Download<'a> {
    client: Client<'a>,
    repo_cache: RepoCache,
    reporter: &'a dyn Reporter,
}

impl Download<'_> {
    /// Serves [`FileSelection::ConfigFiles`].
    fn fetch_config_files(&self, revision: &str, config: &str, optional: &[String]) -> Result<()> {
        let pinned = self.repo_cache.commit_of(revision);
        let cached = pinned.as_deref().map(|commit| self.repo_cache.at_commit(commit));
        let cache = match cached {
            Some(cache) if cache.listing.is_some() => cache,
            _ => self.fetch_listing(pinned.as_deref().unwrap_or(revision), config)?,
        };
        self.fetch_files(&cache, &[config.to_owned()])?;
        if !cache.path(config).exists() {
            let message = format!("{}: is not a folder, and on the hub it has no {config}", self.repo_cache.repo);
            return Err(Error::invalid(Reason::NotFound, message));
        }
        let extras = cache.listed_files().filter(|file| is_listed_extra(file));
        self.fetch_files(&cache, optional.iter().chain(extras))?;
        // The ref comes last, so that a first download which stops early is never taken for a cached model.
        if pinned.is_none() && revision != cache.commit {
            self.repo_cache.write_ref(revision, &cache.commit)?;
        }
        Ok(())
    }

    /// Asks the hub for the commit of `revision`, and records which files that commit has.
    fn fetch_listing(&self, revision: &str, config: &str) -> Result<CommitCache> {
        if let Some(listing) = self.client.listing(revision)? {
            let mut cache = self.repo_cache.at_commit(&listing.commit);
            cache.create_folders()?;
            cache.save_listing(listing.files)?;
            return Ok(cache);
        }
        // A mirror may have no listing. The headers of the config file then give the commit.
        let metadata = self.client.metadata(revision, config)?.ok_or_else(|| self.client.not_found())?;
        let commit = metadata.commit.ok_or_else(|| self.client.malformed(&format!("names no commit for {config}")))?;
        self.reporter.notice(format!(
            "{}: HF_ENDPOINT does not list its files, so any additional chat templates and .py files are left out",
            self.repo_cache.repo
        ));
        Ok(self.repo_cache.at_commit(&commit))
    }

    /// Serves [`FileSelection::Split`], and records the split's files in a manifest.
    fn fetch_split(&self, commit: Option<&str>, dataset: &HubDataset) -> Result<()> {
        let listing = self.client.listing(commit.unwrap_or("main"))?.ok_or_else(|| self.client.not_found())?;
        let paths = listing.files.iter().cloned().collect();
        let files = dataset.select(&listing.repo_card, paths, |text| self.reporter.notice(text))?;
        let mut cache = self.repo_cache.at_commit(&listing.commit);
        cache.listing = Some(listing.files);
        self.fetch_files(&cache, &files)?;
        SplitManifest::new(listing.commit, files).write(&self.repo_cache, dataset)?;
        self.repo_cache.remove_abandoned_partials();
        Ok(())
    }

    /// Resolves each of `files`: afterwards it is verified, or known not to exist.
    ///
    /// The hub is asked for every size first, so that a download which cannot fit on the disk never starts.
    fn fetch_files<'f>(&self, cache: &CommitCache, files: impl IntoIterator<Item = &'f String>) -> Result<()> {
        cache.create_folders()?;
        let mut transfers = Vec::new();
        for file in BTreeSet::from_iter(files) {
            if let Some(transfer) = self.plan_transfer(cache, file)? {
                transfers.push(transfer);
            }
        }
        let sizes: Vec<_> = transfers.iter().map(Transfer::remaining).collect();
        let mut queued_bytes: Bytes = sizes.iter().copied().sum();
        check_disk(&self.repo_cache, queued_bytes)?;
        for (transfer, size) in transfers.iter().zip(sizes) {
            queued_bytes -= size;
            transfer.run(queued_bytes)?;
        }
        Ok(())
    }

    /// Returns the transfer that `file` needs, or `None` if it is resolved without one.
    fn plan_transfer<'t>(&'t self, cache: &'t CommitCache, file: &'t str) -> Result<Option<Transfer<'t>>> {
        let state = cache.inspect(file, self.reporter)?;
        if state.is_resolved() {
            return Ok(None);
        }
        let Some(metadata) = self.client.metadata(&cache.commit, file)? else {
            match state {
                FileState::Unknown => cache.mark_absent(file)?,
                // A user put this file into the snapshot, and there is nothing to compare it with.
                FileState::Unverified if !cache.is_listed(file) => cache.mark_verified(file)?,
                _ => return Err(self.client.failed(file, "the hub answered 404 Not Found for a file that it has")),
            }
            return Ok(None);
        };
        let transfer = Transfer { client: &self.client, cache, reporter: self.reporter, file, metadata };
        if state == FileState::Unverified && transfer.is_intact(&cache.path(file))? {
            cache.mark_verified(file)?;
            return Ok(None);
        }
        if matches!(state, FileState::Unverified | FileState::Damaged) {
            let backup_note = match cache.discard(file)? {
                Some(backup) => format!("; the old one is kept as {}", backup.display()),
                None => String::new(),
            };
            self.reporter.notice(format!(
                "{}: the cached {file} is not the hub's file, so it is downloaded again{backup_note}",
                self.repo_cache.repo
            ));
        }
        Ok(Some(transfer))
    }
}
