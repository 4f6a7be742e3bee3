//! Starts workers through Slurm, which does all the placing and queueing.
//!
//! Each worker is an `srun` of one task, since only that carries its pipes apart from the others'. Outside an
//! allocation, one worker is a job of its own, and several are steps of one job that `salloc` holds.

mod client;
mod node;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use fthost_types::{Bytes, DeviceKind, Error, PlanReport, Reason, Result};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

pub(crate) use self::client::end;
use self::client::{launch, reasons_for_waiting};
use self::node::HANDSHAKE_PREFIX;
pub use self::node::{NODE_COMMAND, Node, greet};
use crate::process::WorkerProcess;
use crate::supervisor::Supervisor;
use crate::worker_group::{Worker, WorkerGroup};
use crate::{Device, host_memory};

/// Slurm may send it up to a minute earlier.
const WARNING: &str = "--signal=USR1@120";
/// After this long, a run is taken to be in Slurm's queue.
const QUEUED_AFTER: Duration = Duration::from_secs(3);
/// For a worker to start once Slurm has found room for all of its run.
const STEP_DEADLINE: Duration = Duration::from_secs(120);
/// Outside an allocation.
const DEFAULT_THREADS: usize = 4;
/// A card's size is not known until a worker sees it.
const UNKNOWN_GPU_MEMORY: Bytes = Bytes(1 << 40);
/// A job is also charged for its page tables: one byte for so many of its memory.
const MEMORY_PER_TABLE_BYTE: u64 = 256;
const GRANTED: &str = "fthost-job ";

pub struct Slurm {
    /// For a job that is asked for, such as `--partition=gpu`.
    options: Vec<String>,
    /// `fthost`, as the nodes find it.
    binary: PathBuf,
    folder: PathBuf,
    /// Held while a run's steps start in the user's allocation, so that no two runs each hold part of what both need.
    starting: Mutex<()>,
}

/// A job that is held for as long as a process's input stays open.
#[derive(Default)]
pub(crate) struct Allocation {
    holder: Option<WorkerProcess>,
    id: Option<String>,
}

impl Allocation {
    /// Runs a request whose command prints [`GRANTED`], and returns the rest of that line.
    async fn request(&mut self, run: &Supervisor, program: &str, arguments: Vec<String>) -> Result<String> {
        let holder = self.holder.insert(launch(run, program, arguments.into_iter().map(OsString::from))?);
        match holder.line_after(GRANTED).await {
            Ok(Some(rest)) => Ok(self.id.insert(rest).clone()),
            _ => Err(not_started("grant the run's workers", &self.release().await)),
        }
    }

