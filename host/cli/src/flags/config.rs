//! A config as the command line gives it: a file, and values that replace the file's.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use clap::Args;
use fthost_config::{Document, MAX_CONFIG};
use fthost_types::{Error, Result};

use super::saved_folder;

#[derive(Args)]
pub struct ConfigArguments {
    /// A YAML or JSON file with LLaMA-Factory's keys, unless they are all given here; `export` and `chat` also take an adapter's folder
    pub config: PathBuf,
    /// Values that replace the file's; `--key value` will do too
    #[arg(value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl ConfigArguments {
    /// The text of the config, with the overrides applied.
    pub fn read(&self) -> Result<String> {
        self.with_overrides(self.document()?).map(|document| document.to_string())
    }

    /// The same for `export` and `chat`, which also take the folder of an adapter or a model in place of a file.
    pub fn read_or_open_folder(&self) -> Result<String> {
        let document = if self.config.is_dir() { saved_folder::config_for(&self.config)? } else { self.document()? };
        let mut document = self.with_overrides(document)?;
        saved_folder::keep_last_adapter(&self.config, &mut document);
        saved_folder::add_base_model(&mut document)?;
        Ok(document.to_string())
    }

    fn with_overrides(&self, mut document: Document) -> Result<Document> {
        self.overrides.iter().try_for_each(|assignment| document.set(assignment))?;
        Ok(document)
    }

    fn document(&self) -> Result<Document> {
        let name = self.config.display().to_string();
        let mut document = Document::default();
        if name.contains('=') && !self.config.exists() {
            document.set(&name)?;
        } else {
            let file = File::open(&self.config).map_err(|cause| Error::io(&name, &cause))?;
            document =
                Document::parse(&fthost_files::read_text(file, &name, MAX_CONFIG)?).map_err(|error| error.at(&name))?;
        }
        Ok(document)
    }
}

/// Rewrites LLaMA-Factory's `--key value`, `--key=value` and bare `--key` as `key=value`, after the other words.
pub fn rewrite_key_flags(words: Vec<OsString>) -> Vec<OsString> {
    let takes_config = ["train", "plan", "data", "export", "chat", "submit"];
    if !words.iter().any(|word| takes_config.iter().any(|command| word == command))
        || words.iter().any(|word| word == "--")
    {
        return words;
    }
    let mut words = words.into_iter().peekable();
    let mut others = Vec::new();
    let mut assignments = Vec::new();
    while let Some(word) = words.next() {
        let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        let (name, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value.into())));
        let key = name.replace('-', "_");
        if key != "device" && (name.contains('_') || fthost_config::is_key(&key)) {
            let value = value.or_else(|| words.next_if(|next| !next.as_encoded_bytes().starts_with(b"--")));
            assignments.push([format!("{key}=").into(), value.unwrap_or("true".into())].into_iter().collect());
        } else {
            others.push(word);
        }
    }
    [others, assignments].concat()
}
