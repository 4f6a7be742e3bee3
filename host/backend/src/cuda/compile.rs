//! Compiles the kernels with NVRTC, and caches the result for each architecture and NVRTC version.

use std::ffi::CString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::Architecture;
use super::libraries::nvrtc::{Nvrtc, Source, Target};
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

/// The compiled kernels for one architecture.
pub struct Compiled {
    /// The version and the path of the NVRTC that was used.
    pub nvrtc: String,
    /// Each `.cu` file's name and code. The code is a cubin, or PTX if NVRTC is too old for the architecture.
    pub modules: Vec<(String, Vec<u8>)>,
}

impl Compiler {
    /// Compiles the kernels for an architecture that is given by its name, such as `sm_80` or `sm_90a`.
    pub fn compile_for_name(&self, name: &str) -> Result<Compiled> {
        let plain_name = name.strip_suffix(['a', 'f']).unwrap_or(name);
        let Some(Ok(number)) = plain_name.strip_prefix("sm_").map(str::parse) else {
            return Err(Error::Unavailable(format!("found {name:?}; expected an architecture such as sm_80")));
        };
        self.compile_variant(Architecture(number), &name[plain_name.len()..])
    }

    pub(super) fn compile(&self, architecture: Architecture) -> Result<Compiled> {
        self.compile_variant(architecture, "")
    }

    /// Compiles for `architecture`. A `suffix` selects the features that only it or only its family has.
    fn compile_variant(&self, architecture: Architecture, suffix: &str) -> Result<Compiled> {
        if architecture < Architecture::OLDEST {
            let oldest = Architecture::OLDEST;
            return Err(Error::Unavailable(format!("{architecture} is too old; {oldest} or later is needed")));
        }
        let nvrtc = Nvrtc::load(architecture)?;
        let headers = source_names(".cuh").map(|name| self.source(&name)).collect::<Result<Vec<_>>>()?;
        let target_option = format!("--gpu-architecture={}{suffix}", nvrtc.target);
        let options = [CString::new(target_option).unwrap_or_default(), c"--std=c++17".to_owned()];
        let extension = if matches!(nvrtc.target, Target::Ptx(_)) { "ptx" } else { "cubin" };

        let mut modules = Vec::new();
        for name in source_names(".cu") {
            let source = self.source(&name)?;
            let mut key = DefaultHasher::new();
            (nvrtc.version, &options, &headers, &source).hash(&mut key);
            let cache_path =
                self.cache.as_ref().map(|folder| folder.join(format!("{name}-{:016x}.{extension}", key.finish())));
            if let Some(Ok(code)) = cache_path.as_ref().map(fs::read) {
                modules.push((name, code));
                continue;
            }
            let code = nvrtc.compile(&source, &headers, &options)?;
            if let Some(path) = cache_path {
                // A cache that cannot be written only costs the time to compile.
                let _ = write_atomically(&path, &code);
            }
            modules.push((name, code));
        }
        Ok(Compiled { nvrtc: nvrtc.to_string(), modules })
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
