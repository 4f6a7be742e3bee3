//! Finds NVIDIA's libraries at run time, so that one binary serves machines with and without them.
//!
//! A machine often has several copies of a library, and only some of them suit its driver and its GPU. cudarc's loader
//! takes the first file of a fitting name, so it loads only the driver, of which a machine has one. The other libraries
//! are opened by their paths, and called through those handles.

pub mod cublas;
mod driver;
pub mod nccl;
pub mod nvrtc;
mod remedy;
mod search;
mod shared_library;
mod version;

pub use self::version::Architecture;
use crate::{Error, Result};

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
    pub fn name(self) -> &'static str {
        match self {
            Self::Driver => "the NVIDIA driver",
            Self::Nvrtc => "NVRTC",
            Self::Cublas => "cuBLAS",
            Self::Nccl => "NCCL",
        }
    }

    /// Loads a copy of the library that suits the driver, and the GPU's `architecture` if that is given. It returns the
    /// copy's version and path, or else an error that ends with the remedy.
    pub fn load(self, architecture: Option<Architecture>) -> Result<String> {
        self.describe(architecture).map_err(|problem| self.unavailable(&problem))
    }

    /// Loads the libraries without which no GPU can be used, as [`load`](Self::load) does. Every error has the same
    /// command, which installs all that is missing.
    pub fn load_needed(architecture: Option<Architecture>) -> Vec<(Self, Result<String>)> {
        let mut results = vec![(Self::Driver, Self::Driver.load(architecture))];
        let found = [Self::Nvrtc, Self::Cublas].map(|library| (library, library.describe(architecture)));
        let missing: Vec<_> = found.iter().filter(|(_, found)| found.is_err()).map(|(library, _)| *library).collect();
        for (library, found) in found {
            let with_remedy = |problem| Error::Unavailable(format!("{problem}; {}", remedy::advice(&missing)));
            results.push((library, found.map_err(with_remedy)));
        }
        results
    }

    /// Loads the library and describes it, or says what is wrong with the copies that there are.
    fn describe(self, architecture: Option<Architecture>) -> std::result::Result<String, String> {
        match self {
            Self::Driver => driver::version().map(|version| format!("for CUDA {version}")),
            Self::Nvrtc => nvrtc::Nvrtc::find(architecture).map(|nvrtc| nvrtc.to_string()),
            Self::Cublas => cublas::load(architecture).map(ToString::to_string),
            Self::Nccl => nccl::load().map(ToString::to_string),
        }
    }

    /// Makes the error for a `problem` with this library.
    fn unavailable(self, problem: &str) -> Error {
        Error::Unavailable(format!("{problem}; {}", remedy::advice(&[self])))
    }
}
