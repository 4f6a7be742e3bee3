//! Finds a model or an adapter: in a folder, or by its name on the hub.

use std::collections::BTreeMap;
use std::path::Path;

use fthost_config::ModelSettings;
use fthost_files::{Files, Folder};
use fthost_model::{
    ADAPTER_CONFIG, ADAPTER_FILES, MANIFEST, PROCESSOR_FILES, TensorFiles, VALUE_HEAD_WEIGHTS, WEIGHT_FILES,
    WEIGHTS_KEY, is_multimodal, shard_names, variant_of,
};
use fthost_types::{Error, Reason, Result};
use serde_json::Value;

use crate::cache::read_json;
use crate::repo::{Repo, RepoKind, is_plain_name};
use crate::reporter::Reporter;
use crate::snapshot::{Snapshot, not_cached_error};

/// The place that a base model's files come from: a local folder, or a snapshot in the hub's cache.
pub struct ModelSource {
    /// The folder with the model's files. For a hub model, it may lack the weights until [`Self::fetch_weights`].
    pub folder: Folder,
    /// The model's snapshot in the hub's cache, if the config named it on the hub.
    snapshot: Option<Snapshot>,
}

impl ModelSource {
    /// Finds the model in `model_name_or_path`. For a hub model it downloads what planning needs, which is everything
    /// but the weights. `allowed` is a server's allow-list of hub names.
    pub fn find(
        files: &Files,
        settings: &ModelSettings,
        allowed: Option<&[String]>,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let revision = settings.revision.as_deref().unwrap_or("main");
        let on_hub = |repo: &Repo| {
            if !is_plain_name(revision) {
                let message = format!("model_revision {revision:?} is not a branch, tag or commit");
                return Err(Error::invalid(Reason::BadValue, message));
            }
            Snapshot::with_config_files(repo, revision, "config.json", &["generation_config.json"], reporter)
        };
        let (folder, snapshot) = folder_or_hub(files, Path::new(&settings.name_or_path), "model", allowed, on_hub)
            .map_err(|error| error.at("model_name_or_path"))?;
        let source = Self { folder: folder.with_pointer_reason(Reason::BadModel), snapshot };
        if let Some(snapshot) = &source.snapshot {
            fetch_value_head(snapshot, reporter);
            // A plan reads the headers of cached weights, so weights with unreadable headers are repaired now.
            if TensorFiles::of_model(&source.folder).is_err_and(|error| !error.is_not_found()) {
                source.fetch_weights(reporter)?;
            }
            // Listing the shards refuses an index that names a file outside the snapshot.
            for [_, index] in WEIGHT_FILES {
                source.shards(index)?;
            }
        }
        Ok(source)
    }

    /// Returns whether the model comes from the hub, and not from a local folder.
    pub fn is_on_hub(&self) -> bool {
        self.snapshot.is_some()
    }

