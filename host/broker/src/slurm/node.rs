//! The handshake: the one line in which a worker that Slurm has started describes its node, before any frame.
//!
//! Every release starts that line with [`HANDSHAKE_PREFIX`] and its version, so that any two can tell that they differ.

use std::path::Path;

use fthost_files::ProcessMemory;
use fthost_types::{Bytes, Error, Reason, Result};
use serde::{Deserialize, Serialize};

use crate::errors::unexpected_message;
use crate::gpu::{Gpu, visible_gpus};
use crate::rlimits::ProcessLimits;

/// The argument that makes the `fthost` binary a worker on a node. A folder and `cpu` or `cuda` follow.
pub const NODE_COMMAND: &str = "node";
pub(super) const HANDSHAKE_PREFIX: &str = "fthost-node ";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// With these variables, NCCL connects the GPUs of one node through `/dev/shm`, and never opens another rank's GPU.
const NCCL_WITHOUT_PEER_ACCESS: [(&str, &str); 2] = [("NCCL_P2P_DISABLE", "1"), ("NCCL_CUMEM_HOST_ENABLE", "0")];

/// What the handshake ends with, as JSON. [`Node`] describes the fields.
#[derive(Serialize, Deserialize)]
struct NodeFacts {
    step_id: String,
    free_gpu_memory: Option<Bytes>,
    gpu_shares_host_memory: bool,
    nvml_memory: Bytes,
    process_limits: ProcessLimits,
}

/// The node on which Slurm started a worker.
pub(crate) struct Node {
    pub name: String,
    /// The worker's step, as `scancel` knows it.
    pub step_id: String,
    pub free_gpu_memory: Option<Bytes>,
    /// Whether the GPU's free memory is the host's too.
    pub gpu_shares_host_memory: bool,
    /// The host memory that starting NVML took. A local worker does not start NVML, so no allowance has room for it.
    pub nvml_memory: Bytes,
    /// The host memory that was asked of Slurm for the worker.
    pub memory: Bytes,
    /// The worker's `ulimit`s, which Slurm may have passed on or set itself.
    pub process_limits: ProcessLimits,
}

/// Runs on the node: enters `folder`, and returns the handshake line to print, with the worker's GPU if it has one.
/// A failure travels in that line too, so that the broker can report it.
pub fn node_handshake(folder: &Path, wants_gpu: bool) -> (String, Option<Gpu>) {
    let name = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| "node".to_owned());
    let (facts, gpu) = match prepare_node(folder, wants_gpu) {
        Ok((facts, gpu)) => (Ok(facts), gpu),
        Err(error) => (Err(error), None),
    };
    (format!("{HANDSHAKE_PREFIX}{VERSION} {name} {}", serde_json::json!(facts)), gpu)
}

fn prepare_node(folder: &Path, wants_gpu: bool) -> Result<(NodeFacts, Option<Gpu>)> {
    std::env::set_current_dir(folder).map_err(|cause| {
        let remedy = "work in a folder that all nodes share";
        Error::invalid(Reason::NotFound, format!("cannot see the folder {}: {cause}; {remedy}", folder.display()))
    })?;
    let allocated = || ProcessMemory::own().unwrap_or_default().allocated;
    let allocated_before = allocated();
    let gpu = if wants_gpu { Some(assigned_gpu()?) } else { None };
    let job = std::env::var("SLURM_JOB_ID").unwrap_or_default();
    let step = std::env::var("SLURM_STEP_ID").unwrap_or_default();
    let facts = NodeFacts {
        step_id: format!("{job}.{step}"),
        free_gpu_memory: gpu.as_ref().map(Gpu::free_memory).transpose()?,
        gpu_shares_host_memory: gpu.as_ref().is_some_and(|gpu| gpu.shares_host_memory),
        nvml_memory: allocated() - allocated_before,
        process_limits: ProcessLimits::current(),
    };
    Ok((facts, gpu))
}

/// Returns the environment variables that NCCL needs on this node and that are not set yet.
///
/// A cluster's cgroups may confine each step to its own GPU. NCCL still finds the other ranks on the node, and fails
/// when it maps their GPUs' memory. It reads its variables only once, so they must be set before the first attempt.
pub fn missing_nccl_variables(gpu: &Gpu) -> Vec<(&'static str, &'static str)> {
    let is_set = |name: &str| std::env::var_os(name).is_some();
    if !gpu.is_only_reachable_gpu() || is_set("NCCL_P2P_LEVEL") {
        return Vec::new();
    }
    NCCL_WITHOUT_PEER_ACCESS.into_iter().filter(|(name, _)| !is_set(name)).collect()
}

/// Returns the GPU that Slurm gave to this task, which is the first that it can see.
fn assigned_gpu() -> Result<Gpu> {
    let gpu = visible_gpus().map_err(|problem| Error::invalid(Reason::NoDevice, problem))?.swap_remove(0);
    match gpu.unsupported_reason() {
        Some(problem) => Err(Error::invalid(Reason::NoDevice, problem)),
        None => Ok(gpu),
    }
}

impl Node {
    /// Parses what follows [`HANDSHAKE_PREFIX`] in a handshake. `memory` is what was asked of Slurm for the worker.
    pub(super) fn parse(handshake: &str, memory: Bytes) -> Result<Self> {
        let mut words = handshake.splitn(3, ' ');
        let version = words.next().unwrap_or_default();
        let name = words.next().unwrap_or_default();
        let json = words.next().unwrap_or_default();
        if version != VERSION {
            let remedy = "install this one there, or name it with --node-binary";
            let message = format!("{name}: has fthost {version}, and this is {VERSION}; {remedy}");
            return Err(Error::failed(Reason::OtherVersion, message));
        }
        let facts: Result<NodeFacts> = serde_json::from_str(json).map_err(|_| unexpected_message())?;
        let NodeFacts { step_id, free_gpu_memory, gpu_shares_host_memory, nvml_memory, process_limits } =
            facts.map_err(|error| error.at(name))?;
        Ok(Self {
            name: name.to_owned(),
            step_id,
            free_gpu_memory,
            gpu_shares_host_memory,
            nvml_memory,
            memory,
            process_limits,
        })
    }
}
