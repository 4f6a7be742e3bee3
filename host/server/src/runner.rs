//! One start of a job, from its process to its verdict.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use fthost_types::{Bytes, Error, ErrorCode, Reason, Result};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api::{Caps, JobRequest, Kind, State, Stream};
use crate::layout::{JobFolders, Layout};
use crate::process::{self, Process};
use crate::scheduler_policy::ResourceRequest;
use crate::scheduler_state::SchedulerState;
use crate::store::{ActiveJob, AttemptOutcome, Store, TenantId};
use crate::ticket::{ENDING, Ending, Order, PROGRAM, Pulse, Ticket};
use crate::{App, disk, grants, limits};

/// Why a job ends, if it does not end by itself.
#[derive(Clone, Debug)]
pub enum StopCause {
    Cancelled,
    TenantRemoved,
    ServerStopped,
    TimedOut(f64),
    Fault(Error),
}

impl StopCause {
    fn allows_checkpoint(&self) -> bool {
        matches!(self, Self::ServerStopped | Self::TimedOut(_))
    }

    pub fn overrides(&self, earlier: Option<&Self>) -> bool {
        earlier.is_none_or(|earlier| earlier.allows_checkpoint() && !self.allows_checkpoint())
    }

    fn outcome(self) -> (State, Error) {
        let cancelled = |reason, message: &str| Error::new(ErrorCode::Cancelled, reason, message);
        match self {
            Self::Cancelled => (State::Cancelled, cancelled(Reason::Cancelled, "the job was cancelled")),
            Self::TenantRemoved => (State::Cancelled, cancelled(Reason::Cancelled, "the job's tenant was removed")),
            Self::ServerStopped => (
                State::Interrupted,
                cancelled(
                    Reason::Interrupted,
                    "the server stopped under the job; with `--restart` it would have started again",
                ),
            ),
            Self::TimedOut(seconds) => {
                (State::Failed, cancelled(Reason::Timeout, &format!("the job passed its limit of {seconds} seconds")))
            }
            Self::Fault(error) => (State::Failed, error),
        }
    }
}

pub struct Attempt {
    pub job: ActiveJob,
    pub caps: Caps,
    pub orders: watch::Receiver<Option<StopCause>>,
    pub disk_limits: watch::Receiver<Bytes>,
    pub heartbeats: watch::Sender<Pulse>,
}

/// What the process of a job is told, but for what differs between its starts.
pub fn ticket(
    app: &App,
    tenant: TenantId,
    request: &JobRequest,
    resources: &ResourceRequest,
    folders: &JobFolders,
) -> Result<Ticket> {
    let options = &app.options;
    let guest_memory = Bytes(request.guest_memory_bytes.unwrap_or(0));
    let process_memory = limits::process_memory(request);
    Ok(Ticket {
        kind: request.kind,
        arguments: request.arguments.clone(),
        only_plan: false,
        resumes: false,
        json: request.json,
        grants: grants::of_job(app, tenant, request, folders)?,
        hub_models: options.hub_models.clone(),
        devices: resources.devices.clone(),
        threads: request.threads.and_then(|threads| threads.try_into().ok()).or(options.threads),
        memory: resources.memory,
        workers_memory: resources.host_memory - process_memory,
        process_memory,
        guest_memory,
        compile_seconds: options.compile_seconds,
        log_limit: options.log_limit,
        disk_limit: Bytes(u64::MAX),
        file_limit: Bytes(u64::MAX),
        results: folders.results.clone(),
        cache: app.layout.cache(),
    })
}

pub async fn run(app: Arc<App>, mut attempt: Attempt) {
    let (cause, ending) = supervise(&app, &mut attempt).await.unwrap_or_else(|error| (StopCause::Fault(error), None));
    // Its memory stays reserved until the database has the verdict.
    loop {
        let job = attempt.job.clone();
        let cause = cause.clone();
        let ending = ending.clone();
        let Err(error) = app.blocking(move |app| measure_and_finish(app, &job, cause, ending)).await else { break };
        tracing::error!(job = attempt.job.id.0, %error, "the job's end could not be stored");
        sleep(Duration::from_secs(5)).await;
    }
    app.changed.notify_one();
}

/// Returns when nothing of the job is left running, with the ending that its process sent, if it sent one.
async fn supervise(
    app: &Arc<App>,
    Attempt { job, caps, orders, disk_limits, heartbeats }: &mut Attempt,
) -> Result<(StopCause, Option<Ending>)> {
    let own = job.clone();
    let folder = app.layout.job(job.tenant, job.id).private;
    let prepare = move |app: &Arc<App>| {
        let request = app.store.request(own.id)?;
        Ok((
            ticket(app, own.tenant, &request, &own.resources, &app.layout.job(own.tenant, own.id))?,
            request.timeout_seconds,
        ))
    };
    let (ticket, asked_seconds) = app.blocking(prepare).await?;
    // One file may be larger than the quota, since that can be raised meanwhile.
    let disk_limit = *disk_limits.borrow_and_update();
    let file_limit = Bytes(caps.disk_bytes.saturating_mul(4));
    let ticket = Ticket { resumes: job.starts > 1, devices: job.devices.clone(), disk_limit, file_limit, ..ticket };
    let lost = |cause| Error::io("the job's process", &cause);
    let mut process = Process::start(&folder, &ticket).await.map_err(lost)?;

    let hear = |heartbeat| _ = heartbeats.send_replace(heartbeat);
    let seconds = asked_seconds.unwrap_or(f64::MAX).min(caps.hours * 3600.0);
    let mut deadline = std::pin::pin!(sleep(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)));
    let mut cause = loop {
        tokio::select! {
            () = process.listen(hear) => break None,
            () = &mut deadline => break Some(StopCause::TimedOut(seconds)),
            Ok(order) = orders.wait_for(Option::is_some) => break order.clone(),
            Ok(()) = disk_limits.changed() => {}
        }
        let limit = *disk_limits.borrow();
        process.tell(&Order::LimitDisk(limit)).await;
    };
    if let Some(saving) = cause.clone().filter(StopCause::allows_checkpoint) {
        process.tell(&Order::Save).await;
        tokio::select! {
            _ = timeout(limits::CHECKPOINT_TIMEOUT, process.listen(hear)) => {}
            Ok(order) = orders.wait_for(|order| order.as_ref().is_some_and(|order| order.overrides(Some(&saving)))) => cause = order.clone(),
        }
    }
    let ending = process.ending.take();
    let status = process.end(&folder).await.map_err(lost)?;
    let died = || StopCause::Fault(Error::failed(Reason::JobLost, format!("the job's process died ({status})")));
    Ok((cause.unwrap_or_else(died), ending))
}

