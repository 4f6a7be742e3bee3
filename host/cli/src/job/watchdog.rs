//! Holds a job to its limits on memory, logs and disk, from threads that no guest can keep busy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fthost_files::ProcessMemory;
use fthost_server::job_protocol::{Heartbeat, JobMessage, JobSpec};
use fthost_server::{disk, limits};
use fthost_types::{Bytes, Error, ErrorCode, Reason, Result};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::mpsc::UnboundedSender;

use super::metrics_recorder::MetricsRecorder;
use super::server_socket;
use super::unlinked_files::{self, UnlinkedFiles};
use crate::interrupt::Interrupt;

const PROCESS_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Starts a thread that repeats `check` until it fails, and then stops the job with that error.
fn spawn_periodic_check(
    interval: Duration,
    stop_sender: UnboundedSender<Interrupt>,
    mut check: impl FnMut() -> Result<()> + Send + 'static,
) {
    thread::spawn(move || {
        loop {
            let started = Instant::now();
            if let Err(error) = check() {
                let save = error.reason == Reason::Quota;
                let _ = stop_sender.send(Interrupt::StopRequest { save, error });
                return;
            }
            // A slow check runs less often, so that it takes no more than a fifth of the time.
            thread::sleep(interval.max(4 * started.elapsed()));
        }
    });
}

/// Starts the thread that checks this process's memory, the time that compiling takes, and the size of the logs.
pub fn spawn_process_watchdog(
    spec: &Arc<JobSpec>,
    compiled: &Arc<AtomicBool>,
    stop_sender: &UnboundedSender<Interrupt>,
) {
    let spec = Arc::clone(spec);
    let compiled = Arc::clone(compiled);
    spawn_periodic_check(PROCESS_CHECK_INTERVAL, stop_sender.clone(), move || {
        check_process(&spec, compiled.load(Ordering::Relaxed))
    });
}

/// Starts the thread that checks the job's files. It also sends the server a heartbeat whenever that changes.
pub fn spawn_disk_watchdog(
    spec: &Arc<JobSpec>,
    recorder: &Arc<MetricsRecorder>,
    disk_limit: &Arc<AtomicU64>,
    socket: UnixStream,
    stop_sender: &UnboundedSender<Interrupt>,
) {
    let spec = Arc::clone(spec);
    let recorder = Arc::clone(recorder);
    let disk_limit = Arc::clone(disk_limit);
    let mut last_heartbeat = Heartbeat::default();
    spawn_periodic_check(DISK_CHECK_INTERVAL, stop_sender.clone(), move || {
        let Some(in_folders) = disk::usage([Path::new("."), &spec.results]) else {
            let message =
                format!("the job was stopped: it nested folders deeper than the limit of {}", limits::MAX_FOLDER_DEPTH);
            return Err(Error::invalid(Reason::TooLarge, message));
        };
        let mut pids = recorder.worker_pids();
        pids.push(std::process::id());
        let unlinked = UnlinkedFiles::measure(&pids);

        let heartbeat = Heartbeat { activity: recorder.activity(), disk: in_folders + unlinked.total };
        if heartbeat != last_heartbeat {
            // If the server is gone, the listener finds the socket closed and cancels the job.
            let _ = server_socket::send(&socket, &JobMessage::Heartbeat(heartbeat));
        }
        last_heartbeat = heartbeat;

        unlinked_files::check_memory(&spec, &pids, unlinked.in_memory)?;
        if heartbeat.disk.0 > disk_limit.load(Ordering::Relaxed) {
            let message = "the job was stopped: your disk quota is used up; make room with `fthost rm`";
            return Err(Error::invalid(Reason::Quota, message));
        }
        Ok(())
    });
}

fn check_process(spec: &JobSpec, compiled: bool) -> Result<()> {
    let JobSpec { process_memory, compile_seconds, log_limit, .. } = spec;
    let is_over_memory = ProcessMemory::own().is_some_and(|memory| memory.allocated > *process_memory);
    if !compiled {
        let too_costly = |limit: String| {
            let message = format!("the guest was stopped: compiling it takes more than the limit of {limit}");
            Error::invalid(Reason::TooLarge, message)
        };
        if is_over_memory {
            return Err(too_costly(format!("{process_memory} of memory")));
        }
        if clock_gettime(ClockId::ProcessCPUTime).tv_sec as u64 >= *compile_seconds {
            return Err(too_costly(format!("{compile_seconds} s of processor time")));
        }
    }
    if is_over_memory {
        let message = format!("the job was stopped: its process took more than {process_memory}");
        return Err(Error::new(ErrorCode::OverBudget, Reason::GuestMemory, message));
    }
    if log_size(io::stdout().as_fd()).max(log_size(io::stderr().as_fd())) > *log_limit {
        let message =
            format!("the job was stopped: its output passed the limit of {log_limit}; write to a file under saves/");
        return Err(Error::failed(Reason::LogLimit, message));
    }
    Ok(())
}

fn log_size(log: BorrowedFd) -> Bytes {
    Bytes(rustix::fs::fstat(log).map_or(0, |status| status.st_size as u64))
}

/// Cuts the logs back to `limit`, since a guest can write far past it between two checks.
pub fn truncate_logs(limit: Bytes) {
    for log in [io::stdout().as_fd(), io::stderr().as_fd()] {
        if log_size(log) > limit && rustix::fs::ftruncate(log, limit.0).is_ok() {
            let _ = rustix::io::write(log, b"\n");
        }
    }
}
