//! Where a run starts: from nothing, or from a checkpoint.

use std::path::Path;

use fthost_backend::Device;
use fthost_config::{Resume, Settings};
use fthost_files::{Files, Folder, InputFile, OutputDir};
use fthost_model::{ADAPTER_FILES, Checkpoint, SavedAdapter, WEIGHT_FILES};
use fthost_protocol::{Error, Result};

use crate::Learner;
use crate::identity::Identity;
use crate::output::checkpoints::{self, OPTIMIZER, Shelf};
use crate::output::journal::HISTORY;
use crate::output::manifest::{self, MANIFEST, RunRecord};

const START_AGAIN: &str = "choose another output_dir, or set `overwrite_output_dir: true`";
pub const GO_ON: &str = "with overwrite_output_dir, a run goes on only under `resume_from_checkpoint: true`";

/// `output_dir` as a run finds it.
#[derive(Default)]
pub struct Start {
    /// Locked, if it exists.
    pub output: Option<OutputDir>,
    pub shelf: Shelf,
    pub has_result: bool,
    pub resumed: Option<Resumed>,
}

/// A checkpoint whose files are open, so that nothing that happens to its folder matters.
pub struct Resumed {
    pub folder: Folder,
    pub record: RunRecord,
    pub history: InputFile,
    adapter: SavedAdapter,
    optimizer: Option<(Checkpoint, u64)>,
}

impl Start {
    /// Refuses to replace an earlier result, unless the config says to or the run goes on from it.
    pub fn find(files: &Files, settings: &Settings) -> Result<Self> {
        let output = OutputDir::existing(files, &settings.output.dir).map_err(|error| error.at("output_dir"))?;
        if !settings.trains() {
            return Ok(Self { output, ..Self::default() });
        }
        let mut shelf = output.as_ref().map_or_else(|| Ok(Shelf::default()), Shelf::read)?;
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
            Err(Error::invalid("output-exists", format!("{place}: is an earlier result; {remedy}{START_AGAIN}")))
        };
        let replaces = earlier.is_some() && !settings.output.overwrite;

        let resumed = match (&settings.save.resume, newest) {
            (Resume::From(path), newest) => {
                let resumed = Resumed::open(files.folder(path).map_err(|error| error.at("resume_from_checkpoint"))?)?;
                let there = output.iter().map(|output| &output.folder).chain(newest.iter().map(|(_, folder)| folder));
                let mut runs = there.filter_map(|folder| manifest::read(folder).ok().flatten());
                if replaces && !is_inside(path) && !runs.next().is_some_and(|run| resumed.is_of(&run)) {
                    return exists("");
                }
                Some(resumed)
            }
            (Resume::ByItself | Resume::Never, _) if settings.output.overwrite => None,
            (Resume::ByItself | Resume::Newest, Some((sequence, folder)))
                if (1..shelf.result_sequence).contains(&sequence) =>
            {
                return exists(&format!(
                    "to go back to an older checkpoint, set `resume_from_checkpoint: {folder}`, or "
                ));
            }
            (Resume::Newest, None) => {
                let message = format!("resume_from_checkpoint: {} has no checkpoint", settings.output.dir.display());
                return Err(Error::invalid("not-found", message));
            }
            (Resume::Newest, Some((_, folder))) => Some(Resumed::open(folder)?),
            (Resume::ByItself, Some((sequence, folder))) if sequence >= shelf.result_sequence => {
                Some(Resumed::open(folder)?)
            }
            _ if replaces => return exists(""),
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
    fn open(folder: Folder) -> Result<Self> {
        let Some(record) = manifest::read(&folder)?.filter(|record| record.ending.is_none()) else {
            let message = format!(
                "{folder}: is not one of fthost's checkpoints (it has no {MANIFEST} of one), so it cannot be resumed. \
                 To train its adapter further, name it as adapter_name_or_path, and {START_AGAIN}"
            );
            return Err(Error::invalid("bad-checkpoint", message));
        };
        let optimizer =
            record.optimizer_steps.map(|steps| Ok::<_, Error>((Checkpoint::of_file(folder.open(OPTIMIZER)?)?, steps)));
        let (history, adapter) = (folder.open(HISTORY)?, SavedAdapter::open(&folder)?);
        Ok(Self { optimizer: optimizer.transpose()?, history, adapter, folder, record })
    }

    /// Whether `other` had this checkpoint's model, data and settings.
    fn is_of(&self, other: &RunRecord) -> bool {
        let ours = &self.record.identity;
        ours.conflicts(&other.identity).or_else(|| ours.adjustments(&other.identity)).is_none()
    }

    pub fn check(&self, identity: &Identity) -> Result<()> {
        identity
            .conflicts(&self.record.identity)
            .map_or(Ok(()), |found| Err(self.refusal("cannot be resumed by this config", &found)))
    }

    pub fn refusal(&self, verdict: &str, differences: &str) -> Error {
        let message = format!("{}: {verdict}: {differences}. Undo that, or to start again, {START_AGAIN}", self.folder);
        Error::invalid("other-run", message)
    }

    pub fn restore(&self, device: &mut Device, learner: &mut Learner) -> Result<()> {
        self.adapter.upload(device, &learner.adapter, learner.adapter.values)?;
        learner.restore_optimizer(device, self.optimizer.as_ref().map(|(moments, steps)| (moments, *steps)))
    }

    /// The adapter of the best evaluation so far: beside this checkpoint, or where it was saved.
    pub fn best(&self, files: &Files) -> Option<SavedAdapter> {
        let (standing, best) = (&self.record.standing, self.record.standing.best?);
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
