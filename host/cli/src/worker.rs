//! The entry points at which this binary becomes a worker, on this machine or on a Slurm node.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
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
    if let Some(gpu) = &gpu {
        restart_with(fthost_broker::missing_nccl_variables(gpu));
    }
    if writeln!(std::io::stdout(), "{greeting}").is_err() {
        return ExitCode::FAILURE;
    }
    match gpu {
        Some(gpu) => worker_main(&[], Arc::new(gpu.into_sole_user_meter())),
        None => run_local(&[]),
    }
}

/// Replaces this process with the same command under more environment variables, if there are any. Setting them in
/// place would race with the threads that NVML may have started.
fn restart_with(variables: Vec<(&str, &str)>) {
    if variables.is_empty() {
        return;
    }
    let mut command = Command::new("/proc/self/exe");
    let cause = command.arg0("fthost").args(std::env::args_os().skip(1)).envs(variables).exec();
    // The broker shows this line as a notice. The run goes on, through the host if NCCL fails.
    eprintln!("could not restart the worker with NCCL's settings for this node: {cause}");
}
