//! The scheduler's loop. It starts the jobs that the scheduling policy picks, and stops the jobs that must end.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fthost_types::{Bytes, Error, Reason, Result};
use tokio::sync::watch;

use crate::api::{Caps, State};
use crate::app::App;
use crate::ids::TenantId;
use crate::job_protocol::Heartbeat;
use crate::runner::{self, Attempt};
use crate::scheduler_policy::{Candidate, Decision, Reservation};
use crate::scheduler_state::{RunningJob, SchedulerState, WaitingJob};
use crate::stop_cause::StopCause;
use crate::store::ActiveJob;
use crate::{health, outcome};

/// How often the dispatcher runs without being woken. Nothing wakes it when `fthost tenant` changes the database, or
/// when a disk fills up.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A tenant's limits during one scheduling pass.
#[derive(Clone, Copy)]
struct TenantLimits {
    caps: Caps,
    /// The unused part of the tenant's disk quota.
    disk_left: Bytes,
}

/// Schedules jobs until the server is stopping and no job is running.
pub async fn run_until_stopped(app: &Arc<App>) {
    loop {
        let is_done = app.blocking(|app| Ok(schedule_and_clean_up(app))).await;
        if is_done == Ok(true) {
            return;
        }
        let _ = tokio::time::timeout(POLL_INTERVAL, app.wake_dispatcher.notified()).await;
    }
}

/// Runs one scheduling pass, and starts to clean up after finished jobs. Returns whether the shutdown is complete.
fn schedule_and_clean_up(app: &Arc<App>) -> bool {
    let scheduled = schedule(app);
    let mut scheduler = app.scheduler();
    let finished_jobs = std::mem::take(&mut scheduler.awaiting_cleanup);
    let is_done = scheduler.stopping && scheduler.running().is_empty();
    drop(scheduler);

    log_failure(scheduled);
    if !finished_jobs.is_empty() {
        let app = Arc::clone(app);
        tokio::task::spawn_blocking(move || {
            for job in &finished_jobs {
                log_failure(outcome::remove_inputs(&app, job));
            }
        });
    }
    is_done
}

fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::error!(%error, "the queue could not be served");
    }
}

/// Runs one scheduling pass under the scheduler's lock: stops the jobs that must end, updates the running jobs' disk
/// limits, and starts every queued job that can start.
pub fn schedule(app: &Arc<App>) -> Result<()> {
    let scheduler = &mut *app.scheduler();
    let tenant_caps: HashMap<_, _> = app.store.tenants()?.into_iter().map(|tenant| (tenant.id, tenant.caps)).collect();
    let mut tenant_limits = HashMap::new();
    let mut queued = Vec::new();
    scheduler.blocked.clear();
    for mut job in app.store.active_jobs()? {
        if job.cancel_requested {
            stop_job(app, scheduler, &job, StopCause::Cancelled)?;
            continue;
        }
        let Some(&caps) = tenant_caps.get(&job.tenant) else {
            stop_job(app, scheduler, &job, StopCause::TenantRemoved)?;
            continue;
        };
        let limits = match tenant_limits.entry(job.tenant) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let disk_left = Bytes(caps.disk_bytes) - scheduler.disk_used(&app.store, job.tenant)?;
                *entry.insert(TenantLimits { caps, disk_left })
            }
        };
        let is_stopping = scheduler.stopping;
        match scheduler.running_mut(job.id) {
            Some(_) if is_stopping => stop_job(app, scheduler, &job, StopCause::ServerStopped)?,
            Some(running) => update_disk_limit(running, limits),
            None => match refit_queued_job(app, &mut job, &caps) {
                Ok(()) => queued.push(job),
                Err(error) => {
                    scheduler.blocked.insert(job.id, format!("as things are now, {error}"));
                }
            },
        }
    }
    // While the disk refuses the deferred changes, `/health` reports it, and the next pass tries again.
    let _ = app.store.commit_deferred();
    if scheduler.stopping {
        return Ok(());
    }
    // A job that started on a full disk would only fail.
    if !queued.is_empty()
        && let Err(error) = health::check(app)
    {
        for job in queued.drain(..) {
            scheduler.blocked.insert(job.id, error.to_string());
        }
    }
    start_queued_jobs(app, scheduler, &tenant_limits, queued)
}

/// Checks a queued job against the caps and capacities, which may have changed since it was submitted. An elastic job's
/// budget first shrinks to fit them.
fn refit_queued_job(app: &App, job: &mut ActiveJob, caps: &Caps) -> Result<()> {
    let resources = &mut job.resources;
    if resources.is_elastic
        && let Ok(default_memory) = app.machine.default_memory(&resources.devices, caps)
    {
        resources.memory = resources.memory.min(default_memory);
    }
    app.machine.check_feasible(resources, caps)
}

