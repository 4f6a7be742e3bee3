//! Chooses a copy of NVRTC for a GPU's architecture, and calls it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::{fmt, ptr};

use super::search::{Fit, Names, choose};
use super::shared_library::{SharedLibrary, call, check_answer};
use super::version::{Architecture, Version};
use super::{Library, driver};
use crate::Error;

const NAMES: Names =
    Names { library: Library::Nvrtc, stem: "libnvrtc.so", major_versions: &[13, 12], function: "nvrtcVersion" };

/// The form of code that NVRTC makes for a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Machine code, which runs on this architecture and on later ones of the same major version.
    Cubin(Architecture),
    /// PTX, which the driver compiles for any later architecture.
    Ptx(Architecture),
}

impl Target {
    /// Chooses the best of the `supported` architectures for a GPU.
    fn for_gpu(gpu: Architecture, supported: &[Architecture]) -> Option<Self> {
        // Only the first architecture of a major version stands in for another. Some of the later ones are Tegra's,
        // whose code runs nowhere else.
        if let Some(cubin) = [gpu, gpu.first_of_major()].into_iter().find(|cubin| supported.contains(cubin)) {
            return Some(Self::Cubin(cubin));
        }
        let can_stand_in =
            |older: &Architecture| (Architecture::OLDEST..gpu).contains(older) && *older == older.first_of_major();
        supported.iter().copied().filter(can_stand_in).max().map(Self::Ptx)
    }
}

/// Writes the target as the value of NVRTC's `--gpu-architecture`.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cubin(architecture) => architecture.fmt(f),
            Self::Ptx(Architecture(number)) => write!(f, "compute_{number}"),
        }
    }
}

/// A source file as NVRTC takes it.
#[derive(Hash)]
pub struct Source {
    pub name: CString,
    pub text: CString,
}

/// A loaded copy of NVRTC.
pub struct Nvrtc {
    library: SharedLibrary,
    /// NVRTC asks the loader for its built-in headers by name, and not every copy looks in its own folder.
    _builtins: Option<SharedLibrary>,
    pub version: Version,
    /// The architecture that this copy was chosen for.
    gpu: Architecture,
    pub target: Target,
}

impl Nvrtc {
    /// Loads a copy that can compile for `gpu`. The error ends with the remedy.
    pub fn load(gpu: Architecture) -> crate::Result<Self> {
        Self::find(Some(gpu)).map_err(|problem| Library::Nvrtc.unavailable(&problem))
    }

    pub(super) fn find(gpu: Option<Architecture>) -> Result<Self, String> {
        choose(&NAMES, |path| Self::open(path, gpu))
    }

    /// Opens the copy at `path`. Without a `gpu`, it only has to compile for some GPU that fthost supports.
    fn open(path: &Path, gpu: Option<Architecture>) -> Result<(Self, Fit), String> {
        let library = SharedLibrary::open(path)?;
        let mut version = Version::new(0, 0);
        // SAFETY: the call only writes two integers.
        check_answer(unsafe {
            call!(library, nvrtcVersion(&raw mut version.major => *mut c_int, &raw mut version.minor => *mut c_int))
        })?;
        driver::check_suits(version)?;

        let supported = supported_architectures(&library)?;
        let gpu = gpu.or(supported.iter().copied().max()).unwrap_or(Architecture::OLDEST);
        let target = Target::for_gpu(gpu, &supported).ok_or_else(|| format!("cannot compile for {gpu}"))?;
        let fit = match (target, driver::version()) {
            (Target::Cubin(_), _) => Fit::Native,
            // A driver takes the cubins of any later minor version of CUDA, but not its PTX.
            (Target::Ptx(_), Ok(driver)) if driver < version => {
                return Err(format!("does not know {gpu}, and its PTX is too new for a driver for CUDA {driver}"));
            }
            (Target::Ptx(_), _) => Fit::ThroughPtx,
        };
        let builtins = SharedLibrary::open_beside(path, &format!("libnvrtc-builtins.so.{version}"))?;
        Ok((Self { library, _builtins: builtins, version, gpu, target }, fit))
    }

    /// Compiles `source`, which may include any of `headers`. The `options` must name this copy's target.
    pub fn compile(&self, source: &Source, headers: &[Source], options: &[CString]) -> crate::Result<Vec<u8>> {
        let program = Program::create(self, source, headers)?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the list has the stated length, and its strings outlive the call.
        let status = unsafe {
            call!(self.library, nvrtcCompileProgram(
                program.handle => *mut c_void, pointers.len() as c_int => c_int,
                pointers.as_ptr() => *const *const c_char
            ))
        };
        if status != Ok(0) {
            let log = program.output("nvrtcGetProgramLog")?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let name = source.name.to_string_lossy();
            let Self { target, version, .. } = self;
            return Err(Error::Cuda(format!("{name} did not compile for {target} with NVRTC {version}:\n{log}")));
        }
        match self.target {
            Target::Cubin(_) => program.output("nvrtcGetCUBIN"),
            // The text ends with a NUL, as the driver needs.
            Target::Ptx(_) => program.output("nvrtcGetPTX"),
        }
    }

