//! Resources that Slurm has granted to a run, which a child process holds until they are released.

use std::ffi::OsString;

use fthost_types::Result;

use super::client::{self, Program};
use crate::observer::RunObserver;
use crate::process::WorkerProcess;

/// The command of a request prints this once Slurm runs it, followed by the job's id if the request made a job.
pub(super) const GRANTED_MARKER: &str = "fthost-job ";

/// A Slurm job, or a step, that is held for as long as a child process's input stays open. By default it holds nothing.
#[derive(Default)]
pub(crate) struct Allocation {
    /// The `salloc` or `srun` that made the request.
    holder: Option<WorkerProcess>,
    /// The job's id, once the request is granted. It is empty for a step.
    job_id: Option<String>,
}

impl Allocation {
    /// Runs a request whose command prints [`GRANTED_MARKER`], and returns the rest of that line.
    pub(super) async fn request(
        &mut self,
        program: Program,
        arguments: Vec<String>,
        observer: &RunObserver,
    ) -> Result<String> {
        let process = client::spawn(program, arguments.into_iter().map(OsString::from), observer)?;
        let holder = self.holder.insert(process);
        let Ok(Some(job_id)) = holder.line_after(GRANTED_MARKER).await else {
            let stderr_tail = self.release().await;
            return Err(client::start_error("grant the run's workers", &stderr_tail));
        };
        self.job_id = Some(job_id.clone());
        Ok(job_id)
    }

    /// Gives back what is held or waited for, and returns the last lines of the holder's standard error.
    pub async fn release(&mut self) -> String {
        let mut stderr_tail = String::new();
        if let Some(holder) = &mut self.holder {
            let was_granted = self.job_id.is_some();
            let job_id = self.job_id.as_deref().filter(|id| !id.is_empty());
            stderr_tail = client::terminate(holder, was_granted, job_id).await;
        }
        *self = Self::default();
        stderr_tail
    }
}
