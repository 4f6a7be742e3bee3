//! `fthost.json`, the manifest in everything that fthost saves.
//!
//! The types in this module are a stored format. Later releases must read every field, so add fields, but rename none
//! in the JSON.

mod fingerprint;
mod hash_writer;
mod progress;
mod trained_with;

use fthost_files::Folder;
use fthost_model::MANIFEST;
use fthost_types::{Error, Reason, Result, Strategy};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::fingerprint::RunFingerprint;
pub use self::hash_writer::HashWriter;
pub use self::progress::RunProgress;
pub use self::trained_with::{TRAINED_WITH, TrainedWith};

pub const FORMAT_VERSION: u64 = 1;

/// What a run records in a checkpoint or in its result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    /// This number rises with every save in one `output_dir`. A result has the same number as its last checkpoint.
    pub sequence: u64,
    #[serde(rename = "identity")]
    pub fingerprint: RunFingerprint,
    #[serde(rename = "standing")]
    pub progress: RunProgress,
    pub strategy: Strategy,
    /// The number of steps in the optimizer's state, if the folder holds that state.
    pub optimizer_steps: Option<u64>,
    /// A result has an ending, and a checkpoint has none.
    pub ending: Option<RunEnding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunEnding {
    /// Whether the run was stopped before its last step, and can be resumed.
    pub paused: bool,
    pub eval_loss: Option<f64>,
    /// The step of the saved adapter, if `load_best_model_at_end` chose it.
    pub best_step: Option<u64>,
}

/// What a guest's trainer records when it saves.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrainerRecord {
    pub step: u64,
    /// The number of calls of `sample` that had no seed of their own.
    pub sample_calls: u64,
    /// The seed of dropout, and of those calls of `sample`.
    pub seed: Option<u64>,
    /// The number of steps in the optimizer's state, if the folder holds that state.
    pub optimizer_steps: Option<u64>,
}

/// A manifest has either the key `run` or the key `trainer`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    Run(Box<RunRecord>),
    Trainer(TrainerRecord),
}

impl Record {
    pub fn optimizer_steps(&self) -> Option<u64> {
        match self {
            Self::Run(run) => run.optimizer_steps,
            Self::Trainer(trainer) => trainer.optimizer_steps,
        }
    }

    /// A trainer can also go on from what a run saved.
    pub fn into_trainer(self) -> TrainerRecord {
        match self {
            Self::Run(run) => {
                TrainerRecord { step: run.progress.steps, optimizer_steps: run.optimizer_steps, ..Default::default() }
            }
            Self::Trainer(trainer) => trainer,
        }
    }
}

/// Returns the record in `folder`, if fthost saved one there. A format from a later release is refused.
pub fn read(folder: &Folder) -> Result<Option<Record>> {
    #[derive(Deserialize)]
    struct Manifest {
        format_version: u64,
        run: Option<Value>,
        trainer: Option<Value>,
    }
    let Some(file) = folder.open_if_present(MANIFEST)? else { return Ok(None) };
    let Manifest { format_version, run, trainer } = file.json(Reason::BadCheckpoint)?;
    if format_version > FORMAT_VERSION {
        let message = format!("{}: has format version {format_version}; upgrade fthost to read it", file.name);
        return Err(Error::unsupported(message));
    }
    let record = match (run, trainer) {
        (Some(run), _) => serde_json::from_value(run).map(Record::Run),
        (None, Some(trainer)) => serde_json::from_value(trainer).map(Record::Trainer),
        (None, None) => return Ok(None),
    };
    record.map(Some).map_err(|cause| Error::invalid(Reason::BadCheckpoint, format!("{}: {cause}", file.name)))
}

/// Returns the record in `folder` only if a run saved it.
pub fn read_run(folder: &Folder) -> Result<Option<RunRecord>> {
    match read(folder)? {
        Some(Record::Run(run)) => Ok(Some(*run)),
        _ => Ok(None),
    }
}
