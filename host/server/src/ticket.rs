//! What the server and a job's process tell each other.
//!
//! The process's standard input is a socket that carries lines of JSON. The server sends a [`Ticket`] and then any
//! [`Order`]s, and the socket's end cancels the job. The process sends [`JobMessage`]s. It works in
//! the job's private folder, where it finds and leaves the files named here.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use fthost_types::{Bytes, Grant};
use serde::{Deserialize, Serialize};

use crate::api::{Activity, Kind, Problem};

/// The argument that makes the `fthost` binary a job's process.
pub const JOB_COMMAND: &str = "job";

/// The guest or the config.
pub const PROGRAM: &str = "program";
/// The process and all its workers hold a lock on it, so whoever gets that lock knows that they are gone.
pub const LOCK: &str = "lock";
/// An [`Ending`], if the job came to its end and was not told to stop.
pub const ENDING: &str = "ending.json";

#[derive(Serialize, Deserialize)]
pub struct Ticket {
    pub kind: Kind,
    pub arguments: Vec<String>,
    /// Only find out whether a config is valid and fits.
    pub only_plan: bool,
    /// Whether a config goes on from its last checkpoint, if it has one.
    pub resumes: bool,
    pub json: bool,
    pub grants: Vec<Grant>,
    pub hub_models: Vec<String>,
    /// As the server names them. To plan, a kind of device will do.
    pub devices: Vec<String>,
    pub threads: Option<NonZeroUsize>,
    /// On each device.
    pub memory: Bytes,
    /// Of the host, for the workers on cards.
    pub workers_memory: Bytes,
    /// For the process itself, with its guest.
    pub process_memory: Bytes,
    pub guest_memory: Bytes,
    /// Processor time, until the guest starts.
    pub compile_seconds: u64,
    /// For each stream.
    pub log_limit: Bytes,
    /// For the private folder and `results` together.
    pub disk_limit: Bytes,
    pub file_limit: Bytes,
    pub results: PathBuf,
    /// For compiled guests.
    pub cache: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Save a checkpoint, and end.
    Save,
    LimitDisk(Bytes),
}

#[derive(Serialize, Deserialize)]
pub enum JobMessage {
    /// Sent whenever it changes.
    Pulse(Pulse),
    /// The same as in [`ENDING`], which a full disk may not take.
    Ended(Ending),
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub activity: Activity,
    pub disk: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub exit_code: u8,
    pub error: Option<Problem>,
    pub activity: Activity,
}
