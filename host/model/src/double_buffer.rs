//! Double buffering for offloading. Each layer has a block of data, such as its weights or its input, which lives in
//! the offload store. The device works on one layer's block while the next is transferred into the other buffer.

use std::cell::Cell;

use fthost_backend::{Buf, Device, Direction, OffloadSlot, Result};

pub(crate) struct DoubleBuffer {
    /// Even layers use the first buffer, and odd layers the second.
    buffers: [Buf; 2],
    /// Each layer's place in the offload store.
    offload_slots: Vec<OffloadSlot>,
    /// The layer that each buffer holds, or will hold once its transfer ends.
    resident: [Cell<Option<usize>>; 2],
}

impl DoubleBuffer {
    /// Pushes a slot in the offload store for each layer.
    pub fn new(device: &mut Device, buffers: [Buf; 2], layers: usize) -> Result<Self> {
        let offload_slots = (0..layers).map(|_| device.push_offload_slot(buffers[0])).collect::<Result<_>>()?;
        Ok(Self { buffers, offload_slots, resident: Default::default() })
    }

    /// Returns the buffer into which the block of `layer` is about to be written.
    pub fn claim(&self, layer: usize) -> Buf {
        self.resident[layer % 2].set(Some(layer));
        self.buffers[layer % 2]
    }

    /// Starts to copy the block of `layer` to the offload store.
    pub fn offload(&self, device: &mut Device, layer: usize) -> Result {
        device.transfer(self.buffers[layer % 2], self.offload_slots[layer], Direction::Offload)
    }

    /// Starts to copy the block of `layer` to the device, unless it is there already.
    pub fn prefetch(&self, device: &mut Device, layer: usize) -> Result {
        if self.resident[layer % 2].get() == Some(layer) {
            return Ok(());
        }
        device.transfer(self.claim(layer), self.offload_slots[layer], Direction::Prefetch)
    }
}
