//! The store beside a device: pinned host memory for a card, and an unlinked file for the CPU.

/// A stretch of the store.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From the arena to the store.
    Out,
    In,
}
