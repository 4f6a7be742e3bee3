//! Where a run starts: from nothing, or from a checkpoint.

use std::path::{Path, PathBuf};

use fthost_backend::Device;
use fthost_config::{Resume, Settings};
use fthost_files::{Files, Folder, InputFile, OutputDir};
use fthost_model::{ADAPTER_CONFIG, ADAPTER_FILES, SavedAdapter, TensorFiles, WEIGHT_FILES};
use fthost_types::{Error, Reason, Result};

use crate::TrainState;
use crate::identity::RunFingerprint;
use crate::output::checkpoints::{self, CheckpointManager, OPTIMIZER};
use crate::output::journal::HISTORY;
use crate::output::manifest::{self, MANIFEST, RunRecord};
use crate::standing::RunProgress;

const FREE_OUTPUT_DIR: &str = "choose another output_dir, or set `overwrite_output_dir: true`";
pub const GO_ON: &str = "with overwrite_output_dir, a run goes on only under `resume_from_checkpoint: true`";

/// The changes to a config that start a new run in place of a resumed one. Each piece of advice works when followed.
#[derive(Clone)]
struct NewRun {
    /// Whether `resume_from_checkpoint` asks for a checkpoint.
    asks_to_resume: bool,
    /// Whether `output_dir` holds something that a new run may not replace.
    output_is_taken: bool,
    /// The adapters that the run merges into its model.
    merged: Vec<PathBuf>,
    /// Whether `create_new_adapter` would have one more adapter merged, and not trained.
    creates_adapter: bool,
}

impl NewRun {
    fn changes(&self) -> String {
        match (self.asks_to_resume, self.output_is_taken) {
            (true, true) => format!("remove resume_from_checkpoint and {FREE_OUTPUT_DIR}"),
            (true, false) => "remove resume_from_checkpoint".to_owned(),
            (false, _) => FREE_OUTPUT_DIR.to_owned(),
        }
    }

