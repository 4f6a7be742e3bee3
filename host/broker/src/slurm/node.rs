//! What a worker that Slurm has started does first: it says where it is, in one line.
//!
//! Every release starts that line with [`HANDSHAKE_PREFIX`] and its version, so that any two can tell that they differ.

use std::path::Path;

use fthost_types::{Bytes, Error, Reason, Result};

use crate::{Card, ProcessLimits, visible_cards};

/// The argument that makes the `fthost` binary a worker on a node. A folder and `cpu` or `cuda` follow.
pub const NODE_COMMAND: &str = "node";
pub(super) const HANDSHAKE_PREFIX: &str = "fthost-node ";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Node {
    pub name: String,
    /// As `scancel` knows it.
    pub step: String,
    pub free_gpu_memory: Option<Bytes>,
    /// What was asked of Slurm for the worker.
    pub memory: Bytes,
    /// The worker's `ulimit`s, which Slurm may have passed on or set itself.
    pub process_limits: ProcessLimits,
}

/// Enters `folder`. Returns the line to print, and the worker's card if it has one.
pub fn greet(folder: &Path, wants_card: bool) -> (String, Option<Card>) {
    let name = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| "node".to_owned());
    let look = || {
        std::env::set_current_dir(folder).map_err(|cause| {
            let remedy = "work in a folder that all nodes share";
            Error::invalid(Reason::NotFound, format!("cannot see the folder {}: {cause}; {remedy}", folder.display()))
        })?;
        let usable = |mut cards: Vec<Card>| cards[0].objection().map_or(Ok(cards.swap_remove(0)), Err);
        let card = wants_card.then(|| visible_cards().and_then(usable)).transpose();
        let card = card.map_err(|why| Error::invalid(Reason::NoDevice, why))?;
        Ok((card.as_ref().map(|card| card.memory().map(|[free, _]| free)).transpose()?, card))
    };
    let found: Result<_> = look();
    let step = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| std::env::var(name).unwrap_or_default()).join(".");
    let facts = serde_json::json!(found.as_ref().map(|(free, _)| (step, free, ProcessLimits::current())));
    (format!("{HANDSHAKE_PREFIX}{VERSION} {name} {facts}"), found.ok().and_then(|(_, card)| card))
}

impl Node {
    /// From the rest of the line.
    pub(super) fn read(greeting: &str, memory: Bytes) -> Result<Self> {
        let mut words = greeting.splitn(3, ' ');
        let [version, name, rest] = [(); 3].map(|()| words.next().unwrap_or_default());
        if version != VERSION {
            let remedy = "install this one there, or name it with --node-binary";
            return Err(Error::failed(
                Reason::OtherVersion,
                format!("{name}: has fthost {version}, and this is {VERSION}; {remedy}"),
            ));
        }
        let facts: Result<_> = serde_json::from_str(rest).map_err(|_| crate::unexpected_message())?;
        let (step, free_gpu_memory, process_limits) = facts.map_err(|error| error.at(name))?;
        Ok(Self { name: name.to_owned(), step, free_gpu_memory, memory, process_limits })
    }
}
