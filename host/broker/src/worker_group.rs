//! The workers of one run. It hears them in rounds, answers their collectives, and holds each to its limits.

use std::collections::VecDeque;
use std::time::Duration;

use fthost_protocol::{DeviceReport, Event, FromWorker, Heartbeat, ToWorker};
use fthost_types::{Bytes, Error, ErrorCode, PROCESS_ALLOWANCE, Reason, Result};
use futures_util::future::{join_all, select_all};
use rustix::process::Signal;

use crate::gpu::GpuMemoryMeter;
use crate::granted_device::GrantedDevice;
use crate::process::{WorkerProcess, local_worker};
use crate::slurm::{self, Node};
use crate::unexpected_message;

/// Time is counted in these looks, so that a host that was itself suspended blames no worker for it.
pub const WATCH_EVERY: Duration = Duration::from_millis(100);
/// For a worker that should be heard every second.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub struct Worker<'a> {
    pub place: &'a GrantedDevice,
    pub worker: WorkerProcess,
    /// Where Slurm started it.
    pub node: Option<Node>,
    /// What it may allocate of its host's memory, if that is limited.
    pub allowance: Option<Bytes>,
    /// What the driver charges it, where the device is one of this machine's cards.
    pub meter: Option<GpuMemoryMeter<'a>>,
    pub planned: Bytes,
    heartbeat: Heartbeat,
    silent_for: Duration,
    /// What it has said that the others have yet to match.
    pending: VecDeque<FromWorker>,
}

impl<'a> Worker<'a> {
    pub fn new(place: &'a GrantedDevice, worker: WorkerProcess) -> Self {
        let allowance = Some(PROCESS_ALLOWANCE);
        let (heartbeat, silent_for, pending) = Default::default();
        Self { place, worker, node: None, allowance, meter: None, planned: Bytes::ZERO, heartbeat, silent_for, pending }
    }

    /// The most that it has had of its device, as the system measured.
    pub fn peak(&mut self) -> Bytes {
        let local = || self.worker.figure("VmHWM:").filter(|_| self.node.is_none());
        let seen = self.meter.as_mut().map(GpuMemoryMeter::sample).or_else(local).unwrap_or(self.heartbeat.peak);
        if self.meter.is_some() { seen } else { seen.max(self.heartbeat.peak) }
    }

    pub fn report(&mut self) -> DeviceReport {
        let name = self.place.name.clone();
        let node = self.node.as_ref().map(|node| node.name.clone());
        DeviceReport { name, node, planned_bytes: self.planned, peak_bytes: self.peak() }
    }

