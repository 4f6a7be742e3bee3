//! What stays the same for the whole of a run.

use std::io;

use fthost_config::Settings;
use fthost_engine::Plan;
use fthost_protocol::Outcome;
use fthost_types::{Error, PlanReport, Reason};

use crate::context::JobContext;
use crate::process;

#[derive(Clone, Copy)]
pub struct RunContext<'a> {
    pub worker: &'a JobContext<'a>,
    pub settings: &'a Settings,
    /// The plan that the broker granted.
    pub plan: &'a Plan,
    pub report: &'a PlanReport,
}

impl RunContext<'_> {
    pub fn notice(&self, text: String) {
        self.worker.outbox().notice(text);
    }

    /// The outcome of a run that has taken no step. Callers fill in what they have done.
    pub fn blank_outcome(&self) -> Outcome {
        Outcome {
            planned_bytes: self.report.planned_bytes,
            peak_bytes: process::peak_resident(),
            output_dir: self.settings.output.dir.display().to_string(),
            ..Outcome::default()
        }
    }
}

/// Describes a failure of the unlinked file that holds predictions until they are all written.
pub fn predictions_file_error(cause: io::Error) -> Error {
    Error::io(format_args!("the predictions in {} (set by TMPDIR)", std::env::temp_dir().display()), &cause)
}

/// The error for a run whose numbers are no longer finite. `found` says which number it was.
pub fn diverged(step: u64, found: &str) -> Error {
    let remedy = if step <= 1 { "check the weights and learning_rate" } else { "lower learning_rate" };
    let message = format!("step {step}: the run is no longer finite: {found}. This state was not saved; {remedy}");
    Error::failed(Reason::Diverged, message)
}
