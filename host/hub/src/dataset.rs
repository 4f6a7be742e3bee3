//! Finds the files of one split of a hub dataset. Once a split is downloaded, the hub is not asked about it again.

use fthost_data::HubDataset;
use fthost_files::Folder;
use fthost_types::{Error, Reason, Result};

use crate::cache::RepoCache;
use crate::repo::{Repo, RepoKind};
use crate::reporter::Reporter;
use crate::request::{DownloadRequest, FileSelection};
use crate::snapshot::{HUB_UNREACHABLE, Snapshot, not_cached_error};
use crate::split_manifest::SplitManifest;

/// Returns the cache of the dataset's repository, after checking its name against the allow-list.
fn open_cache(dataset: &HubDataset, allowed: Option<&[String]>) -> Result<RepoCache> {
    let repo = Repo::new(RepoKind::Dataset, &dataset.name).ok_or_else(|| {
        Error::invalid(Reason::BadDataset, format!("{:?} is not the name of a dataset on the hub", dataset.name))
    })?;
    repo.check_allowed(allowed)?;
    Ok(RepoCache::of(&repo))
}

fn read_manifest(cache: &RepoCache, dataset: &HubDataset) -> Result<SplitManifest> {
    SplitManifest::read(cache, dataset)
        .ok_or_else(|| Error::invalid(Reason::NotFound, format!("{}: is not in the hub's cache", cache.repo)))
}

/// Returns the split's folder and the paths of its files in there, from the cache alone and unverified. This is for a
/// plan, which reads no rows. `allowed` is a server's allow-list of hub names.
pub fn cached_dataset(dataset: &HubDataset, allowed: Option<&[String]>) -> Result<(Folder, Vec<String>)> {
    let cache = open_cache(dataset, allowed)?;
    let manifest = read_manifest(&cache, dataset)?;
    Ok((cache.at_commit(&manifest.commit).folder()?, manifest.files))
}

/// Returns the split's folder and the paths of its files in there, after downloading and verifying the files. `allowed`
/// is a server's allow-list of hub names.
pub fn find_dataset(
    dataset: &HubDataset,
    allowed: Option<&[String]>,
    reporter: &dyn Reporter,
) -> Result<(Folder, Vec<String>)> {
    let cache = open_cache(dataset, allowed)?;
    ensure_manifest(&cache, dataset, reporter)?;
    let manifest = read_manifest(&cache, dataset)?;
    let snapshot = Snapshot::at(cache.at_commit(&manifest.commit));
    snapshot.require(&manifest.files, reporter)?;
    Ok((snapshot.cache.folder()?, manifest.files))
}

/// Downloads the split, unless the cache has a current manifest of it and all the files in that manifest.
///
/// If the hub cannot be asked, a complete split under an outdated manifest is accepted with a notice.
fn ensure_manifest(cache: &RepoCache, dataset: &HubDataset, reporter: &dyn Reporter) -> Result<()> {
    let is_complete = |manifest: &SplitManifest| {
        let commit_cache = cache.at_commit(&manifest.commit);
        manifest.files.iter().all(|file| commit_cache.path(file).exists())
    };
    let earlier = SplitManifest::read(cache, dataset);
    let commit = earlier.as_ref().map(|manifest| manifest.commit.clone());
    let complete = earlier.filter(is_complete);
    if complete.as_ref().is_some_and(SplitManifest::is_current) {
        return Ok(());
    }

    let use_outdated = |manifest: SplitManifest, offline_reason: &str| {
        reporter.notice(format!(
            "{}: an earlier fthost chose the files of the split {:?}, and may have taken in those of another \
             split. They cannot be chosen again while {offline_reason}, so these are used: {}",
            cache.repo,
            dataset.split,
            summarize_files(&manifest.files)
        ));
    };
    if let Some(offline_reason) = cache.offline_reason() {
        let manifest = complete.ok_or_else(|| not_cached_error(&cache.repo, &offline_reason))?;
        use_outdated(manifest, &offline_reason);
        return Ok(());
    }

    let selection = FileSelection::Split { commit, dataset: dataset.clone() };
    let request = DownloadRequest { repo: cache.repo.clone(), selection };
    if let Err(failure) = request.run(reporter) {
        match complete {
            Some(manifest) if failure.is_unreachable => use_outdated(manifest, HUB_UNREACHABLE),
            _ => return Err(failure.error),
        }
    }
    Ok(())
}

/// Names `files` in a message. Of a long list it gives only the first and the last, which in sorted order show whether
/// the list spans two splits.
fn summarize_files(files: &[String]) -> String {
    match files {
        [first, _, _, _, .., last] => format!("{} files from {first} to {last}", files.len()),
        _ => files.join(", "),
    }
}
