//! The training loop on rank 0: optimizer steps, with evaluations, early stopping and checkpoints between them.

mod predicting;
mod resuming;
mod saving;

use std::time::{Duration, Instant};

use fthost_engine::StepResult;
use fthost_files::OutputDir;
use fthost_protocol::{EvalEntry, Event, LogEntry, Outcome, Progress, TrainEntry};
use fthost_types::Result;

use super::context::{RunContext, diverged};
use super::evaluator::{Evaluator, finite_with_prefix};
use super::metric_names;
use super::ranks::{FinishedStep, RankDriver, TrainStep};
use super::schedule::Schedule;
use super::start::RunStart;
use crate::checkpoint::{CheckpointManager, CheckpointWriter, OpenCheckpoint};
use crate::manifest::{RunEnding, RunFingerprint, RunProgress};
use crate::metrics::{History, HistoryEntry, LogFormat, MetricsLogger};
use crate::process;

/// What stays the same while a run trains.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub run: RunContext<'a>,
    pub train_rows: u64,
    pub schedule: &'a Schedule<'a>,
    pub fingerprint: &'a RunFingerprint,
    pub output: &'a OutputDir,
    pub writer: &'a CheckpointWriter<'a>,
}

/// Measures tokens per second. It leaves out this process's first step, which warms caches up.
#[derive(Default)]
struct Throughput {
    is_warm: bool,
    tokens: u64,
    time: Duration,
}

impl Throughput {
    fn add_step(&mut self, tokens: u64, time: Duration) {
        if self.is_warm {
            self.tokens += tokens;
            self.time += time;
        }
        self.is_warm = true;
    }

    fn tokens_per_second(&self) -> Option<f64> {
        (!self.time.is_zero()).then(|| self.tokens as f64 / self.time.as_secs_f64())
    }
}

struct TrainLoop<'a, 'r> {
    training: Training<'a>,
    driver: &'a mut RankDriver<'r>,
    evaluator: Evaluator<'a>,
    progress: RunProgress,
    history: History,
    logger: MetricsLogger,
    checkpoints: CheckpointManager,
    /// The sequence number of the checkpoint in `output_dir` that holds the run as it is now, if one does.
    saved_sequence: Option<u64>,
    /// The adapter of the best evaluation so far, if `load_best_model_at_end` will need it.
    best_adapter: Option<OpenCheckpoint>,
    /// When `progress.seconds` was last brought up to date.
    clock_updated: Instant,
    throughput: Throughput,
}

impl Training<'_> {
    pub fn execute(self, driver: &mut RankDriver, start: RunStart) -> Result<Outcome> {
        let RunContext { worker, settings, .. } = self.run;
        worker.outbox().notices(start.skipped_checkpoint_notice(settings));
        // An earlier result keeps its log until this run has saved something of its own.
        let keeps_earlier_log = start.has_result() && start.resumable.is_none();
        let plotted = metric_names::plotted(settings);
        let mut train_loop = TrainLoop {
            training: self,
            driver,
            evaluator: Evaluator::new(self.run),
            progress: RunProgress::default(),
            history: History::new()?,
            logger: MetricsLogger::new(
                &settings.output,
                LogFormat::Run { total_steps: self.schedule.total_steps, plotted },
            ),
            checkpoints: start.checkpoints,
            saved_sequence: None,
            best_adapter: None,
            clock_updated: Instant::now(),
            throughput: Throughput::default(),
        };
        let resumed_from_step = start.resumable.as_ref().map(|resumable| resumable.record.progress.steps);
        if let Some(resumable) = &start.resumable
            && let Some(ending) = train_loop.resume(resumable)?
        {
            return Ok(train_loop.outcome(ending, resumed_from_step));
        }

        train_loop.check_disk_space()?;
        train_loop.start_logging(keeps_earlier_log)?;
        let paused = train_loop.train()?;
        let ending = train_loop.finish(paused)?;
        let mut outcome = train_loop.outcome(ending, resumed_from_step);
        if settings.evaluation.predicts && !ending.paused {
            train_loop.predict(&mut outcome)?;
        }
        Ok(outcome)
    }
}

