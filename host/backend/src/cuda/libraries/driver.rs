//! Loads the driver's library, whose version bounds those of the others.

use cudarc::driver::sys;

use super::version::Version;

/// Returns the newest version of CUDA that the driver supports, or says why the driver cannot be used. cudarc panics
/// on a library that is missing, so this must come before any other call to the driver.
pub fn version() -> Result<Version, String> {
    // SAFETY: it only opens NVIDIA's library, whose initialisers ask nothing of us.
    if !unsafe { sys::is_culib_present() } {
        return Err("the NVIDIA driver was not found".to_owned());
    }
    let mut number = 0;
    // SAFETY: the library is present, and the call only writes an integer.
    if unsafe { sys::cuDriverGetVersion(&raw mut number) }.result().is_err() {
        return Err("the NVIDIA driver does not answer, as when a toolkit's `stubs` is on LD_LIBRARY_PATH".to_owned());
    }
    let version = Version::new(number / 1000, number % 1000 / 10);
    if version < Version::OLDEST {
        return Err(format!("the NVIDIA driver is for CUDA {version}, which is too old"));
    }
    Ok(version)
}

/// Refuses a library that was built for a later major version of CUDA than the driver's. Within one major version,
/// any library runs on any driver. Without a usable driver nothing is refused, since kernels can still be compiled.
pub fn check_supports(major: i32) -> Result<(), String> {
    match version() {
        Ok(driver) if driver.major < major => {
            Err(format!("is for CUDA {major}, and the driver only for CUDA {}", driver.major))
        }
        _ => Ok(()),
    }
}

/// Refuses a version of NVRTC or cuBLAS that is too old for fthost, or too new for the driver.
pub fn check_suits(version: Version) -> Result<(), String> {
    if version < Version::OLDEST {
        return Err(format!("is for CUDA {}, which is too old", version.major));
    }
    check_supports(version.major)
}
