use std::collections::VecDeque;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use fthost_protocol::{Finding, FromWorker, Inspection, ToWorker, WORKER_COMMAND, frame};
use fthost_types::{Bytes, Error, Reason, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use crate::Device;

/// They keep a card's libraries within their allowances, and make NCCL's sums the same every time.
/// A user's own values for NCCL win.
const GPU_ENVIRONMENT: [(&str, &str); 6] = [
    ("CUDA_MODULE_LOADING", "LAZY"),
    ("NCCL_MAX_NCHANNELS", "4"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_RUNTIME_CONNECT", "0"),
    ("NCCL_ALGO", "Ring"),
    ("NCCL_PROTO", "Simple"),
];

pub(crate) fn gpu_environment() -> impl Iterator<Item = (&'static str, &'static str)> {
    GPU_ENVIRONMENT.into_iter().filter(|(name, _)| !name.starts_with("NCCL") || std::env::var_os(name).is_none())
}

/// Asks a worker of its own, so that nothing of CUDA is loaded here, and a crash is only an answer.
pub async fn inspect(device: &Device, inspection: Inspection) -> Result<Vec<Finding>> {
    let located = |cause| Error::io("the inspecting worker", &cause);
    let mut worker = WorkerProcess::spawn(&mut local_worker(device)).map_err(located)?;
    worker.send(&ToWorker::Inspect(inspection)).map_err(located)?;
    let answer = worker.receive().await;
    // It gets a moment to exit by itself, so that a sanitizer can finish its report.
    let _ = tokio::time::timeout(Duration::from_secs(5), worker.receive()).await;
    let status = worker.end(Some(Signal::KILL)).await.map_err(located)?;
    match answer.map_err(located)? {
        Some(FromWorker::Findings(findings)) => Ok(findings),
        Some(FromWorker::Failed(error)) => Err(error),
        _ => Err(Error::failed(Reason::WorkerLost, format!("the inspecting worker died ({status})"))),
    }
}

pub(crate) fn local_worker(device: &Device) -> Command {
    // The running binary, even if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fthost").arg(WORKER_COMMAND);
    if let Device::Card(card) = device {
        command.env("CUDA_VISIBLE_DEVICES", &card.uuid).envs(gpu_environment());
    }
    command
}

/// A process and its pipes. If this process dies, the other's input closes and it exits.
pub(crate) struct WorkerProcess {
    pub child: Child,
    /// What asks it to end in good order.
    pub stop_signal: Signal,
    /// The reader of its standard error, if that is not ours.
    pub stderr_tail: Option<JoinHandle<String>>,
    /// None once it is closed.
    input: Option<ChildStdin>,
    output: ChildStdout,
    /// They leave while `receive` waits, so that a worker that has hung holds nothing up.
    unsent: VecDeque<u8>,
    /// Bytes that have arrived but are not yet a whole frame or line.
    received: Vec<u8>,
}

impl WorkerProcess {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // In a group of its own, it does not hear the terminal's Ctrl-C, and its children die with it.
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self {
            child,
            stop_signal: Signal::TERM,
            stderr_tail: None,
            input: Some(input),
            output,
            unsent: VecDeque::new(),
            received: Vec::new(),
        })
    }

    pub fn send(&mut self, message: &ToWorker) -> io::Result<()> {
        frame::encode(message).map(|frame| self.unsent.extend(&frame))
    }

    /// Returns false once the worker has closed its output.
    async fn exchange(&mut self) -> io::Result<bool> {
        let Some(input) = &mut self.input else { return Ok(false) };
        self.received.reserve(1 << 16);
        tokio::select! {
            read = self.output.read_buf(&mut self.received) => return Ok(read? > 0),
            written = input.write_buf(&mut self.unsent), if !self.unsent.is_empty() => match written {
                // It has ended. What it said last, or its silence, tells why.
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => self.unsent.clear(),
                written => _ = written?,
            }
        }
        Ok(true)
    }

    /// None once the worker has closed its output. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<Option<FromWorker>> {
        loop {
            if let Some((&header, rest)) = self.received.split_first_chunk()
                && let Some(body) = rest.get(..frame::body_len(header)?).map(<[u8]>::to_vec)
            {
                self.received.drain(..header.len() + body.len());
                return frame::decode(header, body).map(Some);
            } else if !self.exchange().await? {
                return Ok(None);
            }
        }
    }

    /// The rest of the first line that has `word`, before any frame. A cluster's own scripts may print others first.
    pub async fn line_after(&mut self, word: &str) -> io::Result<Option<String>> {
        loop {
            while let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.received.drain(..=end).collect();
                if let Some((_, rest)) = String::from_utf8_lossy(&line).split_once(word) {
                    return Ok(Some(rest.trim().to_owned()));
                }
            }
            if !self.exchange().await? {
                return Ok(None);
            }
        }
    }

    /// A size from its `status`.
    pub fn figure(&self, key: &str) -> Option<Bytes> {
        fthost_files::kernel_figure(format!("/proc/{}/status", self.child.id()?), key)
    }

    /// Signals whatever is left of it and closes its input. Returns once it has exited and its memory is free.
    pub async fn end(&mut self, signal: Option<Signal>) -> io::Result<ExitStatus> {
        // Until the wait, its id cannot have been given to another process.
        if let Some((group, signal)) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).zip(signal) {
            let _ = kill_process_group(group, signal);
        }
        self.input = None;
        self.child.wait().await
    }
}
