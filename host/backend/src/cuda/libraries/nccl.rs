//! Chooses the process's copy of NCCL, and calls it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::fs::File;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::search::{Fit, Names, choose};
use super::shared_library::{SharedLibrary, call, check_answer};
use super::{Library, driver};
use crate::Error;

const NAMES: Names =
    Names { library: Library::Nccl, stem: "libnccl.so", major_versions: &[2], function: "ncclGetVersion" };

static CHOSEN: OnceLock<Nccl> = OnceLock::new();

/// A loaded copy of NCCL.
pub struct Nccl {
    library: SharedLibrary,
    /// The version as one number, such as 22703 for 2.27.3.
    version: c_int,
}

/// Chooses a copy, unless the process has one already.
pub(super) fn load() -> Result<&'static Nccl, String> {
    if let Some(chosen) = CHOSEN.get() {
        return Ok(chosen);
    }
    let chosen = choose(&NAMES, open)?;
    Ok(CHOSEN.get_or_init(|| chosen))
}

fn open(path: &Path) -> Result<(Nccl, Fit), String> {
    if let Some(major) = cuda_major_version(path) {
        driver::check_supports(major)?;
    }
    let library = SharedLibrary::open(path)?;
    let mut version = 0;
    // SAFETY: the call only writes an integer.
    check_answer(unsafe { call!(library, ncclGetVersion(&raw mut version => *mut c_int)) })?;
    Ok((Nccl { library, version }, Fit::Native))
}

/// Finds the major version of CUDA that a copy was built for. Neither its name nor any of its functions tells, but the
/// file holds a banner such as `NCCL version 2.27.3+cuda12.9`.
fn cuda_major_version(path: &Path) -> Option<i32> {
    const MARKER: &[u8] = b"+cuda";
    // SAFETY: nothing changes an installed library in place, which the loader relies on too.
    let bytes = unsafe { memmap2::Mmap::map(&File::open(path).ok()?) }.ok()?;
    memchr::memmem::find_iter(&bytes, MARKER).find_map(|start| {
        let digits = bytes[start + MARKER.len()..].get(..3)?.strip_suffix(b".")?;
        str::from_utf8(digits).ok()?.parse().ok()
    })
}

impl Nccl {
    /// Returns the process's copy. The error ends with the remedy.
    pub fn get() -> crate::Result<&'static Self> {
        load().map_err(|problem| Library::Nccl.unavailable(&problem))
    }

    pub fn unique_id(&self) -> crate::Result<ncclUniqueId> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the call only writes the id.
        let status = unsafe { call!(self.library, ncclGetUniqueId(&raw mut id => *mut ncclUniqueId)) };
        self.check("ncclGetUniqueId", status).map(|()| id)
    }

    /// Joins the other ranks, on the GPU of this thread's context. It waits for ever for a rank that does not join.
    pub fn init_rank(&self, id: ncclUniqueId, rank: c_int, world_size: c_int) -> crate::Result<ncclComm_t> {
        let mut communicator = null_mut();
        // SAFETY: the call only writes the handle.
        let status = unsafe {
            call!(self.library, ncclCommInitRank(
                &raw mut communicator => *mut ncclComm_t, world_size => c_int, id => ncclUniqueId, rank => c_int
            ))
        };
        self.check("ncclCommInitRank", status).map(|()| communicator)
    }

    /// Enqueues an all-reduce that sums `count` values of f32 over all ranks, in place.
    ///
    /// # Safety
    /// The values are in the GPU's memory, and the communicator and the stream are that GPU's.
    pub unsafe fn all_reduce(
        &self,
        communicator: ncclComm_t,
        values: *mut c_void,
        count: usize,
        stream: *mut c_void,
    ) -> crate::Result {
        // SAFETY: the caller vouches for the arguments, and NCCL sums in place if both addresses are the same.
        let status = unsafe {
            call!(self.library, ncclAllReduce(
                values => *mut c_void, values => *mut c_void, count => usize,
                ncclDataType_t::ncclFloat32 => ncclDataType_t, ncclRedOp_t::ncclSum => ncclRedOp_t,
                communicator => ncclComm_t, stream => *mut c_void
            ))
        };
        self.check("ncclAllReduce", status)
    }

    /// Turns the outcome of calling `function` into a result.
    fn check(&self, function: &str, status: Result<c_int, String>) -> crate::Result {
        type Explain = unsafe extern "C" fn(c_int) -> *const c_char;
        let incomplete = |problem| Error::Unavailable(format!("NCCL at {} {problem}", self.library.path.display()));
        let status = status.map_err(incomplete)?;
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function has this type, and returns a constant string for any status.
        let meaning = unsafe {
            CStr::from_ptr(self.library.function::<Explain>("ncclGetErrorString").map_err(incomplete)?(status))
        };
        Err(Error::Cuda(format!("{function}: {}", meaning.to_string_lossy())))
    }
}

impl fmt::Display for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let major = self.version / 10_000;
        let minor = self.version / 100 % 100;
        write!(f, "version {major}.{minor}, at {}", self.library.path.display())
    }
}
