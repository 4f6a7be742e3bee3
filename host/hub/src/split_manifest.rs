//! The record of which files make up one split of a hub dataset. It is written after the last of them is downloaded.

use std::path::PathBuf;

use fthost_data::HubDataset;
use fthost_types::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cache::{FORMAT_VERSION, RepoCache, read_json};
use crate::repo::{is_safe_name, is_safe_path};

/// The version given to a receipt that has none. Its files were chosen by rules under which `train` also took in
/// `train_prefs-*`.
const UNVERSIONED: u64 = 0;

#[derive(Serialize, Deserialize)]
pub struct SplitManifest {
    format_version: u64,
    pub commit: String,
    pub files: Vec<String>,
}

impl SplitManifest {
    pub fn new(commit: String, files: Vec<String>) -> Self {
        Self { format_version: FORMAT_VERSION, commit, files }
    }

    pub fn read(cache: &RepoCache, dataset: &HubDataset) -> Option<Self> {
        let unversioned = || {
            let (commit, files) = read_json(&cache.folder.join(format!("fthost-{}.json", key(dataset))))?;
            Some(Self { format_version: UNVERSIONED, commit, files })
        };
        let manifest = read_json(&path(cache, dataset)).filter(Self::is_current).or_else(unversioned)?;
        (is_safe_name(&manifest.commit) && manifest.files.iter().all(|file| is_safe_path(file))).then_some(manifest)
    }

    /// Whether its files were chosen by today's rules.
    pub fn is_current(&self) -> bool {
        self.format_version == FORMAT_VERSION
    }

    pub fn write(&self, cache: &RepoCache, dataset: &HubDataset) -> Result<()> {
        cache.write(&path(cache, dataset), &json!(self).to_string())
    }
}

fn key(dataset: &HubDataset) -> String {
    format!("{:08x}", crc32c::crc32c(json!(dataset).to_string().as_bytes()))
}

fn path(cache: &RepoCache, dataset: &HubDataset) -> PathBuf {
    cache.folder.join(format!("fthost/splits/{}.json", key(dataset)))
}
