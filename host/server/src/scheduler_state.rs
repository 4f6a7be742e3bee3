//! The scheduler's in-memory state: the running jobs and their reservations, why queued jobs wait, and the transfers in
//! progress. None of it survives a restart; `store` holds what must.

use std::collections::{BTreeMap, HashMap, VecDeque};

use fthost_types::{Bytes, Result};
use tokio::sync::watch;

use crate::api::{Job, State};
use crate::ids::{JobId, TenantId};
use crate::job_protocol::Heartbeat;
use crate::limits::MAX_HISTORY_SAMPLES;
use crate::scheduler_policy::{Machine, Reservation};
use crate::stop_cause::StopCause;
use crate::store::{ActiveJob, Store, now};

/// A running job's reservation, and the dispatcher's ends of the channels to the job's runner.
pub struct RunningJob {
    pub reservation: Reservation,
    /// The dispatcher sends a cause here to make the runner stop the job.
    pub stop: watch::Sender<Option<StopCause>>,
    /// The most disk space that the job may use. The runner forwards each change to the job's process.
    pub disk_limit: watch::Sender<Bytes>,
    /// The job's latest heartbeat.
    pub heartbeat: watch::Receiver<Heartbeat>,
    /// The job's disk usage as the database has it.
    pub recorded_disk: Bytes,
    /// The disk space that the job may use even if its tenant's other jobs have used up the quota.
    pub guaranteed_disk: Bytes,
}

/// A tenant's oldest queued job, and why it has not started.
pub struct WaitingJob {
    pub id: JobId,
    pub reason: String,
}

/// A tenant's transfers in progress.
#[derive(Default)]
pub struct Transfers {
    pub count: usize,
    /// The bytes that these transfers have written, and that the database does not count yet.
    pub bytes: Bytes,
}

/// What each tenant had reserved of one memory pool, from the time `at` until the next sample.
pub struct PoolSample {
    pub at: f64,
    pub by_tenant: BTreeMap<TenantId, Bytes>,
}

/// One memory pool's reservations over time.
#[derive(Default)]
pub struct PoolHistory {
    /// The latest changes, oldest first.
    pub samples: VecDeque<PoolSample>,
    /// The most that was reserved at once since the server started.
    pub peak: Bytes,
}

impl PoolHistory {
    /// Returns the memory that is reserved now.
    pub fn reserved(&self) -> Bytes {
        match self.samples.back() {
            Some(latest) => latest.by_tenant.values().copied().sum(),
            None => Bytes::ZERO,
        }
    }

    /// Adds a sample, unless the reservations equal those of the latest one.
    fn record(&mut self, by_tenant: BTreeMap<TenantId, Bytes>) {
        if self.samples.back().is_some_and(|latest| latest.by_tenant == by_tenant) {
            return;
        }
        while self.samples.len() >= MAX_HISTORY_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(PoolSample { at: now(), by_tenant });
        self.peak = self.peak.max(self.reserved());
    }
}

#[derive(Default)]
pub struct SchedulerState {
    running: HashMap<JobId, RunningJob>,
    /// The job at the head of each tenant's queue.
    pub waiting: HashMap<TenantId, WaitingJob>,
    /// The queued jobs that the caps, the devices or the server's disk no longer allow, each with the reason.
    /// Later jobs may start ahead of them.
    pub blocked: HashMap<JobId, String>,
    /// The value of `total_starts` when each tenant last started a job. The lowest goes next.
    pub last_start: HashMap<TenantId, u64>,
    total_starts: u64,
    pub transfers: HashMap<TenantId, Transfers>,
    /// One history for each of [`Machine::pools`]: the devices, and then the host.
    pub histories: Vec<PoolHistory>,
    /// How many jobs have ended in each state since the server started.
    pub ended_counts: HashMap<State, u64>,
    /// The jobs that have ended, and whose programs and uploads are still to be removed.
    pub awaiting_cleanup: Vec<ActiveJob>,
    /// A counter that rises whenever a disk usage in the database may have risen, so that cached values are read again.
    pub disk_usage_version: u64,
    /// Whether the server is shutting down.
    pub stopping: bool,
}

impl SchedulerState {
    pub fn new(machine: &Machine) -> Self {
        let histories = machine.pools().map(|_| PoolHistory::default()).collect();
        let mut state = Self { histories, ..Self::default() };
        state.record_reservations();
        state
    }

    pub fn running(&self) -> &HashMap<JobId, RunningJob> {
        &self.running
    }

    pub fn running_mut(&mut self, id: JobId) -> Option<&mut RunningJob> {
        self.running.get_mut(&id)
    }

    /// Reserves a starting job's memory, and moves its tenant to the back of the round-robin order.
    pub fn reserve(&mut self, id: JobId, job: RunningJob) {
        self.total_starts += 1;
        self.last_start.insert(job.reservation.tenant, self.total_starts);
        self.running.insert(id, job);
        self.record_reservations();
    }

    /// Releases a job's memory, if it has reserved any.
    pub fn release(&mut self, id: JobId) {
        self.running.remove(&id);
        self.disk_usage_version += 1;
        self.record_reservations();
    }

    fn record_reservations(&mut self) {
        let host_pool = self.histories.len() - 1;
        for (pool, history) in self.histories.iter_mut().enumerate() {
            let mut by_tenant = BTreeMap::<TenantId, Bytes>::new();
            for RunningJob { reservation, .. } in self.running.values() {
                if pool == host_pool {
                    *by_tenant.entry(reservation.tenant).or_default() += reservation.host_memory;
                } else if reservation.devices.contains(&pool) {
                    *by_tenant.entry(reservation.tenant).or_default() += reservation.memory;
                }
            }
            history.record(by_tenant);
        }
    }

    /// Returns how much more disk space the tenant's running jobs use than the database says.
    pub fn unrecorded_disk(&self, tenant: TenantId) -> Bytes {
        self.running
            .values()
            .filter(|job| job.reservation.tenant == tenant)
            .map(|job| job.heartbeat.borrow().disk - job.recorded_disk)
            .sum()
    }

    /// Returns the tenant's disk usage. Uploads in progress do not count, since they may still be refused.
    pub fn disk_used(&self, store: &Store, tenant: TenantId) -> Result<Bytes> {
        Ok(store.disk_bytes(tenant)? + self.unrecorded_disk(tenant))
    }

    /// Adds what the database does not know to `job`: its latest heartbeat if it runs, or why it waits if it is queued.
    pub fn with_live_status(&self, tenant: TenantId, mut job: Job) -> Job {
        let id = JobId(job.id as i64);
        if let Some(running) = self.running.get(&id) {
            let heartbeat = *running.heartbeat.borrow();
            job.activity = heartbeat.activity;
            job.disk_bytes = heartbeat.disk.0;
        }
        job.waiting = (job.state == State::Queued).then(|| self.why_waiting(tenant, id));
        job
    }

    fn why_waiting(&self, tenant: TenantId, id: JobId) -> String {
        if self.stopping {
            return "the server is stopping".to_owned();
        }
        if let Some(reason) = self.blocked.get(&id) {
            return reason.clone();
        }
        match self.waiting.get(&tenant) {
            Some(head) if head.id == id => head.reason.clone(),
            Some(head) => format!("it is behind your job {}", head.id),
            None => "it is about to be considered".to_owned(),
        }
    }
}
