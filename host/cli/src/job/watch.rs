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

use super::scratch::{self, Scratch};
use super::tap::Tap;
use crate::interrupt::Interrupt;

const PROCESS_EVERY: Duration = Duration::from_millis(20);
const DISK_EVERY: Duration = Duration::from_millis(250);

/// Makes `check` over and over, for no more than a fifth of the time, until it fails.
fn repeat(every: Duration, orders: UnboundedSender<Interrupt>, mut check: impl FnMut() -> Result<()> + Send + 'static) {
    spawn(move || {
        loop {
            let started = Instant::now();
            match check() {
                Ok(()) => sleep(every.max(4 * started.elapsed())),
                Err(error) => return orders.send(Interrupt::Ordered { save: error.reason == Reason::Quota, error }),
            }
        }
    });
}

pub fn process(ticket: &Arc<Ticket>, compiled: &Arc<AtomicBool>, orders: &UnboundedSender<Interrupt>) {
    let ticket = Arc::clone(ticket);
    let compiled = Arc::clone(compiled);
    repeat(PROCESS_EVERY, orders.clone(), move || check_process(&ticket, compiled.load(Ordering::Relaxed)));
}

/// It also sends the job's pulse.
pub fn disk(
    ticket: &Arc<Ticket>,
    tap: &Arc<Tap>,
    limit: &Arc<AtomicU64>,
    server: UnixStream,
    orders: &UnboundedSender<Interrupt>,
) {
    let ticket = Arc::clone(ticket);
    let tap = Arc::clone(tap);
    let limit = Arc::clone(limit);
    let mut last = Pulse::default();
    repeat(DISK_EVERY, orders.clone(), move || {
        let too_deep = || {
            Error::invalid(
                Reason::TooLarge,
                format!("the job was stopped: it nested folders deeper than the limit of {}", limits::DEPTH),
            )
        };
        let visible = disk::usage([Path::new("."), &ticket.results]).ok_or_else(too_deep)?;
        let processes: Vec<_> = tap.workers().into_iter().chain([std::process::id()]).collect();
        let unlinked = Scratch::of(&processes);
        let pulse = Pulse { activity: tap.activity(), disk: visible + unlinked.total };
        if std::mem::replace(&mut last, pulse) != pulse {
            // If the server is gone, the socket's end says so.
            let _ = super::send(&server, &JobMessage::Pulse(pulse));
        }
        scratch::check_memory(&ticket, &processes, unlinked.in_memory)?;
        match pulse.disk.0 <= limit.load(Ordering::Relaxed) {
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

fn check_process(ticket: &Ticket, compiled: bool) -> Result<()> {
    let Ticket { process_memory, compile_seconds, log_limit, .. } = ticket;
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
pub fn trim_logs(limit: Bytes) {
    for log in [io::stdout().as_fd(), io::stderr().as_fd()].into_iter().filter(|log| size(*log) > limit) {
        let _ = rustix::fs::ftruncate(log, limit.0).and_then(|()| rustix::io::write(log, b"\n"));
    }
}
