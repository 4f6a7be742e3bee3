//! What the server knows only while it runs: the ledger of running jobs, and what is under way.

use std::collections::{BTreeMap, HashMap, VecDeque};

use fthost_types::{Bytes, Result};
use tokio::sync::watch;

use crate::App;
use crate::api::{Job, State};
use crate::limits::MAX_HISTORY_SAMPLES;
use crate::runner::StopCause;
use crate::scheduler_policy::{Machine, Reservation};
use crate::store::{ActiveJob, JobId, TenantId, now};
use crate::ticket::Pulse;

pub struct RunningJob {
    pub reservation: Reservation,
    /// Why it must end, once it must.
    pub order: watch::Sender<Option<StopCause>>,
    pub disk_limit: watch::Sender<Bytes>,
    pub heartbeat: watch::Receiver<Pulse>,
    /// What the database says that it has on the disk.
    pub disk_stored: Bytes,
    /// What it may have there even if its tenant's other jobs have used the quota up.
    pub disk_floor: Bytes,
}

#[derive(Default)]
pub struct Transfers {
    pub count: usize,
    /// Written, and not yet in the database's figures.
    pub bytes: Bytes,
}

/// One pool's reservations over time.
#[derive(Default)]
pub struct PoolHistory {
    pub samples: VecDeque<(f64, BTreeMap<TenantId, Bytes>)>,
    pub peak: Bytes,
}

#[derive(Default)]
pub struct SchedulerState {
    running: HashMap<JobId, RunningJob>,
    /// Why each tenant's oldest queued job waits.
    pub waiting: HashMap<TenantId, (JobId, String)>,
    /// Queued jobs that the caps, the devices or the server's disk no longer hold, and why. Others pass them.
    pub blocked: HashMap<JobId, String>,
    /// When each tenant's last job started, as a count of all starts.
    pub last_start: HashMap<TenantId, u64>,
    pub starts: u64,
    pub transfers: HashMap<TenantId, Transfers>,
    /// For each device, and last for the host.
    pub histories: Vec<PoolHistory>,
    /// Since the server started.
    pub ended: HashMap<State, u64>,
    /// Jobs that have ended, and whose uploads are still to be removed.
    pub awaiting_cleanup: Vec<ActiveJob>,
    /// Rises whenever a figure for the disk in the database may have risen.
    pub disk_changes: u64,
    pub stopping: bool,
}

impl PoolHistory {
    pub fn reserved(&self) -> Bytes {
        self.samples.back().map_or(Bytes::ZERO, |(_, shares)| shares.values().copied().sum())
    }
}

impl SchedulerState {
    pub fn new(machine: &Machine) -> Self {
        let mut scheduler = Self {
            histories: (0..=machine.devices.len()).map(|_| PoolHistory::default()).collect(),
            ..Self::default()
        };
        scheduler.record();
        scheduler
    }

    pub fn running(&self) -> &HashMap<JobId, RunningJob> {
        &self.running
    }

    pub fn running_mut(&mut self, id: JobId) -> Option<&mut RunningJob> {
        self.running.get_mut(&id)
    }

    pub fn admit(&mut self, id: JobId, running: RunningJob) {
        self.starts += 1;
        self.last_start.insert(running.reservation.tenant, self.starts);
        self.running.insert(id, running);
        self.record();
    }

    pub fn release(&mut self, id: JobId) {
        self.running.remove(&id);
        self.disk_changes += 1;
        self.record();
    }

    fn record(&mut self) {
        let host = self.histories.len() - 1;
        for (pool, record) in self.histories.iter_mut().enumerate() {
            let mut shares = BTreeMap::new();
            for RunningJob { reservation, .. } in
                self.running.values().filter(|job| pool == host || job.reservation.devices.contains(&pool))
            {
                let share: &mut Bytes = shares.entry(reservation.tenant).or_default();
                *share += if pool == host { reservation.host_memory } else { reservation.memory };
            }
            if record.samples.back().is_none_or(|(_, last)| *last != shares) {
                record.samples.drain(..record.samples.len().saturating_sub(MAX_HISTORY_SAMPLES - 1));
                record.samples.push_back((now(), shares));
                record.peak = record.peak.max(record.reserved());
            }
        }
    }

    /// What the tenant's running jobs have on the disk besides what the database says.
    pub fn unstored_disk(&self, tenant: TenantId) -> Bytes {
        self.running
            .values()
            .filter(|job| job.reservation.tenant == tenant)
            .map(|job| job.heartbeat.borrow().disk - job.disk_stored)
            .sum()
    }

    /// Without uploads that are under way, which may yet be refused.
    pub fn disk_used(&self, app: &App, tenant: TenantId) -> Result<Bytes> {
        Ok(app.store.disk_bytes(tenant)? + self.unstored_disk(tenant))
    }

    /// Adds what the database does not know.
    pub fn complete(&self, tenant: TenantId, mut job: Job) -> Job {
        let id = JobId(job.id as i64);
        if let Some(heartbeat) = self.running.get(&id).map(|running| *running.heartbeat.borrow()) {
            job.activity = heartbeat.activity;
            job.disk_bytes = heartbeat.disk.0;
        }
        job.waiting = (job.state == State::Queued).then(|| match self.waiting.get(&tenant) {
            _ if self.stopping => "the server is stopping".to_owned(),
            _ if let Some(reason) = self.blocked.get(&id) => reason.clone(),
            Some((first, reason)) if *first == id => reason.clone(),
            Some((first, _)) => format!("it is behind your job {first}"),
            None => "it is about to be considered".to_owned(),
        });
        job
    }
}
