//! Sums over the cards of several processes.
//!
//! The types are cudarc's, but not the loading: it never tries `libnccl.so.2`, the only name that pip's and
//! Debian's runtime packages give the library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::Library;
use super::gpu::{Gpu, checked_cast};
use crate::{Buf, Error, Result};

pub const FILE: &str = "libnccl.so.2";

static LIBRARY: OnceLock<libloading::Library> = OnceLock::new();

pub fn is_present() -> bool {
    // SAFETY: it is NVIDIA's library, whose initialisers ask nothing of us.
    LIBRARY.get().is_some() || unsafe { libloading::Library::new(FILE) }.is_ok_and(|found| LIBRARY.set(found).is_ok())
}

/// # Safety
/// `F` is the function's type in `nccl.h`.
unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the library is never unloaded.
    let found = LIBRARY.get().and_then(|library| unsafe { library.get::<F>(name) }.ok());
    found.map(|symbol| *symbol).ok_or_else(|| Error::Unavailable(format!("NCCL has no {name}")))
}

/// Calls a function of `nccl.h`, given each argument with its type.
macro_rules! call {
    ($name:ident($($argument:expr => $kind:ty),*)) => {
        check(stringify!($name), function::<unsafe extern "C" fn($($kind),*) -> c_int>(stringify!($name))?($($argument),*))
    };
}

fn check(name: &str, status: c_int) -> Result {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: it returns a constant string for any status.
    let meaning = unsafe {
        CStr::from_ptr(function::<unsafe extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?(status))
    };
    Err(Error::Cuda(format!("{name}: {}", meaning.to_string_lossy())))
}

/// Such as 22703 for 2.27.3.
pub fn version() -> Result<c_int> {
    let mut version = 0;
    // SAFETY: it only writes an integer.
    unsafe { call!(ncclGetVersion(&raw mut version => *mut c_int)) }.map(|()| version)
}

/// How the processes of one run find each other. One makes it, and gives its bytes to the others.
pub struct NcclUniqueId(pub Vec<u8>);

impl NcclUniqueId {
    pub fn create() -> Result<Self> {
        Library::Nccl.load()?;
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: it only writes the id.
        unsafe { call!(ncclGetUniqueId(&raw mut id => *mut ncclUniqueId)) }?;
        Ok(Self(bytemuck::cast_slice(&id.internal).to_vec()))
    }
}

/// It lasts until the process ends, since destroying it would wait for peers that may be gone.
pub struct Communicator(ncclComm_t);

impl Communicator {
    /// On the card that this thread has opened.
    pub fn init_rank(unique_id: &NcclUniqueId, rank: usize, world_size: usize) -> Result<Self> {
        Library::Nccl.load()?;
        let internal = bytemuck::cast_slice(&unique_id.0).try_into().map_err(|_| Error::Shape("join"))?;
        let mut communicator = null_mut();
        let id = ncclUniqueId { internal };
        let rank = checked_cast(rank)?;
        let world_size = checked_cast(world_size)?;
        // SAFETY: it only writes the handle.
        unsafe {
            call!(ncclCommInitRank(&raw mut communicator => *mut ncclComm_t, world_size => c_int, id => ncclUniqueId, rank => c_int))
        }?;
        Ok(Self(communicator))
    }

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
