//! Starts the jobs whose turn has come, and ends those that must end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fthost_types::{Bytes, Error, Reason, Result};
use tokio::sync::watch;

use crate::api::{Caps, State};
use crate::runner::{self, Attempt, StopCause};
use crate::scheduler_policy::{Candidate, Decision, Reservation};
use crate::scheduler_state::{RunningJob, SchedulerState};
use crate::store::{ActiveJob, TenantId};
use crate::ticket::Pulse;
use crate::{App, health};

/// How soon it hears of what `fthost tenant` has changed, and of a disk that fills.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Returns when the server is stopping, and no job runs any more.
pub async fn until_stopped(app: &Arc<App>) {
    loop {
        let round = |app: &Arc<App>| {
            let looked = schedule(app);
            let mut scheduler = app.scheduler();
            let awaiting_cleanup = std::mem::take(&mut scheduler.awaiting_cleanup);
            let is_done = scheduler.stopping && scheduler.running().is_empty();
            drop(scheduler);
            let complain = |error: Error| tracing::error!(%error, "the queue could not be served");
            looked.unwrap_or_else(complain);
            if !awaiting_cleanup.is_empty() {
                let app = Arc::clone(app);
                tokio::task::spawn_blocking(move || {
                    awaiting_cleanup.iter().for_each(|job| runner::remove_inputs(&app, job).unwrap_or_else(complain))
                });
            }
            Ok(is_done)
        };
        if app.blocking(round).await == Ok(true) {
            return;
        }
        let _ = tokio::time::timeout(POLL_INTERVAL, app.changed.notified()).await;
    }
}

pub fn schedule(app: &Arc<App>) -> Result<()> {
    let scheduler = &mut *app.scheduler();
    let caps: HashMap<_, _> = app.store.tenants()?.into_iter().map(|tenant| (tenant.id, tenant.caps)).collect();
    let mut queued = Vec::new();
    let mut rooms = HashMap::new();
    scheduler.blocked.clear();
    for mut job in app.store.active()? {
        let Some(caps) = caps.get(&job.tenant).filter(|_| !job.cancelled) else {
            end(app, scheduler, &job, if job.cancelled { StopCause::Cancelled } else { StopCause::TenantRemoved })?;
            continue;
        };
        let room = match rooms.get(&job.tenant) {
            Some(known) => *known,
            None => *rooms.entry(job.tenant).or_insert(Bytes(caps.disk_bytes) - scheduler.disk_used(app, job.tenant)?),
        };
        match (scheduler.stopping, scheduler.running_mut(job.id)) {
            (true, Some(_)) => end(app, scheduler, &job, StopCause::ServerStopped)?,
            (false, Some(running)) => limit_disk(running, room, Bytes(caps.disk_bytes)),
            // Caps and capacities can change while a job waits.
            (_, None) => {
                if let Some(usual) =
                    app.machine.default_memory(&job.resources.devices, caps).ok().filter(|_| job.resources.is_elastic)
                {
                    job.resources.memory = job.resources.memory.min(usual);
                }
                match app.machine.check(&job.resources, caps) {
                    Ok(()) => queued.push(job),
                    Err(error) => _ = scheduler.blocked.insert(job.id, format!("as things are now, {error}")),
                }
            }
        }
    }
    // While the disk refuses deferred changes, `/health` says so, and the next look tries again.
    let _ = app.store.commit_deferred();
    if scheduler.stopping {
        return Ok(());
    }
    // A job that started on a full disk would only fail.
    if !queued.is_empty()
        && let Err(error) = health::check(app)
    {
        scheduler.blocked.extend(queued.drain(..).map(|job| (job.id, error.to_string())));
    }
    admit(app, scheduler, &caps, &rooms, queued)
}

