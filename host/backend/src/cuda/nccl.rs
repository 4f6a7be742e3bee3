//! The all-reduce over the GPUs of a data parallel run, through NCCL.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::Library;
use super::gpu::{Gpu, checked_cast};
use super::nccl_sys::call;
use crate::{Buf, Error, NcclUniqueId, Result};

impl NcclUniqueId {
    /// Asks NCCL for a new id.
    pub fn create() -> Result<Self> {
        Library::Nccl.load()?;
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: it only writes the id.
        unsafe { call!(ncclGetUniqueId(&raw mut id => *mut ncclUniqueId)) }?;
        Ok(Self(bytemuck::cast_slice(&id.internal).to_vec()))
    }
}

/// An NCCL communicator. It lasts until the process ends, since destroying it would wait for ranks that may be gone.
pub struct Communicator(ncclComm_t);

impl Communicator {
    /// Joins the other ranks, on the GPU that this thread has opened.
    pub fn init_rank(unique_id: &NcclUniqueId, rank: usize, world_size: usize) -> Result<Self> {
        Library::Nccl.load()?;
        let internal = bytemuck::cast_slice(&unique_id.0).try_into().map_err(|_| Error::Shape("join"))?;
        let mut communicator = null_mut();
        let id = ncclUniqueId { internal };
        let rank = checked_cast(rank)?;
        let world_size = checked_cast(world_size)?;
        // SAFETY: it only writes the handle.
        unsafe {
            call!(ncclCommInitRank(
                &raw mut communicator => *mut ncclComm_t, world_size => c_int, id => ncclUniqueId, rank => c_int
            ))
        }?;
        Ok(Self(communicator))
    }

    /// Enqueues an all-reduce that sums `buf` over all ranks, in place.
    pub fn all_reduce(&self, gpu: &Gpu, buf: Buf) -> Result {
        let values = gpu.address(buf) as *mut c_void;
        // SAFETY: the buffer is of f32 and in the arena, and NCCL sums in place if both addresses are the same.
        unsafe {
            call!(ncclAllReduce(
                values => *mut c_void, values => *mut c_void, buf.elements() => usize,
                ncclDataType_t::ncclFloat32 => ncclDataType_t, ncclRedOp_t::ncclSum => ncclRedOp_t,
                self.0 => ncclComm_t, gpu.stream.cast() => *mut c_void
            ))
        }
    }
}
