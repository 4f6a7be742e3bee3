//! The worker's own process: its threads, limits and signals.

use std::sync::atomic::{AtomicBool, Ordering};

use fthost_files::ProcessMemory;
use fthost_types::{Bytes, Error, Reason, Result, reserved_address_space};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static WARNED: AtomicBool = AtomicBool::new(false);

/// Slurm sends SIGUSR1 to warn of the end of a job's time. This makes the signal set a flag, which the next heartbeat
/// reports, and no longer end the process.
#[expect(unsafe_code)]
pub fn install_sigusr1_handler() {
    extern "C" fn note(_: libc::c_int) {
        WARNED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGUSR1, note as *const () as libc::sighandler_t) };
}

pub fn was_warned() -> bool {
    WARNED.load(Ordering::Relaxed)
}

/// Lifts the limit on a file's size for a download process. A server sets that limit to the tenant's quota, and the
/// hub's cache is no part of the quota.
pub fn lift_file_size_limit() {
    let limit = getrlimit(Resource::Fsize);
    // If the limit stays, the download reports that the disk has no room.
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

/// Starts the global thread pool. The calling thread counts as one of the `threads`.
pub fn start_threads(threads: usize) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build_global();
    pool.map_err(|cause| Error::failed(Reason::Internal, format!("could not start {threads} threads: {cause}")))
}

/// Sets `RLIMIT_DATA`, so that allocations far past the plan fail. This is the last line of defence, behind the arena and
/// the broker's watch on the worker's memory.
pub fn limit_data(planned: Bytes, threads: usize) -> Result<()> {
    let mut limit = getrlimit(Resource::Data);
    limit.current = Some((planned + reserved_address_space(threads)).0.min(limit.current.unwrap_or(u64::MAX)));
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

/// Ends the process without running its libraries' exit handlers. Those of CUDA and NCCL may wait for a lock that
/// another thread holds inside a call, and the worker would then keep its GPU's memory for ever.
#[expect(unsafe_code)]
pub fn exit_at_once(code: i32) -> ! {
    // SAFETY: `_exit` only makes the system call that ends every thread.
    unsafe { libc::_exit(code) }
}

/// The peak resident memory of this process.
pub fn peak_resident() -> Bytes {
    ProcessMemory::own().unwrap_or_default().peak
}

/// The resident memory of this process that no file backs, which leaves out its code.
pub fn allocated() -> Bytes {
    ProcessMemory::own().unwrap_or_default().allocated
}
