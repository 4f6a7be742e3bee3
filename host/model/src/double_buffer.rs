//! Offloading: the layers' weights, or their inputs, take turns in two buffers, and are otherwise in the store.

use std::cell::Cell;

use fthost_backend::{Buf, Device, Direction, OffloadSlot, Result};

pub(crate) struct DoubleBuffer {
    /// For even layers and for odd ones.
    buffers: [Buf; 2],
    offload_slots: Vec<OffloadSlot>,
    /// The layer that each room holds, or will once its transfer is settled.
    resident: [Cell<Option<usize>>; 2],
}

impl DoubleBuffer {
    /// Pushes a slot for each layer.
    pub fn new(device: &mut Device, buffers: [Buf; 2], layers: usize) -> Result<Self> {
        let offload_slots = (0..layers).map(|_| device.push_offload_slot(buffers[0])).collect::<Result<_>>()?;
        Ok(Self { buffers, offload_slots, resident: Default::default() })
    }

    /// The room of a layer that is about to be written.
    pub fn claim(&self, layer: usize) -> Buf {
        self.resident[layer % 2].set(Some(layer));
        self.buffers[layer % 2]
    }

    pub fn offload(&self, device: &mut Device, layer: usize) -> Result {
        device.transfer(self.buffers[layer % 2], self.offload_slots[layer], Direction::Offload)
    }

    /// Starts to bring a layer in, if there is such a layer and it is not here.
    pub fn fetch(&self, device: &mut Device, layer: usize) -> Result {
        match self.offload_slots.get(layer).filter(|_| self.resident[layer % 2].get() != Some(layer)) {
            Some(slot) => device.transfer(self.claim(layer), *slot, Direction::Prefetch),
            None => Ok(()),
        }
    }
}
