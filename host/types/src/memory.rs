//! The memory that a worker asks for, and the memory that it may have.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// A worker's code, stacks and bookkeeping. It is all that a worker may use while it plans,
/// and it is a part of every plan.
pub const PROCESS_ALLOWANCE: Bytes = Bytes::mib(36);

/// The address space that a worker reserves but never touches, such as its threads' stacks and the spare half of a
/// vector. It is no part of a plan, but `ulimit -d` and `ulimit -v` count it.
pub fn untouched_allowance(threads: usize) -> Bytes {
    // Rust gives each thread a stack of 2 MiB, and as much again is allowed for its heap.
    Bytes::mib(64 + 4 * (threads as u64 + 1))
}

/// The kind of device that a worker uses. It sees at most one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

/// What one worker may have of each kind of memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AvailableMemory {
    pub device: Bytes,
    pub host: Bytes,
    pub disk: Bytes,
}

impl AvailableMemory {
    pub fn holds(&self, offer: &Offer) -> bool {
        offer.bytes <= self.device && offer.host_bytes <= self.host && offer.disk_bytes <= self.disk
    }
}

/// One way to run a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// On the device.
    pub bytes: Bytes,
    /// Of the host's memory, where the device is a card.
    pub host_bytes: Bytes,
    /// For offloading, where the device is the CPU.
    pub disk_bytes: Bytes,
    /// Work per token. Only its ratio to other offers' means anything.
    pub cost: f64,
}
