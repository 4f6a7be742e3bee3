//! Chooses an experiment's devices, keeps their ledgers of memory, and starts, watches and reaps a worker process for
//! each device of a run or trainer, on this machine or through Slurm. In a data parallel run, it also relays the
//! workers' all-reduce and all-gather.
//!
//! Whatever a run held is back in the ledger before anyone hears that it has ended, however it
//! ended. This crate touches no tensor, opens no CUDA context, and knows nothing of Wasm.
//!
//! The modules form layers. Each imports only those that are listed after it.
//!
//! 1. The entry point: `broker`.
//! 2. The task that owns a run: `supervisor`, `launcher`, `run_driver`, `admission`, `worker_group`, `collectives`.
//! 3. What that task is given: `context`, `granted_device`, `options`.
//! 4. The handles that a run's owner holds: `trainer`, `arguments`, `run`, `report`.
//! 5. Child processes: `slurm`, `device_choice`, `inspection`, `process`.
//! 6. Devices and memory: `device`, `gpu_meter`, `gpu`, `plan_policy`, `rlimits`, `memory_lock`, `host_memory`,
//!    `ledger`.
//! 7. What any layer may report: `observer`, `errors`.

mod admission;
mod arguments;
mod broker;
mod collectives;
mod context;
mod device;
mod device_choice;
mod errors;
mod gpu;
mod gpu_meter;
mod granted_device;
mod host_memory;
mod inspection;
mod launcher;
mod ledger;
mod memory_lock;
mod observer;
mod options;
mod plan_policy;
mod process;
mod report;
mod rlimits;
mod run;
mod run_driver;
mod slurm;
mod supervisor;
mod trainer;
mod worker_group;

pub use arguments::{CALL_LIMITS, CallLimits};
pub use broker::Broker;
pub use device::{Device, device_names};
pub use device_choice::{DeviceChoice, Explanation};
pub use gpu::{Gpu, GpuMemory, visible_gpus};
pub use host_memory::free_memory;
pub use inspection::inspect;
pub use ledger::Usage;
pub use observer::{MemorySample, Observer};
pub use options::Options;
pub use plan_policy::PlanPolicy;
pub use report::{History, Report};
pub use rlimits::{ProcessLimit, ProcessLimits};
pub use run::Run;
pub use slurm::{NODE_COMMAND, Slurm, missing_nccl_variables, node_handshake};
pub use trainer::Trainer;