    fn at_step_zero(&self) -> String {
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

/// `output_dir` as a run finds it.
#[derive(Default)]
pub struct Start {
    /// Locked, if it exists.
    pub output: Option<OutputDir>,
    pub shelf: CheckpointManager,
    pub has_result: bool,
    pub resumed: Option<Resumed>,
}

/// A checkpoint whose files are open, so that nothing that happens to its folder matters.
pub struct Resumed {
    pub folder: Folder,
    pub record: RunRecord,
    pub history: InputFile,
    adapter: SavedAdapter,
    optimizer: Option<(TensorFiles, u64)>,
    new_run: NewRun,
}

impl Start {
    /// Refuses to replace an earlier result, unless the config says to or the run goes on from it.
    pub fn find(files: &Files, settings: &Settings) -> Result<Self> {
        let output = OutputDir::existing(files, &settings.output.dir).map_err(|error| error.at("output_dir"))?;
        if !settings.trains() {
            return Ok(Self { output, ..Self::default() });
        }
        let mut shelf = output.as_ref().map_or_else(|| Ok(CheckpointManager::default()), CheckpointManager::read)?;
        let weights = ADAPTER_FILES.iter().chain(WEIGHT_FILES.as_flattened());
        let result = weights.copied().find(|name| output.as_ref().is_some_and(|output| output.contains(name)));
        let newest = shelf.checkpoints.last().zip(output.as_ref());
        let newest = newest.map(|(found, output)| (found.sequence, output.folder.join(checkpoints::name(found.step))));
        let is_inside = |path: &Path| output.as_ref().is_some_and(|output| output.is_at(files, &path.join("..")));
        shelf.spared = settings.model.adapter.as_deref().filter(|path| is_inside(path)).and_then(checkpoints::step_of);

        // What this run would replace, unless it goes on from it.
        let earlier = result.map(|name| settings.output.dir.join(name).display().to_string());
        let earlier = earlier.or_else(|| newest.as_ref().map(|(_, folder)| folder.to_string()));
        let exists = |remedy: &str| {
            let place = earlier.clone().unwrap_or_default();
            Err(Error::invalid(Reason::OutputExists, format!("{place}: is an earlier result; {remedy}")))
        };
        let replaces = earlier.is_some() && !settings.output.overwrite;
        let new_run = NewRun {
            asks_to_resume: matches!(settings.save.resume, Resume::Newest | Resume::From(_)),
            output_is_taken: replaces,
            merged: settings.model.merged.clone(),
            creates_adapter: settings.model.creates_adapter,
        };
        let open = |folder| Resumed::open(folder, new_run.clone());

        let resumed = match (&settings.save.resume, newest) {
            (Resume::From(path), newest) => {
                let resumed = open(files.folder(path).map_err(|error| error.at("resume_from_checkpoint"))?)?;
                let there = output.iter().map(|output| &output.folder).chain(newest.iter().map(|(_, folder)| folder));
                let mut runs = there.filter_map(|folder| manifest::read(folder).ok().flatten());
                if replaces && !is_inside(path) && !runs.next().is_some_and(|run| resumed.is_of(&run)) {
                    return exists(FREE_OUTPUT_DIR);
                }
                Some(resumed)
            }
            (Resume::ByItself | Resume::Never, _) if settings.output.overwrite => None,
            (Resume::ByItself | Resume::Newest, Some((sequence, folder)))
                if (1..shelf.result_sequence).contains(&sequence) =>
            {
                return exists(&format!(
                    "to go back to an older checkpoint, set `resume_from_checkpoint: {folder}`. {}",
                    new_run.at_step_zero()
                ));
            }
            (Resume::Newest, None) => {
                let message = format!(
                    "resume_from_checkpoint: {} has no checkpoint; name a checkpoint's folder instead. {}",
                    settings.output.dir.display(),
                    new_run.at_step_zero()
                );
                return Err(Error::invalid(Reason::NotFound, message));
            }
            (Resume::Newest, Some((_, folder))) => Some(open(folder)?),
            (Resume::ByItself, Some((sequence, folder))) if sequence >= shelf.result_sequence => Some(open(folder)?),
            _ if replaces => return exists(FREE_OUTPUT_DIR),
            _ => None,
        };
        Ok(Self { resumed, has_result: result.is_some(), output, shelf })
    }

    /// Names a checkpoint that the user may have meant to go on from.
    pub fn passed_over(&self, settings: &Settings) -> Option<String> {
        let Some(resumed) = &self.resumed else {
            let newest = self.shelf.unfinished().filter(|_| settings.save.resume == Resume::ByItself)?;
            let name = checkpoints::name(newest.step);
            return Some(format!("the run starts from step 0, and not from the unfinished run's {name}: {GO_ON}"));
        };
        let later = self.shelf.checkpoints.iter().map(|found| found.step).max();
        let later = later
            .filter(|step| *step > resumed.record.standing.steps && !matches!(settings.save.resume, Resume::From(_)))?;
        Some(format!("{} is passed over: it is from an earlier run, or is damaged", checkpoints::name(later)))
    }
}

impl Resumed {
    fn open(folder: Folder, new_run: NewRun) -> Result<Self> {
        let Some(record) = manifest::read(&folder)?.filter(|record| record.ending.is_none()) else {
            let has_adapter = folder.open_if_present(ADAPTER_CONFIG)?.is_some();
            let advice = if has_adapter { new_run.with_adapter(&folder) } else { new_run.at_step_zero() };
            let message = format!(
                "{folder}: is not one of fthost's checkpoints (it has no {MANIFEST} of one), so it cannot be resumed. \
                 {advice}"
            );
            return Err(Error::invalid(Reason::BadCheckpoint, message));
        };
        let optimizer =
            record.optimizer_steps.map(|steps| Ok::<_, Error>((TensorFiles::of_file(folder.open(OPTIMIZER)?)?, steps)));
        let history = folder.open(HISTORY)?;
        let adapter = SavedAdapter::open(&folder)?;
        Ok(Self { optimizer: optimizer.transpose()?, history, adapter, folder, record, new_run })
    }

    /// Whether `other` had this checkpoint's model, data and settings.
    fn is_of(&self, other: &RunRecord) -> bool {
        let ours = &self.record.identity;
        ours.conflicts(&other.identity).is_empty() && ours.adjustments(&other.identity).is_none()
    }

    /// The checkpoint's progress, carried over to training data of so many `rows`.
    pub fn standing(&self, rows: u64) -> RunProgress {
        let mut standing = self.record.standing.clone();
        standing.rescale_position(self.record.identity.training_rows().unwrap_or(rows), rows);
        standing
    }

    /// Refuses a run that is not the checkpoint's. `total_steps` is the length that the run has now.
    pub fn check(&self, identity: &RunFingerprint, settings: &Settings, total_steps: u64) -> Result<()> {
        let conflicts = identity.conflicts(&self.record.identity);
        let tokens_conflict = !conflicts.data.is_empty() && !settings.save.resume_with_changed_data;
        if !tokens_conflict && conflicts.others.is_empty() {
            return Ok(());
        }
        let mut sentences = Vec::new();
        if conflicts.others.is_empty() {
            let more_steps = match self.record.standing.steps >= total_steps {
                true => ", and raise num_train_epochs or max_steps, since no step is left",
                false => "",
            };
            sentences.push(format!("cannot be resumed as it is, because the tokens differ from its own: {conflicts}"));
            sentences.push("The data or its settings changed, or this release tokenizes it differently".to_owned());
            sentences.push(format!(
                "To resume anyway, with the optimizer's state, set `resume_with_changed_data: true`{more_steps}"
            ));
        } else {
            sentences.push(format!("cannot be resumed by this config: {conflicts}"));
            sentences.push(match tokens_conflict {
                true => format!(
                    "To resume, undo this: {}. If the tokens still differ then, set `resume_with_changed_data: true`",
                    conflicts.others.join("; ")
                ),
                false => "To resume, undo that".to_owned(),
            });
        }
        // The adapter may not fit a model with another config.
        if !conflicts.in_model_config {
            sentences.push(self.new_run.with_adapter(&self.folder));
        }
        sentences.push(self.new_run.at_step_zero());
        Err(self.refusal(&sentences.join(". ")))
    }

    /// Refuses a run that has nothing left to do, for the reason `why`, but whose settings have these `differences`.
    pub fn refuse_finished(&self, why: &str, differences: &str) -> Error {
        self.refusal(&format!(
            "{why}, and was trained with other settings: {differences}. Undo that to keep its result. {}. {}",
            self.new_run.with_adapter(&self.folder),
            self.new_run.at_step_zero()
        ))
    }

    fn refusal(&self, text: &str) -> Error {
        Error::invalid(Reason::OtherRun, format!("{}: {text}", self.folder))
    }

    pub fn restore(&self, device: &mut Device, learner: &mut TrainState) -> Result<()> {
        self.adapter.upload(device, &learner.adapter, learner.adapter.values)?;
        learner.restore_optimizer(device, self.optimizer.as_ref().map(|(moments, steps)| (moments, *steps)))
    }

    /// The adapter of the best evaluation so far: beside this checkpoint, or where it was saved.
    pub fn best(&self, files: &Files) -> Option<SavedAdapter> {
        let standing = &self.record.standing;
        let best = self.record.standing.best?;
        let beside = self.folder.join("..").join(checkpoints::name(best.step));
        let recorded = standing.best_checkpoint.as_ref().and_then(|path| files.folder(path.as_ref()).ok());
        let holds_best = |folder: &Folder| matches!(manifest::read(folder), Ok(Some(run)) if run.standing.steps == best.step && run.standing.best == Some(best));
        [self.folder.clone(), beside]
            .into_iter()
            .chain(recorded)
            .find(holds_best)
            .and_then(|folder| SavedAdapter::open(&folder).ok())
    }
}
