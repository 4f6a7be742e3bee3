//! A checkpoint that a run is about to resume, and the refusals for a run that is not the checkpoint's.

use std::path::PathBuf;

use fthost_config::{Resume, Settings};
use fthost_files::{Files, Folder, InputFile};
use fthost_model::{ADAPTER_CONFIG, MANIFEST};
use fthost_types::{Error, Reason, Result};

use super::reference::SCORES_FILE;
use crate::checkpoint::{OpenCheckpoint, checkpoint_name};
use crate::manifest::{self, RunFingerprint, RunProgress, RunRecord};
use crate::metrics::HISTORY_FILE;

pub const FREE_OUTPUT_DIR: &str = "choose another output_dir, or set `overwrite_output_dir: true`";

/// The changes to a config that start a new run in place of a resumed one. Each piece of advice works when followed.
#[derive(Clone)]
pub struct RestartAdvice {
    /// Whether `resume_from_checkpoint` asks for a checkpoint.
    asks_to_resume: bool,
    /// Whether `output_dir` holds something that a new run may not replace.
    output_is_taken: bool,
    /// The adapters that the run merges into its model.
    merged: Vec<PathBuf>,
    /// Whether `create_new_adapter` would have one more adapter merged, and not trained.
    creates_adapter: bool,
}

impl RestartAdvice {
    pub fn new(settings: &Settings, output_is_taken: bool) -> Self {
        Self {
            asks_to_resume: matches!(settings.save.resume, Resume::Newest | Resume::From(_)),
            output_is_taken,
            merged: settings.model.merged.clone(),
            creates_adapter: settings.model.creates_adapter,
        }
    }

    fn changes(&self) -> String {
        match (self.asks_to_resume, self.output_is_taken) {
            (true, true) => format!("remove resume_from_checkpoint and {FREE_OUTPUT_DIR}"),
            (true, false) => "remove resume_from_checkpoint".to_owned(),
            (false, _) => FREE_OUTPUT_DIR.to_owned(),
        }
    }

    pub fn at_step_zero(&self) -> String {
        format!("To start again from step 0, {}", self.changes())
    }

    fn with_adapter(&self, folder: &Folder) -> String {
        let mut adapters: Vec<_> = self.merged.iter().map(|path| path.display().to_string()).collect();
        adapters.push(folder.to_string());
        let creation = if self.creates_adapter { "remove create_new_adapter, " } else { "" };
        format!(
            "To train its adapter further in a new run, set `adapter_name_or_path: {}`, {creation}and {}",
            adapters.join(","),
            self.changes()
        )
    }
}

/// All the checkpoint's files are open, so nothing that happens to its folder can stop the run from resuming.
pub struct Resumable {
    pub folder: Folder,
    pub record: RunRecord,
    pub history: InputFile,
    pub checkpoint: OpenCheckpoint,
    /// The reference model's log-probabilities so far, if the run has a reference.
    pub reference_scores: Option<InputFile>,
    restart: RestartAdvice,
}

impl Resumable {
    pub fn open(folder: Folder, restart: RestartAdvice) -> Result<Self> {
        // A record with an ending belongs to a result, which holds no history or optimizer.
        let Some(record) = manifest::read_run(&folder)?.filter(|record| record.ending.is_none()) else {
            let has_adapter = folder.open_if_present(ADAPTER_CONFIG)?.is_some();
            let advice = if has_adapter { restart.with_adapter(&folder) } else { restart.at_step_zero() };
            let message = format!(
                "{folder}: is not one of fthost's checkpoints (it has no {MANIFEST} of one), so it cannot be resumed. \
                 {advice}"
            );
            return Err(Error::invalid(Reason::BadCheckpoint, message));
        };
        let history = folder.open(HISTORY_FILE)?;
        let checkpoint = OpenCheckpoint::open(&folder, record.optimizer_steps)?;
        let reference_scores = folder.open_if_present(SCORES_FILE)?;
        Ok(Self { folder, record, history, checkpoint, reference_scores, restart })
    }