/// Tells a running job's runner to stop it. A job that is not running is finished at once.
fn stop_job(app: &App, scheduler: &mut SchedulerState, job: &ActiveJob, cause: StopCause) -> Result<()> {
    let Some(running) = scheduler.running().get(&job.id) else {
        return outcome::finish(app, scheduler, job, cause, None);
    };
    let is_new_or_stronger = running.stop.borrow().as_ref().is_none_or(|earlier| cause.overrides(earlier));
    if is_new_or_stronger {
        running.stop.send_replace(Some(cause));
    }
    Ok(())
}

/// Lets a running job grow into whatever is left of its tenant's disk quota.
///
/// The job keeps some of the headroom that it once had, up to a sixteenth of the quota. Otherwise another job that
/// fills the quota would also stop a job that only appends to its log.
fn update_disk_limit(running: &mut RunningJob, limits: TenantLimits) {
    let used = running.heartbeat.borrow().disk;
    let limit_by_quota = if limits.disk_left > Bytes::ZERO { used + limits.disk_left } else { Bytes::ZERO };
    let max_headroom = Bytes(limits.caps.disk_bytes / 16);
    running.guaranteed_disk = running.guaranteed_disk.max(limit_by_quota.min(used + max_headroom));

    let limit = limit_by_quota.max(running.guaranteed_disk);
    running.disk_limit.send_if_modified(|current| {
        let is_changed = *current != limit;
        *current = limit;
        is_changed
    });
}

/// Starts jobs from `queued`, which is ordered oldest first, until none can start. Then records why the rest wait.
fn start_queued_jobs(
    app: &Arc<App>,
    scheduler: &mut SchedulerState,
    tenant_limits: &HashMap<TenantId, TenantLimits>,
    mut queued: Vec<ActiveJob>,
) -> Result<()> {
    loop {
        let heads = queue_heads(scheduler, &queued);
        let mut candidates = Vec::new();
        for job in &heads {
            let TenantLimits { caps, disk_left } = tenant_limits[&job.tenant];
            if disk_left > Bytes::ZERO {
                candidates.push(Candidate { tenant: job.tenant, caps, job: job.id, resources: &job.resources });
            }
        }
        let reservations: Vec<_> = scheduler.running().values().map(|job| job.reservation.clone()).collect();

        match app.machine.decide(&reservations, &candidates) {
            Decision::Start(id, reservation) => {
                let Some(position) = queued.iter().position(|job| job.id == id) else {
                    return Err(Error::failed(Reason::Internal, "an unknown job was chosen"));
                };
                let job = queued.remove(position);
                let limits = tenant_limits[&job.tenant];
                start_job(app, scheduler, job, reservation, limits)?;
            }
            Decision::Wait(mut reasons) => {
                scheduler.waiting.clear();
                for job in heads {
                    // The policy gives no reason for a job that was not a candidate.
                    let reason = reasons
                        .remove(&job.id)
                        .unwrap_or_else(|| "your disk quota is used up; make room with `fthost rm`".to_owned());
                    scheduler.waiting.insert(job.tenant, WaitingJob { id: job.id, reason });
                }
                return Ok(());
            }
        }
    }
}

/// Returns each tenant's oldest queued job, in round-robin order. Tenants that have not started a job yet come first.
fn queue_heads<'a>(scheduler: &SchedulerState, queued: &'a [ActiveJob]) -> Vec<&'a ActiveJob> {
    let mut seen_tenants = HashSet::new();
    let mut heads: Vec<_> = queued.iter().filter(|job| seen_tenants.insert(job.tenant)).collect();
    heads.sort_by_key(|job| (scheduler.last_start.get(&job.tenant).copied(), job.id));
    heads
}

/// Marks the job as running in the database, reserves its memory, and spawns its runner.
fn start_job(
    app: &Arc<App>,
    scheduler: &mut SchedulerState,
    mut job: ActiveJob,
    reservation: Reservation,
    limits: TenantLimits,
) -> Result<()> {
    job.devices = reservation.devices.iter().map(|device| app.machine.devices[*device].name.clone()).collect();
    app.store.record_start(&job)?;
    job.state = State::Running;
    job.starts += 1;
    tracing::info!(
        job = job.id.0,
        tenant = job.tenant.0,
        devices = job.devices.join(","),
        memory = reservation.memory.0,
        "started"
    );

    let (heartbeat_sender, heartbeat_receiver) = watch::channel(Heartbeat { disk: job.disk, ..Heartbeat::default() });
    let mut running = RunningJob {
        reservation,
        stop: watch::Sender::new(None),
        disk_limit: watch::Sender::default(),
        heartbeat: heartbeat_receiver,
        recorded_disk: job.disk,
        guaranteed_disk: Bytes::ZERO,
    };
    update_disk_limit(&mut running, limits);
    let attempt = Attempt {
        job,
        caps: limits.caps,
        stop: running.stop.subscribe(),
        disk_limit: running.disk_limit.subscribe(),
        heartbeat: heartbeat_sender,
    };
    scheduler.reserve(attempt.job.id, running);
    tokio::spawn(runner::run(Arc::clone(app), attempt));
    Ok(())
}
