//! Keeps the ranks of a data parallel run in step.
//!
//! Rank 0 makes all the decisions, and alone reads checkpoints and writes files. Before each engine call that needs
//! all ranks, it broadcasts a command, and the other ranks make the same call.

use std::time::Instant;

use fthost_data::{Datasets, RowEntry};
use fthost_engine::{BatchSize, Engine, EvalTotals, StepResult, TrainPass};
use fthost_protocol::EvalEntry;
use fthost_types::{AdamWConfig, Result};
use serde::{Deserialize, Serialize};

use super::context::{RunContext, diverged};
use super::data_loader::DataLoader;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TrainStep {
    /// The number of steps before this one.
    pub steps_done: u64,
    /// The position in the data at which the step's batch starts.
    pub position: u64,
    pub optimizer: AdamWConfig,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Command {
    /// Take the trained tensors and the optimizer's state from rank 0, which has loaded a checkpoint.
    BroadcastState,
    TrainStep(TrainStep),
    Evaluate {
        step: u64,
        epoch: f64,
    },
    Finish,
}

/// Drives one rank's engine over the run's data. When rank 0 calls a method, every other rank calls it too.
pub struct RankDriver<'a> {
    run: RunContext<'a>,
    pub engine: Engine<'a>,
    loader: DataLoader<'a>,
}

impl<'a> RankDriver<'a> {
    pub fn new(run: RunContext<'a>, engine: Engine<'a>, data: &'a Datasets) -> Self {
        Self { run, engine, loader: DataLoader::new(run.settings, data) }
    }

    /// Every rank but the first stays in this loop until the run ends.
    pub fn follow_leader(&mut self) -> Result<()> {
        loop {
            match self.run.worker.group.broadcast(None)? {
                Some(Command::BroadcastState) => self.broadcast_state()?,
                Some(Command::TrainStep(step)) => _ = self.train_step(step)?,
                Some(Command::Evaluate { step, epoch }) => _ = self.evaluate(step, epoch)?,
                Some(Command::Finish) | None => return Ok(()),
            }
        }
    }

    fn announce(&self, command: Command) -> Result<()> {
        let group = &self.run.worker.group;
        if group.is_leader() {
            group.broadcast(Some(command))?;
        }
        Ok(())
    }

    pub fn broadcast_state(&mut self) -> Result<()> {
        self.announce(Command::BroadcastState)?;
        self.engine.broadcast_state()
    }

    /// Trains on one batch and takes an optimizer step. Returns the batch's rows, with the step's result.
    pub fn train_step(&mut self, step: TrainStep) -> Result<(Vec<RowEntry>, StepResult)> {
        self.announce(Command::TrainStep(step))?;
        let batch = self.loader.train_batch(step.position)?;
        let seed = self.run.settings.train.seed;
        let pass = TrainPass { seed, step: step.steps_done, temperature: 1.0, returns_log_probs: false };
        self.engine.forward_backward(&batch, self.run.objective(), pass)?;
        Ok((batch.rows, self.engine.optim_step(step.optimizer)?))
    }

    /// Evaluates the model as it is after `step`. Returns `None` if the run was asked to stop meanwhile.
    pub fn evaluate(&mut self, step: u64, epoch: f64) -> Result<Option<EvalEntry>> {
        self.announce(Command::Evaluate { step, epoch })?;
        let started = Instant::now();
        let objective = self.run.objective();
        let totals =
            self.engine.evaluate(self.loader.eval_batches(), objective, || self.run.worker.link.stop_requested())?;
        let Some(EvalTotals { loss_sum, micro_batches }) = totals else { return Ok(None) };
        let seconds = started.elapsed().as_secs_f64();
        let eval_data = &self.loader.data.eval;
        let size = BatchSize { rows: eval_data.rows(), labels: eval_data.totals.trained };
        let eval_loss = loss_sum / objective.denominator(size) as f64;
        if !eval_loss.is_finite() {
            return Err(diverged(step, &format!("the evaluation loss is {eval_loss}")));
        }
        Ok(Some(EvalEntry {
            step,
            epoch,
            eval_loss,
            eval_runtime: seconds,
            eval_samples_per_second: eval_data.rows() as f64 / seconds,
            eval_steps_per_second: f64::from(micro_batches) / seconds,
        }))
    }

    /// Lets the other ranks end.
    pub fn finish(&self) -> Result<()> {
        self.announce(Command::Finish)
    }
}
