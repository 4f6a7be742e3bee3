//! The system's own files, and the limits that it puts on a process.

use std::env;
use std::path::{Path, PathBuf};

use fthost_types::Bytes;
use rustix::process::{Resource, getrlimit};

/// The amount on the line that starts with `key`, in a file like `/proc/meminfo` or `memory.stat`.
pub fn kernel_figure(file: impl AsRef<Path>, key: &str) -> Option<Bytes> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut words =
        text.lines().map(str::split_whitespace).find_map(|mut words| (words.next()? == key).then_some(words))?;
    let amount: u64 = words.next()?.parse().ok()?;
    Some(Bytes(if words.next() == Some("kB") { amount.saturating_mul(1024) } else { amount }))
}

/// Where fthost keeps what it has compiled of this `kind`.
pub fn cache_folder(kind: &str) -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("fthost").join(kind))
}

/// Whether `path` is on a tmpfs, where a file takes the machine's memory.
pub fn is_in_memory(path: impl AsRef<Path>) -> bool {
    rustix::fs::statfs(path.as_ref()).is_ok_and(|file_system| file_system.f_type == libc::TMPFS_MAGIC)
}

/// Under `ulimit -v`, makes all threads share one heap. glibc would reserve 64 MiB of address space for each.
/// It must be called before any thread starts.
#[expect(unsafe_code)]
pub fn conserve_address_space() {
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: `mallopt` takes only integers, and locks what it changes.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// Makes a write past a file-size limit fail like one to a full disk, instead of killing us.
#[expect(unsafe_code)]
pub fn survive_file_size_limits() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