    /// Whether `other` was saved by a run with this checkpoint's model, data and settings.
    pub fn is_same_run(&self, other: &RunRecord) -> bool {
        let ours = &self.record.fingerprint;
        ours.conflicts(&other.fingerprint).is_empty() && ours.adjustments(&other.fingerprint).is_none()
    }

    /// Returns the checkpoint's progress, carried over to training data that now has `train_rows` rows.
    pub fn progress(&self, train_rows: u64) -> RunProgress {
        let mut progress = self.record.progress.clone();
        progress.rescale_position(self.record.fingerprint.training_rows().unwrap_or(train_rows), train_rows);
        progress
    }

    /// Refuses a run that is not the checkpoint's. `total_steps` is the length that the run has now.
    pub fn check(&self, fingerprint: &RunFingerprint, settings: &Settings, total_steps: u64) -> Result<()> {
        let conflicts = fingerprint.conflicts(&self.record.fingerprint);
        let tokens_conflict = !conflicts.data.is_empty() && !settings.save.resume_with_changed_data;
        if !tokens_conflict && conflicts.others.is_empty() {
            return Ok(());
        }
        let mut sentences = Vec::new();
        if conflicts.others.is_empty() {
            let more_steps = if self.record.progress.steps >= total_steps {
                ", and raise num_train_epochs or max_steps, since no step is left"
            } else {
                ""
            };
            sentences.push(format!("cannot be resumed as it is, because the tokens differ from its own: {conflicts}"));
            sentences.push("The data or its settings changed, or this release tokenizes it differently".to_owned());
            sentences.push(format!(
                "To resume anyway, with the optimizer's state, set `resume_with_changed_data: true`{more_steps}"
            ));
        } else {
            sentences.push(format!("cannot be resumed by this config: {conflicts}"));
            sentences.push(if tokens_conflict {
                format!(
                    "To resume, undo this: {}. If the tokens still differ then, set `resume_with_changed_data: true`",
                    conflicts.others.join("; ")
                )
            } else {
                "To resume, undo that".to_owned()
            });
        }
        // The adapter may not fit a model with another config.
        if !conflicts.in_model_config {
            sentences.push(self.restart.with_adapter(&self.folder));
        }
        sentences.push(self.restart.at_step_zero());
        Err(self.refusal(&sentences.join(". ")))
    }

    /// Refuses a run that has nothing left to do, for the reason `why`, but whose settings have these `differences`.
    pub fn refuse_finished(&self, why: &str, differences: &str) -> Error {
        self.refusal(&format!(
            "{why}, and was trained with other settings: {differences}. Undo that to keep its result. {}. {}",
            self.restart.with_adapter(&self.folder),
            self.restart.at_step_zero()
        ))
    }

    fn refusal(&self, text: &str) -> Error {
        Error::invalid(Reason::OtherRun, format!("{}: {text}", self.folder))
    }

    /// Opens the adapter of the best evaluation so far. It may be this checkpoint, one beside it, or one where the run
    /// saved it before the folder was moved.
    pub fn best_adapter(&self, files: &Files) -> Option<OpenCheckpoint> {
        let progress = &self.record.progress;
        let best = progress.best.as_ref()?;
        let mut folders = vec![self.folder.clone(), self.folder.join("..").join(checkpoint_name(best.step))];
        folders.extend(progress.best_checkpoint.as_ref().and_then(|path| files.folder(path.as_ref()).ok()));
        let holds_best = |folder: &&Folder| {
            let Ok(Some(RunRecord { progress, .. })) = manifest::read_run(folder) else { return false };
            progress.steps == best.step && progress.best.as_ref() == Some(best)
        };
        OpenCheckpoint::open(folders.iter().find(holds_best)?, None).ok()
    }
}
