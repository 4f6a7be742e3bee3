//! A child process and its pipes: spawning it, exchanging framed messages with it, and reaping it.

use std::collections::VecDeque;
use std::io;
use std::process::{ExitStatus, Stdio};

use fthost_files::ProcessMemory;
use fthost_protocol::{FromWorker, ToWorker, WORKER_COMMAND, frame};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use crate::device::Device;

/// These variables keep CUDA's libraries within their allowances of memory, and make NCCL's all-reduce deterministic.
const GPU_ENVIRONMENT: [(&str, &str); 6] = [
    ("CUDA_MODULE_LOADING", "LAZY"),
    ("NCCL_MAX_NCHANNELS", "4"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_RUNTIME_CONNECT", "0"),
    ("NCCL_ALGO", "Ring"),
    ("NCCL_PROTO", "Simple"),
];

/// Returns the environment variables to set for a worker on a GPU. A user's own values for NCCL win.
pub(crate) fn gpu_environment() -> impl Iterator<Item = (&'static str, &'static str)> {
    GPU_ENVIRONMENT.into_iter().filter(|(name, _)| !name.starts_with("NCCL") || std::env::var_os(name).is_none())
}

/// A child process and its pipes. It is a worker, or the `srun` or `salloc` that stands for workers under Slurm.
/// If the broker's process dies, the child's input closes and the child exits.
pub(crate) struct WorkerProcess {
    pub child: Child,
    /// The signal that asks the child to end in good order.
    pub graceful_signal: Signal,
    /// The task that reads the child's standard error and returns its last lines, if that stream is piped.
    pub stderr_tail: Option<JoinHandle<String>>,
    /// The child's input, until it is closed.
    stdin: Option<ChildStdin>,
    stdout: ChildStdout,
    /// Bytes for the child. They are written while `receive` waits, so that a worker that has hung holds nothing up.
    unsent: VecDeque<u8>,
    /// Bytes that have arrived but are not yet a whole frame or line.
    received: Vec<u8>,
}

impl WorkerProcess {
    /// Starts a worker on this machine. It sees no GPU but `device`, if that is one.
    pub fn spawn_local(device: &Device) -> io::Result<Self> {
        // This path is the running binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("fthost").arg(WORKER_COMMAND);
        if let Device::Gpu(gpu) = device {
            command.env("CUDA_VISIBLE_DEVICES", &gpu.uuid).envs(gpu_environment());
        }
        Self::spawn(&mut command)
    }

    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // In a process group of its own, the child does not get the terminal's Ctrl-C, and its children die with it.
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
        let stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self {
            child,
            graceful_signal: Signal::TERM,
            stderr_tail: None,
            stdin: Some(stdin),
            stdout,
            unsent: VecDeque::new(),
            received: Vec::new(),
        })
    }

    /// Queues a message. It never blocks, since the bytes are written during [`receive`](Self::receive).
    pub fn send(&mut self, message: &ToWorker) -> io::Result<()> {
        self.unsent.extend(&frame::encode(message)?);
        Ok(())
    }

    /// Reads or writes some bytes, whichever is possible first. Returns false once the child has closed its output,
    /// or we have closed its input.
    async fn pump_pipes(&mut self) -> io::Result<bool> {
        let Some(stdin) = &mut self.stdin else { return Ok(false) };
        self.received.reserve(1 << 16);
        tokio::select! {
            read = self.stdout.read_buf(&mut self.received) => return Ok(read? > 0),
            written = stdin.write_buf(&mut self.unsent), if !self.unsent.is_empty() => match written {
                Ok(_) => {}
                // The child has ended. Its last message, or the lack of one, tells why.
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => self.unsent.clear(),
                Err(cause) => return Err(cause),
            }
        }
        Ok(true)
    }

    /// Returns the next message, or `None` once the child has closed its output. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<Option<FromWorker>> {
        loop {
            if let Some((&header, rest)) = self.received.split_first_chunk()
                && let Some(body) = rest.get(..frame::body_len(header)?).map(<[u8]>::to_vec)
            {
                self.received.drain(..header.len() + body.len());
                return frame::decode(header, body).map(Some);
            }
            if !self.pump_pipes().await? {
                return Ok(None);
            }
        }
    }

    /// Reads up to the first line that contains `marker`, and returns the rest of that line. It skips the lines before
    /// it, which a cluster's own scripts may print, so it must be called before any frame is sent.
    pub async fn line_after(&mut self, marker: &str) -> io::Result<Option<String>> {
        loop {
            while let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.received.drain(..=end).collect();
                if let Some((_, rest)) = String::from_utf8_lossy(&line).split_once(marker) {
                    return Ok(Some(rest.trim().to_owned()));
                }
            }
            if !self.pump_pipes().await? {
                return Ok(None);
            }
        }
    }

    /// Reads the child's memory, unless it has ended.
    pub fn memory(&self) -> Option<ProcessMemory> {
        ProcessMemory::of(self.child.id()?)
    }

    /// Sends `signal`, if any, to what is left of the child's process group, and closes the child's input.
    /// Returns once the child has exited and its memory is free.
    pub async fn signal_and_reap(&mut self, signal: Option<Signal>) -> io::Result<ExitStatus> {
        // Until the child is reaped, its id cannot have been given to another process.
        if let Some(signal) = signal
            && let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?))
        {
            let _ = kill_process_group(group, signal);
        }
        self.stdin = None;
        self.child.wait().await
    }
}
