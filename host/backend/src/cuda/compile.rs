//! Compiles the kernels with NVRTC, and caches the result for each architecture and NVRTC version.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use cudarc::nvrtc::{result, sys};

use super::Library;
use crate::{Error, Result};

/// The built-in sources. Each `.cu` file is compiled by itself, and may include any `.cuh` file.
#[derive(rust_embed::Embed)]
#[folder = "kernels"]
#[include = "*.cu"]
#[include = "*.cuh"]
struct BuiltIn;

/// Lists the built-in sources whose names end in `suffix`.
fn source_names(suffix: &str) -> impl Iterator<Item = String> {
    BuiltIn::iter().filter(move |name| name.ends_with(suffix)).map(String::from)
}

/// Where the kernels' sources come from, and where their cubins are cached.
#[derive(Clone, Debug, Default)]
pub struct Compiler {
    /// Files in here replace the built-in ones of the same name.
    pub kernel_folder: Option<PathBuf>,
    /// Where compiled kernels are kept, if anywhere.
    pub cache: Option<PathBuf>,
}

fn failed(call: &str) -> impl Fn(result::NvrtcError) -> Error {
    move |cause| Error::Cuda(format!("{call}: {:?}", cause.0))
}

/// A source file as NVRTC takes it.
#[derive(Hash)]
struct Source {
    name: CString,
    text: CString,
}

impl Compiler {
    /// Returns each `.cu` file's name and cubin, for an architecture such as `sm_80`.
    pub fn cubins(&self, architecture: &str) -> Result<Vec<(String, Vec<u8>)>> {
        Library::Nvrtc.load()?;
        let mut version = [0; 2];
        // SAFETY: both pointers are to integers.
        unsafe { sys::nvrtcVersion(&raw mut version[0], &raw mut version[1]) }
            .result()
            .map_err(failed("nvrtcVersion"))?;
        let headers = source_names(".cuh").map(|name| self.source(&name)).collect::<Result<Vec<_>>>()?;
        let options = [format!("--gpu-architecture={architecture}"), "--std=c++17".to_owned()];

        let mut cubins = Vec::new();
        for name in source_names(".cu") {
            let source = self.source(&name)?;
            let mut key = DefaultHasher::new();
            (version, &options, &headers, &source).hash(&mut key);
            let cache_path =
                self.cache.as_ref().map(|folder| folder.join(format!("{name}-{:016x}.cubin", key.finish())));
            if let Some(Ok(cubin)) = cache_path.as_ref().map(fs::read) {
                cubins.push((name, cubin));
                continue;
            }
            let cubin = compile(&source, &headers, &options)?;
            if let Some(path) = cache_path {
                // A cache that cannot be written only costs the time to compile.
                let _ = write_atomically(&path, &cubin);
            }
            cubins.push((name, cubin));
        }
        Ok(cubins)
    }

    /// Reads a source file from `kernel_folder` if it is there, and otherwise takes the built-in text.
    fn source(&self, name: &str) -> Result<Source> {
        let unreadable =
            |cause: &dyn std::fmt::Display| Error::Unavailable(format!("the kernel source {name}: {cause}"));
        let text = match &self.kernel_folder {
            Some(folder) if !folder.is_dir() => {
                return Err(unreadable(&format_args!("{} is not a folder", folder.display())));
            }
            Some(folder) if folder.join(name).exists() => {
                fs::read(folder.join(name)).map_err(|cause| unreadable(&cause))?
            }
            _ => BuiltIn::get(name).ok_or_else(|| unreadable(&"it is not built in"))?.data.into_owned(),
        };
        let c_string = |bytes: Vec<u8>| CString::new(bytes).map_err(|cause| unreadable(&cause));
        Ok(Source { name: c_string(name.into())?, text: c_string(text)? })
    }
}

/// Writes the file whole or not at all, because the driver does not check the length of a cubin.
fn write_atomically(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(cubin)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created, and nothing uses it after this.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

fn compile(Source { name, text }: &Source, headers: &[Source], options: &[String]) -> Result<Vec<u8>> {
    let names: Vec<_> = headers.iter().map(|header| header.name.as_ptr()).collect();
    let texts: Vec<_> = headers.iter().map(|header| header.text.as_ptr()).collect();
    let mut created = ptr::null_mut();
    let mut size = 0;
    // SAFETY: every string outlives the program, both lists have the stated length, and the
    // cubin's buffer has the size that NVRTC asked for.
    unsafe {
        sys::nvrtcCreateProgram(
            &raw mut created,
            text.as_ptr(),
            name.as_ptr(),
            names.len() as i32,
            texts.as_ptr(),
            names.as_ptr(),
        )
        .result()
        .map_err(failed("nvrtcCreateProgram"))?;
        let program = Program(created);
        if let Err(cause) = result::compile_program(program.0, options) {
            let log = result::get_program_log(program.0).map_err(failed("nvrtcGetProgramLog"))?;
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
            return Err(Error::Cuda(format!(
                "{} did not compile with {}: {:?}\n{log}",
                name.to_string_lossy(),
                options[0],
                cause.0
            )));
        }
        sys::nvrtcGetCUBINSize(program.0, &raw mut size).result().map_err(failed("nvrtcGetCUBINSize"))?;
        let mut cubin = vec![0_u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(failed("nvrtcGetCUBIN"))?;
        Ok(cubin)
    }
}
