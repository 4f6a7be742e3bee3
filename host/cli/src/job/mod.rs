//! The process of one of a server's jobs: `fthost run` or `fthost train`, under the limits of a ticket.

mod metrics_recorder;
mod unlinked_files;
mod watchdog;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use fthost_broker::{Broker, Device, Options};
use fthost_config::{Document, MAX_CONFIG, Settings};
use fthost_protocol::BackendKind;
use fthost_sandbox::Experiment;
use fthost_server::api::Kind;
use fthost_server::ticket::{ENDING, Ending, JobMessage, LOCK, Order, PROGRAM, Ticket};
use fthost_types::{Error, ErrorCode, Grants, Reason, Result};
use rustix::io::FdFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use self::metrics_recorder::MetricsRecorder;
use crate::commands::{run, train};
use crate::display::Display;
use crate::interrupt::{Interrupt, Interrupts};

const MAX_OPEN_FILES: u64 = 2048;
/// So that the server answers however busy its jobs are.
const NICENESS: i32 = 10;

pub fn main() -> ExitCode {
    ExitCode::from(run_job().unwrap_or_else(|cause| crate::fail(&Error::io("the job's process", &cause), false)))
}

fn run_job() -> io::Result<u8> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lines = BufReader::new(socket.try_clone()?).lines();
    let spec: Arc<Ticket> = Arc::new(serde_json::from_str(&lines.next().unwrap_or(Ok(String::new()))?)?);
    apply_process_limits(&spec)?;

    let (stop_sender, stop_receiver) = unbounded_channel();
    let compiled = Arc::new(AtomicBool::new(spec.kind == Kind::Config));
    let display = Display::new(spec.kind == Kind::Guest);
    let recorder = Arc::new(MetricsRecorder::new(Arc::clone(&display))?);
    let disk_limit = Arc::new(AtomicU64::new(spec.disk_limit.0));
    watchdog::spawn_process_watchdog(&spec, &compiled, &stop_sender);
    watchdog::spawn_disk_watchdog(&spec, &recorder, &disk_limit, socket.try_clone()?, &stop_sender);
    std::thread::spawn(move || {
        let end = |save| {
            _ = stop_sender
                .send(Interrupt::StopRequest { save, error: Error::new(ErrorCode::Cancelled, Reason::Ordered, "") })
        };
        for order in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            match order {
                Order::Save => end(true),
                Order::LimitDisk(limit) => disk_limit.store(limit.0, Ordering::Relaxed),
            }
        }
        end(false);
    });

    let result = crate::on_runtime(4, execute(&spec, &display, &recorder, compiled, stop_receiver));
    watchdog::truncate_logs(spec.log_limit);
    let (exit_code, error) = match result {
        Err(error) if error.reason == Reason::Ordered => {
            error.checkpoint.iter().for_each(|path| display.print_line(&format!("the last checkpoint is {path}")));
            return Ok(1);
        }
        Err(error) => (crate::fail(&error, spec.json), Some(error.into())),
        Ok(code) => (code, None),
    };
    let ending = Ending { exit_code, error, activity: recorder.activity() };
    let stored = store_ending(&ending);
    // Either is enough: the file outlasts the server, and the socket needs no room on the disk.
    let sent = send(&socket, &JobMessage::Ended(ending));
    stored.or(sent).map(|()| exit_code)
}

/// Syncs the logs, and then leaves the ending in the job's folder.
fn store_ending(ending: &Ending) -> io::Result<()> {
    io::stdout().flush()?;
    for log in [io::stdout().as_fd(), io::stderr().as_fd()] {
        rustix::fs::fsync(log)?;
    }
    // The server takes a file that does not parse for none, so this needs no rename.
    fs::write(ENDING, serde_json::to_vec(ending)?)?;
    [ENDING, "."].into_iter().try_for_each(|path| File::open(path)?.sync_all())
}

/// The message goes in one write, so that another thread's cannot split it.
fn send(mut server: &UnixStream, message: &JobMessage) -> io::Result<()> {
    server.write_all(format!("{}\n", json!(message)).as_bytes())
}