    fn watch(&mut self) -> Result<()> {
        // Pages of code are left out: how many the kernel maps is not the worker's doing.
        let taken = self.worker.figure("RssAnon:").filter(|_| self.node.is_none()).unwrap_or(self.heartbeat.allocated);
        if let Some(allowance) = self.allowance.filter(|allowance| taken > *allowance) {
            let remedy = "check the model's and the dataset's files";
            let message = format!("the worker took {taken} where {allowance} was allowed, and was killed; {remedy}");
            return Err(Error::failed(Reason::PastPlan, message));
        }
        self.silent_for += WATCH_EVERY;
        if self.silent_for > SILENCE_LIMIT {
            let message = format!("the worker gave no sign of life for {} s, and was killed", SILENCE_LIMIT.as_secs());
            return Err(Error::failed(Reason::Deadline, message));
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct WorkerGroup<'a> {
    /// In the order of their ranks.
    pub members: Vec<Worker<'a>>,
    /// Whether the members' processes are `srun`s.
    pub is_remote: bool,
    /// How long some have been waiting for the others.
    waited: Duration,
    /// The rank of the one whose failure ended the run.
    failed_rank: Option<usize>,
}

impl<'a> WorkerGroup<'a> {
    pub fn start_here(&mut self, places: impl Iterator<Item = &'a GrantedDevice>) -> Result<()> {
        for place in places {
            let worker = WorkerProcess::spawn(&mut local_worker(&place.device));
            let worker =
                worker.map_err(|cause| Error::failed(Reason::Spawn, format!("could not start a worker: {cause}")))?;
            self.members.push(Worker::new(place, worker));
        }
        Ok(())
    }

    /// Names the device, unless there is only this machine's one, or any other would have failed alike.
    pub fn blame(&mut self, rank: usize, error: Error) -> Error {
        self.failed_rank = Some(rank);
        let Worker { place, node, .. } = &self.members[rank];
        let is_own = error.code == ErrorCode::Failed && error.reason != Reason::Diverged;
        match node {
            Some(node) => error.at(format_args!("{} on {}", place.name, node.name)),
            None if self.members.len() > 1 && is_own => error.at(&place.name),
            None => error,
        }
    }

    pub fn lost(&mut self, rank: usize, what: &str) -> Error {
        self.blame(rank, Error::failed(Reason::WorkerLost, what))
    }

    pub fn send(&mut self, rank: usize, message: &ToWorker) -> Result<()> {
        self.members[rank].worker.send(message).map_err(|cause| Error::io("a message to the worker", &cause))
    }

    pub fn send_to_all(&mut self, message: &ToWorker) -> Result<()> {
        (0..self.members.len()).try_for_each(|rank| self.send(rank, message))
    }

    pub fn is_warned(&self) -> bool {
        self.members.iter().any(|member| member.heartbeat.warned)
    }

    /// Takes in one message, and returns it if it is an event. Dropping the future loses nothing.
    pub async fn listen(&mut self) -> Result<Option<Event>> {
        let (message, rank, _) = select_all(self.members.iter_mut().map(|one| Box::pin(one.worker.receive()))).await;
        let member = &mut self.members[rank];
        member.silent_for = Duration::ZERO;
        match message {
            Ok(Some(FromWorker::Event(event))) => return Ok(Some(event)),
            Ok(Some(FromWorker::Heartbeat(heartbeat))) => {
                member.heartbeat = Heartbeat { peak: heartbeat.peak.max(member.heartbeat.peak), ..heartbeat }
            }
            Ok(Some(FromWorker::Failed(error))) => return Err(self.blame(rank, error)),
            Ok(Some(message)) => member.pending.push_back(message),
            Ok(None) => return Err(self.lost(rank, "the worker process died")),
            Err(cause) => return Err(self.lost(rank, &format!("the pipe to the worker failed: {cause}"))),
        }
        Ok(None)
    }

    /// A message from each of the first `count`, if all have sent one. Collectives are answered here instead.
    pub fn take_round(&mut self, count: usize) -> Result<Option<Vec<FromWorker>>> {
        while self.members[..count].iter().all(|member| !member.pending.is_empty()) {
            self.waited = Duration::ZERO;
            let round: Vec<_> =
                self.members[..count].iter_mut().filter_map(|member| member.pending.pop_front()).collect();
            let answer = match &round[0] {
                FromWorker::AllGather(_) => ToWorker::AllGathered(each!(round, FromWorker::AllGather(value) => value)?),
                FromWorker::AllReduce(_) => {
                    ToWorker::AllReduce(sum(each!(round, FromWorker::AllReduce(bytes) => bytes)?))
                }
                _ => return Ok(Some(round)),
            };
            self.send_to_all(&answer)?;
        }
        Ok(None)
    }

    /// To be called at every [`WATCH_EVERY`]. With `ddp_timeout`, none may keep the others waiting for longer.
    pub fn watch(&mut self, ddp_timeout: Option<Duration>) -> Result<()> {
        for rank in 0..self.members.len() {
            self.members[rank].watch().map_err(|error| self.blame(rank, error))?;
        }
        if self.members.iter().any(|member| !member.pending.is_empty()) {
            self.waited += WATCH_EVERY;
        }
        let late = self.members.iter().position(|member| member.pending.is_empty());
        late.zip(ddp_timeout.filter(|ddp_timeout| self.waited > *ddp_timeout)).map_or(Ok(()), |(rank, ddp_timeout)| {
            let message =
                format!("the worker kept the others waiting for {} s, which is ddp_timeout", ddp_timeout.as_secs());
            Err(self.blame(rank, Error::failed(Reason::Deadline, message)))
        })
    }

    /// Ends every worker, and returns once their memory is free. It adds to an error how its culprit ended.
    pub async fn shut_down<T>(mut self, ending: Result<T>) -> Result<T> {
        let has_failed = ending.as_ref().is_err_and(|error| error.code != ErrorCode::Cancelled);
        let end = async |Worker { worker, node, .. }: &mut Worker| match self.is_remote {
            true => slurm::end(worker, node.is_some() && !has_failed, node.as_ref().map(|node| &node.step[..])).await,
            false => worker.end(Some(Signal::KILL)).await.map(|status| status.to_string()).unwrap_or_default(),
        };
        let stderr_tail = join_all(self.members.iter_mut().map(end)).await;
        ending.map_err(|error| match self.failed_rank.filter(|_| error.reason == Reason::WorkerLost) {
            Some(rank) => Error { message: format!("{error} ({})", stderr_tail[rank]), ..error },
            None => error,
        })
    }
}

/// The contents of a round in which all have said the expected kind of thing.
macro_rules! each {
    ($round:expr, $kind:pat => $contents:expr) => {
        $round
            .into_iter()
            .map(|pending| if let $kind = pending { Ok($contents) } else { Err(unexpected_message()) })
            .collect::<Result<Vec<_>>>()
    };
}
pub(crate) use each;

/// Of little-endian f32, in the order of the ranks.
fn sum(addends: Vec<Vec<u8>>) -> Vec<u8> {
    let add = |mut total: Vec<u8>, next: Vec<u8>| {
        for (total, next) in total.as_chunks_mut().0.iter_mut().zip(next.as_chunks().0) {
            *total = (f32::from_le_bytes(*total) + f32::from_le_bytes(*next)).to_le_bytes();
        }
        total
    };
    addends.into_iter().reduce(add).unwrap_or_default()
}