fn end(app: &App, scheduler: &mut SchedulerState, job: &ActiveJob, cause: StopCause) -> Result<()> {
    let Some(running) = scheduler.running().get(&job.id) else {
        return runner::finish(app, scheduler, job, cause, None);
    };
    if cause.overrides(running.order.borrow().as_ref()) {
        running.order.send_replace(Some(cause));
    }
    Ok(())
}

/// A job may fill what is left of the quota. It keeps a little of any room that it once had, so that a sibling that
/// fills the disk does not end one that only adds to its log.
fn limit_disk(running: &mut RunningJob, room: Bytes, quota: Bytes) {
    let disk = running.heartbeat.borrow().disk;
    let whole = if room > Bytes::ZERO { disk + room } else { Bytes::ZERO };
    running.disk_floor = running.disk_floor.max(whole.min(disk + Bytes(quota.0 / 16)));
    let limit = whole.max(running.disk_floor);
    running.disk_limit.send_if_modified(|told| std::mem::replace(told, limit) != limit);
}

fn admit(
    app: &Arc<App>,
    scheduler: &mut SchedulerState,
    caps: &HashMap<TenantId, Caps>,
    rooms: &HashMap<TenantId, Bytes>,
    mut queued: Vec<ActiveJob>,
) -> Result<()> {
    loop {
        let mut seen = HashSet::new();
        let mut heads: Vec<_> = queued.iter().filter(|job| seen.insert(job.tenant)).collect();
        heads.sort_by_key(|job| (scheduler.last_start.get(&job.tenant).copied(), job.id));
        let candidates: Vec<_> = (heads.iter().copied().filter(|job| rooms[&job.tenant] > Bytes::ZERO))
            .map(|job| Candidate {
                tenant: job.tenant,
                caps: caps[&job.tenant],
                job: job.id,
                resources: &job.resources,
            })
            .collect();
        let reservations: Vec<_> = scheduler.running().values().map(|running| running.reservation.clone()).collect();
        match app.machine.decide(&reservations, &candidates) {
            Decision::Start(id, reservation) => {
                let at = queued
                    .iter()
                    .position(|job| job.id == id)
                    .ok_or_else(|| Error::failed(Reason::Internal, "an unknown job was chosen"))?;
                let job = queued.remove(at);
                start(app, scheduler, (caps[&job.tenant], rooms[&job.tenant]), job, reservation)?;
            }
            Decision::Wait(mut reasons) => {
                let full = || "your disk quota is used up; make room with `fthost rm`".to_owned();
                scheduler.waiting = heads
                    .iter()
                    .map(|job| (job.tenant, (job.id, reasons.remove(&job.id).unwrap_or_else(full))))
                    .collect();
                return Ok(());
            }
        }
    }
}

fn start(
    app: &Arc<App>,
    scheduler: &mut SchedulerState,
    (caps, room): (Caps, Bytes),
    mut job: ActiveJob,
    reservation: Reservation,
) -> Result<()> {
    job.devices = reservation.devices.iter().map(|device| app.machine.devices[*device].name.clone()).collect();
    app.store.start_job(&job)?;
    job.state = State::Running;
    job.starts += 1;
    tracing::info!(
        job = job.id.0,
        tenant = job.tenant.0,
        devices = job.devices.join(","),
        memory = reservation.memory.0,
        "started"
    );

    let (heartbeats, heartbeat) = watch::channel(Pulse { disk: job.disk, ..Pulse::default() });
    let order = watch::Sender::new(None);
    let disk_limit = watch::Sender::default();
    let mut running =
        RunningJob { reservation, order, disk_limit, heartbeat, disk_stored: job.disk, disk_floor: Bytes::ZERO };
    limit_disk(&mut running, room, Bytes(caps.disk_bytes));
    let id = job.id;
    let orders = running.order.subscribe();
    let disk_limits = running.disk_limit.subscribe();
    scheduler.admit(id, running);
    tokio::spawn(runner::run(Arc::clone(app), Attempt { job, caps, orders, disk_limits, heartbeats }));
    Ok(())
}
