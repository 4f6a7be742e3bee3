//! The memory that a worker asks for, and the memory that it may have.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The memory set aside for a worker's code, stacks and bookkeeping. A worker may use only this much while it plans,
/// and every plan includes it.
pub const PROCESS_ALLOWANCE: Bytes = Bytes::mib(36);

/// Returns the address space that a worker reserves but never touches, such as its threads' stacks and the spare
/// capacity of vectors. No plan includes it, but `ulimit -d` and `ulimit -v` count it.
pub fn reserved_address_space(threads: usize) -> Bytes {
    // Rust gives each thread a stack of 2 MiB, and as much again is allowed for its heap.
    Bytes::mib(64 + 4 * (threads as u64 + 1))
}

/// The kind of device that a worker computes on. A worker sees at most one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

/// The most that one worker may take of each kind of memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AvailableMemory {
    /// The limit on [`Offer::bytes`]: GPU memory, or RAM where the device is the CPU.
    pub device: Bytes,
    /// The limit on [`Offer::host_bytes`].
    pub host: Bytes,
    /// The limit on [`Offer::disk_bytes`].
    pub disk: Bytes,
}

impl AvailableMemory {
    /// Returns whether `offer` is within all three limits.
    pub fn holds(&self, offer: &Offer) -> bool {
        offer.bytes <= self.device && offer.host_bytes <= self.host && offer.disk_bytes <= self.disk
    }
}

/// The memory and the speed of one candidate plan. A worker sends several offers, and the broker grants one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The peak memory on the device: GPU memory, or RAM where the device is the CPU.
    pub bytes: Bytes,
    /// The RAM that a worker on a GPU needs as well. It is zero on the CPU.
    pub host_bytes: Bytes,
    /// The disk space that a worker on the CPU offloads to. It is zero on a GPU.
    pub disk_bytes: Bytes,
    /// The estimated work per token, so lower is faster. It has no unit, and only its ratio to the cost of other offers
    /// means anything.
    pub cost: f64,
}
