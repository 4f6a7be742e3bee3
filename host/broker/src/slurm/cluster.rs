//! What to ask the cluster for: a worker's default threads and memory, and the arguments of `salloc` and `srun`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use fthost_types::{Bytes, DeviceKind, Error, Result};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::allocation::{Allocation, GRANTED_MARKER};
use super::client::{self, Program};
use super::node::{HANDSHAKE_PREFIX, NODE_COMMAND, Node};
use crate::host_memory;
use crate::observer::RunObserver;
use crate::process::WorkerProcess;

/// Asks for a signal two minutes before the job's time limit. Slurm may send it up to a minute earlier.
const TIME_LIMIT_WARNING: &str = "--signal=USR1@120";
/// How long a worker may take to start, once Slurm has found resources for all of its run.
const STEP_START_TIMEOUT: Duration = Duration::from_secs(120);
/// The most threads that a worker gets by default, outside an allocation.
const DEFAULT_THREADS: usize = 4;
/// The default budget of a GPU. It is larger than any GPU, since the real size is not known until a worker sees it.
const UNKNOWN_GPU_MEMORY: Bytes = Bytes(1 << 40);
/// A job is also charged for its page tables, which take one byte for this many bytes of its memory.
const MEMORY_PER_PAGE_TABLE_BYTE: u64 = 256;

/// The settings of `--launcher slurm`.
pub struct Slurm {
    /// The user's options for each new job, such as `--partition=gpu`.
    job_options: Vec<String>,
    /// The path at which the nodes find `fthost`.
    binary: PathBuf,
    working_dir: PathBuf,
    /// This lock is held while a run's steps start in the user's allocation, so that two runs cannot each hold part
    /// of what both need.
    step_start_lock: Mutex<()>,
}

/// What a run needs from Slurm.
#[derive(Clone, Copy)]
pub(crate) struct ResourceRequest {
    /// The number of workers.
    pub world_size: usize,
    /// The threads of each worker.
    pub threads: u64,
    /// The host memory of each worker.
    pub memory: Bytes,
    /// Whether each worker needs a GPU.
    pub has_gpus: bool,
}

