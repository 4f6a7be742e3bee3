//! Scores a run's rows with its `ref_model`. That model has the arena to itself, and is gone before the policy loads.
//!
//! The rows are scored in the batches in which the run will reach them, and always in the same order. So a run that is
//! stopped and resumed gets the same bits as one that is not.

use std::hash::Hasher;
use std::io::{self, Write};

use fthost_backend::Device;
use fthost_data::Datasets;
use fthost_engine::Engine;
use fthost_model::{Model, device_error};
use fthost_protocol::Event;
use fthost_types::{Error, Policy, Reason, Result};
use twox_hash::XxHash3_64;

use super::ReferenceScores;
use crate::manifest::RunProgress;
use crate::model_files::RefModelFiles;
use crate::run::context::RunContext;
use crate::run::data_loader::DataLoader;
use crate::run::group_batch::GroupBatch;

pub struct RefModelScoring<'a> {
    run: RunContext<'a>,
    data: &'a Datasets,
    /// The position in the training data of the next step to score, which counts rows over all epochs.
    position: u64,
    /// The position after the last step to score.
    end: u64,
    /// Whether the run has yet to take its first step.
    is_new_run: bool,
    eval_rows: u64,
    rows_done: u64,
    rows_in_all: u64,
}

impl<'a> RefModelScoring<'a> {
    /// Finds the rows that a run of `total_steps` will reach. Only rank 0 knows the progress of a `resumed` run.
    pub fn new(
        run: RunContext<'a>,
        data: &'a Datasets,
        total_steps: u64,
        resumed: Option<&RunProgress>,
    ) -> Result<Self> {
        let RunContext { worker, settings, .. } = run;
        let position = resumed.map_or(0, RunProgress::position);
        let mut end = position;
        if settings.trains() {
            let last_step = settings.train.stop_at_step.map_or(total_steps, |step| step.min(total_steps));
            let steps = last_step.saturating_sub(resumed.map_or(0, |progress| progress.steps));
            end = position_after(position, steps, data.train.rows(), settings.train.global_batch_size());
        }
        let (position, end, is_new_run) = worker.group.broadcast((position, end, resumed.is_none()))?;
        let eval_rows = if settings.evaluation.at_end { data.eval.rows() } else { 0 };
        let rows_in_all = end - position + eval_rows;
        Ok(Self { run, data, position, end, is_new_run, eval_rows, rows_done: 0, rows_in_all })
    }

    /// Loads the model into the empty arena, and fills `scores`. Before it scores, `check_hash` gets the hash of the
    /// model's weights and adapters.
    pub fn execute(
        mut self,
        device: &mut Device,
        ref_model: &RefModelFiles,
        scores: &mut ReferenceScores,
        check_hash: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let RunContext { worker, settings, plan, .. } = self.run;
        let Some(plan) = &plan.reference else {
            return Err(Error::failed(Reason::Internal, "the plan has no room for ref_model"));
        };
        let RefModelFiles { files, lora, .. } = ref_model;
        let scored = device.lend_arena(plan.layout, |device| {
            // Unlike `load_model`, this does not seal the frozen region, which the policy has yet to be loaded into.
            let loaded = files
                .base
                .check_tie()
                .and_then(|()| Model::load(device, &files.base, RefModelFiles::storage(settings)));
            let model = loaded.map_err(RefModelFiles::blame)?;
            worker.outbox().notices(files.loading_notices(&model).iter().map(|text| RefModelFiles::reword(text)));
            let mut engine = worker.start_engine(device, &model, files, lora, plan).map_err(RefModelFiles::blame)?;

            let mut hash = HashWriter(XxHash3_64::with_seed(model.weights_hash));
            for module in &lora.layout.modules {
                hash.0.write(&module.scale.to_le_bytes());
            }
            engine.save_params(&mut hash).map_err(|cause| Error::io("ref_model_adapters", &cause))?;
            worker.group.check_same_input("weights of ref_model", hash.0.finish())?;
            check_hash(hash.0.finish())?;
            self.score_rows(&mut engine, scores)
        });
        scored.map_err(device_error)?
    }

    /// If the run is asked to stop, this leaves the rest unscored. The run then pauses as soon as it can, which for a new
    /// run is after its first step, and its checkpoint keeps the scores so far.
    fn score_rows(&mut self, engine: &mut Engine, scores: &mut ReferenceScores) -> Result<()> {
        let mut loader = DataLoader::new(self.run.settings, self.data.train.rows());
        if self.is_new_run
            && let Some(batch) = self.next_step(&mut loader)?
        {
            self.score_batch(engine, scores, &batch)?;
        }
        let mut eval_rows = 0..self.eval_rows;
        // Rank 0 decides, since it is the rank that pauses the run.
        while !self.run.worker.group.broadcast(self.run.worker.link.stop_requested())? {
            let mut batch = GroupBatch::take(self.run, &self.data.eval, &mut eval_rows)?;
            if batch.is_none() {
                batch = self.next_step(&mut loader)?;
            }
            let Some(batch) = batch else { break };
            self.score_batch(engine, scores, &batch)?;
        }
        Ok(())
    }

    fn next_step(&mut self, loader: &mut DataLoader) -> Result<Option<GroupBatch<'a>>> {
        if self.position >= self.end {
            return Ok(None);
        }
        let indices = loader.train_batch(self.position)?;
        self.position += indices.len() as u64;
        GroupBatch::new(&self.data.train, &indices).map(Some)
    }

    fn score_batch(&mut self, engine: &mut Engine, scores: &mut ReferenceScores, batch: &GroupBatch) -> Result<()> {
        scores.get_or_score(&batch.sequences(), |unscored| engine.summed_log_probs(unscored, Policy::Current))?;
        self.rows_done += batch.groups.len() as u64;
        if self.run.worker.group.is_leader() {
            self.run.worker.outbox().event(Event::Scored { done: self.rows_done, total: self.rows_in_all });
        }
        Ok(())
    }
}

/// Returns the position after `steps` more steps, or after the first whole epoch if that comes sooner. Later steps bring
/// no new row. An epoch has `rows`, and its last step may be short.
fn position_after(position: u64, steps: u64, rows: u64, rows_per_step: u64) -> u64 {
    let start_of_whole_epoch = position.next_multiple_of(rows);
    let steps_before_it = (start_of_whole_epoch - position).div_ceil(rows_per_step);
    match steps.checked_sub(steps_before_it) {
        Some(later_steps) => start_of_whole_epoch + later_steps.saturating_mul(rows_per_step).min(rows),
        None => position + steps * rows_per_step,
    }
}

/// Hashes what is written to it.
struct HashWriter(XxHash3_64);

impl Write for HashWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scoring_ends_with_the_run_or_with_its_first_whole_epoch() {
        // An epoch of ten rows has steps of four, four and two.
        let ends = |position| [0, 1, 2, 3, 4, 1 << 40].map(|steps| position_after(position, steps, 10, 4));
        assert_eq!(ends(0), [0, 4, 8, 10, 10, 10]);
        assert_eq!(ends(4), [4, 8, 10, 14, 18, 20]);
    }
}
