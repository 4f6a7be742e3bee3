//! The workers of one run, one for each data parallel rank.
//!
//! The group receives their messages in rounds of one from each rank, relays their all-reduce and all-gather, and
//! holds each worker to its memory limit and its heartbeat.

use std::collections::VecDeque;
use std::time::Duration;

use fthost_files::ProcessMemory;
use fthost_protocol::{DeviceReport, Event, FromWorker, Heartbeat, ToWorker};
use fthost_types::{Bytes, Error, ErrorCode, PROCESS_ALLOWANCE, Reason, Result};
use futures_util::future::{join_all, select_all};
use rustix::process::Signal;

use crate::collectives;
use crate::gpu_meter::GpuMemoryMeter;
use crate::granted_device::GrantedDevice;
use crate::observer::MemorySample;
use crate::process::WorkerProcess;
use crate::slurm::{self, Node};

/// How often the workers are checked. Their timeouts count these ticks and not the clock, so that a host that was
/// itself suspended blames no worker for the delay.
pub(crate) const WATCHDOG_INTERVAL: Duration = Duration::from_millis(100);
/// How long a worker may send nothing. A healthy one sends a heartbeat every second.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);

/// One rank of a run: its process, its device, and what the broker knows of its memory.
pub(crate) struct Worker<'a> {
    pub device: &'a GrantedDevice,
    pub process: WorkerProcess,
    /// The node on which Slurm started the worker. A local worker has none.
    pub node: Option<Node>,
    /// How much host memory the worker may allocate, if that is limited.
    pub host_memory_limit: Option<Bytes>,
    /// Measures what the driver charges the worker, if its device is one of this machine's GPUs.
    pub gpu_meter: Option<GpuMemoryMeter<'a>>,
    /// The size on the device of the plan that the worker was granted.
    pub planned: Bytes,
    /// The latest heartbeat, with the highest peak that any heartbeat or reading has shown.
    heartbeat: Heartbeat,
    silent_for: Duration,
    /// The worker's messages that wait for the other ranks to complete their round.
    pending: VecDeque<FromWorker>,
}

impl<'a> Worker<'a> {
    pub fn new(device: &'a GrantedDevice, process: WorkerProcess) -> Self {
        Self {
            device,
            process,
            node: None,
            host_memory_limit: Some(PROCESS_ALLOWANCE),
            gpu_meter: None,
            planned: Bytes::ZERO,
            heartbeat: Heartbeat::default(),
            silent_for: Duration::ZERO,
            pending: VecDeque::new(),
        }
    }

    /// Reads the memory of the worker's process. Under Slurm that cannot be done, since our child is only `srun`.
    fn local_memory(&self) -> Option<ProcessMemory> {
        if self.node.is_some() { None } else { self.process.memory() }
    }

    /// Returns the most memory that the worker has used on its device, as the system measured.
    pub fn peak_memory(&mut self) -> Bytes {
        if let Some(meter) = &mut self.gpu_meter {
            return meter.sample();
        }
        self.heartbeat.peak = self.heartbeat.peak.max(self.local_memory().unwrap_or_default().peak);
        self.heartbeat.peak
    }

    /// Samples the worker's memory for an observer, unless its process has been reaped.
    pub fn sample_memory(&mut self) -> Option<MemorySample> {
        let pid = self.process.child.id()?;
        Some(MemorySample { pid, planned: self.planned, peak: self.peak_memory() })
    }

    pub fn report(&mut self) -> DeviceReport {
        let name = self.device.name.clone();
        let node = self.node.as_ref().map(|node| node.name.clone());
        DeviceReport { name, node, planned_bytes: self.planned, peak_bytes: self.peak_memory() }
    }

    /// Fails if the worker is past its limit of host memory. The error ends the run, which kills the worker.
    fn check_host_memory(&self) -> Result<()> {
        let taken = self.local_memory().map_or(self.heartbeat.allocated, |memory| memory.allocated);
        if let Some(limit) = self.host_memory_limit
            && taken > limit
        {
            let remedy = "check the model's and the dataset's files";
            let message = format!("the worker took {taken} where {limit} was allowed, and was killed; {remedy}");
            return Err(Error::failed(Reason::PastPlan, message));
        }
        Ok(())
    }

