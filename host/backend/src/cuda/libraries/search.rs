//! Lists the copies of a library on this machine, and chooses among them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::Library;
use super::shared_library::SharedLibrary;

/// How a library's files are named.
pub struct Names {
    pub library: Library,
    /// The start of every file's name, such as `libnvrtc.so`.
    pub stem: &'static str,
    /// The versions that the system's loader is asked for, the best first.
    pub major_versions: &'static [i32],
    /// A function that every copy has.
    pub function: &'static str,
}

/// How well a copy that can be used suits the GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// The copy has machine code for the GPU.
    Native,
    /// The copy is older than the GPU, so the driver has to compile its PTX.
    ThroughPtx,
}

/// Opens each copy of a library with `open`, and returns the first that fits natively, or else the first that fits at
/// all. `open` refuses a copy with words that complete a sentence about it. The error gives every refusal.
pub fn choose<T>(names: &Names, open: impl Fn(&Path) -> Result<(T, Fit), String>) -> Result<T, String> {
    let name = names.library.name();
    let describe = |path: &Path, problem| format!("{name} at {} {problem}", path.display());
    let mut fallback = None;
    let mut refusals = Vec::new();
    for path in copies(names) {
        match open(&path) {
            Ok((copy, Fit::Native)) => return Ok(copy),
            // This copy is unloaded for now, or the next one would be bound to the files that this one depends on.
            Ok((_, Fit::ThroughPtx)) => fallback = fallback.or(Some(path)),
            Err(problem) => refusals.push(describe(&path, problem)),
        }
    }
    match fallback {
        Some(path) => open(&path).map(|(copy, _)| copy).map_err(|problem| describe(&path, problem)),
        None if refusals.is_empty() => Err(format!("{name} was not found")),
        None => Err(refusals.join("; ")),
    }
}

/// Lists each copy of a library once. Those that the user's environment selects come first.
fn copies(names: &Names) -> impl Iterator<Item = PathBuf> {
    let files_in = |folders: Vec<PathBuf>| folders.into_iter().flat_map(|folder| entries(&folder, names.stem));
    let known_to_loader = names
        .major_versions
        .iter()
        .filter_map(|major| SharedLibrary::locate(&format!("{}.{major}", names.stem), names.function));
    let mut seen = HashSet::new();
    files_in(selected_folders())
        .chain(known_to_loader)
        .chain(files_in(usual_folders()))
        .filter(move |path| fs::canonicalize(path).is_ok_and(|file| seen.insert(file)))
}

/// Returns the folder of fthost's own that libraries can be installed under, unless the user has no home folder. Each
/// folder in it is a `--target` of pip.
pub fn install_root() -> Option<PathBuf> {
    let data = match env::var_os("XDG_DATA_HOME").map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => env::home_dir()?.join(".local/share"),
    };
    Some(data.join("fthost/cuda"))
}

/// Lists the folders that the environment's variables select.
fn selected_folders() -> Vec<PathBuf> {
    let mut folders = path_list("LD_LIBRARY_PATH");
    // A toolkit's stubs are only for linking.
    folders.retain(|folder| !folder.ends_with("stubs"));
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"] {
        folders.extend(path_list(variable).iter().flat_map(|prefix| folders_under(prefix)));
    }
    folders
}

/// Lists the other folders where toolkits, system packages, pip and fthost's own advice put the libraries.
fn usual_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for target in install_root().map(|root| entries(&root, "")).unwrap_or_default() {
        folders.extend(wheel_folders(&target));
    }
    let mut prefixes = vec![PathBuf::from("/usr/local/cuda")];
    prefixes.extend(entries(Path::new("/usr/local"), "cuda-"));
    prefixes.push("/opt/cuda".into());
    // A folder of programs, such as ~/.local/bin or a virtual environment's, has `lib` beside it.
    for programs in path_list("PATH").iter().filter(|programs| programs.is_absolute()) {
        prefixes.extend(programs.parent().map(Path::to_owned));
    }
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    folders.extend(prefixes.iter().flat_map(|prefix| folders_under(prefix)));
    // The loader does not show a system package's copy while LD_LIBRARY_PATH has one of the same name.
    folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
    folders
}

/// Lists the folders of libraries in a toolkit, a Python environment or a conda environment.
fn folders_under(prefix: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for lib in [prefix.join("lib"), prefix.join("lib64")] {
        for python in entries(&lib, "python3") {
            folders.extend(wheel_folders(&python.join("site-packages")));
            folders.extend(wheel_folders(&python.join("dist-packages")));
        }
        folders.push(lib);
    }
    folders
}

/// Lists the folders of NVIDIA's wheels among Python's `packages`. CUDA 13's wheels share `nvidia/cu13/lib`, and each
/// of CUDA 12's has its own, such as `nvidia/cuda_nvrtc/lib`.
fn wheel_folders(packages: &Path) -> Vec<PathBuf> {
    let mut wheels = entries(&packages.join("nvidia"), "");
    // An environment may hold both versions. This order has `cu13` before `cublas` and `cuda_nvrtc`.
    wheels.sort();
    wheels.into_iter().map(|wheel| wheel.join("lib")).collect()
}

/// Lists the entries of `folder` whose names start with `prefix`, in falling order, which has later versions first.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// Lists the folders in an environment variable.
pub fn path_list(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter(|folder| !folder.as_os_str().is_empty()).collect()
}
