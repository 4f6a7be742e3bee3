//! The entry points at which this binary becomes a worker, on this machine or on a Slurm node.

use std::ffi::OsStr;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use fthost_worker::{install_sigusr1_handler, peak_resident, worker_main};

/// Runs a worker whose peak memory is that of its own process.
pub fn run_local(arguments: &[String]) -> ExitCode {
    worker_main(arguments, Arc::new(peak_resident))
}

/// Runs a worker that `srun` started. No broker on its node measures its GPU memory, so it does that itself.
pub fn run_on_slurm_node(folder: &OsStr, device_kind: &str) -> ExitCode {
    install_sigusr1_handler();
    let (greeting, gpu) = fthost_broker::node_handshake(folder.as_ref(), device_kind == "cuda");
    if writeln!(std::io::stdout(), "{greeting}").is_err() {
        return ExitCode::FAILURE;
    }
    match gpu {
        Some(gpu) => worker_main(&[], Arc::new(move || gpu.memory_used_by(std::process::id()).unwrap_or_default())),
        None => run_local(&[]),
    }
}
