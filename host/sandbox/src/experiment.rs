//! The description of an experiment, which the caller gives to the sandbox.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fthost_broker::Broker;
use fthost_types::{Bytes, Grant};

/// A guest and all that it is given.
pub struct Experiment {
    /// The guest's Wasm file, which holds a component or a core module.
    pub guest: PathBuf,
    pub arguments: Vec<String>,
    /// The folders that the guest may open.
    pub grants: Vec<Grant>,
    /// The limit on all of the guest's linear memories and tables together.
    pub guest_memory: Bytes,
    /// The folder in which compiled guests are cached, if any.
    pub cache: Option<PathBuf>,
    /// The sandbox sets this flag once it has compiled the guest.
    pub compiled: Arc<AtomicBool>,
    /// Whether the guest may read this process's standard input.
    pub has_stdin: bool,
    pub broker: Broker,
}
