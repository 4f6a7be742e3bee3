//! Decides where a run starts: from step 0, or from a checkpoint.

use std::path::Path;

use fthost_config::{Resume, Settings};
use fthost_files::{Files, Folder, OutputDir};
use fthost_model::{ADAPTER_FILES, WEIGHT_FILES};
use fthost_types::{Error, Reason, Result, Strategy};

use super::resumable::{FREE_OUTPUT_DIR, RestartAdvice, Resumable};
use crate::checkpoint::{CheckpointManager, check_frozen_adapters_stay, checkpoint_name, checkpoint_step};
use crate::manifest::{self, RunFingerprint};

pub const RESUME_MUST_BE_ASKED_FOR: &str =
    "with overwrite_output_dir, a run goes on only under `resume_from_checkpoint: true`";

/// `output_dir` as a run finds it.
#[derive(Default)]
pub struct RunStart {
    /// The folder, locked against other runs, if it exists.
    pub output: Option<OutputDir>,
    pub checkpoints: CheckpointManager,
    /// The name of a file of weights at the top of the folder, which an earlier run left as its result.
    result_file: Option<&'static str>,
    pub resumable: Option<Resumable>,
}

impl RunStart {
    /// Refuses to replace an earlier result, unless the config says to or the run goes on from it.
    pub fn find(files: &Files, settings: &Settings) -> Result<Self> {
        let output = OutputDir::open_if_exists(files, &settings.output.dir).map_err(|error| error.at("output_dir"))?;
        let mut start = Self { output, ..Self::default() };
        if !settings.trains() {
            return Ok(start);
        }
        if let Some(output) = &start.output {
            let is_checkpoint = |path: &Path| checkpoint_step(path).is_some() && start.contains(files, path);
            let is_replaced = |path: &Path| output.is_at(files, path) || is_checkpoint(path);
            check_frozen_adapters_stay(settings, is_replaced, "choose another output_dir")?;
            start.checkpoints = CheckpointManager::read(output)?;
            let mut weight_files = ADAPTER_FILES.iter().chain(WEIGHT_FILES.as_flattened()).copied();
            start.result_file = weight_files.find(|name| output.contains(name));
        }
        if let Some(adapter) = &settings.model.adapter
            && start.contains(files, adapter)
        {
            start.checkpoints.initial_adapter_step = checkpoint_step(adapter);
        }
        start.resumable = start.choose_checkpoint(files, settings)?;
        Ok(start)
    }

    pub fn has_result(&self) -> bool {
        self.result_file.is_some()
    }

    /// The strategy that the checkpoint was trained with, if the run resumes one.
    pub fn earlier_strategy(&self) -> Option<Strategy> {
        self.resumable.as_ref().map(|resumable| resumable.record.strategy)
    }

    /// Refuses a run that resumes a checkpoint of another run.
    pub fn check_resumable(&self, fingerprint: &RunFingerprint, settings: &Settings, total_steps: u64) -> Result<()> {
        match &self.resumable {
            Some(resumable) => resumable.check(fingerprint, settings, total_steps),
            None => Ok(()),
        }
    }

    /// Names a checkpoint that the run does not resume, but that the user may have meant it to.
    pub fn skipped_checkpoint_notice(&self, settings: &Settings) -> Option<String> {
        match (&self.resumable, &settings.save.resume) {
            (None, Resume::Auto) => {
                let name = checkpoint_name(self.checkpoints.unfinished()?.step);
                Some(format!(
                    "the run starts from step 0, and not from the unfinished run's {name}: {RESUME_MUST_BE_ASKED_FOR}"
                ))
            }
            (None, _) | (Some(_), Resume::From(_)) => None,
            (Some(resumable), _) => {
                let last_step = self.checkpoints.checkpoints.iter().map(|entry| entry.step).max()?;
                let name = checkpoint_name(last_step);
                let is_later = last_step > resumable.record.progress.steps;
                is_later.then(|| format!("{name} is passed over: it is from an earlier run, or is damaged"))
            }
        }
    }

    /// Whether the folder at `path` is directly inside `output_dir`.
    fn contains(&self, files: &Files, path: &Path) -> bool {
        self.output.as_ref().is_some_and(|output| output.is_at(files, &path.join("..")))
    }

    /// Returns the sequence number and the folder of the newest checkpoint.
    fn newest_checkpoint(&self) -> Option<(u64, Folder)> {
        let newest = self.checkpoints.newest()?;
        Some((newest.sequence, self.output.as_ref()?.folder.join(checkpoint_name(newest.step))))
    }

    /// Returns the path of what a new run would replace: the result, or else the newest checkpoint.
    fn earlier_work(&self, settings: &Settings) -> Option<String> {
        match self.result_file {
            Some(name) => Some(settings.output.dir.join(name).display().to_string()),
            None => self.newest_checkpoint().map(|(_, folder)| folder.to_string()),
        }
    }

    /// Whether the result in `output_dir`, or else its newest checkpoint, is from the same run as `resumable`.
    fn holds_run_of(&self, resumable: &Resumable) -> bool {
        let record_in = |folder: &Folder| manifest::read_run(folder).ok().flatten();
        let result = self.output.as_ref().and_then(|output| record_in(&output.folder));
        let record = result.or_else(|| record_in(&self.newest_checkpoint()?.1));
        record.is_some_and(|record| resumable.is_same_run(&record))
    }

    fn choose_checkpoint(&self, files: &Files, settings: &Settings) -> Result<Option<Resumable>> {
        let earlier_work = self.earlier_work(settings);
        let output_is_taken = earlier_work.is_some() && !settings.output.overwrite;
        let refuse = |remedy: &str| {
            let path = earlier_work.as_deref().unwrap_or_default();
            Err(Error::invalid(Reason::OutputExists, format!("{path}: is an earlier result; {remedy}")))
        };
        let restart = RestartAdvice::new(settings, output_is_taken);
        let result_sequence = self.checkpoints.result_sequence;

        match (&settings.save.resume, self.newest_checkpoint()) {
            (Resume::From(path), _) => {
                let folder = files.folder(path).map_err(|error| error.at("resume_from_checkpoint"))?;
                let resumable = Resumable::open(folder, restart)?;
                if output_is_taken && !self.contains(files, path) && !self.holds_run_of(&resumable) {
                    return refuse(FREE_OUTPUT_DIR);
                }
                Ok(Some(resumable))
            }
            (Resume::Auto | Resume::Never, _) if settings.output.overwrite => Ok(None),
            // The result is newer than every checkpoint, so resuming one would lose work.
            (Resume::Auto | Resume::Newest, Some((sequence, folder))) if (1..result_sequence).contains(&sequence) => {
                let going_back = format!("to go back to an older checkpoint, set `resume_from_checkpoint: {folder}`");
                refuse(&format!("{going_back}. {}", restart.at_step_zero()))
            }
            (Resume::Newest, None) => {
                let message = format!(
                    "resume_from_checkpoint: {} has no checkpoint; name a checkpoint's folder instead. {}",
                    settings.output.dir.display(),
                    restart.at_step_zero()
                );
                Err(Error::invalid(Reason::NotFound, message))
            }
            (Resume::Newest, Some((_, folder))) => Resumable::open(folder, restart).map(Some),
            (Resume::Auto, Some((sequence, folder))) if sequence >= result_sequence => {
                Resumable::open(folder, restart).map(Some)
            }
            _ if output_is_taken => refuse(FREE_OUTPUT_DIR),
            _ => Ok(None),
        }
    }
}
