//! A job's process, from the server's side.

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
use crate::limits;
use crate::ticket::{ENDING, Ending, JOB_COMMAND, JobMessage, LOCK, Pulse, Ticket};

pub struct Process {
    child: Child,
    messages: Lines<BufReader<OwnedReadHalf>>,
    orders: OwnedWriteHalf,
    /// How the job says that it has ended, once [`listen`](Self::listen) has heard that.
    pub ending: Option<Ending>,
}

/// A job writes its logs itself, so that a flood costs the server nothing, and a server's death loses no line.
pub fn log(folder: &Path, stream: Stream) -> io::Result<File> {
    File::options().create(true).append(true).open(folder.join(stream.name()))
}

impl Process {
    pub async fn start(folder: &Path, ticket: &Ticket) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        // The running binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("fthost").arg(JOB_COMMAND).current_dir(folder).stdin(OwnedFd::from(theirs));
        command.stdout(log(folder, Stream::Stdout)?).stderr(log(folder, Stream::Stderr)?);
        // In a group of its own, it does not hear the terminal's Ctrl-C.
        let child = command.process_group(0).kill_on_drop(true).spawn()?;
        drop(command);
        ours.set_nonblocking(true)?;
        let (messages, orders) = UnixStream::from_std(ours)?.into_split();
        let mut process = Self { child, messages: BufReader::new(messages).lines(), orders, ending: None };
        process.tell(ticket).await;
        Ok(process)
    }

    /// Returns when the process has ended. Dropping the future loses nothing.
    pub async fn listen(&mut self, mut hear: impl FnMut(Pulse)) {
        while let Ok(Some(line)) = self.messages.next_line().await {
            match serde_json::from_str(&line) {
                Ok(JobMessage::Pulse(heartbeat)) => hear(heartbeat),
                Ok(JobMessage::Ended(ending)) => self.ending = Some(ending),
                // A process that was killed can leave half a line.
                Err(_) => {}
            }
        }
    }

    /// If the process has died, its silence tells.
    pub async fn tell(&mut self, message: &(impl Serialize + Sync)) {
        let _ = self.orders.write_all(format!("{}\n", json!(message)).as_bytes()).await;
    }

    /// Cancels it if it still runs, and returns when nothing of it or of its workers is left.
    pub async fn end(mut self, folder: &Path) -> io::Result<ExitStatus> {
        drop(self.orders);
        if timeout(limits::EXIT_TIMEOUT, self.child.wait()).await.is_err() {
            self.child.start_kill()?;
        }
        let status = self.child.wait().await;
        wait_until_gone(folder).await;
        status
    }
}

/// Returns when no process of the job in `folder` is left.
pub async fn wait_until_gone(folder: &Path) {
    let Ok(lock) = File::open(folder.join(LOCK)) else { return };
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn ending(folder: &Path) -> Option<Ending> {
    serde_json::from_slice(&fs::read(folder.join(ENDING)).ok()?).ok()
}
