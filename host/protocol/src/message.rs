//! A conversation goes `Job`, `Offers`, `Decision`, `Committed`, and ends with `Finished`.
//! A job that only plans, or that is refused, answers the `Decision` with `Planned` and ends.
//! A trainer follows `Committed` with a `Reply`, and then with one for each `Call`.
//! An `Inspect` in place of the `Job` is answered with `Findings`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Call, Error, Finding, Grants, LogEntry, Outcome, PlanReport, Progress, Reply, Result};

/// The argument that makes the `fthost` binary a worker.
pub const WORKER_COMMAND: &str = "worker";

/// A worker's code, stacks and bookkeeping. It is all that a worker may use while it plans,
/// and it is a part of every plan.
pub const PROCESS_ALLOWANCE: Bytes = Bytes::mib(36);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Engine {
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
    Serve,
}

/// The kind of device that a worker uses. It sees at most one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Cpu,
    Cuda,
}

/// A question about this machine that only a worker may ask, since it loads NVIDIA's libraries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Inspection {
    Libraries,
    /// Whether every operation agrees with the specification.
    Operations(Target),
    /// Whether the kernels compile for these architectures.
    Compilation(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub target: Target,
    pub task: Task,
    /// The text of the config.
    pub config: String,
    pub grants: Grants,
    /// The hub models that it may name, if not all. `owner/*` is all of an owner's.
    pub hub_models: Option<Vec<String>>,
    pub engine: Engine,
    pub threads: usize,
    /// No plan above this will be granted, so no weights need be downloaded for one.
    pub ceiling: Bytes,
}

/// One way to run a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// On the device.
    pub bytes: Bytes,
    /// Of the host's memory, where the device is a card.
    pub host_bytes: Bytes,
    /// Work per token. Only its ratio to other offers' means anything.
    pub cost: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    Job(Job),
    Inspect(Inspection),
    /// The index of the granted offer, or none if nothing fits in `available`.
    Decision {
        offer: Option<usize>,
        available: Bytes,
        /// The name of the device, for the report.
        device: String,
    },
    /// Save and end after the current step.
    Stop,
    Call(Call),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// From leanest to fastest.
    Offers(Vec<Offer>),
    /// The arena is resident, so others who measure free memory will see it.
    Committed,
    Event(Event),
    Planned(PlanReport),
    Findings(Vec<Finding>),
    Finished(Outcome),
    Reply(Result<Reply>),
    Failed(Error),
}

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
    /// What a guest logged.
    Figures {
        step: u64,
        figures: BTreeMap<String, f64>,
    },
}