impl TrainLoop<'_, '_> {
    /// Trains until the run is complete or pauses. Returns whether it paused.
    fn train(&mut self) -> Result<bool> {
        let Training { run, schedule, .. } = self.training;
        let settings = run.settings;
        self.report_progress(None);
        if self.progress.steps == 0 {
            if settings.evaluation.on_start {
                self.evaluate()?;
            }
            self.step()?;
        }
        // Each turn starts with what follows a step, because a resumed run may still owe that for its last one.
        loop {
            let step = self.progress.steps;
            let evaluation_is_done = self.evaluate_if_due()?;
            let complete = evaluation_is_done && self.is_complete();
            let paused = !complete && (self.is_at_stop_step() || run.worker.link.stop_requested());
            let keeps_best = self.progress.is_at_best() && (settings.evaluation.load_best || settings.save.on_best);
            if self.saved_sequence.is_none() && (paused || keeps_best || schedule.saves_after(step, complete)) {
                self.save_checkpoint(paused)?;
            }
            if complete || paused {
                return Ok(paused);
            }
            self.step()?;
        }
    }

    fn step(&mut self) -> Result<()> {
        let Training { run, schedule, .. } = self.training;
        let started = Instant::now();
        let learning_rate = schedule.learning_rate(self.progress.steps);
        let FinishedStep { rows, report, result: StepResult { loss, grad_norm } } =
            self.driver.train_step(TrainStep {
                steps_done: self.progress.steps,
                position: self.progress.position(),
                optimizer: run.settings.optimizer.adamw_config(learning_rate),
            })?;
        self.progress.add_step(rows, report.tokens, report.has_loss.then_some(loss), &report.metrics);
        self.saved_sequence = None;
        self.throughput.add_step(report.tokens, started.elapsed());

        let step = self.progress.steps;
        if !(loss.is_finite() && grad_norm.is_finite()) {
            return Err(diverged(step, &format!("the loss is {loss:.4} and its gradient's norm is {grad_norm:.4}")));
        }
        self.report_progress(Some(loss));
        if schedule.logs_after(step)
            && let Some(loss) = std::mem::take(&mut self.progress.unlogged_loss).get()
        {
            let epoch = schedule.epochs(step);
            let mut means = self.driver.means(&std::mem::take(&mut self.progress.unlogged_metrics));
            // The entry has the optimizer's loss, and its JSON may not have that key twice.
            means.remove("loss");
            let metrics = finite_with_prefix("", &means);
            self.log(LogEntry::Train(TrainEntry { step, epoch, loss, grad_norm, learning_rate, metrics }))?;
        }
        Ok(())
    }

    /// Runs the evaluation that `eval_strategy` calls for now, if any. Returns false if a stop request cut it short.
    fn evaluate_if_due(&mut self) -> Result<bool> {
        let is_due = self.training.schedule.evaluates_after(self.progress.steps);
        if !is_due || self.progress.current_evaluation().is_some() {
            return Ok(true);
        }
        let Some(entry) = self.evaluate()? else { return Ok(false) };
        let metric = &self.training.run.settings.evaluation.best_metric;
        if !entry.scores().contains_key(&metric.name) {
            let name = &metric.name;
            self.training.run.notice(format!("an evaluation has no value for {name}, so it cannot be the best"));
        }
        self.progress.add_evaluation(entry, metric);
        self.saved_sequence = None;
        Ok(true)
    }

    /// Evaluates and logs the result. Returns `None` if the run was asked to stop meanwhile.
    fn evaluate(&mut self) -> Result<Option<EvalEntry>> {
        let step = self.progress.steps;
        let entry = self.evaluator.evaluate(self.driver, step, self.training.schedule.epochs(step))?;
        if let Some(entry) = &entry {
            self.log(LogEntry::Eval(entry.clone()))?;
        }
        Ok(entry)
    }