    /// Downloads or verifies the processor's files, if this is a multimodal model from the hub. An export needs them.
    pub fn fetch_processor(&self, reporter: &dyn Reporter) -> Result<()> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        let config: Value = read_json(&snapshot.cache.path("config.json")).unwrap_or_default();
        if !config["model_type"].as_str().is_some_and(is_multimodal) {
            return Ok(());
        }
        snapshot.download_unresolved(&PROCESSOR_FILES.map(String::from), reporter)
    }

    /// Downloads or verifies the weights of a hub model. It does nothing for a local folder.
    pub fn fetch_weights(&self, reporter: &dyn Reporter) -> Result<()> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        let shards = |file: &str| if file.ends_with(".json") { self.shards(file) } else { Ok(Vec::new()) };
        let is_cached = |file: &str| snapshot.cache.path(file).exists();
        let is_complete =
            |file: &str| is_cached(file) && shards(file).is_ok_and(|names| names.iter().all(|name| is_cached(name)));

        // The loader takes the first complete layout, so a cached one is verified before a better one is downloaded.
        let mut layouts = self.weight_layouts(snapshot)?;
        layouts.sort_by_key(|file| !is_complete(file));
        for file in &layouts {
            if snapshot.fetch_if_exists(file, reporter)? {
                snapshot.require(&shards(file)?, reporter)?;
                // Training needs no processor, but its files come now, so that the result can be exported offline.
                if let Err(error) = self.fetch_processor(reporter) {
                    reporter.notice(format!("{error}. Only an export needs the processor's files"));
                }
                snapshot.cache.repo_cache.remove_abandoned_partials();
                return Ok(());
            }
        }
        if let Some(offline_reason) = snapshot.offline_reason() {
            return Err(not_cached_error(&snapshot.cache.repo_cache.repo, &offline_reason));
        }
        // The hub has no weights for this model. The loader reports that, and names the files that it expects.
        Ok(())
    }

    /// Returns the files that may hold the weights or their index, in order of preference.
    fn weight_layouts(&self, snapshot: &Snapshot) -> Result<Vec<String>> {
        let config: Value = read_json(&snapshot.cache.path("config.json")).unwrap_or_default();
        if let Some(named) = config[WEIGHTS_KEY].as_str() {
            if !is_plain_name(named) {
                let message = format!("{}: its config names the weights {named:?}", self.folder);
                return Err(Error::invalid(Reason::BadModel, message));
            }
            return Ok(vec![named.to_owned()]);
        }
        let usual = WEIGHT_FILES.as_flattened();
        let mut layouts: Vec<_> = usual.iter().map(|file| (*file).to_owned()).collect();

        // A variant, such as `model.fp16.safetensors`, is loaded if the model has no usual file and no other variant.
        let mut variants = BTreeMap::new();
        for usual_file in usual {
            for file in snapshot.cache.listed_files() {
                if let Some(variant) = variant_of(file, usual_file) {
                    variants.entry(variant).or_insert(file);
                }
            }
        }
        if variants.len() == 1 && !usual.iter().any(|file| snapshot.cache.is_listed(file)) {
            layouts.extend(variants.into_values().cloned());
        }
        Ok(layouts)
    }

    /// Returns the shards that the file `index` names. Grants do not cover the cache, so an index in it must not name a
    /// file anywhere else.
    fn shards(&self, index: &str) -> Result<Vec<String>> {
        let names = Vec::from_iter(shard_names(&self.folder, index)?.unwrap_or_default());
        if let Some(name) = names.iter().find(|name| !is_plain_name(name)) {
            let message = format!("{}: its index names the shard {name:?}", self.folder);
            return Err(Error::invalid(Reason::BadModel, message));
        }
        Ok(names)
    }
}

/// Returns the folder of the adapter at `path`. One that is named on the hub is downloaded from its main branch, with
/// the tokenizer and the `fthost.json` that it was saved with. `allowed` is a server's allow-list of hub names.
pub fn find_adapter(files: &Files, path: &Path, allowed: Option<&[String]>, reporter: &dyn Reporter) -> Result<Folder> {
    let on_hub = |repo: &Repo| {
        let snapshot = Snapshot::with_config_files(repo, "main", ADAPTER_CONFIG, &[MANIFEST], reporter)?;
        // A format that is already cached is tried first.
        let mut formats = ADAPTER_FILES;
        formats.sort_by_key(|file| !snapshot.cache.path(file).exists());
        for file in formats {
            if snapshot.fetch_if_exists(file, reporter)? {
                snapshot.cache.repo_cache.remove_abandoned_partials();
                break;
            }
        }
        fetch_value_head(&snapshot, reporter);
        Ok(snapshot)
    };
    folder_or_hub(files, path, "adapter", allowed, on_hub).map(|(folder, _)| folder)
}

/// Downloads or verifies a reward model's value head, if the repository has one. Most jobs can do without it.
fn fetch_value_head(snapshot: &Snapshot, reporter: &dyn Reporter) {
    if snapshot.cache.is_listed(VALUE_HEAD_WEIGHTS)
        && let Err(error) = snapshot.fetch_if_exists(VALUE_HEAD_WEIGHTS, reporter)
    {
        reporter.notice(format!("{error}. Only a reward model needs its value head"));
    }
}

/// Opens the folder at `path`. If there is none and the path has the form `owner/name`, it calls `on_hub` for the
/// repository of that name. Error messages call what is sought a `noun`.
fn folder_or_hub(
    files: &Files,
    path: &Path,
    noun: &str,
    allowed: Option<&[String]>,
    on_hub: impl FnOnce(&Repo) -> Result<Snapshot>,
) -> Result<(Folder, Option<Snapshot>)> {
    let no_folder = match files.folder(path) {
        Err(error) if error.is_not_found() => error,
        found => return found.map(|folder| (folder, None)),
    };
    let name = path.to_str().unwrap_or_default();
    let (Some((owner, _)), Some(repo)) = (name.split_once('/'), Repo::new(RepoKind::Model, name)) else {
        return Err(no_folder);
    };
    match repo.check_allowed(allowed).and_then(|()| on_hub(&repo)) {
        Ok(snapshot) => Ok((snapshot.cache.folder()?, Some(snapshot))),
        // A name that starts in an existing folder may well be meant as a path.
        Err(error) if files.folder(Path::new(owner)).is_ok() => {
            Err(Error { message: format!("{no_folder}. Taken as a hub {noun}, {error}"), ..no_folder })
        }
        Err(error) => Err(error),
    }
}
