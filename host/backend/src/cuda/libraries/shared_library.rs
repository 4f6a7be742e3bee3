//! One loaded file of a library, and its functions.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A shared library, which is unloaded when this is dropped.
pub struct SharedLibrary {
    handle: libloading::Library,
    pub path: PathBuf,
}

impl SharedLibrary {
    /// Loads the file at `path`, or says why that failed.
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of us.
        let handle = unsafe { libloading::Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            format!("does not load ({cause})")
        })?;
        Ok(Self { handle, path: path.to_owned() })
    }

    /// Returns the path at which the system's loader finds the library `file_name`, which must define `function`.
    pub fn locate(file_name: &str, function: &str) -> Option<PathBuf> {
        let library = Self::open(Path::new(file_name)).ok()?;
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: the address is not called. `dladdr` fills `info` if it succeeds, and the name in it lasts for as long
        // as the library is loaded.
        unsafe {
            let address: *const c_void = library.function(function).ok()?;
            if libc::dladdr(address, info.as_mut_ptr()) == 0 {
                return None;
            }
            Some(OsStr::from_bytes(CStr::from_ptr(info.assume_init().dli_fname).to_bytes()).into())
        }
    }

    /// Loads the file `file_name` from the folder of the library at `path`, if there is such a file. The library's own
    /// requests for that file then get this copy, and not one from another installation on the library path.
    pub fn open_beside(path: &Path, file_name: &str) -> Result<Option<Self>, String> {
        let companion = path.with_file_name(file_name);
        if !companion.exists() {
            return Ok(None);
        }
        Self::open(&companion).map(Some)
    }

    /// Looks a function up.
    ///
    /// # Safety
    /// `F` is the function's type, and the function is not called after `self` is dropped.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| format!("has no {name}"))
    }
}

/// Calls a function of a [`SharedLibrary`] that returns a status, given each argument with its type. It returns that
/// status, or an error if the library has no such function.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*)) => {
        $library
            .function::<unsafe extern "C" fn($($kind),*) -> std::ffi::c_int>(stringify!($name))
            .map(|function| function($($argument),*))
    };
}
pub(super) use call;

/// Refuses a library that did not answer a simple question, such as one about its version.
pub fn check_answer(status: Result<i32, String>) -> Result<(), String> {
    match status? {
        0 => Ok(()),
        status => Err(format!("does not answer (status {status})")),
    }
}
