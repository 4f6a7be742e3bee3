//! Starts workers through Slurm, which does all the placing and queueing.
//!
//! Each worker is an `srun` of one task, since only that carries its pipes apart from the others'. Outside an
//! allocation, one worker is a job of its own, and several are steps of one job that `salloc` holds.

mod node;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use fthost_protocol::{Bytes, Error, PlanReport, Result, Target};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use self::node::GREETING;
pub use self::node::{NODE_COMMAND, Node, greet};
use crate::crew::{Crew, Member};
use crate::process::{Worker, card_variables};
use crate::supervisor::Supervisor;
use crate::{Device, machine};

/// Slurm may send it up to a minute earlier.
const WARNING: &str = "--signal=USR1@120";
/// After this long, a run is taken to be in Slurm's queue.
const QUEUED_AFTER: Duration = Duration::from_secs(3);
/// For `srun` or `salloc` to give its job back.
const ENDING_DEADLINE: Duration = Duration::from_secs(10);
/// Outside an allocation.
const USUAL_THREADS: usize = 4;
/// A card's size is not known until a worker sees it.
const ANY_CARD: Bytes = Bytes(1 << 40);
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
pub(crate) struct Booking(Option<Worker>);

impl Booking {
    pub async fn release(&mut self) -> String {
        let words = match &mut self.0 {
            Some(holder) => end(holder).await,
            None => String::new(),
        };
        self.0 = None;
        words
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

fn failure(message: String) -> Error {
    Error::failed("slurm", message)
}

#[expect(unsafe_code)]
fn launch(program: &str, arguments: impl IntoIterator<Item = OsString>) -> Result<Worker> {
    let mut command = Command::new(program);
    command.args(arguments).envs(card_variables()).stderr(Stdio::piped());
    // A request that still waits reads no input, so only a signal tells it of our death.
    // SAFETY: it makes one system call. The thread that it follows is the runtime's, which lasts to the end.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
    Worker::spawn(&mut command).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::invalid(
            "no-device",
            format!("--launcher slurm: {program} is not on PATH; run this on one of the cluster's login nodes"),
        ),
        _ => failure(format!("{program}: {cause}")),
    })
}

/// Makes `srun` or `salloc` give back what it holds or waits for. Returns what it said on its standard error.
pub(crate) async fn end(worker: &mut Worker) -> String {
    if timeout(ENDING_DEADLINE, worker.end(Signal::TERM)).await.is_err() {
        let _ = worker.end(Signal::KILL).await;
    }
    let mut said = Vec::new();
    if let Some(errors) = &mut worker.child.stderr {
        let _ = timeout(Duration::from_secs(1), errors.read_to_end(&mut said)).await;
    }
    let said = String::from_utf8_lossy(&said);
    let lines: Vec<_> = said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(4)..].join("; ")
}

