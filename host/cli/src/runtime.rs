//! The tokio runtime on which a command or a server's job runs.

use fthost_types::{Error, Result};

/// The limit on blocking threads for everything but `serve` and `submit`.
pub const DEFAULT_BLOCKING_THREADS: usize = 4;

/// Runs `work` to its end on a new runtime, and returns the exit code that it gives.
pub fn block_on(blocking_threads: usize, work: impl Future<Output = Result<u8>>) -> Result<u8> {
    // A guest may occupy one thread, so a second is there to supervise it.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(blocking_threads)
        .enable_all()
        .build()
        .map_err(|cause| Error::io("starting up", &cause))?;
    let result = runtime.block_on(work);
    // A stopped guest may still be blocked on its standard streams, so this does not wait. Its workers are gone.
    runtime.shutdown_background();
    result
}
