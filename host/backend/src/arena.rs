//! The bump allocator that gives each buffer its place in a device's memory.

use crate::{Buf, DType, Error, OffloadSlot, Region, Result};

/// Every buffer starts on a boundary that suits cache lines and a GPU's widest loads.
const ALIGNMENT: usize = 256;

/// The sizes in bytes of an arena's two regions, and of the offload store beside it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The base model's weights.
    pub frozen: usize,
    /// Everything that belongs to one run.
    pub stack: usize,
    /// The offload store. It is allocated like a stack too, but is no part of the device's memory.
    pub offload: usize,
}

impl Layout {
    /// The capacity of a dry run, whose purpose is to find the real sizes.
    pub(crate) const UNBOUNDED: Self = Self { frozen: 1 << 61, stack: 1 << 61, offload: 1 << 61 };

    /// Returns the size of the arena, which does not include the offload store.
    pub fn total(self) -> usize {
        self.frozen + self.stack
    }
}

/// An allocator of offsets. The memory behind them belongs to the backend.
pub(crate) struct Arena {
    pub capacity: Layout,
    pub used: Layout,
    /// The most that `used` has been.
    pub peak: Layout,
}

impl Arena {
    pub fn new(capacity: Layout) -> Self {
        Self { capacity, used: Layout::default(), peak: Layout::default() }
    }

    /// Makes a stack of `len` bytes that starts at `offset`, for a backend's own scratch.
    pub fn at(offset: usize, len: usize) -> Self {
        Self::new(Layout { frozen: offset, stack: len, offload: 0 })
    }

    pub fn frozen(&mut self, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        let offset = bump(&mut self.used.frozen, self.capacity.frozen, shape, dtype)?;
        self.peak.frozen = self.peak.frozen.max(self.used.frozen);
        Ok(Buf::at(Region::Frozen, offset, shape, dtype))
    }

    pub fn push(&mut self, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        let offset = bump(&mut self.used.stack, self.capacity.stack, shape, dtype)?;
        self.peak.stack = self.peak.stack.max(self.used.stack);
        Ok(Buf::at(Region::Stack, self.capacity.frozen + offset, shape, dtype))
    }

    pub fn push_offload_slot(&mut self, buf: Buf) -> Result<OffloadSlot> {
        let offset = bump(&mut self.used.offload, self.capacity.offload, buf.shape(), buf.dtype)?;
        self.peak.offload = self.peak.offload.max(self.used.offload);
        Ok(OffloadSlot { offset, len: buf.bytes().len() })
    }
}

/// Takes room for a matrix from a region of which `used` bytes are taken, and returns the matrix's offset there.
fn bump(used: &mut usize, capacity: usize, [rows, cols]: [usize; 2], dtype: DType) -> Result<usize> {
    let offset = *used;
    let size = rows.checked_mul(cols).map(|count| dtype.bytes(count, cols));
    let end = size.and_then(|size| size.checked_next_multiple_of(ALIGNMENT)?.checked_add(offset));
    *used = end.filter(|end| *end <= capacity).ok_or(Error::ArenaFull)?;
    Ok(offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_handed_out_past_the_layout() {
        let mut arena = Arena::new(Layout { frozen: 256, stack: 512, offload: 0 });
        assert_eq!(arena.push([1, 65], DType::F32).unwrap().offset, 256);
        assert!(matches!(arena.push([1, 1], DType::F32), Err(Error::ArenaFull)));
        assert!(matches!(arena.frozen([usize::MAX, 2], DType::F32), Err(Error::ArenaFull)));
        assert_eq!(arena.frozen([2, 64], DType::Bf16).unwrap().offset, 0);
    }
}
