//! A GPU's offload store: pinned host memory, and a second stream whose copies overlap the computation.

use std::ptr::null_mut;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags};

use super::gpu::{Gpu, failed};
use crate::{Buf, Direction, Error, OffloadSlot, Result};

pub struct CopyStream {
    stream: sys::CUstream,
    event: sys::CUevent,
    pinned_store: *mut u8,
}

impl CopyStream {
    /// Creates the stream and pins `len` bytes, in the context of the GPU that this thread has opened.
    pub fn open(len: usize) -> Result<Self> {
        let mut copy_stream = Self { stream: null_mut(), event: null_mut(), pinned_store: null_mut() };
        copy_stream.stream =
            result::stream::create(result::stream::StreamKind::NonBlocking).map_err(failed("cuStreamCreate"))?;
        copy_stream.event =
            result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING).map_err(failed("cuEventCreate"))?;
        // SAFETY: only the GPU reads and writes this memory.
        let pinned = unsafe { result::malloc_host(len, 0) }.map_err(|cause| match cause.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::Pin(len),
            _ => failed("cuMemHostAlloc")(cause),
        });
        copy_stream.pinned_store = pinned?.cast();
        Ok(copy_stream)
    }

    /// Makes what comes next on `later` wait for what is now on `earlier`. A wait is for the event as it was last
    /// recorded before the call, so one event serves for all.
    fn order(&self, earlier: sys::CUstream, later: sys::CUstream) -> Result {
        // SAFETY: the event and both streams are ours.
        unsafe {
            result::event::record(self.event, earlier).map_err(failed("cuEventRecord"))?;
            result::stream::wait_event(later, self.event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
                .map_err(failed("cuStreamWaitEvent"))
        }
    }

    /// Starts a copy, which follows the work that is now on the compute stream.
    pub fn start(&self, gpu: &Gpu, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result {
        self.order(gpu.stream, self.stream)?;
        let device_address = gpu.address(buf);
        let host_address = self.pinned_store.wrapping_add(slot.offset).cast();
        // SAFETY: `Checked` has found that the buffer is in the arena, the slot is in the store, and they are equally
        // long.
        unsafe {
            match direction {
                Direction::Offload => sys::cuMemcpyDtoHAsync_v2(host_address, device_address, slot.len, self.stream),
                Direction::Prefetch => sys::cuMemcpyHtoDAsync_v2(device_address, host_address, slot.len, self.stream),
            }
        }
        .result()
        .map_err(failed("a copy for offloading"))
    }

    /// Makes the compute stream wait for the copies so far. The host does not wait.
    pub fn wait_transfers(&self, gpu: &Gpu) -> Result {
        self.order(self.stream, gpu.stream)
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        // SAFETY: each handle is ours, and no copy is under way after the wait.
        unsafe {
            if !self.stream.is_null() {
                let _ = result::stream::synchronize(self.stream);
                let _ = result::stream::destroy(self.stream);
            }
            if !self.event.is_null() {
                let _ = result::event::destroy(self.event);
            }
            if !self.pinned_store.is_null() {
                let _ = result::free_host(self.pinned_store.cast());
            }
        }
    }
}
