//! Finds the files of a hub dataset's split. A split that was downloaded is never asked for again.

use fthost_data::HubDataset;
use fthost_files::Folder;
use fthost_types::{Error, Reason, Result};

use crate::Reporter;
use crate::cache::RepoCache;
use crate::repo::{Repo, RepoKind};
use crate::request::{DownloadRequest, FileSelection};
use crate::snapshot::{Snapshot, not_cached_error};
use crate::split_manifest::SplitManifest;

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

/// Returns the split's folder and its files as the cache has them. This is for a plan, which reads no rows.
pub fn cached_dataset(dataset: &HubDataset, allowed: Option<&[String]>) -> Result<(Folder, Vec<String>)> {
    let cache = open_cache(dataset, allowed)?;
    let manifest = read_manifest(&cache, dataset)?;
    Ok((cache.at_commit(&manifest.commit).folder()?, manifest.files))
}

/// Returns the split's folder and its files, downloaded and verified.
pub fn find_dataset(
    dataset: &HubDataset,
    allowed: Option<&[String]>,
    reporter: &dyn Reporter,
) -> Result<(Folder, Vec<String>)> {
    let cache = open_cache(dataset, allowed)?;
    let earlier = SplitManifest::read(&cache, dataset);
    let is_complete = |manifest: &SplitManifest| {
        let commit_cache = cache.at_commit(&manifest.commit);
        manifest.files.iter().all(|file| commit_cache.path(file).exists())
    };
    if !earlier.as_ref().is_some_and(|manifest| manifest.is_current() && is_complete(manifest)) {
        let commit = earlier.as_ref().map(|manifest| manifest.commit.clone());
        let request = DownloadRequest {
            repo: cache.repo.clone(),
            selection: FileSelection::Split { commit, dataset: dataset.clone() },
        };
        // A whole split under an old receipt may be used if the hub cannot be asked.
        let usable = earlier.filter(is_complete);
        let offline_reason = match cache.offline_reason() {
            Some(offline_reason) if usable.is_none() => return Err(not_cached_error(&cache.repo, &offline_reason)),
            Some(offline_reason) => Some(offline_reason),
            None => match request.run(reporter) {
                Ok(()) => None,
                Err(failure) if failure.is_unreachable && usable.is_some() => {
                    Some("the hub cannot be reached".to_owned())
                }
                Err(failure) => return Err(failure.error),
            },
        };
        if let (Some(offline_reason), Some(SplitManifest { files, .. })) = (offline_reason, usable) {
            reporter.notice(format!(
                "{}: an earlier fthost chose the files of the split {:?}, and may have taken in those of another \
                 split. They cannot be chosen again while {offline_reason}, so these are used: {}",
                cache.repo,
                dataset.split,
                summarize_files(&files)
            ));
        }
    }
    let manifest = read_manifest(&cache, dataset)?;
    let snapshot = Snapshot::at(cache.at_commit(&manifest.commit));
    snapshot.require(&manifest.files, reporter)?;
    Ok((snapshot.cache.folder()?, manifest.files))
}

/// The ends of a sorted list show whether it spans two splits.
fn summarize_files(files: &[String]) -> String {
    match files {
        [first, _, _, _, .., last] => format!("{} files from {first} to {last}", files.len()),
        _ => files.join(", "),
    }
}
