//! Whole training runs, each described by a config, and the memory budget that they share.

use serde_json::Value;

use crate::bindings::{budget, runs};
use crate::{Config, Metrics, Result, parse_details};

/// The results of a run that has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The number of optimizer steps.
    pub steps: u64,
    /// The mean training loss, if the run trained.
    pub train_loss: Option<f64>,
    /// The evaluation loss, if the run evaluated.
    pub eval_loss: Option<f64>,
    /// The metrics of the run's result, such as `eval_accuracy` and `predict_rouge-l`.
    pub metrics: Metrics,
    /// The peak memory that the plan allowed for.
    pub planned_bytes: u64,
    /// The peak memory that the system measured.
    pub peak_bytes: u64,
    /// The folder that holds the run's results.
    pub output_dir: String,
    /// The whole report, as `fthost train --json` prints it.
    pub details: Value,
}

impl From<runs::Report> for Report {
    fn from(report: runs::Report) -> Self {
        let runs::Report { steps, train_loss, eval_loss, planned_bytes, peak_bytes, output_dir, details } = report;
        let details = parse_details(&details);
        let metrics = Metrics::from_json(&details["metrics"]);
        Self { steps, train_loss, eval_loss, metrics, planned_bytes, peak_bytes, output_dir, details }
    }
}

/// The memory that a run would need, from [`plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Whether the run fits in the budget.
    pub fits: bool,
    /// The peak memory that the plan allows for.
    pub planned_bytes: u64,
    /// The whole plan, as `fthost plan --json` prints it.
    pub details: Value,
}

/// The experiment's memory budget and its use, from [`budget()`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// The budget on each device.
    pub limit_bytes: u64,
    /// The memory that open runs and trainers hold now, on the fullest device.
    pub held_bytes: u64,
    /// The most memory that was held at once.
    pub peak_bytes: u64,
    /// The limit, the held memory and the peak of each device, with the device's name.
    pub details: Value,
}

/// One entry of a run's log, for either a training step or an evaluation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogEntry {
    /// The optimizer step after which the entry was logged.
    pub step: u64,
    /// The training loss, if the entry is for a training step.
    pub loss: Option<f64>,
    /// The evaluation loss, if the entry is for an evaluation.
    pub eval_loss: Option<f64>,
    /// The whole entry, as a JSON object.
    pub details: Value,
}

/// Trains to the end, and returns the report. On return, nothing of the run is left on any device.
pub fn run_exp(config: &Config) -> Result<Report> {
    Ok(runs::run_exp(&config.to_string())?.into())
}

/// Returns the memory that [`run_exp`] would need, without reading any weights.
pub fn plan(config: &Config) -> Result<Plan> {
    let runs::MemoryPlan { fits, planned_bytes, details } = runs::plan(&config.to_string())?;
    Ok(Plan { fits, planned_bytes, details: parse_details(&details) })
}

/// Returns the experiment's memory budget, and how much of it is held.
pub fn budget() -> Usage {
    let budget::Usage { limit_bytes, held_bytes, peak_bytes, details } = budget::current();
    Usage { limit_bytes, held_bytes, peak_bytes, details: parse_details(&details) }
}

/// A run that proceeds in the background while the experiment watches it. Dropping the handle cancels the run.
#[derive(Debug)]
#[must_use = "dropping a run cancels it"]
pub struct Run(runs::Run);

impl Run {
    /// Starts a run. It takes the leanest plan, to leave room for other runs, unless the config has a `memory_budget`.
    pub fn start(config: &Config) -> Result<Self> {
        Ok(Self(runs::Run::start(&config.to_string())?))
    }

    /// Waits for the next log entry. Returns `None` once the run has ended.
    pub fn next_log(&self) -> Option<LogEntry> {
        let details = parse_details(&self.0.next_log()?);
        let loss = details["loss"].as_f64();
        let eval_loss = details["eval_loss"].as_f64();
        Some(LogEntry { step: details["step"].as_u64().unwrap_or_default(), loss, eval_loss, details })
    }

    /// Asks the run to save and end after its current step.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Waits for the run to end, and returns its report. On return, nothing of the run is left on any device.
    pub fn wait(&self) -> Result<Report> {
        Ok(self.0.wait()?.into())
    }
}

/// Waits until one of `runs` has a log entry or has ended, and returns its index. Returns `None` if `runs` is empty.
pub fn wait_any<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Option<usize> {
    let handles: Vec<_> = runs.into_iter().map(|run| &run.0).collect();
    runs::wait_any(&handles).map(|index| index as usize)
}
