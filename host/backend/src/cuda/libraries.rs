//! Finds NVIDIA's libraries at run time, so that one binary serves machines with and without them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use cudarc::{cublas, driver, nvrtc};

use super::nccl_sys;
use crate::{Error, Result};

/// The oldest CUDA version that has every call that we make.
const OLDEST_CUDA: i32 = 12;

const FROM_PIP: &str = "get it with `pip install \"nvidia-cuda-nvrtc==13.*\" \"nvidia-cublas==13.*\"` or the CUDA 13 toolkit, \
                        or put its folder on LD_LIBRARY_PATH";

/// One of NVIDIA's shared libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Driver,
    Nvrtc,
    Cublas,
    /// Only a data parallel run on several GPUs uses NCCL, and it can do without.
    Nccl,
}

impl Library {
    /// The libraries without which no GPU can be used.
    pub const NEEDED: [Self; 3] = [Self::Driver, Self::Nvrtc, Self::Cublas];

    pub fn name(self) -> &'static str {
        match self {
            Self::Driver => "the NVIDIA driver",
            Self::Nvrtc => "NVRTC",
            Self::Cublas => "cuBLAS",
            Self::Nccl => "NCCL",
        }
    }

    /// Loads the library, checks its version, and says where it was found. cudarc panics on a library that is missing,
    /// so this must come before any other use.
    pub fn load(self) -> Result<String> {
        let name = self.name();
        let place = self.find()?;
        let unsuitable = |why: String| Err(Error::Unavailable(format!("{name} {place} {why}")));
        if self == Self::Nccl {
            let unanswered = |cause| Error::Unavailable(format!("{name} {place} does not answer: {cause}"));
            let version = nccl_sys::version().map_err(unanswered)?;
            return Ok(format!("version {}.{}, {place}", version / 10_000, version / 100 % 100));
        }
        let Some(major) = self.major_version() else {
            return unsuitable("does not answer; is it a toolkit's stub?".to_owned());
        };
        let driver = Self::Driver.find().ok().and_then(|_| Self::Driver.major_version());
        match driver {
            _ if major < OLDEST_CUDA => {
                unsuitable(format!("is for CUDA {major}, which is too old; replace it with one for CUDA 13"))
            }
            Some(driver) if driver < major => unsuitable(format!(
                "is for CUDA {major}, and the driver only for {driver}; install driver 580 or later"
            )),
            _ => Ok(format!("for CUDA {major}, {place}")),
        }
    }

    /// Asks the library for its major CUDA version. `find` must have succeeded.
    fn major_version(self) -> Option<i32> {
        let mut version = 0;
        let mut minor = 0;
        // SAFETY: the library is present, and each call only writes integers.
        unsafe {
            match self {
                Self::Driver => {
                    driver::sys::cuDriverGetVersion(&raw mut version).result().ok().map(|()| version / 1000)
                }
                Self::Nvrtc => {
                    nvrtc::sys::nvrtcVersion(&raw mut version, &raw mut minor).result().ok().map(|()| version)
                }
                Self::Cublas => {
                    let major = cublas::sys::libraryPropertyType::MAJOR_VERSION;
                    cublas::sys::cublasGetProperty(major, &raw mut version).result().ok().map(|()| version)
                }
                Self::Nccl => None,
            }
        }
    }

    /// Loads the library from the library path or from one of `folders`, and says where it was.
    fn find(self) -> Result<String> {
        // Each of `files` needs the ones before it, and would not look for them in its own folder.
        let (is_present, files, remedy): (unsafe fn() -> bool, &[&str], _) = match self {
            Self::Driver => (driver::sys::is_culib_present, &[], "install version 580 or later"),
            Self::Nvrtc => (nvrtc::sys::is_culib_present, &["libnvrtc-builtins.so.13", "libnvrtc.so.13"], FROM_PIP),
            Self::Cublas => (cublas::sys::is_culib_present, &["libcublasLt.so.13", "libcublas.so.13"], FROM_PIP),
            Self::Nccl => (nccl_sys::is_present, &[nccl_sys::FILE], "get it with `pip install nvidia-nccl-cu13`"),
        };
        // SAFETY: it only opens NVIDIA's library, whose initialisers ask nothing of us.
        let is_present = || unsafe { is_present() };
        if is_present() {
            return Ok("on the library path".to_owned());
        }
        let found = folders().find(|folder| files.iter().all(|file| preload(folder, file)) && is_present());
        let missing = || Error::Unavailable(format!("{} was not found; {remedy}", self.name()));
        found.map(|folder| format!("in {}", folder.display())).ok_or_else(missing)
    }
}

/// Lists the entries of `folder` whose names start with `prefix`.
fn entries(folder: PathBuf, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path())
}

/// Lists the folders where toolkits and pip put the libraries.
fn folders() -> impl Iterator<Item = PathBuf> {
    let named = |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = named(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into()]).map(|root| root.join("lib64"));
    // A folder of programs, such as ~/.local/bin or a virtual environment's, has `lib` beside it.
    let programs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let beside_programs =
        programs.into_iter().filter(|bin| bin.is_absolute()).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = named(["VIRTUAL_ENV", "CONDA_PREFIX"])
        .chain(beside_programs)
        .chain(env::home_dir().map(|home| home.join(".local")));
    toolkits.chain(prefixes.flat_map(|prefix| {
        let packages = |python: PathBuf| {
            [("site", "cu13"), ("dist", "cu13"), ("site", "nccl"), ("dist", "nccl")]
                .map(|(kind, package)| python.join(format!("{kind}-packages/nvidia/{package}/lib")))
        };
        entries(prefix.join("lib"), "python3").flat_map(packages).chain([prefix.join("lib")])
    }))
}

/// Loads a library for good. Later requests for it by name then find this one.
fn preload(folder: &Path, prefix: &str) -> bool {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of us.
    entries(folder.to_owned(), prefix)
        .any(|path| unsafe { libloading::Library::new(path) }.map(std::mem::forget).is_ok())
}
