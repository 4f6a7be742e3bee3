//! Slurm's own programs, as child processes.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use fthost_protocol::Event;
use fthost_types::{Error, Reason, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use crate::process::{WorkerProcess, gpu_environment};
use crate::supervisor::Supervisor;

/// For `srun` or `salloc` to give its job back.
const ENDING_DEADLINE: Duration = Duration::from_secs(10);
/// For what should take no time.
const MOMENT: Duration = Duration::from_secs(3);
const LAST_LINES: usize = 4;

/// A job's own requests are in its environment, where `srun` would take them for each step's.
const INHERITED: &str = "GPUS GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK GRES TRES_PER_TASK NTASKS_PER_GPU \
                         NTASKS_PER_NODE CPUS_PER_GPU MEM_PER_GPU LABELIO";

/// What a worker writes on its standard error becomes notices. The last of Slurm's own lines are kept for a failure.
#[expect(unsafe_code)]
pub fn launch(run: &Supervisor, program: &str, arguments: impl IntoIterator<Item = OsString>) -> Result<WorkerProcess> {
    let mut command = Command::new(program);
    command.args(arguments).envs(gpu_environment()).stderr(Stdio::piped());
    INHERITED.split_whitespace().for_each(|name| _ = command.env_remove(format!("SLURM_{name}")));
    // After SIGTERM, `salloc` can spin for ever on a child that its own handler has reaped.
    let signal = if program == "salloc" { Signal::HUP } else { Signal::TERM };
    // A request that still waits reads no input, so only a signal tells it of our death.
    // SAFETY: it makes one system call. The thread that it follows is the runtime's, which lasts to the end.
    unsafe { command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) };
    let mut worker = WorkerProcess::spawn(&mut command).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::invalid(
            Reason::NoDevice,
            format!("--launcher slurm: {program} is not on PATH; run this on one of the cluster's login nodes"),
        ),
        _ => Error::failed(Reason::Slurm, format!("{program}: {cause}")),
    })?;

    worker.stop_signal = signal;
    let observer = run.shared.options.observer.clone();
    let number = run.number;
    worker.stderr_tail = worker.child.stderr.take().map(|errors| {
        tokio::spawn(async move {
            let mut lines = BufReader::new(errors).split(b'\n');
            let mut last = VecDeque::new();
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line).trim().to_owned();
                if !["srun", "salloc", "slurm"].iter().any(|own| line.starts_with(own)) {
                    observer.event(number, &Event::Notice(line.clone()));
                }
                last.push_back(line);
                last.drain(..last.len().saturating_sub(LAST_LINES));
            }
            Vec::from(last).join("; ")
        })
    });
    Ok(worker)
}

/// Makes `srun` or `salloc` give back what it holds or waits for, and returns its last words. One that `is_done` gets
/// a moment to exit by itself, so that Slurm records a success. `id` is what `scancel` knows it by.
pub async fn end(worker: &mut WorkerProcess, is_done: bool, id: Option<&str>) -> String {
    if is_done {
        let _ = timeout(MOMENT, worker.end(None)).await;
    }
    if timeout(ENDING_DEADLINE, worker.end(Some(worker.stop_signal))).await.is_err() {
        let _ = worker.end(Some(Signal::KILL)).await;
        if let Some(id) = id {
            ask("scancel", &[id]).await;
        }
    }
    match worker.stderr_tail.take() {
        Some(reader) => timeout(MOMENT, reader).await.ok().and_then(|words| words.ok()).unwrap_or_default(),
        None => String::new(),
    }
}

async fn ask(program: &str, arguments: &[&str]) -> String {
    let answer = timeout(MOMENT, Command::new(program).args(arguments).kill_on_drop(true).output()).await;
    answer
        .ok()
        .and_then(io::Result::ok)
        .map(|output| String::from_utf8_lossy(&output.stdout).into())
        .unwrap_or_default()
}

/// Those of the user's jobs of fthost. A step has none.
pub async fn reasons_for_waiting() -> String {
    let listed = ask("squeue", &["--me", "--name=fthost", "--states=PENDING", "--noheader", "--format=%r"]).await;
    listed.lines().collect::<BTreeSet<_>>().into_iter().map(|reason| format!(" ({reason})")).collect()
}
