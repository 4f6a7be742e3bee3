//! Offloading: the layers' weights, or their inputs, take turns in two buffers, and are otherwise in the store.

use std::cell::Cell;

use fthost_backend::{Buf, Device, Direction, OffloadSlot, Result};

pub(crate) struct DoubleBuffer {
    /// For even layers and for odd ones.
    rooms: [Buf; 2],
    slots: Vec<OffloadSlot>,
    /// The layer that each room holds, or will once its transfer is settled.
    tenants: [Cell<Option<usize>>; 2],
}

impl DoubleBuffer {
    /// Pushes a slot for each layer.
    pub fn new(device: &mut Device, rooms: [Buf; 2], layers: usize) -> Result<Self> {
        let slots = (0..layers).map(|_| device.push_offload_slot(rooms[0])).collect::<Result<_>>()?;
        Ok(Self { rooms, slots, tenants: Default::default() })
    }

    /// The room of a layer that is about to be written.
    pub fn claim(&self, layer: usize) -> Buf {
        self.tenants[layer % 2].set(Some(layer));
        self.rooms[layer % 2]
    }

    pub fn stow(&self, device: &mut Device, layer: usize) -> Result {
        device.transfer(self.rooms[layer % 2], self.slots[layer], Direction::Offload)
    }

    /// Starts to bring a layer in, if there is such a layer and it is not here.
    pub fn fetch(&self, device: &mut Device, layer: usize) -> Result {
        match self.slots.get(layer).filter(|_| self.tenants[layer % 2].get() != Some(layer)) {
            Some(slot) => device.transfer(self.claim(layer), *slot, Direction::Prefetch),
            None => Ok(()),
        }
    }
}
