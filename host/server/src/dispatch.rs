//! Starts the jobs whose turn has come, and ends those that must end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fthost_protocol::{Bytes, Error, Result};
use tokio::sync::watch;

use crate::App;
use crate::api::{Caps, State};
use crate::board::{Board, Running};
use crate::queue::{Contender, Decision, Holding};
use crate::runner::{self, Cause, Start};
use crate::store::{Active, TenantId};
use crate::ticket::Pulse;
use crate::transfer::over_quota;

/// How soon it hears of what `fthost tenant` has changed, and of a disk that fills.
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Returns when the server is stopping, and no job runs any more.
pub async fn until_stopped(app: &Arc<App>) {
    loop {
        let round = |app: &Arc<App>| {
            let looked = look(app);
            let mut board = app.board();
            let (spent, is_done) = (std::mem::take(&mut board.spent), board.stopping && board.running().is_empty());
            drop(board);
            if let Err(error) = spent.iter().try_for_each(|job| runner::clear(app, job)).and(looked) {
                tracing::error!(%error, "the queue could not be served");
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
    let (mut queued, mut used) = (Vec::new(), HashMap::new());
    for job in app.store.active()? {
        let caps = caps.get(&job.tenant);
        let used = match used.get(&job.tenant) {
            Some(known) => *known,
            None => *used.entry(job.tenant).or_insert(board.disk_used(app, job.tenant)?),
        };
        let stopping = board.stopping;
        let cause = match (caps, board.running_mut(job.id)) {
            _ if job.cancelled => Some(Cause::Cancelled),
            (None, _) => Some(Cause::TenantRemoved),
            (Some(_), Some(_)) if stopping => Some(Cause::ServerStopped),
            (Some(caps), Some(running)) => {
                let disk = running.pulse.borrow().disk;
                let grew = disk > std::mem::replace(&mut running.disk_seen, disk);
                (grew && used.0 > caps.disk_bytes).then(|| Cause::Refused(over_quota(Bytes(caps.disk_bytes))))
            }
            // Caps and capacities can change while a job waits.
            (Some(caps), None) => app.machine.check(&job.demand, caps).err().map(Cause::Refused),
        };
        match (cause, board.running().get(&job.id)) {
            (Some(cause), Some(running)) => {
                if cause.overrules(running.order.borrow().as_ref()) {
                    running.order.send_replace(Some(cause));
                }
            }
            (Some(cause), None) => runner::conclude(app, board, &job, cause)?,
            (None, None) if job.state == State::Queued => queued.push(job),
            (None, _) => {}
        }
    }
    if board.stopping { Ok(()) } else { admit(app, board, &caps, &used, queued) }
}

fn admit(
    app: &Arc<App>,
    board: &mut Board,
    caps: &HashMap<TenantId, Caps>,
    used: &HashMap<TenantId, Bytes>,
    mut queued: Vec<Active>,
) -> Result<()> {
    loop {
        let mut seen = HashSet::new();
        let mut heads: Vec<_> = queued.iter().filter(|job| seen.insert(job.tenant)).collect();
        heads.sort_by_key(|job| (board.turns.get(&job.tenant).copied(), job.id));
        let room = |job: &Active| Bytes(caps[&job.tenant].disk_bytes) - used[&job.tenant];
        let contenders: Vec<_> = (heads.iter().copied().filter(|job| room(job) > Bytes::ZERO))
            .map(|job| Contender { tenant: job.tenant, caps: caps[&job.tenant], job: job.id, demand: &job.demand })
            .collect();
        let holdings: Vec<_> = board.running().values().map(|running| running.holding.clone()).collect();
        match app.machine.decide(&holdings, &contenders) {
            Decision::Start(id, holding) => {
                let at = queued
                    .iter()
                    .position(|job| job.id == id)
                    .ok_or_else(|| Error::failed("internal", "an unknown job was chosen"))?;
                let (room, job) = (room(&queued[at]), queued.remove(at));
                start(app, board, Start { hours: caps[&job.tenant].hours, disk_limit: job.disk + room, job }, holding)?;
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

fn start(app: &Arc<App>, board: &mut Board, mut start: Start, holding: Holding) -> Result<()> {
    let job = &mut start.job;
    job.devices = holding.devices.iter().map(|device| app.machine.devices[*device].name.clone()).collect();
    app.store.start_job(job.id, &job.devices)?;
    (job.state, job.starts) = (State::Running, job.starts + 1);
    tracing::info!(
        job = job.id.0,
        tenant = job.tenant.0,
        devices = job.devices.join(","),
        memory = holding.memory.0,
        "started"
    );
    let ((order, orders), (pulses, pulse)) =
        (watch::channel(None), watch::channel(Pulse { disk: job.disk, ..Pulse::default() }));
    board.admit(job.id, Running { holding, order, pulse, disk_stored: job.disk, disk_seen: job.disk });
    tokio::spawn(runner::run(Arc::clone(app), start, orders, pulses));
    Ok(())
}
