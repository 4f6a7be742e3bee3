//! What a job takes from the last of its adapters: the tokenizer, the template and the system text.
//!
//! An export, a chat or an evaluation must give the model the prompts that it was trained on. So they take these from
//! the adapter's folder, and a config only overrides them. A job that trains follows its config, and is told where that
//! departs from the adapter.

use std::path::Path;

use fthost_config::{DataSettings, Settings};
use fthost_data::{CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG, Tokenizer, VOCABULARY_FILES};
use fthost_files::Folder;
use fthost_model::BaseModel;
use fthost_types::Result;

use crate::link::Outbox;
use crate::manifest::TrainedWith;
use crate::resolver::DatasetResolver;

fn has_any(folder: &Folder, names: &[&str]) -> Result<bool> {
    for name in names {
        if folder.open_if_present(name)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

pub struct AdapterOrigin {
    /// The folder to load the tokenizer from: the adapter's or the model's.
    pub tokenizer_folder: Folder,
    /// Whether a job that trains has the adapter's tokenizer, which its user may not expect.
    is_tokenizer_replaced: bool,
    /// What the adapter was trained with. Only an adapter that fthost saved records that.
    pub trained_with: Option<TrainedWith>,
    trains: bool,
    notices: Vec<String>,
}

impl AdapterOrigin {
    pub fn without_adapter(model: &Folder) -> Self {
        let tokenizer_folder = model.clone();
        Self { tokenizer_folder, is_tokenizer_replaced: false, trained_with: None, trains: true, notices: Vec::new() }
    }

    pub fn of_job(resolver: &DatasetResolver, model: &Folder, settings: &Settings) -> Result<Self> {
        let paths: Vec<&Path> =
            settings.model.merged.iter().chain(&settings.model.adapter).map(AsRef::as_ref).collect();
        let mut origin = Self { trains: settings.trains(), ..Self::without_adapter(model) };
        if let Some((last, earlier)) = paths.split_last() {
            let read = resolver.adapter(last).and_then(|adapter| origin.read(&adapter, earlier));
            read.map_err(|error| error.at("adapter_name_or_path"))?;
        }
        Ok(origin)
    }

    /// `earlier` are the adapters that the job applies before this one.
    fn read(&mut self, adapter: &Folder, earlier: &[&Path]) -> Result<()> {
        self.trained_with = TrainedWith::read(adapter)?;
        let needed = self.trained_with.as_ref().map_or(&[][..], |trained| &trained.merged_adapters);
        // Only the folders' own names are compared, since the job may run in another folder than training did.
        if !needed.iter().all(|needed| earlier.iter().any(|given| given.file_name() == needed.file_name())) {
            self.notices.push(format!(
                "{adapter} was trained on top of the adapters {needed:?}; name them before it in adapter_name_or_path"
            ));
        }

        if !has_any(adapter, &VOCABULARY_FILES)? {
            if has_any(adapter, &[TOKENIZER_CONFIG, CHAT_TEMPLATE_FILE])? {
                self.notices.push(format!(
                    "{adapter}: its tokenizer's config and chat template are not read, because the folder has no \
                     vocabulary; copy the model's tokenizer.json there to use them"
                ));
            }
            return Ok(());
        }
        // fthost saves the model's tokens with the EOS and the chat template of that run. New training must not inherit
        // those two, so it goes back to the model's folder if the tokens are the same.
        let is_models_own =
            || self.trained_with.is_some() && Tokenizer::have_same_tokens(adapter, &self.tokenizer_folder);
        if !self.trains || !is_models_own() {
            self.tokenizer_folder = adapter.clone();
            self.is_tokenizer_replaced = self.trains;
        }
        Ok(())
    }

    /// A trainer's `reset` keeps the tokenizer that is loaded, whichever adapter it names.
    pub fn keep_tokenizer_of(&mut self, opened: &Self) {
        let wanted = std::mem::replace(&mut self.tokenizer_folder, opened.tokenizer_folder.clone());
        let kept = &self.tokenizer_folder;
        self.is_tokenizer_replaced = false;
        if wanted.to_string() != kept.to_string() && !Tokenizer::have_same_tokens(&wanted, kept) {
            self.notices
                .push(format!("reset keeps the tokenizer of {kept}; open another trainer for that of {wanted}"));
        }
    }

    /// Returns the settings to encode with, and sends the notices about the adapter. `base` is the model that the
    /// adapter is applied to, if the job has opened one.
    pub fn data_settings(&self, config: &DataSettings, base: Option<&BaseModel>, outbox: &Outbox) -> DataSettings {
        outbox.notices(self.notices.clone());
        if self.is_tokenizer_replaced {
            let adapter = &self.tokenizer_folder;
            outbox.notice(format!("the tokenizer is that of the adapter {adapter}, and not the model's"));
        }
        let mut data = config.clone();
        let Some(trained) = &self.trained_with else { return data };
        if let Some(recorded) = &trained.base_fingerprint
            && base.and_then(BaseModel::fingerprint).is_some_and(|found| found != *recorded)
        {
            let remedy = "check model_name_or_path, and that the adapter is not merged into that model already";
            outbox.notice(format!("the adapter was trained on other weights than the model has; {remedy}"));
        }
        if !self.trains {
            trained.fill_in(&mut data);
        }
        let differences = trained.differences(&data);
        if !differences.is_empty() {
            outbox.notice(format!(
                "the config overrides what the adapter was trained with: {}",
                differences.join(", and ")
            ));
        }
        data
    }
}
