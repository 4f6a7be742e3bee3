//! A conversation goes `Job`, `Offers`, `Decision`, `Committed`, and ends with `Finished`.
//! Work that needs no arena has one offer.
//! A job that only plans, or that is refused, answers the `Decision` with `Planned` and ends.
//! A trainer follows `Committed` with a `Reply`, and then with one for each `Call`.
//! An `Inspect` in place of the `Job` is answered with `Findings`.
//!
//! A run has a worker for each of its devices, and all say the same kinds of things in step. At any point each may
//! send a `AllGather` or `AllReduce`, and all are answered once all have.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::frame::Message;
use crate::{Call, Finding, Lengths, LogEntry, Outcome, Progress, Reply, ShownRow};
use fthost_types::{AvailableMemory, Bytes, DeviceKind, Error, Grants, Offer, PlanReport, RankInfo, Result};

/// The argument that makes the `fthost` binary a worker.
pub const WORKER_COMMAND: &str = "worker";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackendKind {
    /// The tuned kernels, inside the plan.
    #[default]
    Native,
    /// candle-core, for a second opinion. Its memory is outside the plan.
    Candle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Plan,
    Train,
    /// Answers a guest's calls.
    Trainer,
    /// Shows the first rows as they would be trained, and how long all are.
    Data {
        rows: u64,
        as_text: bool,
    },
    Export,
}

/// A question about this machine that only a worker may ask, since it loads NVIDIA's libraries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Inspection {
    /// Those that a card needs.
    Libraries,
    Nccl,
    /// Whether every operation agrees with the specification.
    Operations(DeviceKind),
    /// Whether the kernels compile for these architectures.
    Compilation(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub device_kind: DeviceKind,
    pub task: Task,
    /// The text of the config.
    pub config: String,
    pub grants: Grants,
    /// The hub models that it may name, if not all. `owner/*` is all of an owner's.
    pub hub_models: Option<Vec<String>>,
    pub backend: BackendKind,
    pub threads: usize,
    /// No plan above this will be granted, so no weights need be downloaded for one.
    pub ceiling: Bytes,
    pub rank_info: RankInfo,
    /// How many the run has. Only a rehearsal has fewer workers.
    pub devices: usize,
    /// Download, check and plan for workers that will start elsewhere, and end with `Planned`.
    pub dry_run: bool,
    /// For a worker on another machine: a folder at or above `output_dir`, with the inode that the broker sees there.
    pub shared_folder: Option<(PathBuf, u64)>,
}

/// What a worker says every second, whatever else it does.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Of the host's memory, without code.
    pub allocated: Bytes,
    /// The most that it has had of its device, if it can tell.
    pub peak: Bytes,
    /// Whether it has had Slurm's warning signal.
    pub warned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    Job(Job),
    Inspect(Inspection),
    /// The index of the granted offer, or none if nothing fits in `room`.
    Decision {
        offer: Option<usize>,
        room: AvailableMemory,
        /// The names of the run's devices, for the report.
        device: String,
    },
    /// Save and end after the current step.
    Stop,
    Call(Call),
    /// Every worker's value, in the order of their ranks.
    AllGathered(Vec<Value>),
    /// The sums of every worker's, added in that order.
    #[serde(skip)]
    AllReduce(Vec<u8>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// From leanest to fastest, and what is free on the disk that it would offload to.
    Offers(Vec<Offer>, Bytes),
    /// The arena is resident, so others who measure free memory will see it.
    Committed,
    Event(Event),
    Planned(PlanReport),
    Findings(Vec<Finding>),
    Finished(Outcome),
    Reply(Result<Reply>),
    Failed(Error),
    Heartbeat(Heartbeat),
    AllGather(Value),
    #[serde(skip)]
    AllReduce(Vec<u8>),
}

macro_rules! impl_message {
    ($($kind:ty),*) => {$(
        impl Message for $kind {
            fn f32_bytes(&self) -> Option<&[u8]> {
                if let Self::AllReduce(bytes) = self { Some(bytes) } else { None }
            }

            fn from_f32_bytes(bytes: Vec<u8>) -> Self {
                Self::AllReduce(bytes)
            }
        }
    )*};
}
impl_message!(ToWorker, FromWorker);

/// What a run shows while it works.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    Notice(String),
    Download {
        file: String,
        done: Bytes,
        total: Bytes,
    },
    Progress(Progress),
    Log(LogEntry),
    /// An entry from before the checkpoint that the run resumes.
    Earlier(LogEntry),
    /// The checkpoint at this path is whole, and is the run's last.
    Checkpoint(String),
    Row(ShownRow),
    Lengths(Lengths),
    /// The next piece of the first completion, where that was asked for.
    Text(String),
    /// What a guest logged.
    Metrics {
        step: u64,
        metrics: BTreeMap<String, f64>,
    },
}
