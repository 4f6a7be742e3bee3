//! Holds a job's process to its limits, from threads that no guest can keep busy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use fthost_server::ticket::{JobMessage, Pulse, Ticket};
use fthost_server::{disk, limits};
use fthost_types::{Bytes, Error, ErrorCode, Reason, Result};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::mpsc::UnboundedSender;

use super::metrics_recorder::MetricsRecorder;
use super::unlinked_files::{self, UnlinkedFiles};
use crate::interrupt::Interrupt;

const PROCESS_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Makes `check` over and over, for no more than a fifth of the time, until it fails.
fn spawn_periodic_check(
    interval: Duration,
    stop_sender: UnboundedSender<Interrupt>,
    mut check: impl FnMut() -> Result<()> + Send + 'static,
) {
    spawn(move || {
        loop {
            let started = Instant::now();
            match check() {
                Ok(()) => sleep(interval.max(4 * started.elapsed())),
                Err(error) => {
                    return stop_sender.send(Interrupt::StopRequest { save: error.reason == Reason::Quota, error });
                }
            }
        }
    });
}

pub fn spawn_process_watchdog(
    spec: &Arc<Ticket>,
    compiled: &Arc<AtomicBool>,
    stop_sender: &UnboundedSender<Interrupt>,
) {
    let spec = Arc::clone(spec);
    let compiled = Arc::clone(compiled);
    spawn_periodic_check(PROCESS_CHECK_INTERVAL, stop_sender.clone(), move || {
        check_process(&spec, compiled.load(Ordering::Relaxed))
    });
}

/// It also sends the job's pulse.
pub fn spawn_disk_watchdog(
    spec: &Arc<Ticket>,
    recorder: &Arc<MetricsRecorder>,
    limit: &Arc<AtomicU64>,
    server: UnixStream,
    stop_sender: &UnboundedSender<Interrupt>,
) {
    let spec = Arc::clone(spec);
    let recorder = Arc::clone(recorder);
    let limit = Arc::clone(limit);
    let mut last = Pulse::default();
    spawn_periodic_check(DISK_CHECK_INTERVAL, stop_sender.clone(), move || {
        let too_deep = || {
            Error::invalid(
                Reason::TooLarge,
                format!("the job was stopped: it nested folders deeper than the limit of {}", limits::DEPTH),
            )
        };
        let visible = disk::usage([Path::new("."), &spec.results]).ok_or_else(too_deep)?;
        let processes: Vec<_> = recorder.workers().into_iter().chain([std::process::id()]).collect();
        let unlinked = UnlinkedFiles::of(&processes);
        let heartbeat = Pulse { activity: recorder.activity(), disk: visible + unlinked.total };
        if std::mem::replace(&mut last, heartbeat) != heartbeat {
            // If the server is gone, the socket's end says so.
            let _ = super::send(&server, &JobMessage::Pulse(heartbeat));
        }
        unlinked_files::check_memory(&spec, &processes, unlinked.in_memory)?;
        match heartbeat.disk.0 <= limit.load(Ordering::Relaxed) {
            true => Ok(()),
            false => Err(Error::invalid(
                Reason::Quota,
                "the job was stopped: your disk quota is used up; make room with `fthost rm`",
            )),
        }
    });
}

fn size(log: BorrowedFd) -> Bytes {
    Bytes(rustix::fs::fstat(log).map_or(0, |found| found.st_size as u64))
}

fn check_process(spec: &Ticket, compiled: bool) -> Result<()> {
    let Ticket { process_memory, compile_seconds, log_limit, .. } = spec;
    let is_large =
        fthost_files::kernel_figure("/proc/self/status", "RssAnon:").is_some_and(|taken| taken > *process_memory);
    if !compiled && (is_large || clock_gettime(ClockId::ProcessCPUTime).tv_sec as u64 >= *compile_seconds) {
        let limit = if is_large {
            format!("{process_memory} of memory")
        } else {
            format!("{compile_seconds} s of processor time")
        };
        Err(Error::invalid(
            Reason::TooLarge,
            format!("the guest was stopped: compiling it takes more than the limit of {limit}"),
        ))
    } else if is_large {
        Err(Error::new(
            ErrorCode::OverBudget,
            Reason::GuestMemory,
            format!("the job was stopped: its process took more than {process_memory}"),
        ))
    } else if size(io::stdout().as_fd()).max(size(io::stderr().as_fd())) > *log_limit {
        Err(Error::failed(
            Reason::LogLimit,
            format!("the job was stopped: its output passed the limit of {log_limit}; write to a file under saves/"),
        ))
    } else {
        Ok(())
    }
}

/// Takes back what a flood wrote between two looks.
pub fn truncate_logs(limit: Bytes) {
    for log in [io::stdout().as_fd(), io::stderr().as_fd()].into_iter().filter(|log| size(*log) > limit) {
        let _ = rustix::fs::ftruncate(log, limit.0).and_then(|()| rustix::io::write(log, b"\n"));
    }
}
