//! Runs an experiment's guest in wasmtime, under its grants and limits, and serves the WIT
//! interfaces from a broker.
//!
//! This crate touches no tensor and starts no process itself.

mod bindings;
mod componentize;
mod convert;
mod limits;
mod runs;
mod runtime;
mod training;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fthost_broker::Broker;
use fthost_types::{Bytes, Grant};
pub use runtime::run;
use wasmtime::component::ResourceTable;
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use crate::limits::GuestMemory;

/// A guest and all that it is given.
pub struct Experiment {
    pub guest: PathBuf,
    pub arguments: Vec<String>,
    pub grants: Vec<Grant>,
    /// For all of its linear memories and tables together.
    pub guest_memory: Bytes,
    /// Where compiled guests are kept, if anywhere.
    pub cache: Option<PathBuf>,
    /// Set once the guest has been compiled.
    pub compiled: Arc<AtomicBool>,
    pub has_stdin: bool,
    pub broker: Broker,
}

/// The state of one experiment, as host calls see it.
struct HostState {
    wasi: WasiCtx,
    table: ResourceTable,
    memory: GuestMemory,
    broker: Broker,
    open_runs: usize,
    open_trainers: usize,
}

impl WasiView for HostState {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}
