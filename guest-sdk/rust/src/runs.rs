use serde_json::Value;

use crate::bindings::{budget, runs};
use crate::{Config, Result, parse_details};

/// What a finished run did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    pub steps: u64,
    pub train_loss: Option<f64>,
    pub eval_loss: Option<f64>,
    pub planned_bytes: u64,
    /// As the system measured.
    pub peak_bytes: u64,
    pub output_dir: String,
    /// All that `fthost train --json` prints.
    pub details: Value,
}

impl From<runs::Report> for Report {
    fn from(report: runs::Report) -> Self {
        let runs::Report { steps, train_loss, eval_loss, planned_bytes, peak_bytes, output_dir, details } = report;
        Self { steps, train_loss, eval_loss, planned_bytes, peak_bytes, output_dir, details: parse_details(&details) }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    pub fits: bool,
    pub planned_bytes: u64,
    /// All that `fthost plan --json` prints.
    pub details: Value,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    pub limit_bytes: u64,
    /// Held now by open runs and trainers, on the fullest device.
    pub held_bytes: u64,
    /// The most that was held at once.
    pub peak_bytes: u64,
    /// The same for each device.
    pub details: Value,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogEntry {
    pub step: u64,
    pub loss: Option<f64>,
    pub eval_loss: Option<f64>,
    /// The whole entry.
    pub details: Value,
}

/// Trains to the end. On return, nothing of the run is left on any device.
pub fn run_exp(config: &Config) -> Result<Report> {
    Ok(runs::run_exp(&config.to_string())?.into())
}

/// Says what [`run_exp`] would need, without reading weights.
pub fn plan(config: &Config) -> Result<Plan> {
    let runs::MemoryPlan { fits, planned_bytes, details } = runs::plan(&config.to_string())?;
    Ok(Plan { fits, planned_bytes, details: parse_details(&details) })
}

/// The experiment's memory budget, and how much of it is held.
pub fn budget() -> Usage {
    let budget::Usage { limit_bytes, held_bytes, peak_bytes, details } = budget::current();
    Usage { limit_bytes, held_bytes, peak_bytes, details: parse_details(&details) }
}

/// A run that proceeds while the experiment watches. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping a run cancels it"]
pub struct Run(runs::Run);

impl Run {
    /// Takes the leanest plan, to leave room for other runs, unless the config has a `memory_budget`.
    pub fn start(config: &Config) -> Result<Self> {
        Ok(Self(runs::Run::start(&config.to_string())?))
    }

    /// Waits for the next log entry. None once the run has ended.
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

    /// Waits for the end, with the same guarantee as [`run_exp`].
    pub fn wait(&self) -> Result<Report> {
        Ok(self.0.wait()?.into())
    }
}

/// Waits until one of `runs` has a log entry or has ended, and returns its index.
/// None if there are no runs.
pub fn wait_any<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Option<usize> {
    let handles: Vec<_> = runs.into_iter().map(|run| &run.0).collect();
    runs::wait_any(&handles).map(|index| index as usize)
}
