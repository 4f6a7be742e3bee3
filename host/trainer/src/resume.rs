//! Where a run starts: from nothing, or from a checkpoint.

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
        if settings.only_evaluates() {
            return Ok(Self { output, ..Self::default() });
        }
        let shelf = output.as_ref().map_or_else(|| Ok(Shelf::default()), Shelf::read)?;
        let weights = ADAPTER_FILES.iter().chain(WEIGHT_FILES.as_flattened());
        let result = weights.copied().find(|name| output.as_ref().is_some_and(|output| output.contains(name)));
        let newest = shelf.checkpoints.last().zip(output.as_ref());
        let newest = newest.map(|(found, output)| (found.sequence, output.folder.join(checkpoints::name(found.step))));
        let exists = |place: String| {
            Err(Error::invalid("output-exists", format!("{place}: is an earlier result; {START_AGAIN}")))
        };

        let folder = match (&settings.save.resume, newest, result) {
            (Resume::From(path), ..) => Some(files.folder(path).map_err(|error| error.at("resume_from_checkpoint"))?),
            (Resume::Newest, Some((_, folder)), _) => Some(folder),
            (Resume::Newest, None, _) => {
                let message = format!("resume_from_checkpoint: {} has no checkpoint", settings.output.dir.display());
                return Err(Error::invalid("not-found", message));
            }
            _ if settings.output.overwrite => None,
            (Resume::ByItself, Some((sequence, folder)), _) if sequence >= shelf.result_sequence => Some(folder),
            (_, _, Some(name)) => return exists(settings.output.dir.join(name).display().to_string()),
            (_, Some((_, folder)), None) => return exists(folder.to_string()),
            (_, None, None) => None,
        };
        Ok(Self { resumed: folder.map(Resumed::open).transpose()?, has_result: result.is_some(), output, shelf })
    }

    /// Names a checkpoint of a later step that was passed over for being older or unreadable.
    pub fn passed_over(&self, settings: &Settings) -> Option<String> {
        let resumed = self.resumed.as_ref().filter(|_| !matches!(settings.save.resume, Resume::From(_)))?;
        let later = self
            .shelf
            .checkpoints
            .iter()
            .map(|found| found.step)
            .max()
            .filter(|step| *step > resumed.record.standing.steps)?;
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
        self.adapter.upload(device, &learner.adapter)?;
        self.optimizer.iter().try_for_each(|(moments, steps)| learner.restore_optimizer(device, moments, *steps))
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
