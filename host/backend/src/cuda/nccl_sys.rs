//! Loads NCCL, and calls its functions by name.
//!
//! cudarc's loader never tries `libnccl.so.2`, the only name that pip's and Debian's runtime packages give the library.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use crate::{Error, Result};

pub const FILE: &str = "libnccl.so.2";

static LIBRARY: OnceLock<libloading::Library> = OnceLock::new();

/// Tries to load NCCL, and tells whether it is loaded.
pub fn is_present() -> bool {
    // SAFETY: it is NVIDIA's library, whose initialisers ask nothing of us.
    LIBRARY.get().is_some() || unsafe { libloading::Library::new(FILE) }.is_ok_and(|found| LIBRARY.set(found).is_ok())
}

/// Looks up one of NCCL's functions.
///
/// # Safety
/// `F` is the function's type in `nccl.h`.
pub unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the library is never unloaded.
    let found = LIBRARY.get().and_then(|library| unsafe { library.get::<F>(name) }.ok());
    found.map(|symbol| *symbol).ok_or_else(|| Error::Unavailable(format!("NCCL has no {name}")))
}

/// Calls a function of `nccl.h`, given each argument with its type.
macro_rules! call {
    ($name:ident($($argument:expr => $kind:ty),*)) => {
        $crate::cuda::nccl_sys::check(
            stringify!($name),
            $crate::cuda::nccl_sys::function::<unsafe extern "C" fn($($kind),*) -> c_int>(stringify!($name))?(
                $($argument),*
            ),
        )
    };
}
pub(super) use call;

/// Turns the status that the function `name` returned into a result.
pub fn check(name: &str, status: c_int) -> Result {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: it returns a constant string for any status.
    let meaning = unsafe {
        CStr::from_ptr(function::<unsafe extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?(status))
    };
    Err(Error::Cuda(format!("{name}: {}", meaning.to_string_lossy())))
}

/// Returns NCCL's version, such as 22703 for 2.27.3.
pub fn version() -> Result<c_int> {
    let mut version = 0;
    // SAFETY: it only writes an integer.
    unsafe { call!(ncclGetVersion(&raw mut version => *mut c_int)) }.map(|()| version)
}