/// The jobs that were running when the last server ended.
pub async fn wait_for_orphaned_jobs(store: &Store, layout: &Layout) -> Result<Vec<ActiveJob>> {
    let running: Vec<_> = store.active()?.into_iter().filter(|job| job.state == State::Running).collect();
    for job in &running {
        tracing::info!(job = job.id.0, "waiting for the last server's processes to end");
        process::wait_until_gone(&layout.job(job.tenant, job.id).private).await;
    }
    Ok(running)
}

/// Stores the verdict on a job whose processes are gone, and returns its memory.
pub fn measure_and_finish(app: &App, job: &ActiveJob, cause: StopCause, ending: Option<Ending>) -> Result<()> {
    let measured = ActiveJob { disk: measure(app, job), ..job.clone() };
    finish(app, &mut app.scheduler(), &measured, cause, ending)
}

fn measure(app: &App, job: &ActiveJob) -> Bytes {
    disk::billed_usage(app.layout.job(job.tenant, job.id).both())
}

/// The same for a job whose `disk` is known. A job that has sent its own `ending`, or left it in its folder, keeps that
/// whatever the `cause`.
pub fn finish(
    app: &App,
    scheduler: &mut SchedulerState,
    job: &ActiveJob,
    cause: StopCause,
    ending: Option<Ending>,
) -> Result<()> {
    let folders = app.layout.job(job.tenant, job.id);
    let request = app.store.request(job.id)?;
    let activity =
        scheduler.running().get(&job.id).map(|running| running.heartbeat.borrow().activity).unwrap_or_default();
    let say = |stream, line: String| _ = process::log(&folders.private, stream).map(|mut log| writeln!(log, "{line}"));
    // What stops the server may have signalled the job's processes too.
    let is_due_to_shutdown = |reason: &Reason| {
        scheduler.stopping && matches!(reason, Reason::Interrupted | Reason::WorkerLost | Reason::JobLost)
    };
    let ended = match (ending.or_else(|| process::ending(&folders.private)), cause) {
        (Some(Ending { error: Some(error), .. }), _) if is_due_to_shutdown(&error.reason) => {
            disk::remove(&folders.private.join(ENDING)).map_err(|cause| Error::io(ENDING, &cause))?;
            (None, StopCause::ServerStopped)
        }
        (None, StopCause::Fault(error)) if is_due_to_shutdown(&error.reason) => (None, StopCause::ServerStopped),
        other => other,
    };
    let outcome = match ended {
        (Some(ending), _) => {
            AttemptOutcome::Final(if ending.exit_code == 0 { State::Succeeded } else { State::Failed }, ending)
        }
        (None, StopCause::ServerStopped) if request.kind == Kind::Config || request.restart => {
            say(Stream::Stderr, "notice: the server stopped; the job is queued again".to_owned());
            AttemptOutcome::Requeue
        }
        (None, cause) => {
            let (state, error) = cause.outcome();
            say(Stream::Stderr, format!("error: {error}"));
            if request.json {
                say(Stream::Stdout, json!({ "error": error }).to_string());
            }
            AttemptOutcome::Final(
                state,
                Ending { exit_code: error.code.exit_code(), error: Some(error.into()), activity },
            )
        }
    };
    app.store.record_outcome(job.id, &outcome, job.disk)?;
    scheduler.release(job.id);
    let AttemptOutcome::Final(state, ending) = outcome else { return Ok(()) };
    *scheduler.ended.entry(state).or_default() += 1;
    let reason = ending.error.map(|error| error.reason.to_string());
    tracing::info!(
        job = job.id.0,
        tenant = job.tenant.0,
        state = state.name(),
        exit_code = ending.exit_code,
        reason,
        "ended"
    );
    scheduler.awaiting_cleanup.push(job.clone());
    Ok(())
}

/// Removes a finished job's program and uploads, which count against the quota and which nothing reads any more.
pub fn remove_inputs(app: &App, job: &ActiveJob) -> Result<()> {
    let folders = app.layout.job(job.tenant, job.id);
    // What stays is measured, and goes with the job.
    let _ = (std::fs::remove_file(folders.private.join(PROGRAM)), std::fs::remove_dir_all(folders.uploads()));
    app.store.set_job_bytes(job.id, measure(app, job))
}
