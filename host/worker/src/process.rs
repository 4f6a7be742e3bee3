//! The worker's own process: its threads, limits and signals.

use std::sync::atomic::{AtomicBool, Ordering};

use fthost_types::{Bytes, Error, Reason, Result, untouched_allowance};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static WARNED: AtomicBool = AtomicBool::new(false);

/// Makes SIGUSR1, with which Slurm warns of the end of a job's time, a thing to report and not the end.
#[expect(unsafe_code)]
pub fn hear_warnings() {
    extern "C" fn note(_: libc::c_int) {
        WARNED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGUSR1, note as *const () as libc::sighandler_t) };
}

pub fn was_warned() -> bool {
    WARNED.load(Ordering::Relaxed)
}

/// A job's limit is its tenant's quota, of which the hub's cache is no part.
pub fn lift_file_size_limit() {
    let limit = getrlimit(Resource::Fsize);
    // If it stays, the download says that there is no room.
    let _ = setrlimit(Resource::Fsize, Rlimit { current: limit.maximum, ..limit });
}

/// Makes the allocator return every large block to the system when it is freed.
///
/// By default glibc keeps freed blocks of up to 32 MiB in its heap. A dataset's page or batch that was freed would
/// then stay resident beside the next one, which no plan counts.
#[expect(unsafe_code)]
pub fn return_large_blocks() {
    // SAFETY: `mallopt` only sets parameters of the allocator, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Starts the threads, of which the caller's is one.
pub fn start_threads(threads: usize) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build_global();
    pool.map_err(|cause| Error::failed(Reason::Internal, format!("could not start {threads} threads: {cause}")))
}

/// The last line of defence, behind the arena and the supervisor: allocations far past the plan fail.
pub fn limit_data(planned: Bytes, threads: usize) -> Result<()> {
    let mut limit = getrlimit(Resource::Data);
    limit.current = Some((planned + untouched_allowance(threads)).0.min(limit.current.unwrap_or(u64::MAX)));
    setrlimit(Resource::Data, limit).map_err(|cause| Error::io("RLIMIT_DATA", &cause.into()))
}

/// Unmaps the pages of code that have been read so far. Those still in use come back from the file.
///
/// The kernel maps up to 2 MiB around each page that is touched, so code that has done its work would fill the
/// process allowance.
#[expect(unsafe_code)]
pub fn release_code() {
    // The linker defines both.
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let start = &raw const __executable_start;
    let end = &raw const etext;
    // SAFETY: these pages are a part of our file that is never written to.
    unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED) };
}

/// The most that this process has had resident.
pub fn peak_resident() -> Bytes {
    fthost_files::kernel_figure("/proc/self/status", "VmHWM:").unwrap_or_default()
}

pub fn allocated() -> Bytes {
    fthost_files::kernel_figure("/proc/self/status", "RssAnon:").unwrap_or_default()
}
