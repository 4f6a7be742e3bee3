//! Runs Slurm's own programs as child processes: `srun`, `salloc`, `squeue` and `scancel`.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use fthost_types::{Error, Reason, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{ChildStderr, Command};
use tokio::time::timeout;

use crate::observer::RunObserver;
use crate::process::{WorkerProcess, gpu_environment};

/// How long `srun` or `salloc` gets to give its job back.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for something that should take no time.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
/// How many of the last lines of a program's standard error are kept, to explain a failure.
const STDERR_TAIL_LINES: usize = 4;

/// These `SLURM_*` variables hold the enclosing job's own requests. They are removed, since `srun` would take them
/// for the requests of each step.
const INHERITED_REQUESTS: &str = "GPUS GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK GRES TRES_PER_TASK NTASKS_PER_GPU \
                                  NTASKS_PER_NODE CPUS_PER_GPU MEM_PER_GPU LABELIO";

/// A program that asks Slurm for resources, and holds them while it runs.
#[derive(Clone, Copy)]
pub(super) enum Program {
    Srun,
    Salloc,
}

impl Program {
    fn name(self) -> &'static str {
        match self {
            Self::Srun => "srun",
            Self::Salloc => "salloc",
        }
    }

    /// The signal that makes the program give its resources back and exit.
    fn graceful_signal(self) -> Signal {
        match self {
            Self::Srun => Signal::TERM,
            // After SIGTERM, `salloc` can spin for ever on a child that its own handler has reaped.
            Self::Salloc => Signal::HUP,
        }
    }
}

/// Starts `program`. What a worker writes on its standard error goes to `observer` as notices.
#[expect(unsafe_code)]
pub(super) fn spawn(
    program: Program,
    arguments: impl IntoIterator<Item = OsString>,
    observer: &RunObserver,
) -> Result<WorkerProcess> {
    let name = program.name();
    let mut command = Command::new(name);
    command.args(arguments).envs(gpu_environment()).stderr(Stdio::piped());
    for request in INHERITED_REQUESTS.split_whitespace() {
        command.env_remove(format!("SLURM_{request}"));
    }
    let signal = program.graceful_signal();
    // A request that still waits in the queue reads no input, so only a signal tells it that the broker has died.
    // SAFETY: the closure makes one system call. The parent thread whose death it watches is the runtime's, which
    // lasts to the end.
    unsafe { command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) };
    let mut process = WorkerProcess::spawn(&mut command).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::invalid(
            Reason::NoDevice,
            format!("--launcher slurm: {name} is not on PATH; run this on one of the cluster's login nodes"),
        ),
        _ => Error::failed(Reason::Slurm, format!("{name}: {cause}")),
    })?;

    process.graceful_signal = signal;
    if let Some(stderr) = process.child.stderr.take() {
        process.stderr_tail = Some(tokio::spawn(forward_stderr(stderr, observer.clone())));
    }
    Ok(process)
}

/// Turns each line that is not Slurm's own into a notice. Returns the last lines of either kind when the stream ends.
async fn forward_stderr(stderr: ChildStderr, observer: RunObserver) -> String {
    let mut lines = BufReader::new(stderr).split(b'\n');
    let mut tail = VecDeque::new();
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        let is_from_slurm = ["srun", "salloc", "slurm"].iter().any(|prefix| line.starts_with(prefix));
        if !is_from_slurm {
            observer.notice(line.clone());
        }
        tail.push_back(line);
        if tail.len() > STDERR_TAIL_LINES {
            tail.pop_front();
        }
    }
    Vec::from(tail).join("; ")
}

/// Makes `srun` or `salloc` give back what it holds or waits for, and returns the last lines of its standard error.
///
/// A process that `has_succeeded` first gets a moment to exit by itself, so that Slurm records a success.
/// `id` is the job or step to pass to `scancel` if the process has to be killed.
pub(crate) async fn terminate(process: &mut WorkerProcess, has_succeeded: bool, id: Option<&str>) -> String {
    if has_succeeded {
        let _ = timeout(SHORT_TIMEOUT, process.signal_and_reap(None)).await;
    }
    if timeout(TERMINATION_TIMEOUT, process.signal_and_reap(Some(process.graceful_signal))).await.is_err() {
        let _ = process.signal_and_reap(Some(Signal::KILL)).await;
        if let Some(id) = id {
            output_of("scancel", &[id]).await;
        }
    }
    if let Some(reader) = process.stderr_tail.take()
        && let Ok(Ok(tail)) = timeout(SHORT_TIMEOUT, reader).await
    {
        return tail;
    }
    String::new()
}

/// Runs a short command and returns its standard output, which is empty if the command could not run or was slow.
async fn output_of(program: &str, arguments: &[&str]) -> String {
    match timeout(SHORT_TIMEOUT, Command::new(program).args(arguments).kill_on_drop(true).output()).await {
        Ok(Ok(output)) => String::from_utf8_lossy(&output.stdout).into(),
        _ => String::new(),
    }
}

/// Returns Slurm's reasons for keeping the user's fthost jobs in the queue, each as ` (Reason)`. A step has none.
pub(crate) async fn pending_reasons() -> String {
    let arguments = ["--me", "--name=fthost", "--states=PENDING", "--noheader", "--format=%r"];
    let listing = output_of("squeue", &arguments).await;
    let reasons: BTreeSet<_> = listing.lines().collect();
    reasons.into_iter().map(|reason| format!(" ({reason})")).collect()
}

/// The error for a request that Slurm did not fulfil. `action` completes the words "Slurm did not".
pub(super) fn start_error(action: &str, stderr_tail: &str) -> Error {
    let mut message = format!("Slurm did not {action}: {stderr_tail}");
    let lacks_processors = ["More processors", "temporarily disabled"].iter().any(|sign| stderr_tail.contains(sign));
    if lacks_processors {
        message.push_str(". Each worker takes whole cores for its --threads; lower that, or give the job more");
    }
    Error::failed(Reason::Slurm, message)
}
