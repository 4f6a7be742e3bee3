//! The protocol between the server and a job's process.
//!
//! The process's standard input is a socket that carries lines of JSON. The server sends one [`JobSpec`], and then any
//! number of [`JobControl`]s. Closing the socket cancels the job. The process sends [`JobMessage`]s back. Its working
//! directory is the job's private folder, where it finds and leaves the files that are named here.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use fthost_types::{Bytes, Grant};
use serde::{Deserialize, Serialize};

use crate::api::{Activity, Kind, Problem};

/// The argument that makes the `fthost` binary run as a job's process.
pub const JOB_COMMAND: &str = "job";

/// The file that holds the job's guest or config.
pub const PROGRAM_FILE: &str = "program";
/// The file that the job's process and all its workers hold a lock on. Whoever gets that lock knows that they are gone.
pub const LOCK_FILE: &str = "lock";
/// The file in which the process leaves a [`JobExit`], if the job ended by itself and was not told to stop.
pub const EXIT_FILE: &str = "ending.json";

/// The job spec: what the job's process runs, and the limits that it must enforce on itself.
#[derive(Serialize, Deserialize)]
pub struct JobSpec {
    pub kind: Kind,
    /// The command-line arguments of a guest.
    pub arguments: Vec<String>,
    /// Whether to check only that a config is valid and fits its memory budget, without training.
    pub plan_only: bool,
    /// Whether a config resumes from its last checkpoint, if it has one.
    pub resumes: bool,
    /// Whether a config's report, and any error, is printed as JSON.
    pub json: bool,
    /// The folders that the job may read or write.
    pub grants: Vec<Grant>,
    /// The allow-list of hub models.
    pub hub_models: Vec<String>,
    /// The job's devices, as the server names them. For planning, a kind of device such as `cuda` is enough.
    pub devices: Vec<String>,
    pub threads: Option<NonZeroUsize>,
    /// The memory budget on each device.
    pub memory: Bytes,
    /// The host memory for all of the job's GPU workers together.
    pub gpu_workers_memory: Bytes,
    /// The host memory for the job's own process, including its guest.
    pub process_memory: Bytes,
    /// The part of `process_memory` that the guest may use.
    pub guest_memory: Bytes,
    /// The CPU time that the process may use before the guest starts.
    pub compile_seconds: u64,
    /// The size limit of each log: standard output, and standard error.
    pub log_limit: Bytes,
    /// The size limit of the private folder and `results` together.
    pub disk_limit: Bytes,
    /// The size limit of any one file.
    pub file_limit: Bytes,
    /// The folder that holds everything that the job may write.
    pub results: PathBuf,
    /// The folder that caches compiled guests.
    pub cache: PathBuf,
}

/// A control message from the server to a running job.
#[derive(Serialize, Deserialize)]
pub enum JobControl {
    /// Tells the job to save a checkpoint and exit.
    CheckpointAndExit,
    /// Replaces the job's `disk_limit`.
    SetDiskLimit(Bytes),
}

/// A message from a job's process to the server.
#[derive(Serialize, Deserialize)]
pub enum JobMessage {
    /// The process sends a heartbeat whenever its contents change.
    Heartbeat(Heartbeat),
    /// The process sends a copy of what it writes to [`EXIT_FILE`], because a full disk may refuse that file.
    Exited(JobExit),
}

/// A running job's heartbeat: its progress and its disk usage.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub activity: Activity,
    pub disk: Bytes,
}

/// How a job exited. It is stored in [`EXIT_FILE`] and read by the next server, so no field may be renamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobExit {
    pub exit_code: u8,
    pub error: Option<Problem>,
    pub activity: Activity,
}