    /// Turns the outcome of calling `function` into a result.
    fn check(&self, function: &str, status: Result<c_int, String>) -> crate::Result {
        check_answer(status)
            .map_err(|problem| Error::Cuda(format!("{function}: NVRTC at {} {problem}", self.library.path.display())))
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, library, gpu, target, .. } = self;
        write!(f, "version {version}, at {}", library.path.display())?;
        match target {
            Target::Cubin(architecture) if architecture == gpu => Ok(()),
            Target::Cubin(_) => write!(f, ", which is older than {gpu} and makes cubins for {target}"),
            Target::Ptx(_) => write!(f, ", which is older than {gpu} and makes PTX for {target}"),
        }
    }
}

fn supported_architectures(library: &SharedLibrary) -> Result<Vec<Architecture>, String> {
    let mut count = 0;
    // SAFETY: the first call writes one integer, and the second as many as the first has said.
    unsafe {
        check_answer(call!(library, nvrtcGetNumSupportedArchs(&raw mut count => *mut c_int)))?;
        let mut numbers = vec![0; usize::try_from(count).unwrap_or(0)];
        check_answer(call!(library, nvrtcGetSupportedArchs(numbers.as_mut_ptr() => *mut c_int)))?;
        Ok(numbers.into_iter().map(Architecture).collect())
    }
}

/// One source file inside NVRTC.
struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: *mut c_void,
}

impl<'a> Program<'a> {
    fn create(nvrtc: &'a Nvrtc, source: &'a Source, headers: &'a [Source]) -> crate::Result<Self> {
        let names: Vec<_> = headers.iter().map(|header| header.name.as_ptr()).collect();
        let texts: Vec<_> = headers.iter().map(|header| header.text.as_ptr()).collect();
        let mut handle = ptr::null_mut();
        // SAFETY: every string outlives the program, and both lists have the stated length.
        let status = unsafe {
            call!(nvrtc.library, nvrtcCreateProgram(
                &raw mut handle => *mut *mut c_void, source.text.as_ptr() => *const c_char,
                source.name.as_ptr() => *const c_char, headers.len() as c_int => c_int,
                texts.as_ptr() => *const *const c_char, names.as_ptr() => *const *const c_char
            ))
        };
        nvrtc.check("nvrtcCreateProgram", status)?;
        Ok(Self { nvrtc, handle })
    }

    /// Returns the bytes that `getter` gives. Each of NVRTC's getters has a companion whose name ends in `Size`.
    fn output(&self, getter: &str) -> crate::Result<Vec<u8>> {
        type GetSize = unsafe extern "C" fn(*mut c_void, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(*mut c_void, *mut u8) -> c_int;
        let Self { nvrtc, handle } = *self;
        let mut size = 0;
        // SAFETY: the getters of the log, the cubin and the PTX have these types, and the buffer has the size that
        // NVRTC asked for.
        unsafe {
            let get_size = nvrtc.library.function::<GetSize>(&format!("{getter}Size"));
            nvrtc.check(getter, get_size.map(|get_size| get_size(handle, &raw mut size)))?;
            let mut bytes = vec![0; size];
            nvrtc.check(getter, nvrtc.library.function::<Get>(getter).map(|get| get(handle, bytes.as_mut_ptr())))?;
            Ok(bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program was created, and nothing uses it after this.
        let _ = unsafe { call!(self.nvrtc.library, nvrtcDestroyProgram(&raw mut self.handle => *mut *mut c_void)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_gets_its_own_cubin_or_its_major_versions_or_else_the_latest_ptx() {
        let cuda_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120].map(Architecture);
        let cubin = |number| Some(Target::Cubin(Architecture(number)));
        let ptx = |number| Some(Target::Ptx(Architecture(number)));
        for (gpu, target) in [(86, cubin(86)), (103, cubin(100)), (121, cubin(120)), (110, ptx(100)), (130, ptx(120))] {
            assert_eq!(Target::for_gpu(Architecture(gpu), &cuda_12_8), target, "{gpu}");
        }
        assert_eq!(Target::for_gpu(Architecture(90), &[70, 75, 100].map(Architecture)), None);
    }
}