/// Those of the user's jobs of fthost. A step has none.
async fn reasons_for_waiting() -> String {
    let mut squeue = Command::new("squeue");
    squeue.args(["--me", "--name=fthost", "--states=PENDING", "--noheader", "--format=%r"]).kill_on_drop(true);
    let listed = timeout(QUEUED_AFTER, squeue.output()).await.ok().and_then(io::Result::ok);
    let listed = listed.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    listed.lines().collect::<BTreeSet<_>>().into_iter().map(|reason| format!(" ({reason})")).collect()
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

    pub(crate) fn usual_threads(&self, processors: usize) -> usize {
        match Self::is_in_allocation() {
            true => variable("SLURM_CPUS_PER_TASK").unwrap_or(1) as usize,
            false => processors.min(USUAL_THREADS),
        }
    }

    /// A worker's budget if none is given.
    pub(crate) fn usual_memory(&self, device: &Device) -> Result<Bytes> {
        let for_task = variable("SLURM_MEM_PER_CPU").map(|mib| mib * self.usual_threads(1) as u64);
        match variable("SLURM_MEM_PER_NODE").or(for_task).filter(|mib| *mib > 0) {
            _ if device.target() == Target::Cuda => Ok(ANY_CARD),
            Some(mib) => Ok(Bytes::mib(mib - mib.div_ceil(MEMORY_PER_TABLE_BYTE))),
            None => machine::free_memory(),
        }
    }

    /// Fills `crew`, and returns once all of it is running.
    pub(crate) async fn start<'a>(
        &self,
        run: &'a Supervisor,
        plan: &PlanReport,
        crew: &mut Crew<'a>,
        booking: &mut Booking,
    ) -> Result<()> {
        let mut starting = std::pin::pin!(self.start_workers(run, plan, crew, booking));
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
        crew: &mut Crew<'a>,
        booking: &mut Booking,
    ) -> Result<()> {
        let (workers, threads) = (run.places.len(), run.threads() as u64);
        let has_cards = run.places().any(|place| place.device.target() == Target::Cuda);
        let memory = if has_cards { plan.host_bytes } else { plan.planned_bytes };
        let mib = memory.ceil_mib() + memory.ceil_mib() / MEMORY_PER_TABLE_BYTE;
        let mut each = vec!["--job-name=fthost".to_owned(), format!("--cpus-per-task={threads}")];
        each.extend(has_cards.then(|| "--gpus-per-task=1".to_owned()));
        let job: Vec<_> = [WARNING.to_owned()].into_iter().chain(self.options.iter().cloned()).collect();
        let all =
            [&each[..], &[format!("--ntasks={workers}"), format!("--mem-per-cpu={}M", mib.div_ceil(threads))]].concat();

        let _alone = if workers > 1 && Self::is_in_allocation() { Some(self.starting.lock().await) } else { None };
        let within = match (Self::is_in_allocation(), workers) {
            (false, 1) => job,
            (true, 1) => vec!["--exact".to_owned()],
            (true, _) => {
                // A step of all the tasks at once is refused if they can never fit, where one by one they would wait.
                let trial = ["--exact", "--nodes=1-1000000", "echo", GRANTED].map(String::from);
                Self::book(booking, "srun", [&all[..], &trial].concat()).await?;
                booking.release().await;
                vec!["--exact".to_owned()]
            }
            (false, _) => {
                let hold = ["sh".to_owned(), "-c".to_owned(), format!("echo {GRANTED}$SLURM_JOB_ID; read -r _")];
                let id = Self::book(booking, "salloc", [&all[..], &job, &hold].concat()).await?;
                vec!["--exact".to_owned(), format!("--jobid={id}")]
            }
        };

        let one = ["--unbuffered", "--export=ALL", "--nodes=1", "--ntasks=1"].map(String::from);
        let options = [&each[..], &one, &[format!("--mem={mib}M")], &within].concat().into_iter().map(OsString::from);
        let kind = if has_cards { "cuda" } else { "cpu" };
        let command = [self.binary.clone().into(), NODE_COMMAND.into(), self.folder.clone().into(), kind.into()];
        crew.is_remote = true;
        for place in run.places() {
            crew.members.push(Member::new(place, launch("srun", options.clone().chain(command.clone()))?));
        }
        for Member { place, worker, node, .. } in &mut crew.members {
            let Ok(Some(greeting)) = worker.line_after(GREETING).await else {
                return Err(failure(format!(
                    "Slurm did not start the worker for {}: {}",
                    place.name,
                    end(worker).await
                )));
            };
            *node = Some(Node::read(&greeting, memory)?);
        }
        Ok(())
    }

    /// Runs a request whose command prints [`GRANTED`], and returns the rest of that line.
    async fn book(booking: &mut Booking, program: &str, arguments: Vec<String>) -> Result<String> {
        let holder = booking.0.insert(launch(program, arguments.into_iter().map(OsString::from))?);
        match holder.line_after(GRANTED).await {
            Ok(Some(rest)) => Ok(rest),
            _ => Err(failure(format!("Slurm did not grant the run's workers: {}", booking.release().await))),
        }
    }
}
