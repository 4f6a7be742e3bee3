//! Starts workers through Slurm, which does all the placing and queueing.
//!
//! Each worker is an `srun` of one task, since only that carries its pipes apart from the others'. Outside an
//! allocation, one worker is a job of its own, and several are steps of one job that `salloc` holds.

mod allocation;
mod client;
mod cluster;
mod node;

pub(crate) use self::allocation::Allocation;
pub(crate) use self::client::{pending_reasons, terminate};
pub(crate) use self::cluster::ResourceRequest;
pub use self::cluster::Slurm;
pub(crate) use self::node::Node;
pub use self::node::{NODE_COMMAND, missing_nccl_variables, node_handshake};
