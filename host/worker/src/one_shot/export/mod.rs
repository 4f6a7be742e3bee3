//! `fthost export`: writes a model with its adapters merged in. Tensors stream from file to file in small chunks.

mod gguf;
mod processor;
mod transformers;

use std::path::Path;

use fthost_config::{RowKind, Settings, Stage};
use fthost_data::Encoder;
use fthost_files::{Files, OutputDir};
use fthost_model::JsonSettings;
use fthost_types::{Error, Reason, Result};

pub use self::gguf::GgufNeeds;
use crate::link::Outbox;
use crate::manifest::TrainedWith;
use crate::model_files::ModelFiles;

pub struct Export<'a> {
    pub outbox: &'a Outbox,
    pub files: &'a Files,
    pub settings: &'a Settings,
    pub model_files: &'a ModelFiles,
}

impl Export<'_> {
    pub fn write(&self, dir: &Path) -> Result<()> {
        let Self { outbox, settings, model_files, .. } = *self;
        if settings.model.bits.is_some() {
            outbox.notice("quantization_bit ignored: adapters are merged into the exact weights".to_owned());
        }
        model_files.base.check_tie()?;
        model_files.origin.check_earlier_adapters(&model_files.base)?;
        outbox.notices(model_files.loading_notices(&model_files.base.check(&[])?));
        outbox.notices(model_files.rope_notices.clone());
        outbox.notices(model_files.origin.vocabulary.notices.clone());
        let encoder = self.encoder()?;
        self.check_vocabulary(&encoder)?;
        let config = JsonSettings::read(&model_files.folder.open("config.json")?)?;
        if settings.export.gguf.is_some() && model_files.value_head_folder.is_some() {
            let remedy = "remove export_gguf to keep it";
            outbox.notice(format!("the GGUF file leaves out the reward model's value head; {remedy}"));
        }
        match settings.export.gguf {
            Some(number_format) => self.write_gguf(dir, &encoder, number_format),
            None => self.write_transformers_folder(&self.create_output(dir)?, config, &encoder),
        }
    }

    fn create_output(&self, dir: &Path) -> Result<OutputDir> {
        OutputDir::create(self.files, dir).map_err(|error| error.at("export_dir"))
    }

    /// Returns the tokenizer and the template that the adapters were trained with, unless the config names others.
    fn encoder(&self) -> Result<Encoder> {
        let Self { outbox, settings, model_files, .. } = *self;
        let mut data = settings.data.clone();
        let trained_with = model_files.origin.trained_with.as_ref();
        let names_prompts = data.template.is_some() || data.default_system.is_some();
        if trained_with.is_some_and(|trained| trained.on_documents) && !names_prompts {
            data.stage = Stage::Pt;
        }
        let knows_system = data.default_system.is_some() || trained_with.is_some_and(TrainedWith::knows_system);
        if settings.model.merged.is_empty() {
            let remedy = "set adapter_name_or_path to merge one";
            outbox.notice(format!("no adapter is named, so the model is exported as it is; {remedy}"));
        } else if data.row_kind() != RowKind::Document && !knows_system {
            let remedy = "if it was trained with one, set it";
            outbox.notice(format!("the adapter does not record its default_system; {remedy}"));
        }
        let encoder = model_files.encoder(&data, outbox)?;
        outbox.notices(encoder.tokenizer().notices.clone());
        Ok(encoder)
    }

    /// Refuses a template that needs a token for which the model has no weights. Other such tokens get a notice.
    fn check_vocabulary(&self, encoder: &Encoder) -> Result<()> {
        let tokenizer = encoder.tokenizer();
        let vocab_size = self.model_files.base.spec.vocab_size();
        let mut needed =
            if encoder.settings().row_kind() != RowKind::Document { encoder.minimal_chat_ids()? } else { Vec::new() };
        needed.extend(encoder.eos_override().or(tokenizer.eos));
        if let Some(id) = needed.into_iter().find(|id| *id as usize >= vocab_size) {
            let token = tokenizer.id_to_token(id).unwrap_or_default();
            let found = format!("the template needs {token:?}, which is the token {id}, past the model's {vocab_size}");
            let remedy = "to give the token a row, train with `resize_vocab: true`";
            let message = format!("{found}: its tokenizer does not match its weights; {remedy}");
            return Err(Error::invalid(Reason::BadModel, message));
        }
        if tokenizer.id_count() > vocab_size {
            let first = tokenizer.id_to_token(vocab_size as u32).unwrap_or_default();
            self.outbox.notice(format!(
                "the model has no weights for the tokenizer's tokens from {vocab_size} on, such as {first:?}"
            ));
        }
        Ok(())
    }
}
