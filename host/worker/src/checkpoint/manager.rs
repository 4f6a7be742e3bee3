//! Keeps track of the checkpoints in an `output_dir`, and prunes them to `save_total_limit`.

use std::path::Path;

use fthost_files::{Folder, OutputDir};
use fthost_types::Result;

use crate::manifest::{self, RunRecord};

pub fn checkpoint_name(step: u64) -> String {
    format!("checkpoint-{step}")
}

/// Returns the step of the checkpoint at `path`, if the folder is named exactly as [`checkpoint_name`] names it.
pub fn checkpoint_step(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    let step = name.strip_prefix("checkpoint-")?.parse().ok()?;
    (checkpoint_name(step) == name).then_some(step)
}

/// Entries are ordered by age, which need not be the order of their steps: an overwritten `output_dir` can hold an
/// older checkpoint of a later step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckpointEntry {
    /// See [`RunRecord::sequence`]. It is zero if another program saved the checkpoint, or if it is damaged.
    pub sequence: u64,
    pub step: u64,
}

#[derive(Default)]
pub struct CheckpointManager {
    /// The checkpoints, from oldest to newest.
    pub checkpoints: Vec<CheckpointEntry>,
    /// The sequence number of the result beside the checkpoints, or zero if there is none.
    pub result_sequence: u64,
    result_is_paused: bool,
    /// The step of the checkpoint that the run names as `adapter_name_or_path`. Resuming reads it again, so it is kept.
    pub initial_adapter_step: Option<u64>,
}

fn readable_record(folder: &Folder) -> Option<RunRecord> {
    manifest::read_run(folder).ok().flatten()
}

impl CheckpointManager {
    pub fn read(output: &OutputDir) -> Result<Self> {
        let mut checkpoints = output.list(|name| {
            let step = checkpoint_step(name.as_ref())?;
            let sequence = readable_record(&output.folder.join(name)).map_or(0, |record| record.sequence);
            Some(CheckpointEntry { sequence, step })
        })?;
        checkpoints.sort();
        let result = readable_record(&output.folder);
        Ok(Self {
            checkpoints,
            result_sequence: result.as_ref().map_or(0, |record| record.sequence),
            result_is_paused: result.and_then(|record| record.ending).is_some_and(|ending| ending.paused),
            initial_adapter_step: None,
        })
    }

    pub fn newest(&self) -> Option<CheckpointEntry> {
        self.checkpoints.last().copied()
    }

    /// Returns the newest checkpoint if its run was killed after saving it, or was paused there.
    pub fn unfinished(&self) -> Option<CheckpointEntry> {
        self.newest().filter(|newest| {
            newest.sequence > self.result_sequence || (newest.sequence == self.result_sequence && self.result_is_paused)
        })
    }

    pub fn next_sequence(&self) -> u64 {
        let newest = self.newest().map_or(0, |newest| newest.sequence);
        newest.max(self.result_sequence).saturating_add(1)
    }

    /// Records a checkpoint that was just saved, in place of any earlier one of the same step.
    pub fn add(&mut self, saved: CheckpointEntry) {
        self.checkpoints.retain(|other| other.step != saved.step);
        self.checkpoints.push(saved);
    }

    /// Removes the oldest checkpoints until `limit` are left. It never removes the newest, the one of `best_step`, or
    /// the run's initial adapter, so more than `limit` may be left.
    pub fn prune(&mut self, output: &OutputDir, limit: usize, best_step: Option<u64>) -> Result<()> {
        let kept_steps = [best_step, self.initial_adapter_step, self.newest().map(|newest| newest.step)];
        while self.checkpoints.len() > limit
            && let Some(oldest) = self.checkpoints.iter().position(|entry| !kept_steps.contains(&Some(entry.step)))
        {
            let removed = self.checkpoints.remove(oldest);
            output.remove_folder(&checkpoint_name(removed.step))?;
        }
        Ok(())
    }
}
