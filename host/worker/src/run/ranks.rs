//! Keeps the ranks of a data parallel run in step.
//!
//! Rank 0 makes all the decisions, and alone reads checkpoints and writes files. Before each engine call that needs
//! all ranks, it broadcasts a command, and the other ranks make the same call.

use std::time::Instant;

use fthost_data::Datasets;
use fthost_engine::{Engine, MetricSums, Metrics, StepResult, TrainPass};
use fthost_protocol::EvalEntry;
use fthost_types::{AdamWConfig, Result};
use serde::{Deserialize, Serialize};

use super::context::{RunContext, diverged};
use super::data_loader::DataLoader;
use super::resumable::Resumable;
use super::stages::{StageRunner, StepReport};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TrainStep {
    /// The number of steps before this one.
    pub steps_done: u64,
    /// The position in the data at which the step's batch starts.
    pub position: u64,
    pub optimizer: AdamWConfig,
}

/// What one optimizer step did, over all ranks.
pub struct FinishedStep {
    pub rows: u64,
    pub report: StepReport,
    pub result: StepResult,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Command {
    /// Take the trained tensors and the optimizer's state from rank 0, which has loaded a checkpoint.
    BroadcastState,
    /// Restore the stage's own state from the checkpoint that rank 0 resumes.
    RestoreStage,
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
    pub stage: Box<dyn StageRunner + 'a>,
    data: &'a Datasets,
    loader: DataLoader<'a>,
}

impl<'a> RankDriver<'a> {
    pub fn with_stage(
        run: RunContext<'a>,
        engine: Engine<'a>,
        data: &'a Datasets,
        stage: Box<dyn StageRunner + 'a>,
    ) -> Self {
        Self { run, engine, stage, data, loader: DataLoader::new(run.settings, data.train.rows()) }
    }

    /// Every rank but the first stays in this loop until the run ends.
    pub fn follow_leader(&mut self) -> Result<()> {
        loop {
            match self.run.worker.group.broadcast(None)? {
                Some(Command::BroadcastState) => self.broadcast_state()?,
                Some(Command::RestoreStage) => self.restore_stage(None)?,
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

    /// Only rank 0 has the `checkpoint`.
    pub fn restore_stage(&mut self, checkpoint: Option<&Resumable>) -> Result<()> {
        self.announce(Command::RestoreStage)?;
        self.stage.restore(&mut self.engine, checkpoint)
    }

    /// Trains on one batch and takes an optimizer step.
    pub fn train_step(&mut self, step: TrainStep) -> Result<FinishedStep> {
        self.announce(Command::TrainStep(step))?;
        let rows = self.loader.train_batch(step.position)?;
        let seed = self.run.settings.train.seed;
        let pass = TrainPass { seed, step: step.steps_done, temperature: 1.0, returns_log_probs: false };
        let report = self.stage.accumulate_gradient(&mut self.engine, &rows, pass)?;
        let result = self.engine.optim_step(step.optimizer)?;
        Ok(FinishedStep { rows: rows.len() as u64, report, result })
    }

    /// Returns the means of `sums` and the metrics that follow from them, with `prefix` before each name. It leaves out
    /// any that is not finite, which JSON cannot hold.
    pub fn name_metrics(&self, prefix: &str, sums: &MetricSums) -> Metrics {
        let mut means = sums.means();
        self.stage.derive_metrics(&mut means);
        means.retain(|_, value| value.is_finite());
        means.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)).collect()
    }

    /// Evaluates the model as it is after `step`. Returns `None` if the run was asked to stop meanwhile.
    pub fn evaluate(&mut self, step: u64, epoch: f64) -> Result<Option<EvalEntry>> {
        self.announce(Command::Evaluate { step, epoch })?;
        let started = Instant::now();
        let rows = self.data.eval.rows();
        let Some(evaluation) = self.stage.evaluate(&mut self.engine, 0..rows)? else { return Ok(None) };
        let seconds = started.elapsed().as_secs_f64();
        let mut metrics = self.name_metrics("eval_", &evaluation.metrics);
        let Some(eval_loss) = metrics.remove("eval_loss") else {
            let loss = evaluation.metrics.means().get("loss").copied().unwrap_or(f64::NAN);
            return Err(diverged(step, &format!("the evaluation loss is {loss}")));
        };
        Ok(Some(EvalEntry {
            step,
            epoch,
            eval_loss,
            eval_runtime: seconds,
            eval_samples_per_second: rows as f64 / seconds,
            eval_steps_per_second: f64::from(evaluation.micro_batches) / seconds,
            metrics,
        }))
    }

    /// Lets the other ranks end.
    pub fn finish(&self) -> Result<()> {
        self.announce(Command::Finish)
    }
}
