//! The checkpoints in an `output_dir`.

use std::path::Path;

use fthost_files::OutputDir;
use fthost_types::Result;

use super::manifest;

/// Adam's two moments, under the adapter's names.
pub const OPTIMIZER: &str = "optimizer.safetensors";

pub fn name(step: u64) -> String {
    format!("checkpoint-{step}")
}

pub fn step_of(path: &Path) -> Option<u64> {
    let found = path.file_name()?.to_str()?;
    found.strip_prefix("checkpoint-")?.parse().ok().filter(|step| name(*step) == found)
}

/// Ordered by age. A folder that was overwritten can hold an older checkpoint of a later step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shelved {
    /// Zero if another program saved it, or if it is damaged.
    pub sequence: u64,
    pub step: u64,
}

#[derive(Default)]
pub struct CheckpointManager {
    /// From oldest to newest.
    pub checkpoints: Vec<Shelved>,
    /// That of the result beside them.
    pub result_sequence: u64,
    result_is_paused: bool,
    /// The step of the one that is the run's `adapter_name_or_path`, which resuming reads again.
    pub spared: Option<u64>,
}

impl CheckpointManager {
    pub fn read(output: &OutputDir) -> Result<Self> {
        let sequence = |folder| manifest::read(&folder).ok().flatten().map_or(0, |run| run.sequence);
        let mut checkpoints = output.list(|found| {
            Some(Shelved { step: step_of(found.as_ref())?, sequence: sequence(output.folder.join(found)) })
        })?;
        checkpoints.sort();
        let result = manifest::read(&output.folder).ok().flatten();
        let (result_sequence, ending) = result.map_or((0, None), |run| (run.sequence, run.ending));
        Ok(Self {
            checkpoints,
            result_sequence,
            result_is_paused: ending.is_some_and(|ending| ending.paused),
            spared: None,
        })
    }

    /// The newest checkpoint, if its run was paused or killed.
    pub fn unfinished(&self) -> Option<&Shelved> {
        self.checkpoints
            .last()
            .filter(|newest| newest.sequence.saturating_add(self.result_is_paused.into()) > self.result_sequence)
    }

    pub fn next_sequence(&self) -> u64 {
        self.checkpoints.last().map_or(0, |newest| newest.sequence).max(self.result_sequence).saturating_add(1)
    }

    pub fn add(&mut self, saved: Shelved) {
        self.checkpoints.retain(|other| other.step != saved.step);
        self.checkpoints.push(saved);
    }

    /// Removes the oldest past `limit`, but never the newest, the spared or the one of `best_step`.
    pub fn prune(&mut self, output: &OutputDir, limit: usize, best_step: Option<u64>) -> Result<()> {
        while self.checkpoints.len() > limit
            && let Some(at) =
                self.checkpoints.iter().position(|old| ![best_step, self.spared].contains(&Some(old.step)))
            && at + 1 < self.checkpoints.len()
        {
            output.remove_folder(&name(self.checkpoints.remove(at).step))?;
        }
        Ok(())
    }
}
