//! The handshake: the one line in which a worker that Slurm has started describes its node, before any frame.
//!
//! Every release starts that line with [`HANDSHAKE_PREFIX`] and its version, so that any two can tell that they differ.

use std::path::Path;

use fthost_types::{Bytes, Error, Reason, Result};

use crate::errors::unexpected_message;
use crate::gpu::{Gpu, visible_gpus};
use crate::rlimits::ProcessLimits;

/// The argument that makes the `fthost` binary a worker on a node. A folder and `cpu` or `cuda` follow.
pub const NODE_COMMAND: &str = "node";
pub(super) const HANDSHAKE_PREFIX: &str = "fthost-node ";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What the handshake ends with, as a JSON array: the step's id, the GPU's free memory, and the `ulimit`s.
type NodeFacts = (String, Option<Bytes>, ProcessLimits);

/// The node on which Slurm started a worker.
pub(crate) struct Node {
    pub name: String,
    /// The worker's step, as `scancel` knows it.
    pub step_id: String,
    pub free_gpu_memory: Option<Bytes>,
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
    let gpu = if wants_gpu { Some(assigned_gpu()?) } else { None };
    let free_gpu_memory = gpu.as_ref().map(Gpu::free_memory).transpose()?;
    let job = std::env::var("SLURM_JOB_ID").unwrap_or_default();
    let step = std::env::var("SLURM_STEP_ID").unwrap_or_default();
    Ok(((format!("{job}.{step}"), free_gpu_memory, ProcessLimits::current()), gpu))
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
        let (step_id, free_gpu_memory, process_limits) = facts.map_err(|error| error.at(name))?;
        Ok(Self { name: name.to_owned(), step_id, free_gpu_memory, memory, process_limits })
    }
}
