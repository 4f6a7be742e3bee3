//! The messages between the broker and a worker, and the order in which they are sent.
//!
//! # The message sequence
//!
//! ```text
//! broker (ToWorker)      worker (FromWorker)
//! Job               ->                          the config, the grants and the worker's rank
//!                   <-   Offers                 candidate memory plans, from leanest to fastest
//! Decision          ->                          the offer that is granted, if any fits
//!                   <-   Committed              the worker now holds its memory
//!                   <-   Finished               the outcome, once the work is done
//! ```
//!
//! The sequence has these variations:
//!
//! - Work that needs no arena, such as an export, makes a single offer.
//! - A job that only plans, or that is refused, answers the `Decision` with `Planned`, and ends.
//! - A guest's trainer follows `Committed` with a `Reply`, and then sends one `Reply` for each `Call`.
//! - An `Inspect` in place of the `Job` is answered with `Findings`.
//! - At any point a worker may also send an `Event`, a `Heartbeat` or `Failed`, and the broker may send `Stop`.
//!
//! # Data parallel ranks
//!
//! A run on several devices is data parallel: it has one worker for each device, and each worker computes its share of
//! every batch. The workers are the ranks `0..world_size`. Each rank has its own pipe to the broker, and all ranks go
//! through the sequence above in lockstep.
//!
//! Between two messages of the sequence, the ranks may run a collective operation through the broker. Every rank sends
//! the same kind of request, and the broker answers them all once the last has arrived.
//!
//! - An all-gather shares small JSON values. Each rank sends `AllGather` with its own value, and gets `AllGathered`
//!   with the values of all ranks.
//! - An all-reduce sums f32 values, such as gradients. Each rank sends `AllReduce` with its own values, and gets
//!   `AllReduce` with the sums. The broker adds in rank order, so the sums are reproducible. GPUs all-reduce through
//!   NCCL instead, where it works.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fthost_types::{AvailableMemory, Bytes, DeviceKind, Error, Grants, Offer, PlanReport, RankInfo, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::frame::Message;
use crate::{Call, Finding, LengthHistogram, LogEntry, Outcome, Progress, Reply, ShownRow};

/// The command-line argument that starts the `fthost` binary as a worker.
pub const WORKER_COMMAND: &str = "worker";

/// The implementation of the tensor operations that a worker uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackendKind {
    /// fthost's own tuned kernels, whose memory stays within the plan.
    #[default]
    Native,
    /// candle-core, as a reference to compare results with. The plan does not cover its memory.
    Candle,
}

/// The kind of work in a [`Job`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    /// Reports the memory plan, and reads no weights.
    Plan,
    /// Runs fthost's own training loop, or an evaluation, to its end.
    Train,
    /// Answers the [`Call`]s of a guest, which runs the training loop itself.
    Trainer,
    /// Shows the first rows of the dataset as they would be trained, and a histogram of the lengths of all rows.
    Data {
        /// The number of rows to show.
        rows: u64,
        /// Whether rows are shown as text, instead of as token ids.
        as_text: bool,
    },
    /// Merges the adapters into the model, and writes the result to `export_dir`.
    Export,
}

/// A check of this machine for `fthost doctor`. It runs in a worker, because only workers load NVIDIA's libraries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Inspection {
    /// Checks that the libraries that a GPU needs can be loaded, and that they suit this compute capability, if one is
    /// given as its major and minor version.
    Libraries(Option<[i32; 2]>),
    /// Checks that NCCL can be loaded.
    Nccl,
    /// Checks that every tensor operation on this kind of device agrees with the reference implementation.
    Operations(DeviceKind),
    /// Checks that the CUDA kernels compile for these GPU architectures.
    Compilation(Vec<String>),
}

/// Everything that one worker needs to start its work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The kind of device that this worker computes on.
    pub device_kind: DeviceKind,
    /// The kind of work to do.
    pub task: Task,
    /// The config, as YAML or JSON text.
    pub config: String,
    /// Whether the trainer serves `fthost chat`, in which `cutoff_len` does not decide the factor of `rope_scaling`.
    pub is_chat: bool,
    /// Whether the worker computes in bf16 if the weights are stored in it, even where the config would select f32. A
    /// chat on GPUs does so under `infer_dtype: auto`.
    pub follows_stored_precision: bool,
    /// The folders that paths in the config may lead to.
    pub grants: Grants,
    /// The allow-list of hub repositories that the config may name, or `None` to allow all. The entry `owner/*` allows
    /// all of one owner's.
    pub hub_models: Option<Vec<String>>,
    /// The implementation of the tensor operations.
    pub backend: BackendKind,
    /// The number of CPU threads to compute with.
    pub threads: usize,
    /// The most device memory that the broker could grant. If even the leanest plan needs more, the worker does not
    /// download the weights.
    pub max_device_bytes: Bytes,
    /// This worker's data parallel rank, and the world size.
    pub rank_info: RankInfo,
    /// The number of devices in the run. It equals the world size, except in a dry run, which has fewer workers.
    pub devices: usize,
    /// Whether this worker only prepares for workers that Slurm will start on other nodes. It downloads, checks and
    /// plans, and then ends with `Planned`.
    pub dry_run: bool,
    /// For rank 0 on another node, a folder at or above `output_dir`, and the inode that the broker sees there. The
    /// worker compares inodes, to make sure that its results go to a file system that both machines share.
    pub shared_folder: Option<(PathBuf, u64)>,
}

