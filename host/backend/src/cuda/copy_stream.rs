//! A GPU's offload store: pinned host memory, and a second stream whose copies overlap the computation.

use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags};

use super::gpu::{Gpu, failed};
use crate::{Buf, Direction, Error, OffloadSlot, Result};

/// How often the size of a piece is halved before the store is refused.
const MAX_HALVINGS: usize = 10;

pub struct CopyStream {
    stream: sys::CUstream,
    event: sys::CUevent,
    /// The offload store, in order. It is one piece, unless the driver refused to pin that much at once.
    pieces: Vec<PinnedPiece>,
}

/// One pinned allocation.
struct PinnedPiece {
    address: *mut u8,
    /// The bytes of the store that the piece holds.
    range: Range<usize>,
}

impl CopyStream {
    /// Creates the stream and pins `len` bytes, in the context of the GPU that this thread has opened.
    pub fn open(len: usize) -> Result<Self> {
        let mut copy_stream = Self { stream: null_mut(), event: null_mut(), pieces: Vec::new() };
        copy_stream.stream =
            result::stream::create(result::stream::StreamKind::NonBlocking).map_err(failed("cuStreamCreate"))?;
        copy_stream.event =
            result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING).map_err(failed("cuEventCreate"))?;
        copy_stream.pin_store(len)?;
        Ok(copy_stream)
    }

    /// Pins the store. WSL2 limits the size of pinned allocations, so each refusal is followed by smaller pieces.
    fn pin_store(&mut self, len: usize) -> Result {
        let mut pinned = 0;
        let mut max_piece = len;
        let mut halvings = 0;
        while pinned < len {
            let piece = max_piece.min(len - pinned);
            // SAFETY: only the GPU reads and writes this memory.
            match unsafe { result::malloc_host(piece, 0) } {
                Ok(address) => {
                    self.pieces.push(PinnedPiece { address: address.cast(), range: pinned..pinned + piece });
                    pinned += piece;
                }
                Err(cause) if cause.0 != sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    return Err(failed("cuMemHostAlloc")(cause));
                }
                Err(_) if halvings == MAX_HALVINGS || piece == 1 => return Err(Error::Pin(len)),
                Err(_) => {
                    // The driver rounds each allocation up to whole pages, so a power of two wastes nothing.
                    max_piece = piece.next_power_of_two() / 2;
                    halvings += 1;
                }
            }
        }
        Ok(())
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
        for piece in &self.pieces {
            let start = slot.offset.max(piece.range.start);
            let end = (slot.offset + slot.len).min(piece.range.end);
            if start >= end {
                continue;
            }
            let len = end - start;
            let device_address = gpu.address(buf) + (start - slot.offset) as u64;
            let host_address = piece.address.wrapping_add(start - piece.range.start).cast();
            // SAFETY: `Checked` has found that the buffer is in the arena and as long as the slot, and this part of the
            // slot is in the piece.
            let status = unsafe {
                match direction {
                    Direction::Offload => sys::cuMemcpyDtoHAsync_v2(host_address, device_address, len, self.stream),
                    Direction::Prefetch => sys::cuMemcpyHtoDAsync_v2(device_address, host_address, len, self.stream),
                }
            };
            status.result().map_err(failed("a copy for offloading"))?;
        }
        Ok(())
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
            for piece in &self.pieces {
                let _ = result::free_host(piece.address.cast());
            }
        }
    }
}
