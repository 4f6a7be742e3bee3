//! The process of one of a server's jobs. It does what `fthost run` or `fthost train` does, under the server's limits.
//!
//! Its standard input is a socket to the server, its output streams are the job's logs, and its current directory is
//! the job's private folder.

mod metrics_recorder;
mod program;
mod server_socket;
mod unlinked_files;
mod watchdog;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use fthost_server::api::Kind;
use fthost_server::job_protocol::{EXIT_FILE, JobExit, JobMessage, JobSpec, LOCK_FILE};
use fthost_types::{Error, Reason};
use rustix::io::FdFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc::unbounded_channel;

use self::metrics_recorder::MetricsRecorder;
use crate::display::{Display, report_error};
use crate::runtime::{self, DEFAULT_BLOCKING_THREADS};

const MAX_OPEN_FILES: u64 = 2048;
/// Jobs run at a lower priority, so that the server answers however busy they are.
const NICENESS: i32 = 10;

pub fn main() -> ExitCode {
    ExitCode::from(run_job().unwrap_or_else(|cause| report_error(&Error::io("the job's process", &cause), false)))
}

/// Runs the job that the server describes on the socket, records how it ended, and returns its exit code.
fn run_job() -> io::Result<u8> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lines = BufReader::new(socket.try_clone()?).lines();
    let first_line = lines.next().transpose()?.unwrap_or_default();
    let spec: Arc<JobSpec> = Arc::new(serde_json::from_str(&first_line)?);
    hold_job_lock()?;
    apply_process_limits(&spec)?;

    let (stop_sender, stop_receiver) = unbounded_channel();
    // A config has nothing to compile, so the limits on compiling never apply to it.
    let compiled = Arc::new(AtomicBool::new(spec.kind == Kind::Config));
    let display = Display::new(spec.kind == Kind::Guest);
    let recorder = Arc::new(MetricsRecorder::new(Arc::clone(&display))?);
    let disk_limit = Arc::new(AtomicU64::new(spec.disk_limit.0));
    watchdog::spawn_process_watchdog(&spec, &compiled, &stop_sender);
    watchdog::spawn_disk_watchdog(&spec, &recorder, &disk_limit, socket.try_clone()?, &stop_sender);
    server_socket::spawn_listener(lines, disk_limit, stop_sender);

    let work = program::execute(&spec, &display, &recorder, compiled, stop_receiver);
    let result = runtime::block_on(DEFAULT_BLOCKING_THREADS, work);
    watchdog::truncate_logs(spec.log_limit);
    let (exit_code, error) = match result {
        // A job that the server stopped has not come to its end, so it records no ending.
        Err(error) if error.reason == Reason::Ordered => {
            if let Some(path) = &error.checkpoint {
                display.print_line(&format!("the last checkpoint is {path}"));
            }
            return Ok(1);
        }
        Err(error) => (report_error(&error, spec.json), Some(error.into())),
        Ok(code) => (code, None),
    };

    // Either report is enough for the server. The file outlasts the server, and the socket needs no room on the disk.
    let ending = JobExit { exit_code, error, activity: recorder.activity() };
    let stored = store_ending(&ending);
    let sent = server_socket::send(&socket, &JobMessage::Exited(ending));
    stored.or(sent)?;
    Ok(exit_code)
}

/// Syncs the logs, and then leaves the ending in the job's folder.
fn store_ending(ending: &JobExit) -> io::Result<()> {
    io::stdout().flush()?;
    rustix::fs::fsync(io::stdout())?;
    rustix::fs::fsync(io::stderr())?;
    // The server treats a file that does not parse as missing, so the write need not be atomic.
    fs::write(EXIT_FILE, serde_json::to_vec(ending)?)?;
    File::open(EXIT_FILE)?.sync_all()?;
    File::open(".")?.sync_all()
}

/// Takes the job's file lock for good. Workers inherit it, so the server gets it only once all of them are gone too.
fn hold_job_lock() -> io::Result<()> {
    let lock = File::create(LOCK_FILE)?;
    lock.lock()?;
    rustix::io::fcntl_setfd(&lock, FdFlags::empty())?;
    std::mem::forget(lock);
    Ok(())
}

/// Sets the resource limits and the priority. It must run before any thread or worker starts, so that all inherit them.
fn apply_process_limits(spec: &JobSpec) -> io::Result<()> {
    set_soft_limit(Resource::Nofile, MAX_OPEN_FILES)?;
    set_soft_limit(Resource::Fsize, spec.file_limit.0)?;
    set_soft_limit(Resource::Core, 0)?;
    // Some systems allow neither of these, and no promise rests on them.
    let _ = rustix::process::nice(NICENESS);
    let _ = fs::write("/proc/self/oom_score_adj", "500");
    Ok(())
}

/// Sets a soft limit to `limit`, or to the hard limit if that is lower.
fn set_soft_limit(resource: Resource, limit: u64) -> io::Result<()> {
    let maximum = getrlimit(resource).maximum;
    let current = limit.min(maximum.unwrap_or(u64::MAX)).min(i64::MAX as u64);
    Ok(setrlimit(resource, Rlimit { current: Some(current), maximum })?)
}