    pub async fn release(&mut self) -> String {
        let words = match &mut self.holder {
            Some(holder) => end(holder, self.id.is_some(), self.id.as_deref().filter(|id| !id.is_empty())).await,
            None => String::new(),
        };
        *self = Self::default();
        words
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

fn not_started(what: &str, stderr_tail: &str) -> Error {
    let lacks_processors = ["More processors", "temporarily disabled"].iter().any(|sign| stderr_tail.contains(sign));
    let remedy = ". Each worker takes whole cores for its --threads; lower that, or give the job more";
    Error::failed(
        Reason::Slurm,
        format!("Slurm did not {what}: {stderr_tail}{}", if lacks_processors { remedy } else { "" }),
    )
}

impl Slurm {
    pub fn new(options: Vec<String>, binary: Option<PathBuf>) -> Result<Self> {
        let located = |cause| Error::io("--launcher slurm", &cause);
        let binary = binary.map_or_else(std::env::current_exe, Ok).map_err(located)?;
        Ok(Self { options, binary, folder: std::env::current_dir().map_err(located)?, starting: Mutex::default() })
    }

    pub fn is_in_allocation() -> bool {
        variable("SLURM_JOB_ID").is_some()
    }

    pub fn allocation_has_cards() -> bool {
        ["SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_JOB_GPUS"]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
    }

    pub(crate) fn default_threads(&self, processors: usize, workers: usize) -> usize {
        if !Self::is_in_allocation() {
            return processors.min(DEFAULT_THREADS);
        }
        let tasks = variable("SLURM_NTASKS").or(variable("SLURM_JOB_NUM_NODES")).unwrap_or(1) as usize;
        (variable("SLURM_CPUS_PER_TASK").unwrap_or(1) as usize / workers.div_ceil(tasks.max(1))).max(1)
    }

    /// A worker's budget if none is given.
    pub(crate) fn default_memory(&self, device: &Device, workers: usize) -> Result<Bytes> {
        let for_task =
            variable("SLURM_MEM_PER_CPU").map(|mib| mib.saturating_mul(self.default_threads(1, workers) as u64));
        let on_each_node = (workers as u64).div_ceil(variable("SLURM_JOB_NUM_NODES").unwrap_or(1).max(1));
        match variable("SLURM_MEM_PER_NODE").map(|mib| mib / on_each_node).or(for_task).filter(|mib| *mib > 0) {
            _ if device.kind() == DeviceKind::Cuda => Ok(UNKNOWN_GPU_MEMORY),
            Some(mib) => Ok(Bytes::mib(mib - mib.div_ceil(MEMORY_PER_TABLE_BYTE))),
            None => host_memory::free_memory(),
        }
    }

    /// Fills `group`, and returns once all of it is running.
    pub(crate) async fn start<'a>(
        &self,
        run: &'a Supervisor,
        plan: &PlanReport,
        group: &mut WorkerGroup<'a>,
        allocation: &mut Allocation,
    ) -> Result<()> {
        let mut starting = std::pin::pin!(self.start_workers(run, plan, group, allocation));
        tokio::select! {
            started = &mut starting => return started,
            () = sleep(QUEUED_AFTER) => {}
        }
        // Its owner may go on to queue other runs.
        run.reporter.admit();
        run.notice(format!("waiting for Slurm to start the workers{}", reasons_for_waiting().await));
        starting.await
    }

    async fn start_workers<'a>(
        &self,
        run: &'a Supervisor,
        plan: &PlanReport,
        group: &mut WorkerGroup<'a>,
        allocation: &mut Allocation,
    ) -> Result<()> {
        let workers = run.places.len();
        let threads = run.threads() as u64;
        let has_gpus = run.places().any(|place| place.device.kind() == DeviceKind::Cuda);
        let memory = if has_gpus { plan.host_bytes } else { plan.planned_bytes };
        let mib = memory.ceil_mib() + memory.ceil_mib() / MEMORY_PER_TABLE_BYTE;
        let mut each = vec!["--job-name=fthost".to_owned(), format!("--cpus-per-task={threads}")];
        each.extend(has_gpus.then(|| "--gpus-per-task=1".to_owned()));
        let job: Vec<_> = [WARNING.to_owned()].into_iter().chain(self.options.iter().cloned()).collect();
        let all =
            [&each[..], &[format!("--ntasks={workers}"), format!("--mem-per-cpu={}M", mib.div_ceil(threads))]].concat();

        // A step would take the job's cards even if it has no use for them.
        let mut step = vec!["--exact".to_owned()];
        step.extend((!has_gpus).then(|| "--gres=none".to_owned()));

        let _alone = if Self::is_in_allocation() { Some(self.starting.lock().await) } else { None };
        let within = match (Self::is_in_allocation(), workers) {
            (false, 1) => job,
            (true, 1) => step,
            (true, _) => {
                // A step of all the tasks at once is refused if they can never fit, where one by one they would wait.
                let trial = ["--nodes=1-1000000", "echo", GRANTED].map(String::from);
                allocation.request(run, "srun", [&all[..], &step, &trial].concat()).await?;
                allocation.release().await;
                step
            }
            (false, _) => {
                // Steps share no core, so the job must count cores too.
                let cores = ["--threads-per-core=1".to_owned()];
                let hold = ["sh".to_owned(), "-c".to_owned(), format!("echo {GRANTED}$SLURM_JOB_ID; cat")];
                let id = allocation.request(run, "salloc", [&all[..], &cores, &job, &hold].concat()).await?;
                [&step[..], &cores, &[format!("--jobid={id}")]].concat()
            }
        };

        let one = ["--unbuffered", "--export=ALL", "--nodes=1", "--ntasks=1"].map(String::from);
        let options = [&each[..], &one, &[format!("--mem={mib}M")], &within].concat().into_iter().map(OsString::from);
        let kind = if has_gpus { "cuda" } else { "cpu" };
        let command = [self.binary.clone().into(), NODE_COMMAND.into(), self.folder.clone().into(), kind.into()];
        group.is_remote = true;
        for place in run.places() {
            group.members.push(Worker::new(place, launch(run, "srun", options.clone().chain(command.clone()))?));
        }
        let max_wait = if workers > 1 { STEP_DEADLINE } else { Duration::MAX };
        for Worker { place, worker, node, .. } in &mut group.members {
            let Ok(Ok(Some(greeting))) = timeout(max_wait, worker.line_after(HANDSHAKE_PREFIX)).await else {
                return Err(not_started(
                    &format!("start the worker for {}", place.name),
                    &end(worker, false, None).await,
                ));
            };
            *node = Some(Node::read(&greeting, memory)?);
        }
        Ok(())
    }
}
