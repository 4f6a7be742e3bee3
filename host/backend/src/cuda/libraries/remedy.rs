//! The one command that installs missing libraries for this machine's driver.

use super::search::{install_root, path_list};
use super::version::Version;
use super::{Library, driver};

/// The latest major version of CUDA whose wheels the kernels have been compiled with.
const LATEST_CUDA: i32 = 13;

/// Says how to get `libraries`.
pub fn advice(libraries: &[Library]) -> String {
    if libraries.contains(&Library::Driver) {
        return "a working driver of version 525 or later is needed".to_owned();
    }
    let names: Vec<_> = libraries.iter().map(|library| library.name()).collect();
    format!("install {} with `{}`", names.join(" and "), install_command(libraries))
}

/// Returns a command that installs `libraries` into a folder of fthost's own.
///
/// A plain `pip install` would not do: a system's Python refuses it, and in an environment it would replace the exact
/// versions that PyTorch requires.
fn install_command(libraries: &[Library]) -> String {
    // Without a usable driver, it names the oldest version, which works with whichever driver is installed later.
    let cuda = driver::version().map_or(Version::OLDEST.major, |driver| driver.major.min(LATEST_CUDA));
    let mut words = vec![installer().to_owned(), "--upgrade".to_owned()];
    if let Some(root) = install_root() {
        // pip empties the `nvidia` folder of a target that it upgrades, so each command has a target of its own.
        let names: Vec<_> = libraries.iter().map(|library| library.name().to_lowercase()).collect();
        let target = root.join(format!("{}-cu{cuda}", names.join("-")));
        words.extend(["--target".to_owned(), shell_word(&target.to_string_lossy())]);
    }
    words.extend(libraries.iter().filter_map(|library| requirement(*library, cuda)).map(|text| shell_word(&text)));
    words.join(" ")
}

/// Returns the start of a command that installs wheels, for a program that this machine has, if it has any.
fn installer() -> &'static str {
    let folders = path_list("PATH");
    let installers = [("pip", "pip install"), ("pip3", "pip3 install"), ("uv", "uv pip install")];
    let present = installers.iter().find(|(program, _)| folders.iter().any(|folder| folder.join(program).is_file()));
    present.map_or("python3 -m pip install", |(_, command)| command)
}

/// Names the wheel of a library for a major version of CUDA. Since CUDA 13, only NCCL has that version in its name.
fn requirement(library: Library, cuda: i32) -> Option<String> {
    let package = match library {
        Library::Driver => return None,
        Library::Nvrtc => "nvidia-cuda-nvrtc",
        Library::Cublas => "nvidia-cublas",
        Library::Nccl => "nvidia-nccl",
    };
    if cuda == 12 || library == Library::Nccl {
        Some(format!("{package}-cu{cuda}"))
    } else {
        Some(format!("{package}=={cuda}.*"))
    }
}

/// Quotes `text` if a shell would not take it as it is.
fn shell_word(text: &str) -> String {
    if text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