/// The status that a worker sends every second, whatever else it is doing.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The RAM that the worker has allocated. This is its anonymous resident memory, so it leaves out code.
    pub allocated: Bytes,
    /// The worker's peak use of device memory so far, if the worker can measure that.
    pub peak: Bytes,
    /// Whether the worker has received Slurm's signal that the job's time is nearly up.
    pub warned: bool,
}

/// A message from the broker to a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// Starts the work. This is the first message.
    Job(Job),
    /// Asks for a check of the machine, in place of a `Job`.
    Inspect(Inspection),
    /// Answers the worker's `Offers`.
    Decision {
        /// The index of the granted offer, or `None` if the run is refused.
        offer: Option<usize>,
        /// The memory that was available to this worker.
        available: AvailableMemory,
        /// The names of the run's devices, for the plan report.
        device: String,
    },
    /// Asks the worker to save and end after the current step.
    Stop,
    /// Passes on a guest's call to its trainer.
    Call(Call),
    /// The result of an all-gather: the value of every rank, in rank order.
    AllGathered(Vec<Value>),
    /// The result of an all-reduce: the sums over all ranks, added in rank order, as little-endian f32.
    #[serde(skip)]
    AllReduce(Vec<u8>),
}

/// A message from a worker to the broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// The candidate plans from leanest to fastest, and the free space on the disk that the worker would offload to.
    Offers(Vec<Offer>, Bytes),
    /// Says that the worker's arena is resident, so that others who measure the free memory will see it as taken.
    Committed,
    /// Reports progress or a notice, and needs no answer.
    Event(Event),
    /// The plan of a job that only plans, or that was refused. This is the job's last message.
    Planned(PlanReport),
    /// The results of an `Inspect`.
    Findings(Vec<Finding>),
    /// The outcome of work that ran. This is the job's last message.
    Finished(Outcome),
    /// The answer to a `Call`. An error here fails only that call.
    Reply(Result<Reply>),
    /// An error that ends the worker.
    Failed(Error),
    /// Shows that the worker is alive, and how much memory it uses.
    Heartbeat(Heartbeat),
    /// This rank's value for an all-gather.
    AllGather(Value),
    /// This rank's values for an all-reduce, as little-endian f32.
    #[serde(skip)]
    AllReduce(Vec<u8>),
}

impl Message for ToWorker {
    fn f32_bytes(&self) -> Option<&[u8]> {
        if let Self::AllReduce(bytes) = self { Some(bytes) } else { None }
    }

    fn from_f32_bytes(bytes: Vec<u8>) -> Self {
        Self::AllReduce(bytes)
    }
}

impl Message for FromWorker {
    fn f32_bytes(&self) -> Option<&[u8]> {
        if let Self::AllReduce(bytes) = self { Some(bytes) } else { None }
    }

    fn from_f32_bytes(bytes: Vec<u8>) -> Self {
        Self::AllReduce(bytes)
    }
}

/// Something that a worker reports while it works, for the display, the logs and the run's report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// A message for the user that is not an error, such as one about an ignored config key.
    Notice(String),
    /// The progress of a download from the hub.
    Download {
        /// The file that is being downloaded, or a description of other work such as checking a hash.
        file: String,
        /// The size of the part that has arrived.
        done: Bytes,
        /// The size of the whole file, or zero for work that downloads nothing.
        total: Bytes,
    },
    /// The state of the training loop, for the progress bar.
    Progress(Progress),
    /// A new entry of the training log.
    Log(LogEntry),
    /// A log entry from before the checkpoint that the run resumes, replayed so that the history is complete.
    ReplayedLog(LogEntry),
    /// The path of a checkpoint that is completely written, and is now the run's latest.
    Checkpoint(String),
    /// One row for `fthost data` to show.
    Row(ShownRow),
    /// The histogram of row lengths for `fthost data` to show.
    LengthHistogram(LengthHistogram),
    /// The next piece of the first completion, if the sampling options asked for streaming.
    Text(String),
    /// The named metrics that a guest logged, with the number of optimizer steps at that time.
    Metrics {
        step: u64,
        metrics: BTreeMap<String, f64>,
        /// The beginning of each text that it logged with them. These may hold any character.
        excerpts: BTreeMap<String, String>,
    },
    /// How many of the evaluation rows have their generated reply, for the progress bar.
    Generated { done: u64, total: u64 },
    /// How many of a run's rows its `ref_model` has scored, for the progress bar.
    Scored { done: u64, total: u64 },
}
