//! `save` and `load`.

use std::path::Path;

use fthost_backend::Device;
use fthost_files::OutputDir;
use fthost_model::{SavedAdapter, TensorFiles, device_error};
use fthost_types::{Error, Reason, Result};

use super::Session;
use crate::output::checkpoints::OPTIMIZER;
use crate::output::manifest::{self, Saved, TrainerRecord};
use crate::output::results::Results;

impl Session<'_> {
    pub(super) fn save(&mut self, device: &mut Device, dir: &Path) -> Result<()> {
        let learner = &self.learner;
        let settings = &self.opening.settings;
        if learner.adapter.parameters() == 0 {
            return Err(Error::invalid(
                Reason::BadArgument,
                "the trainer has no adapter to save: it was opened with `do_train: false`",
            ));
        } else if !learner.is_finite(device).map_err(device_error)? {
            return Err(Error::failed(Reason::Diverged, "the adapter's values overflowed, so nothing was saved"));
        }
        let results = Results::new(settings, self.host.plan, &self.opening.blueprint, self.opening.encoder().ok())?;
        let optimizer_steps = settings.trains().then_some(learner.steps);
        let record = Saved::Trainer(TrainerRecord {
            step: self.step,
            sample_calls: self.sample_calls,
            seed: Some(settings.train.seed),
            optimizer_steps,
        });

        // The log may hold this very folder's lock.
        let held = self.diary.as_ref().map(|diary| &diary.output).filter(|output| output.is_at(self.host.files, dir));
        let own = held.map_or_else(|| OutputDir::create(self.host.files, dir).map(Some), |_| Ok(None))?;
        self.host.link.uninterrupted(|| {
            held.into_iter().chain(&own).try_for_each(|output| {
                if !settings.output.overwrite && matches!(manifest::read(&output.folder), Ok(Some(_))) {
                    let remedy = "choose another folder, or set `overwrite_output_dir: true`";
                    return Err(Error::invalid(
                        Reason::OutputExists,
                        format!("{}: holds what a run saved; {remedy}", output.folder),
                    ));
                }
                let staging = output.stage(None)?;
                results.stage(&staging, device, &learner.adapter, &record)?;
                if optimizer_steps.is_some() {
                    staging.write(OPTIMIZER, |out| learner.write_optimizer(device, out))?;
                }
                staging.publish().map(|()| results.tokenizer.remove_others(output))
            })
        })
    }

    /// Everything is checked before anything changes. An adapter without an optimizer's state starts that anew.
    pub(super) fn load(&mut self, device: &mut Device, dir: &Path) -> Result<()> {
        let folder = self.host.files.folder(dir)?;
        let adapter = &self.learner.adapter;
        let record = manifest::read_any(&folder)?.map(Saved::into_trainer).unwrap_or_default();
        let saved = SavedAdapter::open(&folder)?;
        if !adapter.has_ranks_and_scales(&saved.spec) || adapter.parameters() == 0 {
            let rank = saved.spec.rank;
            let alpha = saved.spec.alpha;
            let is_uniform = saved.spec.rank_pattern.is_empty() && saved.spec.alpha_pattern.is_empty();
            let exceptions = if is_uniform { "" } else { " with others for some modules" };
            let ours = if adapter.parameters() == 0 {
                "this trainer has no adapter"
            } else {
                "this trainer's adapter differs"
            };
            let remedy = "open or reset a trainer with it as adapter_name_or_path";
            return Err(Error::invalid(
                Reason::BadModel,
                format!("{folder}: has rank {rank} and lora_alpha {alpha}{exceptions}, and {ours}; {remedy}"),
            ));
        } else if saved.spec.dropout != adapter.spec.dropout {
            self.host
                .link
                .outbox
                .notice(format!("{folder}: has lora_dropout {}; the trainer keeps its own", saved.spec.dropout));
        }
        saved.check_extras(adapter, &self.opening.blueprint.model)?;
        let steps = record.optimizer_steps.filter(|_| self.opening.settings.trains());
        let moments = steps.map(|_| TensorFiles::of_file(folder.open(OPTIMIZER)?)).transpose()?;
        moments.iter().try_for_each(|moments| moments.check(&self.learner.named_moments()))?;

        saved.upload(device, adapter, adapter.values)?;
        self.learner.restore_optimizer(device, moments.as_ref().zip(steps))?;
        self.step = record.step;
        self.sample_calls = record.sample_calls;
        let seed = &mut self.opening.settings.train.seed;
        *seed = record.seed.unwrap_or(*seed);
        self.discard_gradient(device)
    }
}