/// Before any thread or worker starts, so that all inherit it.
fn apply_process_limits(spec: &Ticket) -> io::Result<()> {
    let lock = File::create(LOCK)?;
    lock.lock()?;
    rustix::io::fcntl_setfd(&lock, FdFlags::empty())?;
    std::mem::forget(lock);

    for (resource, limit) in
        [(Resource::Nofile, MAX_OPEN_FILES), (Resource::Fsize, spec.file_limit.0), (Resource::Core, 0)]
    {
        let maximum = getrlimit(resource).maximum;
        setrlimit(
            resource,
            Rlimit { current: Some(limit.min(maximum.unwrap_or(u64::MAX)).min(i64::MAX as u64)), maximum },
        )?;
    }
    // Neither is allowed everywhere, and no promise rests on them.
    let _ = (rustix::process::nice(NICENESS), fs::write("/proc/self/oom_score_adj", "500"));
    Ok(())
}

async fn devices(spec: &Ticket) -> Result<Vec<Device>> {
    let mut found = Vec::new();
    for name in &spec.devices {
        match name.parse() {
            _ if name.starts_with("cpu") => found.push(Device::Cpu),
            Ok(gpu) if !spec.only_plan => found.extend(Device::choose(gpu).await?.0),
            _ => found.push(Device::AnyCard),
        }
    }
    Ok(found)
}

async fn execute(
    spec: &Ticket,
    display: &Display,
    recorder: &Arc<MetricsRecorder>,
    compiled: Arc<AtomicBool>,
    stop_receiver: UnboundedReceiver<Interrupt>,
) -> Result<u8> {
    let mut interrupts = Interrupts::new(None)?.with_stop_requests(stop_receiver);
    let broker = Broker::new(Options {
        devices: interrupts.guard(devices(spec)).await??,
        usual_devices: spec.devices.len(),
        slurm: None,
        memory: Some(spec.memory),
        host_memory: Some(spec.workers_memory),
        grants: Grants::Only(spec.grants.clone()),
        hub_models: Some(spec.hub_models.clone()),
        backend: BackendKind::Native,
        threads: spec.threads,
        observer: recorder.clone(),
    })?;
    if spec.kind == Kind::Guest {
        let experiment = Experiment {
            guest: PROGRAM.into(),
            arguments: spec.arguments.clone(),
            grants: spec.grants.clone(),
            guest_memory: spec.guest_memory,
            cache: Some(spec.cache.clone()),
            compiled,
            has_stdin: false,
            broker,
        };
        return run::supervise(experiment, display, &mut interrupts).await;
    }

    let file = File::open(PROGRAM).map_err(|cause| Error::io("the config", &cause))?;
    let config = fthost_files::read_text(file, "the config", MAX_CONFIG)?;
    match spec.only_plan {
        true => plan(&broker, config, &mut interrupts).await,
        false => train_or_resume(spec, &broker, &config, display, &mut interrupts).await,
    }
    .map(|()| 0)
}

async fn plan(broker: &Broker, config: String, interrupts: &mut Interrupts) -> Result<()> {
    // Which device it gets is not known yet.
    let count = Settings::parse(&config)?.devices.map(|names| names.len());
    let mut config = Document::parse(&config)?;
    let names: Vec<_> = broker.usage().into_iter().map(|(name, _)| name).take(count.unwrap_or(usize::MAX)).collect();
    config.set(&format!("device={}", names.join(",")))?;
    let plan = interrupts.guard_and_close(broker, broker.plan(config.to_string())).await?;
    match &plan.obstacle {
        Some(obstacle) => Err(Error::new(ErrorCode::OverBudget, Reason::NeverFits, obstacle)),
        None if plan.fits => Ok(()),
        None => Err(Error::over_budget(plan)),
    }
}

/// Goes on from the last checkpoint of an earlier start, or from a later one if that has been pruned. With none,
/// it starts as the first start did, but replaces any result that this left.
async fn train_or_resume(
    spec: &Ticket,
    broker: &Broker,
    config: &str,
    display: &Display,
    interrupts: &mut Interrupts,
) -> Result<()> {
    let overwrite = "overwrite_output_dir=true".to_owned();
    let checkpoints = metrics_recorder::last_checkpoint().into_iter().flat_map(|path| [json!(path), json!(true)]);
    let resuming =
        checkpoints.map(|checkpoint| vec![overwrite.clone(), format!("resume_from_checkpoint={checkpoint}")]);
    let mut ended = Ok(());
    for changes in resuming.chain([Vec::new(), vec![overwrite.clone()]]) {
        let mut config = Document::parse(config)?;
        changes.iter().try_for_each(|change| config.set(change))?;
        ended = train::supervise(broker, config.to_string(), display, interrupts, spec.json).await;
        if !(spec.resumes
            && ended.as_ref().is_err_and(|error| matches!(error.reason, Reason::NotFound | Reason::OutputExists)))
        {
            break;
        }
    }
    ended
}