    /// Counts one tick of the watchdog, and fails if the worker has taken too much memory or been silent too long.
    fn watchdog_tick(&mut self) -> Result<()> {
        self.check_host_memory()?;
        self.silent_for += WATCHDOG_INTERVAL;
        if self.silent_for > HEARTBEAT_TIMEOUT {
            let seconds = HEARTBEAT_TIMEOUT.as_secs();
            let message = format!("the worker gave no sign of life for {seconds} s, and was killed");
            return Err(Error::failed(Reason::Deadline, message));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct WorkerGroup<'a> {
    /// The workers, indexed by rank.
    pub workers: Vec<Worker<'a>>,
    /// Whether Slurm started the workers, so that our child processes are `srun`s.
    pub is_remote: bool,
    /// How long some ranks have been waiting for the others to complete the current round.
    round_wait: Duration,
    /// The rank whose failure ended the run.
    failed_rank: Option<usize>,
}

impl WorkerGroup<'_> {
    /// The number of workers. It is the run's world_size, except while one local worker plans for Slurm's ranks.
    pub fn world_size(&self) -> usize {
        self.workers.len()
    }

    /// Records that `rank` ended the run, and puts its device in front of the error's message. The name is left out
    /// for a local worker if it is the only one, or if any other rank would have failed in the same way.
    pub fn attribute_failure(&mut self, rank: usize, error: Error) -> Error {
        self.failed_rank = Some(rank);
        let Worker { device, node, .. } = &self.workers[rank];
        let is_specific_to_rank = error.code == ErrorCode::Failed && error.reason != Reason::Diverged;
        match node {
            Some(node) => error.at(format_args!("{} on {}", device.name, node.name)),
            None if self.world_size() > 1 && is_specific_to_rank => error.at(&device.name),
            None => error,
        }
    }

    fn worker_lost(&mut self, rank: usize, message: &str) -> Error {
        self.attribute_failure(rank, Error::failed(Reason::WorkerLost, message))
    }

    /// Queues a message for one rank. It is written to the pipe during [`receive`](Self::receive).
    pub fn send(&mut self, rank: usize, message: &ToWorker) -> Result<()> {
        self.workers[rank].process.send(message).map_err(|cause| Error::io("a message to the worker", &cause))
    }

    pub fn broadcast(&mut self, message: &ToWorker) -> Result<()> {
        for rank in 0..self.world_size() {
            self.send(rank, message)?;
        }
        Ok(())
    }

    /// Tells each GPU's meter that its worker has computed, and so has loaded its kernels.
    pub fn record_kernels_loaded(&mut self) {
        for meter in self.workers.iter_mut().filter_map(|worker| worker.gpu_meter.as_mut()) {
            meter.record_kernels_loaded();
        }
    }

    /// Whether any worker has had Slurm's warning that the job's time is nearly up.
    pub fn has_time_limit_warning(&self) -> bool {
        self.workers.iter().any(|worker| worker.heartbeat.warned)
    }

    /// Receives one message from any rank. An event is returned, a heartbeat is recorded, and any other message waits
    /// for [`take_round`](Self::take_round). Dropping the future loses nothing.
    pub async fn receive(&mut self) -> Result<Option<Event>> {
        let receives = self.workers.iter_mut().map(|worker| Box::pin(worker.process.receive()));
        let (message, rank, _) = select_all(receives).await;
        let worker = &mut self.workers[rank];
        worker.silent_for = Duration::ZERO;
        match message {
            Ok(Some(FromWorker::Event(event))) => return Ok(Some(event)),
            Ok(Some(FromWorker::Heartbeat(heartbeat))) => {
                let peak = heartbeat.peak.max(worker.heartbeat.peak);
                worker.heartbeat = Heartbeat { peak, ..heartbeat };
            }
            Ok(Some(FromWorker::Failed(error))) => return Err(self.attribute_failure(rank, error)),
            Ok(Some(message)) => worker.pending.push_back(message),
            Ok(None) => return Err(self.worker_lost(rank, "the worker process died")),
            Err(cause) => return Err(self.worker_lost(rank, &format!("the pipe to the worker failed: {cause}"))),
        }
        Ok(None)
    }

    /// Returns one message from each of the first `ranks` workers, once all of them have sent one.
    /// A round that is an all-reduce or an all-gather is answered here, and is not returned.
    pub fn take_round(&mut self, ranks: usize) -> Result<Option<Vec<FromWorker>>> {
        while self.workers[..ranks].iter().all(|worker| !worker.pending.is_empty()) {
            self.round_wait = Duration::ZERO;
            let round: Vec<_> =
                self.workers[..ranks].iter_mut().filter_map(|worker| worker.pending.pop_front()).collect();
            if !collectives::is_contribution(&round[0]) {
                return Ok(Some(round));
            }
            self.broadcast(&collectives::combine(round)?)?;
        }
        Ok(None)
    }

    /// Checks every worker, and must be called every [`WATCHDOG_INTERVAL`]. If `ddp_timeout` is given, no rank may
    /// keep the others waiting for longer.
    pub fn watchdog_tick(&mut self, ddp_timeout: Option<Duration>) -> Result<()> {
        for rank in 0..self.world_size() {
            self.workers[rank].watchdog_tick().map_err(|error| self.attribute_failure(rank, error))?;
        }
        if self.workers.iter().any(|worker| !worker.pending.is_empty()) {
            self.round_wait += WATCHDOG_INTERVAL;
        }
        if let Some(ddp_timeout) = ddp_timeout
            && self.round_wait > ddp_timeout
            && let Some(straggler) = self.workers.iter().position(|worker| worker.pending.is_empty())
        {
            let seconds = ddp_timeout.as_secs();
            let message = format!("the worker kept the others waiting for {seconds} s, which is ddp_timeout");
            return Err(self.attribute_failure(straggler, Error::failed(Reason::Deadline, message)));
        }
        Ok(())
    }

    /// Ends and reaps every worker, and returns the run's `result` once their memory is free. If a worker was lost,
    /// the error gains that worker's exit status, or under Slurm the last lines of its `srun`.
    pub async fn shut_down<T>(mut self, result: Result<T>) -> Result<T> {
        let has_failed = result.as_ref().is_err_and(|error| error.code != ErrorCode::Cancelled);
        let is_remote = self.is_remote;
        let terminate = async |Worker { process, node, .. }: &mut Worker| {
            if is_remote {
                let has_succeeded = node.is_some() && !has_failed;
                let step_id = node.as_ref().map(|node| node.step_id.as_str());
                slurm::terminate(process, has_succeeded, step_id).await
            } else {
                let status = process.signal_and_reap(Some(Signal::KILL)).await;
                status.map(|status| status.to_string()).unwrap_or_default()
            }
        };
        let exit_details = join_all(self.workers.iter_mut().map(terminate)).await;
        result.map_err(|error| match self.failed_rank {
            Some(rank) if error.reason == Reason::WorkerLost => {
                Error { message: format!("{error} ({})", exit_details[rank]), ..error }
            }
            _ => error,
        })
    }
}
