use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use fthost_protocol::{Bytes, Error, Finding, FromWorker, Inspection, Result, ToWorker, WORKER_COMMAND, frame};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::Device;

/// Asks a worker of its own, so that nothing of CUDA is loaded here, and a crash is only an answer.
pub async fn inspect(device: &Device, inspection: Inspection) -> Result<Vec<Finding>> {
    let located = |cause| Error::io("the inspecting worker", &cause);
    let mut worker = Worker::spawn(device).map_err(located)?;
    worker.send(&ToWorker::Inspect(inspection)).await.map_err(located)?;
    let answer = worker.receive().await;
    // It gets a moment to exit by itself, so that a sanitizer can finish its report.
    let _ = tokio::time::timeout(Duration::from_secs(5), worker.receive()).await;
    let status = worker.reap().await.map_err(located)?;
    match answer.map_err(located)? {
        Some(FromWorker::Findings(findings)) => Ok(findings),
        Some(FromWorker::Failed(error)) => Err(error),
        _ => Err(Error::failed("worker-lost", format!("the inspecting worker died ({status})"))),
    }
}

/// A worker process and its pipes. If this process dies, the worker's input closes and it exits.
pub(crate) struct Worker {
    child: Child,
    input: ChildStdin,
    output: ChildStdout,
    /// Bytes that have arrived but are not yet a whole frame.
    received: Vec<u8>,
}

impl Worker {
    pub fn spawn(device: &Device) -> io::Result<Self> {
        // The running binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("fthost").arg(WORKER_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped());
        if let Device::Card(card) = device {
            // Loading all of cuBLAS's kernels at once would pass the context's allowance.
            command.env("CUDA_VISIBLE_DEVICES", &card.uuid).env("CUDA_MODULE_LOADING", "LAZY");
        }
        // In a group of its own, it does not hear the terminal's Ctrl-C, and its children die with it.
        let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { child, input, output, received: Vec::new() })
    }

    pub async fn send(&mut self, message: &ToWorker) -> io::Result<()> {
        match self.input.write_all(&frame::encode(message)?).await {
            // It has ended. What it said last, or its silence, tells why.
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written,
        }
    }

    /// None once the worker has closed its output. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<Option<FromWorker>> {
        loop {
            if let Some((header, rest)) = self.received.split_first_chunk()
                && let Some(body) = rest.get(..frame::body_len(*header)?)
            {
                let (message, len) = (frame::decode(body), header.len() + body.len());
                self.received.drain(..len);
                return message.map(Some);
            }
            self.received.reserve(4096);
            if self.output.read_buf(&mut self.received).await? == 0 {
                return Ok(None);
            }
        }
    }

    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// What it has allocated. Pages of code are left out: how many the kernel maps is not the
    /// worker's doing, and no reason to kill it.
    pub fn allocated(&self) -> Option<Bytes> {
        fthost_files::kernel_figure(format!("/proc/{}/status", self.child.id()?), "RssAnon:")
    }

    pub fn peak_resident(&self) -> Option<Bytes> {
        fthost_files::kernel_figure(format!("/proc/{}/status", self.child.id()?), "VmHWM:")
    }

    /// Kills whatever is left of it, and returns once its memory is free.
    pub async fn reap(&mut self) -> io::Result<ExitStatus> {
        // Until the wait, its id cannot have been given to another process.
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        self.child.wait().await
    }
}
