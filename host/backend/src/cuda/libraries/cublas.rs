//! Chooses the process's copy of cuBLAS, and declares the functions that are called in it.
//!
//! The functions have the names and the types of those in `cudarc::cublas::sys`, which would load a copy of its own.

use std::ffi::{c_int, c_longlong, c_void};
use std::fmt;
use std::path::Path;
use std::sync::OnceLock;

pub use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cublasStatus_t,
    cudaDataType, cudaStream_t,
};

use super::search::{Fit, Names, choose};
use super::shared_library::{SharedLibrary, call, check_answer};
use super::version::{Architecture, Version};
use super::{Library, driver, remedy};

const NAMES: Names =
    Names { library: Library::Cublas, stem: "libcublas.so", major_versions: &[13, 12], function: "cublasGetProperty" };

static CHOSEN: OnceLock<Cublas> = OnceLock::new();

/// A loaded copy of cuBLAS.
pub(super) struct Cublas {
    functions: Functions,
    library: SharedLibrary,
    /// cuBLAS does its products in cuBLASLt, which must be of the same release.
    _lt: Option<SharedLibrary>,
    version: Version,
    fit: Fit,
}

/// Chooses a copy for `gpu`, unless the process has one already. A process uses at most one GPU.
pub(super) fn load(gpu: Option<Architecture>) -> Result<&'static Cublas, String> {
    if let Some(chosen) = CHOSEN.get() {
        return Ok(chosen);
    }
    let chosen = choose(&NAMES, |path| open(path, gpu))?;
    Ok(CHOSEN.get_or_init(|| chosen))
}

fn open(path: &Path, gpu: Option<Architecture>) -> Result<(Cublas, Fit), String> {
    let lt_name = path.file_name().unwrap_or_default().to_string_lossy().replacen("libcublas", "libcublasLt", 1);
    let lt = SharedLibrary::open_beside(path, &lt_name)?;
    let library = SharedLibrary::open(path)?;
    let mut version = Version::new(0, 0);
    for (property, value) in [(0, &raw mut version.major), (1, &raw mut version.minor)] {
        // SAFETY: the call only writes an integer. These are the `libraryPropertyType`s of the two parts of a version.
        check_answer(unsafe { call!(library, cublasGetProperty(property => c_int, value => *mut c_int)) })?;
    }
    driver::check_suits(version)?;
    let knows_gpu = gpu.is_none_or(|gpu| version >= first_version_for(gpu));
    let fit = if knows_gpu { Fit::Native } else { Fit::ThroughPtx };
    Ok((Cublas { functions: Functions::of(&library)?, library, _lt: lt, version, fit }, fit))
}

/// Returns the first release that has machine code for a GPU's major version. cuBLAS has no call that tells.
fn first_version_for(gpu: Architecture) -> Version {
    match gpu.first_of_major().0 {
        ..=90 => Version::OLDEST,
        100 | 120 => Version::new(12, 8),
        _ => Version::new(13, 0),
    }
}

impl fmt::Display for Cublas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {}, at {}", self.version, self.library.path.display())?;
        if self.fit == Fit::ThroughPtx {
            write!(f, ", which is older than the GPU and may be slow; {}", remedy::advice(&[Library::Cublas]))?;
        }
        Ok(())
    }
}

/// Declares `Functions`, which has a pointer for each of the given functions, and a wrapper that calls each.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?);)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($kind),*) -> cublasStatus_t,)*
        }

        impl Functions {
            fn of(library: &SharedLibrary) -> Result<Self, String> {
                // SAFETY: the compiler holds each type to cudarc's, and `Cublas` keeps the library with the pointers.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }

        $(
            /// Calls the function of this name in the copy that `Library::Cublas.load` has chosen.
            ///
            /// # Safety
            /// The arguments are as the cuBLAS manual requires.
            #[allow(non_snake_case, clippy::too_many_arguments)]
            pub unsafe fn $name($($argument: $kind),*) -> cublasStatus_t {
                const _: unsafe fn($($kind),*) -> cublasStatus_t = cudarc::cublas::sys::$name;
                match CHOSEN.get() {
                    // SAFETY: the caller vouches for the arguments.
                    Some(cublas) => unsafe { (cublas.functions.$name)($($argument),*) },
                    None => cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED,
                }
            }
        )*
    };
}

functions! {
    fn cublasCreate_v2(handle: *mut cublasHandle_t);
    fn cublasDestroy_v2(handle: cublasHandle_t);
    fn cublasSetStream_v2(handle: cublasHandle_t, stream: cudaStream_t);
    fn cublasSetWorkspace_v2(handle: cublasHandle_t, workspace: *mut c_void, bytes: usize);
    fn cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t);
    fn cublasGemmEx(
        handle: cublasHandle_t, a_operation: cublasOperation_t, b_operation: cublasOperation_t,
        m: c_int, n: c_int, k: c_int, alpha: *const c_void,
        a: *const c_void, a_type: cudaDataType, lda: c_int,
        b: *const c_void, b_type: cudaDataType, ldb: c_int,
        beta: *const c_void, c: *mut c_void, c_type: cudaDataType, ldc: c_int,
        compute_type: cublasComputeType_t, algorithm: cublasGemmAlgo_t,
    );
    fn cublasGemmStridedBatchedEx(
        handle: cublasHandle_t, a_operation: cublasOperation_t, b_operation: cublasOperation_t,
        m: c_int, n: c_int, k: c_int, alpha: *const c_void,
        a: *const c_void, a_type: cudaDataType, lda: c_int, a_stride: c_longlong,
        b: *const c_void, b_type: cudaDataType, ldb: c_int, b_stride: c_longlong,
        beta: *const c_void, c: *mut c_void, c_type: cudaDataType, ldc: c_int, c_stride: c_longlong,
        batch: c_int, compute_type: cublasComputeType_t, algorithm: cublasGemmAlgo_t,
    );
}
