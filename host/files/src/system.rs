//! The operating system's own files, such as those in `/proc`, and the resource limits that it puts on a process.

use std::env;
use std::path::{Path, PathBuf};

use fthost_types::Bytes;
use rustix::process::{Resource, getrlimit};

/// Reads one memory statistic from a file such as `/proc/meminfo` or a cgroup's `memory.stat`.
///
/// `key` is the first word of the line, with its colon if it has one. Returns `None` if the file or the line is
/// missing.
pub fn read_memory_stat(file: impl AsRef<Path>, key: &str) -> Option<Bytes> {
    parse_memory_stat(&std::fs::read_to_string(file).ok()?, key)
}

/// Finds one memory statistic in the text of such a file.
pub(crate) fn parse_memory_stat(text: &str, key: &str) -> Option<Bytes> {
    for line in text.lines() {
        let mut words = line.split_whitespace();
        if words.next() == Some(key) {
            let amount: u64 = words.next()?.parse().ok()?;
            let unit = if words.next() == Some("kB") { 1024 } else { 1 };
            return Some(Bytes(amount.saturating_mul(unit)));
        }
    }
    None
}

/// Returns the folder in the user's cache where fthost keeps compiled code of this `kind`, or `None` if the user has no
/// home folder.
pub fn cache_folder(kind: &str) -> Option<PathBuf> {
    let root = match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => env::home_dir()?.join(".cache"),
    };
    Some(root.join("fthost").join(kind))
}

/// Returns whether `path` is on a tmpfs, where files take up RAM.
pub fn is_on_tmpfs(path: impl AsRef<Path>) -> bool {
    rustix::fs::statfs(path.as_ref()).is_ok_and(|file_system| file_system.f_type == libc::TMPFS_MAGIC)
}

/// Under `ulimit -v`, makes all threads share one malloc arena. Otherwise glibc reserves 64 MiB of address space for
/// each thread. Call this before any thread starts.
#[expect(unsafe_code)]
pub fn limit_malloc_arenas() {
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: `mallopt` takes only integers, and locks what it changes.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// Ignores SIGXFSZ, so that a write past `ulimit -f` fails like one to a full disk instead of killing the process.
#[expect(unsafe_code)]
pub fn ignore_sigxfsz() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
