//! Finds the value head that a reward model starts from.

use std::rc::Rc;

use fthost_config::{Settings, Stage};
use fthost_engine::{ValueHeadInit, ValueHeadSpec};
use fthost_files::Folder;
use fthost_model::{JsonSettings, LoraLayout, TensorFiles, TrainedModules, VALUE_HEAD_WEIGHTS};
use fthost_types::{Error, Reason, Result};

use super::ModelFiles;
use crate::resolver::DatasetResolver;

/// TRL's value head has this dropout, unless the model's `config.json` sets [`DROPOUT_KEY`].
const DEFAULT_DROPOUT: f32 = 0.1;
const DROPOUT_KEY: &str = "summary_dropout_prob";

/// Returns the folder of the job's last adapter if that has a value head, or else the `model`'s folder if that has one.
pub(super) fn find_folder(resolver: &DatasetResolver, model: &Folder, settings: &Settings) -> Result<Option<Folder>> {
    let last_adapter = settings.model.adapter.as_ref().or(settings.model.merged.last());
    let mut folders = Vec::from_iter(last_adapter.map(|path| resolver.adapter(path)).transpose()?);
    // An adapter of another stage changes the hidden states that the model's own head was trained on.
    if last_adapter.is_none() || settings.data.stage == Stage::Rm {
        folders.push(model.clone());
    }
    for folder in folders {
        if folder.open_if_present(VALUE_HEAD_WEIGHTS)?.is_some() {
            return Ok(Some(folder));
        }
    }
    Ok(None)
}

impl ModelFiles {
    /// Returns the value head that goes with an adapter of this `layout`, if the stage is `rm`.
    pub(super) fn value_head(&self, settings: &Settings, layout: &LoraLayout) -> Result<Option<ValueHeadSpec>> {
        if settings.data.stage != Stage::Rm {
            return Ok(None);
        }
        let init = match &self.value_head_folder {
            Some(folder) => {
                let file = folder.open(VALUE_HEAD_WEIGHTS)?;
                // A trainer reads its initial head again later, when the guest may have saved over it.
                let file = if settings.is_trainer { file.snapshot()? } else { file };
                ValueHeadInit::Saved(Rc::new(TensorFiles::of_file(file)?))
            }
            None if settings.trains() => ValueHeadInit::after_adapter(settings.train.seed, layout),
            None => {
                let message = format!(
                    "stage rm: neither the last adapter nor the model has a {VALUE_HEAD_WEIGHTS}, so there is no \
                     reward model to score with; name the output of a run with `stage: rm` as adapter_name_or_path"
                );
                return Err(Error::invalid(Reason::NotFound, message));
            }
        };
        let hidden_size = self.base.spec.hidden_size();
        Ok(Some(ValueHeadSpec { hidden_size, dropout: self.value_head_dropout()?, init }))
    }

    /// Says where a value head is left out or is new, and where it makes the model's own head useless.
    pub(super) fn value_head_notices(&self, settings: &Settings, layout: &LoraLayout) -> Vec<String> {
        let mut notices = Vec::new();
        let is_reward_model = settings.data.stage == Stage::Rm;
        match &self.value_head_folder {
            Some(folder) if !is_reward_model => notices.push(format!(
                "{folder}: is a reward model, which is trained to score replies and not to write them; its \
                 {VALUE_HEAD_WEIGHTS} is left out, because only `stage: rm` has a value head"
            )),
            None if is_reward_model && settings.is_trainer => notices.push(
                "the value head starts from random values, so its rewards mean nothing yet; to score with a trained \
                 one, name the output of a run with `stage: rm` as adapter_name_or_path"
                    .to_owned(),
            ),
            _ => {}
        }
        if is_reward_model
            && settings.trains()
            && self.adapter.is_none()
            && let Some(head) = TrainedModules::embedding_and_head(&self.base.spec).pop()
            && layout.spec.trained_modules.modules_to_save.contains(&head)
        {
            notices.push(format!(
                "stage rm never uses {head}, so training it only costs memory; leave it out of additional_target, and \
                 train new tokens with `trainable_tokens: new`"
            ));
        }
        notices
    }

    fn value_head_dropout(&self) -> Result<f32> {
        let file = self.folder.open("config.json")?;
        match JsonSettings::read(&file)?.get::<f32>(DROPOUT_KEY)? {
            None => Ok(DEFAULT_DROPOUT),
            Some(dropout) if (0.0..1.0).contains(&dropout) => Ok(dropout),
            Some(dropout) => {
                let message = format!("{}: {DROPOUT_KEY} is {dropout}; expected at least 0 and below 1", file.name);
                Err(Error::invalid(Reason::BadModel, message))
            }
        }
    }
}
