//! `fthost.json`, in all that is saved. Later releases must read every field that is here.

use fthost_files::Folder;
use fthost_types::{Error, Reason, Result, Strategy};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::identity::RunFingerprint;
use crate::standing::RunProgress;

pub use fthost_model::MANIFEST;
pub const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    /// Rises with everything that is saved in one `output_dir`. A result shares that of its last checkpoint.
    pub sequence: u64,
    pub identity: RunFingerprint,
    pub standing: RunProgress,
    pub strategy: Strategy,
    /// The steps in the optimizer's state, if a checkpoint holds that.
    pub optimizer_steps: Option<u64>,
    /// Only a result has one.
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub paused: bool,
    pub eval_loss: Option<f64>,
    /// The step of the adapter, if it is the best and not just the last.
    pub best_step: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrainerRecord {
    pub step: u64,
    /// The calls of `sample` that had no seed.
    pub sample_calls: u64,
    /// Of their streams, and of dropout.
    pub seed: Option<u64>,
    pub optimizer_steps: Option<u64>,
}

/// A manifest has one of these keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Saved {
    Run(Box<RunRecord>),
    Trainer(TrainerRecord),
}

impl Saved {
    /// A trainer can go on from a run too.
    pub fn into_trainer(self) -> TrainerRecord {
        match self {
            Self::Run(run) => TrainerRecord {
                step: run.standing.steps,
                sample_calls: 0,
                seed: None,
                optimizer_steps: run.optimizer_steps,
            },
            Self::Trainer(trainer) => trainer,
        }
    }
}

/// None if fthost recorded nothing here. A folder from a later release, in a layout that this one
/// does not know, is refused.
pub fn read_any(folder: &Folder) -> Result<Option<Saved>> {
    #[derive(Deserialize)]
    struct Manifest {
        format_version: u64,
        run: Option<Value>,
        trainer: Option<Value>,
    }
    let Some(file) = folder.open_if_present(MANIFEST)? else { return Ok(None) };
    let Manifest { format_version, run, trainer } = file.json(Reason::BadCheckpoint)?;
    if format_version > FORMAT_VERSION {
        return Err(Error::unsupported(format!(
            "{}: has format version {format_version}; upgrade fthost to read it",
            file.name
        )));
    }
    let run = run.map(|run| serde_json::from_value(run).map(Saved::Run));
    let saved = run.or_else(|| trainer.map(|trainer| serde_json::from_value(trainer).map(Saved::Trainer)));
    saved.transpose().map_err(|cause| Error::invalid(Reason::BadCheckpoint, format!("{}: {cause}", file.name)))
}

/// None unless a run saved the folder.
pub fn read(folder: &Folder) -> Result<Option<RunRecord>> {
    Ok(if let Some(Saved::Run(run)) = read_any(folder)? { Some(*run) } else { None })
}
