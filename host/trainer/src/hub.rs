//! Finds a model: a folder, or a name on the Hugging Face hub.
//!
//! The hub's cache is reached only by a model's name, and the network only for files that the
//! cache lacks. So a cached model starts at once, and never changes between two runs.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use fthost_config::ModelSettings;
use fthost_data::TOKENIZER_FILES;
use fthost_files::{Files, Folder};
use fthost_model::{Checkpoint, WEIGHT_FILES, shard_names};
use fthost_protocol::{Error, ErrorCode, Grants, Result};

use crate::download;
use crate::link::Outbox;

pub struct ModelSource {
    pub folder: Folder,
    /// The model's name and commit, if it is from the hub.
    hub: Option<(String, String)>,
}

/// Whether `text` is plain words joined by slashes, and so cannot lead out of a folder.
pub fn is_plain(text: &str) -> bool {
    let plain = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.len() <= 200 && text.split('/').all(plain)
}

pub fn check_allowed(name: &str, allowed: Option<&[String]>) -> Result<()> {
    let covers = |entry: &String| entry == name || entry.strip_suffix('*').is_some_and(|start| name.starts_with(start));
    match allowed.filter(|allowed| !allowed.iter().any(covers)) {
        None => Ok(()),
        Some(allowed) => {
            let message = format!(
                "{name}: is not a folder, and the server allows only the hub models {allowed:?}; its operator adds one with --allow-model"
            );
            Err(Error::new(ErrorCode::Denied, "not-granted", message))
        }
    }
}

impl ModelSource {
    /// Makes everything present that planning needs, which is all but the weights.
    pub fn find(files: &Files, settings: &ModelSettings, allowed: Option<&[String]>, outbox: &Outbox) -> Result<Self> {
        let name = &settings.name_or_path;
        let found = match (files.folder(Path::new(name)), name.split_once('/')) {
            (Err(absent), Some((owner, model)))
                if absent.is_not_found() && is_plain(name) && !model.contains('/') && !name.contains("--") =>
            {
                let revision = settings.revision.as_deref().unwrap_or("main");
                let on_hub = check_allowed(name, allowed).and_then(|()| Self::on_hub(name, revision, outbox));
                // If the hub fails too, a name that starts in an existing folder may well be meant as a path.
                on_hub.map_err(|error| match files.folder(Path::new(owner)) {
                    Ok(_) => Error { message: format!("{absent}. Taken as a hub model, {error}"), ..absent },
                    Err(_) => error,
                })
            }
            (folder, _) => folder.map(|folder| Self { folder, hub: None }),
        };
        let source = found.map_err(|error| error.at("model_name_or_path"))?;
        if source.hub.is_some() {
            WEIGHT_FILES.into_iter().try_for_each(|format| source.weight_files(format).map(drop))?;
        }
        Ok(source)
    }

    fn on_hub(name: &str, revision: &str, outbox: &Outbox) -> Result<Self> {
        if !is_plain(revision) {
            return Err(Error::invalid(
                "bad-value",
                format!("model_revision {revision:?} is not a branch, tag or commit"),
            ));
        }
        let [definition, sentencepiece, config, ..] = TOKENIZER_FILES;
        let complete = |source: &Self| {
            let has = |file| source.folder.open(file).is_ok();
            has("config.json") && has(config) && (has(definition) || has(sentencepiece))
        };
        if let Ok(source) = Self::cached(name, revision)
            && (complete(&source) || download::is_offline())
        {
            return Ok(source);
        }
        download::fetch(
            name,
            revision,
            ["config.json", "generation_config.json"].into_iter().chain(TOKENIZER_FILES),
            outbox,
        )?;
        Self::cached(name, revision)
    }

    fn cached(name: &str, revision: &str) -> Result<Self> {
        let files = Files::new(Grants::Everything);
        let repository = hf_hub::resolve_cache_dir().join(format!("models--{}", name.replace('/', "--")));
        let mut commit = String::new();
        match files.open(&repository.join("refs").join(revision)) {
            Ok(named) => _ = named.file.take(64).read_to_string(&mut commit),
            Err(_) => commit.push_str(revision),
        }
        let folder = files.folder(&repository.join("snapshots").join(commit.trim()))?;
        Ok(Self { folder, hub: Some((name.to_owned(), commit.trim().to_owned())) })
    }

    /// Downloads the weights of a hub model, in the first format that it has. A folder is left as it is.
    pub fn fetch_weights(&self, outbox: &Outbox) -> Result<()> {
        let Some((name, commit)) = &self.hub else { return Ok(()) };
        for format @ [_, index] in WEIGHT_FILES {
            download::fetch(name, commit, [index], outbox)?;
            download::fetch(name, commit, self.weight_files(format)?.iter().map(String::as_str), outbox)?;
            if !Checkpoint::of_model(&self.folder).is_err_and(|error| error.is_not_found()) {
                break;
            }
        }
        Ok(())
    }

    /// The cache is under no grant, so an index in it must not name a file anywhere else.
    fn weight_files(&self, [single, index]: [&str; 2]) -> Result<BTreeSet<String>> {
        let names = shard_names(&self.folder, index)?.unwrap_or_else(|| [single.to_owned()].into());
        match names.iter().find(|file| !is_plain(file)) {
            Some(odd) => {
                Err(Error::invalid("bad-model", format!("{}: its index names the shard {odd:?}", self.folder)))
            }
            None => Ok(names),
        }
    }
}
