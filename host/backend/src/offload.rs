//! The store beside a device: pinned host memory for a card, and an unlinked file for the CPU.

/// A stretch of the store.
#[derive(Clone, Copy, Debug)]
pub struct OffloadSlot {
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the arena to the store.
    Offload,
    Prefetch,
}