    /// Loads the best adapter if the config asks for that, makes sure of a last evaluation, and saves the result.
    fn finish(&mut self, mut paused: bool) -> Result<RunEnding> {
        let run = self.training.run;
        let has_all_asked = |entry: &&EvalEntry| metric_names::has_all_asked(run.settings, entry);
        let mut evaluation = self.progress.current_evaluation().filter(has_all_asked).cloned();
        let mut best_step = None;
        if !paused && let (Some(adapter), Some(best)) = (self.best_adapter.take(), &self.progress.best) {
            adapter.load_params_into(&mut self.driver.engine)?;
            evaluation = Some(best.clone());
            best_step = Some(best.step);
            if !has_all_asked(&best) {
                run.notice(
                    "the best evaluation is older than some of the metrics that the config asks for; to get them, \
                     evaluate the result in a run with do_eval alone"
                        .to_owned(),
                );
            }
        }
        if evaluation.is_none() && run.settings.evaluation.at_end {
            evaluation = self.evaluate()?;
            if evaluation.is_none() && !paused {
                run.notice("the last evaluation was stopped before its end, so the run is paused before it".to_owned());
                paused = true;
                self.save_checkpoint(paused)?;
            }
        }
        let ending = RunEnding { paused, eval_loss: evaluation.as_ref().map(|entry| entry.eval_loss), best_step };
        self.progress.final_evaluation = evaluation;
        self.save_result(ending)?;
        Ok(ending)
    }

    /// Whether early stopping has ended the run: `early_stopping_steps` evaluations in a row brought no new best.
    fn stopped_early(&self) -> bool {
        let Some(patience) = self.training.run.settings.evaluation.early_stopping_patience else { return false };
        self.progress.steps < self.training.schedule.total_steps && self.progress.evaluations_since_best >= patience
    }

    fn is_complete(&self) -> bool {
        self.progress.steps >= self.training.schedule.total_steps || self.stopped_early()
    }

    fn is_at_stop_step(&self) -> bool {
        self.training.run.settings.train.stop_at_step.is_some_and(|step| self.progress.steps >= step)
    }

    /// Brings the run's duration up to date, and returns it.
    fn update_clock(&mut self) -> f64 {
        let now = Instant::now();
        self.progress.seconds += (now - self.clock_updated).as_secs_f64();
        self.clock_updated = now;
        self.progress.seconds
    }

    /// Starts the logger's sinks, and gives them the history of a resumed run.
    fn start_logging(&mut self, keeps_earlier_log: bool) -> Result<()> {
        let Training { run, output, .. } = self.training;
        if !keeps_earlier_log {
            self.logger.start_log_file(output, std::iter::empty())?;
        }
        self.logger.start_tensorboard(&run.worker.files, &run.settings.output)?;
        self.history.replay(|record| self.logger.log(record))
    }

    fn log(&mut self, entry: LogEntry) -> Result<()> {
        let timed = HistoryEntry { entry: entry.clone(), seconds: self.update_clock() };
        self.history.push(&timed)?;
        self.logger.log(&timed.into())?;
        self.training.run.worker.outbox().event(Event::Log(entry));
        Ok(())
    }

    fn report_progress(&self, loss: Option<f64>) {
        let Training { run, schedule, .. } = self.training;
        run.worker.outbox().event(Event::Progress(Progress {
            step: self.progress.steps,
            total_steps: schedule.total_steps,
            loss,
            tokens_per_second: self.throughput.tokens_per_second(),
            peak_bytes: process::peak_resident(),
            planned_bytes: run.report.planned_bytes,
        }));
    }

    fn outcome(&self, ending: RunEnding, resumed_from_step: Option<u64>) -> Outcome {
        let mut metrics = self.progress.final_evaluation.as_ref().map(EvalEntry::scores).unwrap_or_default();
        // The result of an earlier release records only the loss of its evaluation.
        metrics.extend(ending.eval_loss.map(|loss| ("eval_loss".to_owned(), loss)));
        metrics.extend(self.progress.loss.get().map(|loss| ("train_loss".to_owned(), loss)));
        Outcome {
            metrics,
            steps: self.progress.steps,
            train_loss: self.progress.loss.get(),
            eval_loss: ending.eval_loss,
            tokens: self.progress.tokens,
            tokens_per_second: self.throughput.tokens_per_second(),
            stopped: ending.paused,
            stopped_early: self.stopped_early(),
            best_step: ending.best_step,
            resumed_from_step,
            ..self.training.run.blank_outcome()
        }
    }
}
