//! `fthost.json`, in a result and in each checkpoint. Later releases must read every field that is here.

use fthost_files::Folder;
use fthost_protocol::{Error, Result, Strategy};
use serde::{Deserialize, Serialize};

use crate::identity::Identity;
use crate::standing::Standing;

pub const MANIFEST: &str = "fthost.json";
pub const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    /// Rises with everything that is saved in one `output_dir`. A result shares that of its last checkpoint.
    pub sequence: u64,
    pub identity: Identity,
    pub standing: Standing,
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

/// None if fthost did not record a run here. A folder from a later release, in a layout that this one
/// does not know, is refused.
pub fn read(folder: &Folder) -> Result<Option<RunRecord>> {
    #[derive(Deserialize)]
    struct Manifest {
        format_version: u64,
        #[serde(default)]
        run: serde_json::Value,
    }
    let Some(file) = folder.open_if_present(MANIFEST)? else { return Ok(None) };
    match file.json("bad-checkpoint")? {
        Manifest { format_version: ..=FORMAT_VERSION, run } => serde_json::from_value(run)
            .map_err(|cause| Error::invalid("bad-checkpoint", format!("{}: {cause}", file.name))),
        Manifest { format_version: later, .. } => {
            Err(Error::unsupported(format!("{}: has format version {later}; upgrade fthost to read it", file.name)))
        }
    }
}
