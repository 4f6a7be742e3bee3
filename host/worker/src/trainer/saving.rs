//! A trainer's `save` and `load`.

use std::path::Path;

use fthost_engine::TuningMethod;
use fthost_files::{Folder, OutputDir};
use fthost_model::{LoraSpec, VALUE_HEAD_WEIGHTS};
use fthost_types::{Error, Reason, Result};

use super::Trainer;
use super::config::TrainerConfig;
use crate::checkpoint::{CheckpointWriter, OpenCheckpoint, check_frozen_adapters_stay};
use crate::manifest::{self, Record, TrainedWith, TrainerRecord};
use crate::model_files::{TokenSource, changed_rope_notice};

/// What to do with an adapter that `load` refuses.
const OTHER_ADAPTER_REMEDY: &str = "open or reset a trainer with it as adapter_name_or_path";

impl Trainer<'_> {
    pub(super) fn save(&mut self, dir: &Path) -> Result<()> {
        let worker = self.context.worker;
        let TrainerConfig { settings, model_files, lora, .. } = self.config;
        if !self.has_adapter() {
            let message = "the trainer has no adapter to save: it was opened with `do_train: false`";
            return Err(Error::invalid(Reason::BadArgument, message));
        }
        if !self.engine.is_finite()? {
            return Err(Error::failed(Reason::Diverged, "the adapter's values overflowed, so nothing was saved"));
        }
        let source = TokenSource { tokenizer: &self.context.tokenizer, encoder: self.config.encoder().ok() };
        let writer = CheckpointWriter::new(settings, self.context.report, model_files, &lora.layout, source)?;
        let record = Record::Trainer(TrainerRecord {
            step: self.step,
            sample_calls: self.sample_calls,
            seed: Some(self.seed),
            optimizer_steps: settings.trains().then_some(self.engine.optimizer_steps()),
        });

        // The log may hold the lock on this very folder.
        let output = match &self.log {
            Some(log) if log.output.is_at(&worker.files, dir) => &log.output,
            _ => &OutputDir::create(&worker.files, dir)?,
        };
        check_frozen_adapters_stay(settings, |path| output.is_at(&worker.files, path), "choose another folder")?;
        if !settings.output.overwrite && matches!(manifest::read_run(&output.folder), Ok(Some(_))) {
            let remedy = "choose another folder, or set `overwrite_output_dir: true`";
            let message = format!("{}: holds what a run saved; {remedy}", output.folder);
            return Err(Error::invalid(Reason::OutputExists, message));
        }
        worker.link.uninterrupted(|| writer.write_checkpoint(output, None, &mut self.engine, &record, |_| Ok(())))
    }

    /// Everything is checked before anything changes. If the folder has no optimizer state, the optimizer starts anew.
    pub(super) fn load(&mut self, dir: &Path) -> Result<()> {
        let TrainerConfig { settings, model_files, lora, .. } = self.config;
        let folder = self.context.worker.files.folder(dir)?;
        let record = manifest::read(&folder)?.map(Record::into_trainer).unwrap_or_default();
        let optimizer_steps = record.optimizer_steps.filter(|_| settings.trains());
        let mut checkpoint = OpenCheckpoint::open(&folder, optimizer_steps)?;
        checkpoint.adapter.match_to(&model_files.base.spec)?;
        let trained_with = TrainedWith::read(&folder)?;
        let vocabulary_notice = model_files.origin.vocabulary.check_loadable(&folder, trained_with.as_ref())?;
        self.check_same_lora(&folder, &checkpoint.adapter.spec)?;
        checkpoint.adapter.check_extras(&lora.layout, &model_files.base)?;
        let value_head_notice = self.check_value_head(&folder)?;

        let rope_notice = changed_rope_notice(&model_files.base.spec, trained_with.as_ref());
        self.context.worker.outbox().notices(rope_notice.into_iter().chain(vocabulary_notice).chain(value_head_notice));

        checkpoint.load_into(&mut self.engine)?;
        self.step = record.step;
        self.sample_calls = record.sample_calls;
        self.seed = record.seed.unwrap_or(self.seed);
        Ok(())
    }

    /// Refuses a `folder` without the value head that the trainer needs. Returns a notice if only the folder has one.
    fn check_value_head(&self, folder: &Folder) -> Result<Option<String>> {
        let is_saved = folder.open_if_present(VALUE_HEAD_WEIGHTS)?.is_some();
        let is_needed = self.engine.has_value_head();
        if is_needed && !is_saved {
            let found = format!("has no {VALUE_HEAD_WEIGHTS}, and this trainer is a reward model");
            return Err(Error::invalid(Reason::BadModel, format!("{folder}: {found}; {OTHER_ADAPTER_REMEDY}")));
        }
        let notice = || format!("{folder}: {VALUE_HEAD_WEIGHTS} ignored: only a trainer with `stage: rm` has one");
        Ok((is_saved && !is_needed).then(notice))
    }

    /// A reward model that was merged has a value head, and no adapter.
    fn has_adapter(&self) -> bool {
        !self.config.lora.param_specs().is_empty()
    }

    /// Refuses a `saved` adapter of another kind, rank or scale than the trainer's. Another dropout only gets a notice.
    fn check_same_lora(&self, folder: &Folder, saved: &LoraSpec) -> Result<()> {
        let layout = &self.config.lora.layout;
        let remedy = OTHER_ADAPTER_REMEDY;
        if !self.has_adapter() || !layout.has_ranks_and_scales(saved) {
            let is_uniform = saved.rank_pattern.is_empty() && saved.alpha_pattern.is_empty();
            let exceptions = if is_uniform { "" } else { " with others for some modules" };
            let theirs = format!("has rank {} and lora_alpha {}{exceptions}", saved.rank, saved.alpha);
            let ours =
                if self.has_adapter() { "this trainer's adapter differs" } else { "this trainer has no adapter" };
            return Err(Error::invalid(Reason::BadModel, format!("{folder}: {theirs}, and {ours}; {remedy}")));
        }
        if saved.is_dora != layout.spec.is_dora {
            let found = format!("has use_dora: {}, and this trainer's adapter differs", saved.is_dora);
            return Err(Error::invalid(Reason::BadModel, format!("{folder}: {found}; {remedy}")));
        }
        let whole_modules = &layout.spec.trained_modules.modules_to_save;
        if !whole_modules.is_empty() && saved.trained_modules.modules_to_save.is_empty() {
            let found = format!("trains no module whole, and this trainer trains {}", whole_modules.join(", "));
            return Err(Error::invalid(Reason::BadModel, format!("{folder}: {found}; {remedy}")));
        }
        if saved.dropout != layout.spec.dropout {
            let notice = format!("{folder}: has lora_dropout {}; the trainer keeps its own", saved.dropout);
            self.context.worker.outbox().notice(notice);
        }
        Ok(())
    }
}
