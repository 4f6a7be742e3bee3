//! Supervises one attempt of a job, from spawning its process until its outcome is in the database.

use std::sync::Arc;
use std::time::Duration;

use fthost_types::{Bytes, Error, Reason, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api::Caps;
use crate::app::App;
use crate::job_protocol::{Heartbeat, JobControl, JobExit, JobSpec};
use crate::process::JobProcess;
use crate::stop_cause::StopCause;
use crate::store::ActiveJob;
use crate::{job_spec, limits, outcome};

/// How long the runner waits before it tries again to store an outcome.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// One start of a job, with the runner's ends of the channels to the dispatcher. A job has several attempts if the
/// server restarts while it runs.
pub struct Attempt {
    pub job: ActiveJob,
    /// The tenant's caps when the attempt started.
    pub caps: Caps,
    pub stop: watch::Receiver<Option<StopCause>>,
    pub disk_limit: watch::Receiver<Bytes>,
    pub heartbeat: watch::Sender<Heartbeat>,
}

/// What is known about an attempt once its processes are gone.
#[derive(Clone)]
struct Termination {
    /// Why the attempt ended. It matters only if the job reported no exit of its own.
    cause: StopCause,
    reported_exit: Option<JobExit>,
}

/// Runs the attempt to its end, stores its outcome, and wakes the dispatcher.
pub async fn run(app: Arc<App>, mut attempt: Attempt) {
    let termination = match attempt.supervise(&app).await {
        Ok(termination) => termination,
        Err(error) => Termination { cause: StopCause::Fault(error), reported_exit: None },
    };
    // The job's memory stays reserved until the database has the outcome.
    loop {
        let job = attempt.job.clone();
        let Termination { cause, reported_exit } = termination.clone();
        let stored = app.blocking(move |app| outcome::measure_and_finish(app, &job, cause, reported_exit)).await;
        let Err(error) = stored else { break };
        tracing::error!(job = attempt.job.id.0, %error, "the job's end could not be stored");
        sleep(RETRY_INTERVAL).await;
    }
    app.wake_dispatcher.notify_one();
}

impl Attempt {
    /// Spawns the job's process, and returns once it and all its workers are gone.
    async fn supervise(&mut self, app: &Arc<App>) -> Result<Termination> {
        let folder = app.layout.job(self.job.tenant, self.job.id).private;
        let job = self.job.clone();
        let load = move |app: &Arc<App>| {
            let request = app.store.request(job.id)?;
            let folders = app.layout.job(job.tenant, job.id);
            let spec = job_spec::build(app, job.tenant, &request, &job.resources, &folders)?;
            Ok((spec, request.timeout_seconds))
        };
        let (spec, requested_timeout) = app.blocking(load).await?;
        let spec = JobSpec {
            resumes: self.job.starts > 1,
            devices: self.job.devices.clone(),
            disk_limit: *self.disk_limit.borrow_and_update(),
            // One file may be larger than the quota, because the operator can raise the quota while the job runs.
            file_limit: Bytes(self.caps.disk_bytes.saturating_mul(4)),
            ..spec
        };
        let limit_seconds = requested_timeout.unwrap_or(f64::MAX).min(self.caps.hours * 3600.0);

        let io_error = |cause| Error::io("the job's process", &cause);
        let mut process = JobProcess::spawn(&folder, &spec).await.map_err(io_error)?;
        let stop_cause = match self.wait_for_exit_or_stop(&mut process, limit_seconds).await {
            Some(cause) if cause.allows_checkpoint() => self.wait_for_checkpoint(&mut process, cause).await,
            other => other,
        };
        let reported_exit = process.reported_exit.take();
        let status = process.terminate(&folder).await.map_err(io_error)?;

        let died = || StopCause::Fault(Error::failed(Reason::JobLost, format!("the job's process died ({status})")));
        Ok(Termination { cause: stop_cause.unwrap_or_else(died), reported_exit })
    }

    /// Relays heartbeats and disk limits while the job runs. Returns why it must stop, or `None` if it exited by
    /// itself.
    async fn wait_for_exit_or_stop(&mut self, process: &mut JobProcess, limit_seconds: f64) -> Option<StopCause> {
        let on_heartbeat = |heartbeat| _ = self.heartbeat.send_replace(heartbeat);
        let time_limit = Duration::try_from_secs_f64(limit_seconds).unwrap_or(Duration::MAX);
        let mut deadline = std::pin::pin!(sleep(time_limit));
        loop {
            tokio::select! {
                () = process.receive_until_exit(on_heartbeat) => return None,
                () = &mut deadline => return Some(StopCause::TimedOut { limit_seconds }),
                Ok(cause) = self.stop.wait_for(Option::is_some) => return cause.clone(),
                Ok(()) = self.disk_limit.changed() => {}
            }
            let disk_limit = *self.disk_limit.borrow();
            process.send(&JobControl::SetDiskLimit(disk_limit)).await;
        }
    }

    /// Tells the job to save a checkpoint, and waits a limited time for it to exit.
    ///
    /// Returns `cause`, unless a cause that overrides it arrives and cuts the wait short.
    async fn wait_for_checkpoint(&mut self, process: &mut JobProcess, cause: StopCause) -> Option<StopCause> {
        let on_heartbeat = |heartbeat| _ = self.heartbeat.send_replace(heartbeat);
        let overrides_cause = |later: &Option<StopCause>| later.as_ref().is_some_and(|later| later.overrides(&cause));
        process.send(&JobControl::CheckpointAndExit).await;
        tokio::select! {
            _ = timeout(limits::CHECKPOINT_TIMEOUT, process.receive_until_exit(on_heartbeat)) => {}
            Ok(later) = self.stop.wait_for(overrides_cause) => return later.clone(),
        }
        Some(cause)
    }
}
