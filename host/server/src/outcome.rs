//! Finishes a job whose processes are gone: decides its outcome, stores it, releases its memory and cleans up.

use std::fs;
use std::io::Write;

use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::json;

use crate::api::{Activity, JobRequest, Kind, State, Stream};
use crate::app::App;
use crate::job_protocol::{EXIT_FILE, JobExit, PROGRAM_FILE};
use crate::layout::JobFolders;
use crate::scheduler_state::SchedulerState;
use crate::stop_cause::StopCause;
use crate::store::{ActiveJob, AttemptOutcome};
use crate::{disk, process};

/// Measures the job's disk usage, and then takes the scheduler's lock and calls [`finish`].
pub fn measure_and_finish(app: &App, job: &ActiveJob, cause: StopCause, reported_exit: Option<JobExit>) -> Result<()> {
    let measured = ActiveJob { disk: measure_disk(app, job), ..job.clone() };
    finish(app, &mut app.scheduler(), &measured, cause, reported_exit)
}

/// Stores the outcome of a job that has no process left and whose `disk` is up to date, and releases its memory.
///
/// If the job reported its own exit, over the socket or in its folder, that exit takes precedence over `cause`.
pub fn finish(
    app: &App,
    scheduler: &mut SchedulerState,
    job: &ActiveJob,
    mut cause: StopCause,
    reported_exit: Option<JobExit>,
) -> Result<()> {
    let folders = app.layout.job(job.tenant, job.id);
    let request = app.store.request(job.id)?;
    let last_activity = match scheduler.running().get(&job.id) {
        Some(running) => running.heartbeat.borrow().activity,
        None => Activity::default(),
    };

    let mut reported_exit = reported_exit.or_else(|| process::read_exit_file(&folders.private));
    // The signal that stops the server may have reached the job's processes too. That is not the job's own failure.
    if scheduler.stopping && may_have_been_signalled(reported_exit.as_ref(), &cause) {
        if reported_exit.is_some() {
            disk::remove(&folders.private.join(EXIT_FILE)).map_err(|cause| Error::io(EXIT_FILE, &cause))?;
        }
        reported_exit = None;
        cause = StopCause::ServerStopped;
    }
    let outcome = match reported_exit {
        Some(exit) if exit.exit_code == 0 => AttemptOutcome::Final(State::Succeeded, exit),
        Some(exit) => AttemptOutcome::Final(State::Failed, exit),
        None => outcome_of_stopped_job(&folders, &request, cause, last_activity),
    };

    app.store.record_outcome(job.id, &outcome, job.disk)?;
    scheduler.release(job.id);
    if let AttemptOutcome::Final(state, exit) = outcome {
        *scheduler.ended_counts.entry(state).or_default() += 1;
        let reason = exit.error.map(|error| error.reason.to_string());
        tracing::info!(
            job = job.id.0,
            tenant = job.tenant.0,
            state = state.name(),
            exit_code = exit.exit_code,
            reason,
            "ended"
        );
        scheduler.awaiting_cleanup.push(job.clone());
    }
    Ok(())
}

/// Whether the job failed in a way that a signal to its process or to one of its workers would explain.
fn may_have_been_signalled(reported_exit: Option<&JobExit>, cause: &StopCause) -> bool {
    let reason = match (reported_exit, cause) {
        (Some(JobExit { error: Some(error), .. }), _) => &error.reason,
        (None, StopCause::Fault(error)) => &error.reason,
        _ => return false,
    };
    matches!(reason, Reason::Interrupted | Reason::WorkerLost | Reason::JobLost)
}

/// Decides the outcome of a job that reported no exit of its own, and explains it in the job's logs.
fn outcome_of_stopped_job(
    folders: &JobFolders,
    request: &JobRequest,
    cause: StopCause,
    last_activity: Activity,
) -> AttemptOutcome {
    let can_restart = request.kind == Kind::Config || request.restart;
    if matches!(cause, StopCause::ServerStopped) && can_restart {
        append_to_log(folders, Stream::Stderr, "notice: the server stopped; the job is queued again");
        return AttemptOutcome::Requeue;
    }

    let state = cause.final_state();
    let error = cause.into_error();
    append_to_log(folders, Stream::Stderr, &format!("error: {error}"));
    if request.json {
        append_to_log(folders, Stream::Stdout, &json!({ "error": error }).to_string());
    }
    let exit = JobExit { exit_code: error.code.exit_code(), error: Some(error.into()), activity: last_activity };
    AttemptOutcome::Final(state, exit)
}

/// Appends a line to one of the job's logs. A failure is ignored, because a job must be able to end on a full disk.
fn append_to_log(folders: &JobFolders, stream: Stream, line: &str) {
    if let Ok(mut log) = process::open_log(&folders.private, stream) {
        let _ = writeln!(log, "{line}");
    }
}

/// Removes a finished job's program and uploads, which count against the quota and which nothing reads any more.
pub fn remove_inputs(app: &App, job: &ActiveJob) -> Result<()> {
    let folders = app.layout.job(job.tenant, job.id);
    // Whatever cannot be removed now is measured below, and is removed together with the job.
    let _ = fs::remove_file(folders.private.join(PROGRAM_FILE));
    let _ = fs::remove_dir_all(folders.uploads());
    app.store.set_job_bytes(job.id, measure_disk(app, job))
}

fn measure_disk(app: &App, job: &ActiveJob) -> Bytes {
    disk::billed_usage(app.layout.job(job.tenant, job.id).both())
}
