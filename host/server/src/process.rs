//! The server's handle on a job's process: spawning it, exchanging messages with it, and waiting until it is gone.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::api::Stream;
use crate::job_protocol::{EXIT_FILE, Heartbeat, JOB_COMMAND, JobExit, JobMessage, JobSpec, LOCK_FILE};
use crate::limits;

pub struct JobProcess {
    child: Child,
    from_job: Lines<BufReader<OwnedReadHalf>>,
    to_job: OwnedWriteHalf,
    /// The exit that the job has reported, once [`receive_until_exit`](Self::receive_until_exit) has read it.
    pub reported_exit: Option<JobExit>,
}

impl JobProcess {
    /// Spawns a job's process with `folder` as its working directory, and sends it `spec`.
    pub async fn spawn(folder: &Path, spec: &JobSpec) -> io::Result<Self> {
        let (server_end, job_end) = std::os::unix::net::UnixStream::pair()?;
        // This path is the running binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("fthost").arg(JOB_COMMAND).current_dir(folder).stdin(OwnedFd::from(job_end));
        // The job writes its logs itself, so a flood costs the server nothing, and a crash of the server loses no line.
        command.stdout(open_log(folder, Stream::Stdout)?).stderr(open_log(folder, Stream::Stderr)?);
        // In a process group of its own, the job does not receive the terminal's Ctrl-C.
        let child = command.process_group(0).kill_on_drop(true).spawn()?;
        // This closes the server's copy of `job_end`, so that the socket reaches its end when the job exits.
        drop(command);

        server_end.set_nonblocking(true)?;
        let (from_job, to_job) = UnixStream::from_std(server_end)?.into_split();
        let mut process = Self { child, from_job: BufReader::new(from_job).lines(), to_job, reported_exit: None };
        process.send(spec).await;
        Ok(process)
    }

    /// Reads the job's messages until its process has exited. It is cancel safe: dropping the future loses no message.
    pub async fn receive_until_exit(&mut self, mut on_heartbeat: impl FnMut(Heartbeat)) {
        while let Ok(Some(line)) = self.from_job.next_line().await {
            match serde_json::from_str(&line) {
                Ok(JobMessage::Heartbeat(heartbeat)) => on_heartbeat(heartbeat),
                Ok(JobMessage::Exited(exit)) => self.reported_exit = Some(exit),
                // A process that was killed can leave half a line.
                Err(_) => {}
            }
        }
    }

    /// Sends one message. A failure is ignored, because a dead process shows as the end of its own messages.
    pub async fn send(&mut self, message: &(impl Serialize + Sync)) {
        let line = format!("{}\n", json!(message));
        let _ = self.to_job.write_all(line.as_bytes()).await;
    }

    /// Cancels the job if it still runs, and returns once its process and all its workers are gone.
    pub async fn terminate(mut self, folder: &Path) -> io::Result<ExitStatus> {
        // Closing the socket is the signal to cancel.
        drop(self.to_job);
        if timeout(limits::EXIT_TIMEOUT, self.child.wait()).await.is_err() {
            self.child.start_kill()?;
        }
        let status = self.child.wait().await;
        wait_until_gone(folder).await;
        status
    }
}

/// Opens one of the logs in a job's private `folder` for appending.
pub fn open_log(folder: &Path, stream: Stream) -> io::Result<File> {
    File::options().create(true).append(true).open(folder.join(stream.name()))
}

/// Waits until no process of the job in `folder` is left, which is when the job's lock file can be locked.
pub async fn wait_until_gone(folder: &Path) {
    let Ok(lock) = File::open(folder.join(LOCK_FILE)) else { return };
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Reads the exit that the job left in `folder`. A file that is missing or does not parse gives `None`.
pub fn read_exit_file(folder: &Path) -> Option<JobExit> {
    let json = fs::read(folder.join(EXIT_FILE)).ok()?;
    serde_json::from_slice(&json).ok()
}
