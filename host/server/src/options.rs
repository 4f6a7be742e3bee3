//! The settings that the operator gives to `fthost serve`.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use fthost_broker::Device;
use fthost_types::{Bytes, Grant};

pub struct Options {
    /// The folder that holds the database and the tenants' files.
    pub state: PathBuf,
    pub listen: SocketAddr,
    pub security: Security,
    /// The devices that the server shares among its tenants.
    pub devices: Vec<Device>,
    /// The capacity of each device. It defaults to the memory that is free when the server starts.
    pub memory: Option<Bytes>,
    /// The host memory for all jobs' processes, their guests, and their GPU workers.
    pub host_memory: Option<Bytes>,
    /// The allow-list of hub models that jobs may name.
    pub hub_models: Vec<String>,
    /// The folders that every job may read.
    pub shared_folders: Vec<Grant>,
    /// The most threads that one run may use.
    pub threads: Option<NonZeroUsize>,
    /// The most memory that one guest may use.
    pub guest_memory: Bytes,
    /// The CPU time that compiling one guest may take.
    pub compile_seconds: u64,
    /// The most that a job may write to each of its standard output and standard error.
    pub log_limit: Bytes,
}

/// What keeps tokens from crossing a network unencrypted.
pub enum Security {
    /// The server listens on a loopback address only.
    Loopback,
    /// The server serves HTTPS. Both files are in PEM format.
    Tls { certificate: PathBuf, key: PathBuf },
    /// The operator states that a proxy encrypts the traffic.
    BehindProxy,
}
