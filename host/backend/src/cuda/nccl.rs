//! The all-reduce over the GPUs of a data parallel run, through NCCL.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};

use super::gpu::{Gpu, checked_cast, share_context};
use super::libraries::nccl::Nccl;
use crate::{Buf, Error, NcclUniqueId, Result};

impl NcclUniqueId {
    /// Asks NCCL for a new id.
    pub fn create() -> Result<Self> {
        Ok(Self(bytemuck::cast_slice(&Nccl::get()?.unique_id()?.internal).to_vec()))
    }
}

/// An NCCL communicator. It lasts until the process ends, since destroying it would wait for ranks that may be gone.
pub struct Communicator(ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, if only one does at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Enqueues an all-reduce that sums `buf` over all ranks, in place.
    pub(super) fn all_reduce(&self, gpu: &Gpu, buf: Buf) -> Result {
        let values = gpu.address(buf) as *mut c_void;
        // SAFETY: the buffer is of f32 and in the arena, and a process has only one GPU.
        unsafe { Nccl::get()?.all_reduce(self.0, values, buf.elements(), gpu.stream.cast()) }
    }
}

/// A communicator that is still joining the other ranks.
///
/// NCCL waits for ever for a rank that has failed, so the wait is on a thread of its own. Dropping this leaves that
/// thread behind, and the rank can go on without NCCL.
pub struct PendingCommunicator(Receiver<Result<Communicator>>);

impl PendingCommunicator {
    /// Starts to join the other ranks, on the GPU that this process has opened.
    pub fn start(unique_id: &NcclUniqueId, rank: usize, world_size: usize) -> Result<Self> {
        let nccl = Nccl::get()?;
        let internal = bytemuck::cast_slice(&unique_id.0).try_into().map_err(|_| Error::Shape("join"))?;
        let rank = checked_cast(rank)?;
        let world_size = checked_cast(world_size)?;
        let join = move || {
            share_context()?;
            nccl.init_rank(ncclUniqueId { internal }, rank, world_size).map(Communicator)
        };
        let (sender, receiver) = channel();
        // NCCL expects the stack that C gives a thread, which is larger than Rust's.
        thread::Builder::new().stack_size(8 << 20).spawn(move || sender.send(join()).is_ok())?;
        Ok(Self(receiver))
    }

    /// Returns the communicator, if it is ready within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Communicator>> {
        match self.0.recv_timeout(timeout) {
            Ok(joined) => joined.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::Cuda("the thread that starts NCCL is gone".to_owned())),
        }
    }
}