fn env_number(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

impl Slurm {
    /// `options` are passed to each new job. `binary` is where the nodes find `fthost`, by default where it is here.
    pub fn new(options: Vec<String>, binary: Option<PathBuf>) -> Result<Self> {
        let io_error = |cause| Error::io("--launcher slurm", &cause);
        let binary = match binary {
            Some(binary) => binary,
            None => std::env::current_exe().map_err(io_error)?,
        };
        let working_dir = std::env::current_dir().map_err(io_error)?;
        Ok(Self { job_options: options, binary, working_dir, step_start_lock: Mutex::default() })
    }

    /// Whether this process runs inside a job of the user's, whose steps the workers then are.
    pub fn is_in_allocation() -> bool {
        env_number("SLURM_JOB_ID").is_some()
    }

    /// Whether the job that this process runs inside has GPUs.
    pub fn allocation_has_gpus() -> bool {
        ["SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_JOB_GPUS"]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
    }

    /// Returns the threads of each worker if `--threads` is not given. `processors` are this machine's.
    pub(crate) fn default_threads(&self, processors: usize, world_size: usize) -> usize {
        if !Self::is_in_allocation() {
            return processors.min(DEFAULT_THREADS);
        }
        let tasks = env_number("SLURM_NTASKS").or(env_number("SLURM_JOB_NUM_NODES")).unwrap_or(1) as usize;
        let workers_per_task = world_size.div_ceil(tasks.max(1));
        let cpus_per_task = env_number("SLURM_CPUS_PER_TASK").unwrap_or(1) as usize;
        (cpus_per_task / workers_per_task).max(1)
    }

    /// Returns the budget of each worker if `--memory` is not given.
    pub(crate) fn default_memory(&self, kind: DeviceKind, world_size: usize) -> Result<Bytes> {
        if kind == DeviceKind::Cuda {
            return Ok(UNKNOWN_GPU_MEMORY);
        }
        let mib = if let Some(mib_per_node) = env_number("SLURM_MEM_PER_NODE") {
            let nodes = env_number("SLURM_JOB_NUM_NODES").unwrap_or(1).max(1);
            let workers_per_node = (world_size as u64).div_ceil(nodes);
            mib_per_node / workers_per_node
        } else if let Some(mib_per_cpu) = env_number("SLURM_MEM_PER_CPU") {
            mib_per_cpu.saturating_mul(self.default_threads(1, world_size) as u64)
        } else {
            0
        };
        if mib == 0 {
            return host_memory::free_memory();
        }
        Ok(Bytes::mib(mib - mib.div_ceil(MEMORY_PER_PAGE_TABLE_BYTE)))
    }

    /// Gets what the workers need before they can start, and returns the `srun` command that starts each of them.
    /// If that takes a job of its own, `allocation` holds it.
    pub(crate) async fn allocate(
        &self,
        request: ResourceRequest,
        allocation: &mut Allocation,
        observer: &RunObserver,
    ) -> Result<SrunCommand<'_>> {
        let ResourceRequest { world_size, threads, memory, has_gpus } = request;
        let mib = memory.ceil_mib() + memory.ceil_mib() / MEMORY_PER_PAGE_TABLE_BYTE;

        let mut per_task = vec!["--job-name=fthost".to_owned(), format!("--cpus-per-task={threads}")];
        if has_gpus {
            per_task.push("--gpus-per-task=1".to_owned());
        }
        let mut all_tasks = per_task.clone();
        all_tasks.push(format!("--ntasks={world_size}"));
        all_tasks.push(format!("--mem-per-cpu={}M", mib.div_ceil(threads)));

        let mut as_new_job = vec![TIME_LIMIT_WARNING.to_owned()];
        as_new_job.extend_from_slice(&self.job_options);
        let mut as_step = vec!["--exact".to_owned()];
        if !has_gpus {
            // A step would take the job's GPUs even if it has no use for them.
            as_step.push("--gres=none".to_owned());
        }

        let is_in_allocation = Self::is_in_allocation();
        let step_start_guard = if is_in_allocation { Some(self.step_start_lock.lock().await) } else { None };
        let placement = match (is_in_allocation, world_size) {
            (false, 1) => as_new_job,
            (true, 1) => as_step,
            (true, _) => {
                // A trial step of all the tasks at once is refused if they can never fit. One by one, they would wait.
                let trial = ["--nodes=1-1000000", "echo", GRANTED_MARKER].map(String::from);
                allocation.request(Program::Srun, [&all_tasks[..], &as_step, &trial].concat(), observer).await?;
                allocation.release().await;
                as_step
            }
            (false, _) => {
                // Steps share no core, so the job must count whole cores too.
                let whole_cores = ["--threads-per-core=1".to_owned()];
                // `cat` holds the job until its input closes.
                let hold = ["sh".to_owned(), "-c".to_owned(), format!("echo {GRANTED_MARKER}$SLURM_JOB_ID; cat")];
                let arguments = [&all_tasks[..], &whole_cores, &as_new_job, &hold].concat();
                let job_id = allocation.request(Program::Salloc, arguments, observer).await?;
                [&as_step[..], &whole_cores, &[format!("--jobid={job_id}")]].concat()
            }
        };

        let one_task = ["--unbuffered", "--export=ALL", "--nodes=1", "--ntasks=1"].map(String::from);
        let options = [&per_task[..], &one_task, &[format!("--mem={mib}M")], &placement].concat();
        let mut arguments: Vec<_> = options.into_iter().map(OsString::from).collect();
        let kind = if has_gpus { "cuda" } else { "cpu" };
        arguments.extend([
            self.binary.clone().into(),
            NODE_COMMAND.into(),
            self.working_dir.clone().into(),
            kind.into(),
        ]);
        Ok(SrunCommand { arguments, request, _step_start_guard: step_start_guard })
    }
}

/// The `srun` command that starts one worker of a run. In the user's allocation, no other run starts its steps until
/// this is dropped, so it must be kept until every worker has sent its handshake.
pub(crate) struct SrunCommand<'a> {
    arguments: Vec<OsString>,
    request: ResourceRequest,
    _step_start_guard: Option<MutexGuard<'a, ()>>,
}

impl SrunCommand<'_> {
    pub fn spawn(&self, observer: &RunObserver) -> Result<WorkerProcess> {
        client::spawn(Program::Srun, self.arguments.iter().cloned(), observer)
    }

    /// Waits until the worker behind `process` runs, and returns what it says of its node.
    pub async fn wait_for_handshake(&self, process: &mut WorkerProcess, device_name: &str) -> Result<Node> {
        // A single worker's `srun` is itself the request that waits in the queue, which may take any time.
        let max_wait = if self.request.world_size > 1 { STEP_START_TIMEOUT } else { Duration::MAX };
        let Ok(Ok(Some(handshake))) = timeout(max_wait, process.line_after(HANDSHAKE_PREFIX)).await else {
            let stderr_tail = client::terminate(process, false, None).await;
            return Err(client::start_error(&format!("start the worker for {device_name}"), &stderr_tail));
        };
        Node::parse(&handshake, self.request.memory)
    }
}
