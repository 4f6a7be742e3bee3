//! A device: a backend together with the allocator of its arena.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::arena::Arena;
use crate::{Backend, Buf, DType, Error, Layout, OffloadSlot, Result};

/// A backend with the arena that its buffers come from. It dereferences to the backend.
pub struct Device<B: ?Sized = dyn Backend> {
    arena: Arena,
    frozen_is_sealed: bool,
    backend: B,
}

impl<B: Backend> Device<B> {
    pub(crate) fn new(layout: Layout, backend: B) -> Self {
        Self { arena: Arena::new(layout), frozen_is_sealed: false, backend }
    }
}

impl<B: Backend + ?Sized> Device<B> {
    /// Allocates a weight of the base model in the frozen region. It lasts as long as the device, unless
    /// the arena is [lent](Self::lend_arena).
    pub fn frozen(&mut self, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        if self.frozen_is_sealed {
            return Err(Error::FrozenWrite("allocate"));
        }
        self.arena.frozen(shape, dtype)
    }

    /// Ends loading, for good. Computations could never write the frozen region; from now on `upload` and `write`
    /// cannot either, and nothing more can be allocated there. Transfers stay allowed, because offloaded layers
    /// stream through that region.
    pub fn seal_frozen(&mut self) {
        self.frozen_is_sealed = true;
        self.backend.refuse_frozen_uploads();
    }

    /// Makes the next frozen allocations start at `slot`, so that an offloaded layer is loaded into the double buffer
    /// that it will stream through. With `None`, they follow all earlier allocations again.
    pub fn place_frozen(&mut self, slot: Option<Buf>) {
        self.arena.used.frozen = slot.map_or(self.arena.peak.frozen, |slot| slot.offset);
    }

    /// Allocates a slot of `buf`'s size in the offload store, until the enclosing [`scope`](Self::scope) ends.
    pub fn push_offload_slot(&mut self, buf: Buf) -> Result<OffloadSlot> {
        self.arena.push_offload_slot(buf)
    }

    /// Allocates a buffer on the stack, until the enclosing [`scope`](Self::scope) ends. Its contents are unspecified.
    pub fn push(&mut self, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        self.arena.push(shape, dtype)
    }

    /// Pushes a buffer of `other`'s shape and type.
    pub fn push_like(&mut self, other: Buf) -> Result<Buf> {
        self.push(other.shape(), other.dtype())
    }

    pub fn push_zeroed(&mut self, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        let buf = self.push(shape, dtype)?;
        self.backend.zero(buf)?;
        Ok(buf)
    }

    /// Runs `work`, and then zeroes every buffer that it pushed, in one operation.
    pub fn zero_pushed(&mut self, work: impl FnOnce(&mut Self) -> Result) -> Result {
        let start = self.push([0, 1], DType::U32)?;
        work(self)?;
        let end = self.push([0, 1], DType::U32)?;
        self.backend.zero(Buf { rows: (end.offset - start.offset) / size_of::<u32>(), ..start })
    }

    /// Runs `work`, and then frees every buffer and offload slot that it pushed.
    pub fn scope<T, E>(
        &mut self,
        work: impl FnOnce(&mut Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let Layout { stack, offload, .. } = self.arena.used;
        let result = work(self);
        self.arena.used.stack = stack;
        self.arena.used.offload = offload;
        result
    }

    /// Lends the arena, which must still be empty, to `work`, and divides it into regions as `layout` says meanwhile.
    /// All that `work` allocates is freed afterwards, frozen weights too. So one model can run before another is
    /// loaded.
    pub fn lend_arena<T>(&mut self, layout: Layout, work: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let Arena { capacity, used, .. } = self.arena;
        if used != Layout::default() || layout.total() > capacity.total() || layout.offload > capacity.offload {
            return Err(Error::ArenaFull);
        }
        self.arena = Arena::new(layout);
        let result = work(self);
        self.arena = Arena::new(capacity);
        self.backend.wait_transfers()?;
        Ok(result)
    }

    /// Returns the bytes that are allocated now.
    pub fn used(&self) -> Layout {
        self.arena.used
    }

    /// Returns the bytes that the stack has left.
    pub fn free_stack_bytes(&self) -> usize {
        self.arena.capacity.stack - self.arena.used.stack
    }

    /// Returns the smallest arena in which everything since the last call would have fitted.
    pub fn take_peak(&mut self) -> Layout {
        std::mem::replace(&mut self.arena.peak, self.arena.used)
    }

    /// Pushes a matrix of u32 with `cols` columns, and uploads `ids` to it.
    pub fn push_ids(&mut self, ids: &[u32], cols: usize) -> Result<Buf> {
        let buf = self.push([ids.len() / cols, cols], DType::U32)?;
        self.write(buf, ids)?;
        Ok(buf)
    }

    /// Uploads `values`, which must fill `buf` exactly.
    pub fn write<T: Pod>(&mut self, buf: Buf, values: &[T]) -> Result {
        self.backend.write(buf, bytemuck::cast_slice(values))
    }
}

impl<B: ?Sized> Deref for Device<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.backend
    }
}

impl<B: ?Sized> DerefMut for Device<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.backend
    }
}
