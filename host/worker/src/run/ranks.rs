//! Keeps the ranks of a data parallel run in step.
//!
//! Rank 0 makes all the decisions, and alone reads checkpoints and writes files. Before each engine call that needs
//! all ranks, it broadcasts a command, and the other ranks make the same call.

use std::io::{self, Write};
use std::ops::Range;

use fthost_data::{Datasets, EvalSet};
use fthost_engine::{Engine, MetricSums, Metrics, StepResult, TrainPass};
use fthost_types::{AdamWConfig, Error, Reason, Result};
use serde::{Deserialize, Serialize};

use super::context::RunContext;
use super::data_loader::DataLoader;
use super::generation::Generator;
use super::stages::{Evaluation, StageRunner, StepReport};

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

/// What can be done with a range of evaluation rows.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Measurement {
    /// Compute the stage's loss and metrics.
    Evaluate,
    /// Make the stage's own predictions, such as rewards.
    Predict,
    /// Generate replies, and score them.
    Generate,
}

#[derive(Serialize, Deserialize)]
enum Command {
    /// Take the trained tensors and the optimizer's state from rank 0, which has loaded a checkpoint.
    BroadcastState,
    TrainStep(TrainStep),
    Measure(Measurement, Range<u64>),
    Finish,
}

/// Drives one rank's engine over the run's data. When rank 0 calls a method, every other rank calls it too.
pub struct RankDriver<'a> {
    run: RunContext<'a>,
    pub engine: Engine<'a>,
    pub stage: Box<dyn StageRunner + 'a>,
    /// This is present if the run generates.
    generator: Option<Generator<'a>>,
    data: &'a Datasets,
    loader: DataLoader<'a>,
}

impl<'a> RankDriver<'a> {
    pub fn new(
        run: RunContext<'a>,
        engine: Engine<'a>,
        data: &'a Datasets,
        stage: Box<dyn StageRunner + 'a>,
        generator: Option<Generator<'a>>,
    ) -> Self {
        Self { run, engine, stage, generator, data, loader: DataLoader::new(run.settings, data.train.rows()) }
    }

    /// Every rank but the first stays in this loop until the run ends.
    pub fn follow_leader(&mut self) -> Result<()> {
        loop {
            match self.run.worker.group.broadcast(None)? {
                Some(Command::BroadcastState) => self.broadcast_state()?,
                Some(Command::TrainStep(step)) => _ = self.train_step(step)?,
                Some(Command::Measure(measurement, rows)) => _ = self.measure(measurement, rows, &mut io::sink())?,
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

    /// Returns the means of `sums`, and the metrics that the stage derives from them.
    pub fn means(&self, sums: &MetricSums) -> Metrics {
        let mut means = sums.means();
        self.stage.derive_metrics(&mut means);
        means
    }

    /// Returns the number of rows that this kind of measurement has, and the rows of each dataset that is measured
    /// apart.
    pub fn rows_to_measure(&self, measurement: Measurement) -> Result<(u64, &[EvalSet])> {
        if let Measurement::Generate = measurement {
            let prompts = &self.generator.as_ref().ok_or_else(cannot_generate)?.prompts;
            return Ok((prompts.rows(), prompts.sets()));
        }
        Ok((self.data.eval.rows(), &self.data.eval_sets))
    }

    /// Measures `rows`, and writes any predictions to `out`. Returns `None` if the run was asked to stop meanwhile.
    pub fn measure(
        &mut self,
        measurement: Measurement,
        rows: Range<u64>,
        out: &mut dyn Write,
    ) -> Result<Option<Evaluation>> {
        self.announce(Command::Measure(measurement, rows.clone()))?;
        let engine = &mut self.engine;
        match measurement {
            Measurement::Evaluate => self.stage.evaluate(engine, rows),
            Measurement::Predict => self.stage.predict(engine, rows, out),
            Measurement::Generate => self.generator.as_ref().ok_or_else(cannot_generate)?.generate(engine, rows, out),
        }
    }

    /// Lets the other ranks end.
    pub fn finish(&self) -> Result<()> {
        self.announce(Command::Finish)
    }
}

fn cannot_generate() -> Error {
    Error::failed(Reason::Internal, "the run has no prompts to generate from")
}
