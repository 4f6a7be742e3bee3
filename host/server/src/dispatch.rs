//! Starts the jobs whose turn has come, and ends those that must end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fthost_types::{Bytes, Error, Reason, Result};
use tokio::sync::watch;

use crate::api::{Caps, State};
use crate::board::{Board, Running};
use crate::queue::{Contender, Decision, Holding};
use crate::runner::{self, Cause, Start};
use crate::store::{Active, TenantId};
use crate::ticket::Pulse;
use crate::{App, health};

/// How soon it hears of what `fthost tenant` has changed, and of a disk that fills.
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Returns when the server is stopping, and no job runs any more.
pub async fn until_stopped(app: &Arc<App>) {
    loop {
        let round = |app: &Arc<App>| {
            let looked = look(app);
            let mut board = app.board();
            let spent = std::mem::take(&mut board.spent);
            let is_done = board.stopping && board.running().is_empty();
            drop(board);
            let complain = |error: Error| tracing::error!(%error, "the queue could not be served");
            looked.unwrap_or_else(complain);
            if !spent.is_empty() {
                let app = Arc::clone(app);
                tokio::task::spawn_blocking(move || {
                    spent.iter().for_each(|job| runner::clear(&app, job).unwrap_or_else(complain))
                });
            }
            Ok(is_done)
        };
        if app.blocking(round).await == Ok(true) {
            return;
        }
        let _ = tokio::time::timeout(LOOK_EVERY, app.changed.notified()).await;
    }
}

pub fn look(app: &Arc<App>) -> Result<()> {
    let board = &mut *app.board();
    let caps: HashMap<_, _> = app.store.tenants()?.into_iter().map(|tenant| (tenant.id, tenant.caps)).collect();
    let mut queued = Vec::new();
    let mut rooms = HashMap::new();
    board.stuck.clear();
    for mut job in app.store.active()? {
        let Some(caps) = caps.get(&job.tenant).filter(|_| !job.cancelled) else {
            end(app, board, &job, if job.cancelled { Cause::Cancelled } else { Cause::TenantRemoved })?;
            continue;
        };
        let room = match rooms.get(&job.tenant) {
            Some(known) => *known,
            None => *rooms.entry(job.tenant).or_insert(Bytes(caps.disk_bytes) - board.disk_used(app, job.tenant)?),
        };
        match (board.stopping, board.running_mut(job.id)) {
            (true, Some(_)) => end(app, board, &job, Cause::ServerStopped)?,
            (false, Some(running)) => limit_disk(running, room, Bytes(caps.disk_bytes)),
            // Caps and capacities can change while a job waits.
            (_, None) => {
                if let Some(usual) =
                    app.machine.usual_memory(&job.demand.devices, caps).ok().filter(|_| job.demand.is_elastic)
                {
                    job.demand.memory = job.demand.memory.min(usual);
                }
                match app.machine.check(&job.demand, caps) {
                    Ok(()) => queued.push(job),
                    Err(error) => _ = board.stuck.insert(job.id, format!("as things are now, {error}")),
                }
            }
        }
    }
    // While the disk refuses deferred changes, `/health` says so, and the next look tries again.
    let _ = app.store.commit_deferred();
    if board.stopping {
        return Ok(());
    }
    // A job that started on a full disk would only fail.
    if !queued.is_empty()
        && let Err(error) = health::check(app)
    {
        board.stuck.extend(queued.drain(..).map(|job| (job.id, error.to_string())));
    }
    admit(app, board, &caps, &rooms, queued)
}

fn end(app: &App, board: &mut Board, job: &Active, cause: Cause) -> Result<()> {
    let Some(running) = board.running().get(&job.id) else { return runner::conclude(app, board, job, cause, None) };
    if cause.overrules(running.order.borrow().as_ref()) {
        running.order.send_replace(Some(cause));
    }
    Ok(())
}

/// A job may fill what is left of the quota. It keeps a little of any room that it once had, so that a sibling that
/// fills the disk does not end one that only adds to its log.
fn limit_disk(running: &mut Running, room: Bytes, quota: Bytes) {
    let disk = running.pulse.borrow().disk;
    let whole = if room > Bytes::ZERO { disk + room } else { Bytes::ZERO };
    running.disk_floor = running.disk_floor.max(whole.min(disk + Bytes(quota.0 / 16)));
    let limit = whole.max(running.disk_floor);
    running.disk_limit.send_if_modified(|told| std::mem::replace(told, limit) != limit);
}

fn admit(
    app: &Arc<App>,
    board: &mut Board,
    caps: &HashMap<TenantId, Caps>,
    rooms: &HashMap<TenantId, Bytes>,
    mut queued: Vec<Active>,
) -> Result<()> {
    loop {
        let mut seen = HashSet::new();
        let mut heads: Vec<_> = queued.iter().filter(|job| seen.insert(job.tenant)).collect();
        heads.sort_by_key(|job| (board.turns.get(&job.tenant).copied(), job.id));
        let contenders: Vec<_> = (heads.iter().copied().filter(|job| rooms[&job.tenant] > Bytes::ZERO))
            .map(|job| Contender { tenant: job.tenant, caps: caps[&job.tenant], job: job.id, demand: &job.demand })
            .collect();
        let holdings: Vec<_> = board.running().values().map(|running| running.holding.clone()).collect();
        match app.machine.decide(&holdings, &contenders) {
            Decision::Start(id, holding) => {
                let at = queued
                    .iter()
                    .position(|job| job.id == id)
                    .ok_or_else(|| Error::failed(Reason::Internal, "an unknown job was chosen"))?;
                let job = queued.remove(at);
                start(app, board, (caps[&job.tenant], rooms[&job.tenant]), job, holding)?;
            }
            Decision::Wait(mut reasons) => {
                let full = || "your disk quota is used up; make room with `fthost rm`".to_owned();
                board.waiting = heads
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
    board: &mut Board,
    (caps, room): (Caps, Bytes),
    mut job: Active,
    holding: Holding,
) -> Result<()> {
    job.devices = holding.devices.iter().map(|device| app.machine.devices[*device].name.clone()).collect();
    app.store.start_job(&job)?;
    job.state = State::Running;
    job.starts += 1;
    tracing::info!(
        job = job.id.0,
        tenant = job.tenant.0,
        devices = job.devices.join(","),
        memory = holding.memory.0,
        "started"
    );

    let (pulses, pulse) = watch::channel(Pulse { disk: job.disk, ..Pulse::default() });
    let order = watch::Sender::new(None);
    let disk_limit = watch::Sender::default();
    let mut running = Running { holding, order, disk_limit, pulse, disk_stored: job.disk, disk_floor: Bytes::ZERO };
    limit_disk(&mut running, room, Bytes(caps.disk_bytes));
    let id = job.id;
    let orders = running.order.subscribe();
    let disk_limits = running.disk_limit.subscribe();
    board.admit(id, running);
    tokio::spawn(runner::run(Arc::clone(app), Start { job, caps, orders, disk_limits, pulses }));
    Ok(())
}
