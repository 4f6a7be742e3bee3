//! The record of which files make up one split of a hub dataset. It is written after the last of them is downloaded.

use std::path::PathBuf;

use fthost_data::HubDataset;
use fthost_types::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cache::{FORMAT_VERSION, RepoCache, read_json};
use crate::repo::{is_safe_name, is_safe_path};

/// The version given to a manifest that has none. Its files were chosen by rules under which the split `train` also
/// included `train_prefs-*`.
const UNVERSIONED: u64 = 0;

/// The files of one split, at one commit. The field names are keys of a JSON file in the cache.
#[derive(Serialize, Deserialize)]
pub struct SplitManifest {
    format_version: u64,
    pub commit: String,
    /// The files' paths within the repository.
    pub files: Vec<String>,
}

impl SplitManifest {
    pub fn new(commit: String, files: Vec<String>) -> Self {
        Self { format_version: FORMAT_VERSION, commit, files }
    }

    /// Reads the cached manifest of this split. Returns `None` if there is none, or if it names an unsafe path.
    pub fn read(cache: &RepoCache, dataset: &HubDataset) -> Option<Self> {
        let current = read_json(&path(cache, dataset)).filter(Self::is_current);
        let manifest = current.or_else(|| Self::read_unversioned(cache, dataset))?;
        let is_safe = is_safe_name(&manifest.commit) && manifest.files.iter().all(|file| is_safe_path(file));
        is_safe.then_some(manifest)
    }

    /// Reads the manifest that an earlier fthost wrote, which is a JSON pair at another path.
    fn read_unversioned(cache: &RepoCache, dataset: &HubDataset) -> Option<Self> {
        let (commit, files) = read_json(&cache.folder.join(format!("fthost-{}.json", key(dataset))))?;
        Some(Self { format_version: UNVERSIONED, commit, files })
    }

    /// Returns whether this release's rules chose the files.
    pub fn is_current(&self) -> bool {
        self.format_version == FORMAT_VERSION
    }

    pub fn write(&self, cache: &RepoCache, dataset: &HubDataset) -> Result<()> {
        cache.write(&path(cache, dataset), &json!(self).to_string())
    }
}

/// Returns the part of a manifest's file name that identifies the split: a hash of the dataset's description.
fn key(dataset: &HubDataset) -> String {
    format!("{:08x}", crc32c::crc32c(json!(dataset).to_string().as_bytes()))
}

fn path(cache: &RepoCache, dataset: &HubDataset) -> PathBuf {
    cache.folder.join(format!("fthost/splits/{}.json", key(dataset)))
}
