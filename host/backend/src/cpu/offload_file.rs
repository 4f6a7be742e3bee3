//! The CPU's offload store: an unlinked file, and a thread that reads and writes it while the others compute.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::{Direction, OffloadSlot};

/// One transfer for the I/O thread.
struct IoRequest {
    /// The buffer's first byte in the arena.
    start: *mut u8,
    slot: OffloadSlot,
    direction: Direction,
}

// SAFETY: whoever starts a request keeps off its bytes until `wait_transfers` returns.
unsafe impl Send for IoRequest {}

pub struct OffloadFile {
    requests: Sender<IoRequest>,
    results: Receiver<io::Result<()>>,
    /// The number of requests whose results have not been received.
    pending: usize,
}

impl OffloadFile {
    /// Creates the file, and reserves all `len` bytes now if the file system can do that.
    pub fn open(folder: &Path, len: usize) -> io::Result<Self> {
        let file = tempfile::tempfile_in(folder)?;
        match fallocate(&file, FallocateFlags::empty(), 0, len as u64) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(cause) => return Err(cause.into()),
        }
        let (requests, inbox) = channel();
        let (outbox, results) = channel();
        std::thread::Builder::new().spawn(move || {
            for IoRequest { start, slot: OffloadSlot { offset, len }, direction } in inbox {
                // SAFETY: the caller of `start` keeps the bytes valid, and keeps off them, until this result arrives.
                let _ = outbox.send(unsafe {
                    match direction {
                        Direction::Offload => file.write_all_at(std::slice::from_raw_parts(start, len), offset as u64),
                        Direction::Prefetch => {
                            file.read_exact_at(std::slice::from_raw_parts_mut(start, len), offset as u64)
                        }
                    }
                });
            }
        })?;
        Ok(Self { requests, results, pending: 0 })
    }

    /// Queues a transfer between `slot` and the bytes at `start`.
    ///
    /// # Safety
    /// Until `wait_transfers` returns, the slot's length of bytes at `start` must stay valid, and nothing else may
    /// write them. Nothing may read them either, if they are being prefetched.
    pub unsafe fn start(&mut self, start: *mut u8, slot: OffloadSlot, direction: Direction) -> io::Result<()> {
        self.requests.send(IoRequest { start, slot, direction }).map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.pending += 1;
        Ok(())
    }

    /// Waits for every request, even if one fails.
    pub fn wait_transfers(&mut self) -> io::Result<()> {
        let results: Vec<_> = self.results.iter().take(std::mem::take(&mut self.pending)).collect();
        results.into_iter().collect()
    }
}

impl Drop for OffloadFile {
    fn drop(&mut self) {
        let _ = self.wait_transfers();
    }
}
