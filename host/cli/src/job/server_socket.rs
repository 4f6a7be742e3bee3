//! The socket between a job's process and the server, which carries lines of JSON in both directions.

use std::io::{self, BufReader, Lines, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fthost_server::job_protocol::{JobControl, JobMessage};
use fthost_types::{Error, ErrorCode, Reason};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use crate::interrupt::Interrupt;

/// Sends `message` in one write, so that another thread's message cannot split it.
pub fn send(mut socket: &UnixStream, message: &JobMessage) -> io::Result<()> {
    socket.write_all(format!("{}\n", json!(message)).as_bytes())
}

/// Starts a thread that carries out what the server asks. When the socket closes, it cancels the job without saving.
pub fn spawn_listener(
    lines: Lines<BufReader<UnixStream>>,
    disk_limit: Arc<AtomicU64>,
    stop_sender: UnboundedSender<Interrupt>,
) {
    std::thread::spawn(move || {
        let request_stop = |save| {
            let error = Error::new(ErrorCode::Cancelled, Reason::Ordered, "");
            let _ = stop_sender.send(Interrupt::StopRequest { save, error });
        };
        for request in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            match request {
                JobControl::CheckpointAndExit => request_stop(true),
                JobControl::SetDiskLimit(limit) => disk_limit.store(limit.0, Ordering::Relaxed),
            }
        }
        request_stop(false);
    });
}
