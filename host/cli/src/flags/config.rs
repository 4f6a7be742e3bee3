//! Reads a config as the command line gives it: a file, and overrides that replace the file's values.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use clap::Args;
use fthost_config::{Document, MAX_CONFIG, Settings};
use fthost_types::{Error, Result};

use super::saved_folder;

#[derive(Args)]
pub struct ConfigArguments {
    /// A YAML or JSON file with LLaMA-Factory's keys, unless they are all given here
    pub config: PathBuf,
    /// Values that replace the file's; `--key value` will do too
    #[arg(value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl ConfigArguments {
    /// Returns the text of the config, with the overrides applied.
    pub fn read(&self) -> Result<String> {
        self.with_overrides(self.document()?).map(|document| document.to_string())
    }

    /// Does what [`Self::read`] does, but also takes an adapter's or a model's folder, as `export` and `chat` allow.
    pub fn read_or_open_folder(&self) -> Result<String> {
        let document = if self.config.is_dir() { saved_folder::config_for(&self.config)? } else { self.document()? };
        let mut document = self.with_overrides(document)?;
        saved_folder::keep_last_adapter(&self.config, &mut document);
        saved_folder::add_base_model(&mut document)?;
        Ok(document.to_string())
    }

    /// A user who gives `export` or `chat` the config that trained may expect the trained adapter. This returns a notice
    /// if that adapter exists and will not be used, unless the command line itself chooses the adapters.
    pub fn unused_result_notice(&self, settings: &Settings) -> Option<String> {
        let output_dir = settings.output.dir.canonicalize().ok()?;
        let has_result =
            settings.train.do_train == Some(true) && output_dir.join(saved_folder::ADAPTER_CONFIG).exists();
        let is_chosen = self.overrides.iter().any(|assignment| assignment.starts_with("adapter_name_or_path"));
        let mut adapters = settings.model.merged.iter().chain(&settings.model.adapter);
        let is_used = adapters.any(|path| path.canonicalize().is_ok_and(|path| path.starts_with(&output_dir)));
        let dir = settings.output.dir.display();
        (has_result && !is_chosen && !is_used).then(|| {
            format!("the adapter that was trained into {dir} is not used; to use it, give {dir} in place of the config")
        })
    }

    fn with_overrides(&self, mut document: Document) -> Result<Document> {
        for assignment in &self.overrides {
            document.set(assignment)?;
        }
        Ok(document)
    }

    /// Parses the config file. Where the file is left out, the first argument is already a `key=value`.
    fn document(&self) -> Result<Document> {
        let name = self.config.display().to_string();
        if name.contains('=') && !self.config.exists() {
            let mut document = Document::default();
            document.set(&name)?;
            return Ok(document);
        }
        let file = File::open(&self.config).map_err(|cause| Error::io(&name, &cause))?;
        let text = fthost_files::read_text(file, &name, MAX_CONFIG)?;
        Document::parse(&text).map_err(|error| error.at(&name))
    }
}

/// Rewrites LLaMA-Factory's `--key value`, `--key=value` and bare `--key` as `key=value`, after the other words.
pub fn rewrite_key_flags(words: Vec<OsString>) -> Vec<OsString> {
    let config_commands = ["train", "plan", "data", "export", "chat", "submit"];
    let takes_config = words.iter().any(|word| config_commands.iter().any(|command| word == command));
    let has_guest_arguments = words.iter().any(|word| word == "--");
    if !takes_config || has_guest_arguments {
        return words;
    }

    let mut words = words.into_iter().peekable();
    let mut others = Vec::new();
    let mut assignments = Vec::new();
    while let Some(word) = words.next() {
        let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        let (name, attached_value) = match flag.split_once('=') {
            Some((name, value)) => (name, Some(OsString::from(value))),
            None => (flag, None),
        };
        let key = name.replace('-', "_");
        // `device` is both a key and one of fthost's flags, and the flag wins. No flag has an underscore in its name.
        let is_key = key != "device" && (name.contains('_') || fthost_config::is_key(&key));
        if !is_key {
            others.push(word);
            continue;
        }
        let value = attached_value.or_else(|| words.next_if(|next| !next.as_encoded_bytes().starts_with(b"--")));
        let mut assignment = OsString::from(format!("{key}="));
        assignment.push(value.unwrap_or("true".into()));
        assignments.push(assignment);
    }
    [others, assignments].concat()
}
