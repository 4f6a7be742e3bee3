//! The offload store beside a device: pinned host memory for a GPU, and an unlinked file for the CPU.

/// A range of bytes in the offload store.
#[derive(Clone, Copy, Debug)]
pub struct OffloadSlot {
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// The direction of a transfer between the arena and the offload store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The buffer is copied from the arena to the store.
    Offload,
    /// The buffer is copied from the store to the arena.
    Prefetch,
}
