//! The data of wasmtime's store, on which the host's side of every WIT interface is implemented.

use fthost_broker::Broker;
use wasmtime::component::ResourceTable;
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use crate::limits::GuestMemory;

/// The state of one experiment, as host calls see it.
pub(crate) struct HostState {
    pub wasi: WasiCtx,
    /// Everything that the guest has a handle to: files, streams, runs and trainers.
    pub table: ResourceTable,
    pub memory: GuestMemory,
    pub broker: Broker,
    /// The number of `run` handles in `table`.
    pub open_runs: usize,
    /// The number of `trainer` handles in `table`.
    pub open_trainers: usize,
}

impl WasiView for HostState {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}
