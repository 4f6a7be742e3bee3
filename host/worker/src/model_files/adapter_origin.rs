//! What a job takes from the last of its adapters: the tokenizer, the template and the system text. The tokens
//! that all of its adapters and its config add are in `vocabulary`.
//!
//! An export, a chat or an evaluation must give the model the prompts that it was trained on. So they take these from
//! the adapter's folder, and a config only overrides them. A job that trains follows its config, and is told where that
//! departs from the adapter.

mod loaded_vocabulary;
mod vocabulary;

use std::path::{Path, PathBuf};

use fthost_config::{DataSettings, Settings};
use fthost_data::{CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG, Tokenizer, VOCABULARY_FILES};
use fthost_files::Folder;
use fthost_model::BaseModel;
use fthost_types::{Error, Reason, Result};

pub(super) use self::vocabulary::JobVocabulary;
use self::vocabulary::{JobAdapter, extend_tokenizer_of};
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
    pub vocabulary: JobVocabulary,
    /// The adapters that the job applies before the last one.
    earlier: Vec<PathBuf>,
    trains: bool,
    /// What the user must hear about the adapter. [`Self::data_settings`] sends these.
    pub(super) notices: Vec<String>,
}

impl AdapterOrigin {
    fn of_model(model: &Folder, trains: bool) -> Self {
        Self {
            tokenizer_folder: model.clone(),
            is_tokenizer_replaced: false,
            trained_with: None,
            vocabulary: JobVocabulary::default(),
            earlier: Vec::new(),
            trains,
            notices: Vec::new(),
        }
    }

    /// Works like [`Self::of_job`] for a job that trains, as if its config named no adapter.
    pub fn without_adapter(model: &Folder, settings: &Settings) -> Result<Self> {
        let vocabulary = JobVocabulary::of_job(model, model, &[], settings, &JobVocabulary::default())?;
        Ok(Self { vocabulary, ..Self::of_model(model, true) })
    }

    pub fn of_job(resolver: &DatasetResolver, model: &Folder, settings: &Settings) -> Result<Self> {
        Self::beside_policy(resolver, model, settings, &JobVocabulary::default())
    }

    /// Works like [`Self::of_job`], and also adds the tokens of the `policy`, as a reference model needs them.
    pub(super) fn beside_policy(
        resolver: &DatasetResolver,
        model: &Folder,
        settings: &Settings,
        policy: &JobVocabulary,
    ) -> Result<Self> {
        let paths: Vec<&Path> =
            settings.model.merged.iter().chain(&settings.model.adapter).map(AsRef::as_ref).collect();
        let at_key = |error: Error| error.at("adapter_name_or_path");
        let find = |path: &&Path| {
            let folder = resolver.adapter(path)?;
            Ok(JobAdapter { trained_with: TrainedWith::read(&folder)?, folder })
        };
        let adapters = paths.iter().map(find).collect::<Result<Vec<_>>>().map_err(at_key)?;
        let mut origin = Self::of_model(model, settings.trains());
        if let Some(last) = adapters.last() {
            origin.trained_with.clone_from(&last.trained_with);
            origin.earlier = paths[..paths.len() - 1].iter().map(PathBuf::from).collect();
            origin.read(&last.folder).map_err(at_key)?;
        }
        origin.vocabulary = JobVocabulary::of_job(model, &origin.tokenizer_folder, &adapters, settings, policy)?;
        Ok(origin)
    }

    /// Loads the job's tokenizer, with its new tokens. `model_type` is that of the model's `config.json`.
    pub fn load_tokenizer(&self, model_type: &str) -> Result<Tokenizer> {
        Tokenizer::load_with(&self.tokenizer_folder, model_type, &self.vocabulary.new_tokens)
    }

    /// Returns the adapter before the last one that the job gives for the one at `path`. Only the folders' own names
    /// are compared, since the job may run in another folder than training did.
    fn given_for(&self, path: &Path) -> Option<&PathBuf> {
        self.earlier.iter().find(|given| given.file_name() == path.file_name())
    }

    /// Refuses an earlier adapter that has been trained again since the last one was trained on top of it. This reads
    /// the tensors of the adapters that are merged into `base`.
    pub fn check_earlier_adapters(&self, base: &BaseModel) -> Result<()> {
        let Some(trained) = &self.trained_with else { return Ok(()) };
        let earlier = base.merged.get(..self.earlier.len()).unwrap_or(&base.merged);
        let lacking = trained.merged_adapters_not_among(earlier)?;
        let Some(changed) = lacking.into_iter().find_map(|path| self.given_for(path)) else { return Ok(()) };
        let message = format!(
            "adapter_name_or_path: {} has other tensors than when the last adapter was trained on top of it; name a \
             copy of it as it was then, or train the last adapter again",
            changed.display()
        );
        Err(Error::invalid(Reason::BadModel, message))
    }

    fn read(&mut self, adapter: &Folder) -> Result<()> {
        let needed = self.trained_with.as_ref().map_or(&[][..], |trained| &trained.merged_adapters);
        if needed.iter().any(|needed| self.given_for(needed).is_none()) {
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
        // those two, so it goes back to the model's folder if the tokens are the same, apart from those it records.
        let model = &self.tokenizer_folder;
        let is_models_own = |trained: &TrainedWith| {
            Tokenizer::have_same_tokens(adapter, model) || extend_tokenizer_of(model, &trained.new_tokens)
        };
        if !self.trains || !self.trained_with.as_ref().is_some_and(is_models_own) {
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
        let adds_tokens = !self.vocabulary.new_tokens.is_empty();
        // Where tokens are added, the files differ in those, and `JobVocabulary::keep_rows_of` compares their ids.
        if wanted.to_string() != kept.to_string() && !adds_tokens && !Tokenizer::have_same_tokens(&wanted, kept) {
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
