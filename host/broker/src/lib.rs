//! Chooses an experiment's devices, keeps their ledgers of memory, and starts, watches and reaps a worker process for
//! each device of a run or trainer, here or through Slurm.
//!
//! Whatever a run held is back in the ledger before anyone hears that it has ended, however it
//! ended. This crate touches no tensor, opens no CUDA context, and knows nothing of Wasm.

mod admission;
mod arguments;
mod device;
mod gpu;
mod granted_device;
mod host_memory;
mod ledger;
mod memory_lock;
mod plan_policy;
mod process;
mod report;
mod rlimits;
mod run;
mod run_driver;
mod slurm;
mod supervisor;
mod trainer;
mod worker_group;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

pub use arguments::{CALL_LIMITS, CallLimits};
pub use device::{Device, DeviceChoice};
use fthost_config::Settings;
use fthost_protocol::{BackendKind, Event, Task};
use fthost_types::{Bytes, DeviceKind, Error, ErrorCode, Grants, PlanReport, Reason, Result};
pub use gpu::{Card, visible_cards};
pub use granted_device::device_names;
pub use host_memory::free_memory;
pub use ledger::Usage;
pub use plan_policy::PlanPolicy;
pub use process::inspect;
pub use report::{History, Report};
pub use rlimits::{ProcessLimit, ProcessLimits};
pub use run::Run;
pub use slurm::{NODE_COMMAND, Slurm, greet};
use tokio::sync::{mpsc, watch};
pub use trainer::Trainer;

use crate::granted_device::GrantedDevice;
use crate::ledger::Ledger;
use crate::run::{RunOutput, StopSignal};
use crate::supervisor::Supervisor;
use crate::trainer::TrainerRequest;

#[derive(Clone, Copy)]
pub struct Sighting {
    pub pid: u32,
    pub planned: Bytes,
    /// The most so far, as the system measured.
    pub peak: Bytes,
}

/// Hears what runs do, to show it. Runs are numbered from one.
pub trait Observer: Send + Sync {
    fn event(&self, run: u64, event: &Event);
    /// What each worker holds, several times a second once they have their memory.
    fn sighted(&self, run: u64, workers: Vec<Sighting>);
    fn ended(&self, run: u64);
}

pub struct Options {
    /// At least one.
    pub devices: Vec<Device>,
    /// A config that names none trains on so many of them together, from the first.
    pub usual_devices: usize,
    /// If that starts the workers, `devices` only stand for the ones that it will find.
    pub slurm: Option<Slurm>,
    /// The experiment's budget on each device. By default it is what is free now.
    pub memory: Option<Bytes>,
    /// The same for the host's memory that workers on cards take.
    pub host_memory: Option<Bytes>,
    pub grants: Grants,
    /// Those that configs may name, if not all.
    pub hub_models: Option<Vec<String>>,
    pub backend: BackendKind,
    /// For each worker. By default, a run's workers share the processors out.
    pub threads: Option<NonZeroUsize>,
    pub observer: Arc<dyn Observer>,
}

struct BrokerState {
    options: Options,
    places: Vec<GrantedDevice>,
    /// The host's memory, for workers on cards.
    host_ledger: Option<Ledger>,
    /// The `ulimit`s that workers on this machine inherit.
    process_limits: ProcessLimits,
    /// Held while any reservation grows.
    reserving: Mutex<()>,
    runs: AtomicU64,
}

/// One experiment's broker. Its methods need a tokio runtime.
#[derive(Clone)]
pub struct Broker {
    shared: Arc<BrokerState>,
    /// What is wished of every run. Each supervisor holds a receiver until it has cleaned up.
    closing: watch::Sender<StopSignal>,
}

impl Broker {
    pub fn new(options: Options) -> Result<Self> {
        let places = granted_device::places(&options)?;
        let has_card = options.slurm.is_none() && places.iter().any(|place| place.device.kind() == DeviceKind::Cuda);
        let host_ledger = has_card
            .then(|| options.host_memory.map_or_else(free_memory, Ok))
            .transpose()?
            .map(|limit| Ledger::new(limit, true));
        Ok(Self {
            shared: Arc::new(BrokerState {
                options,
                places,
                host_ledger,
                process_limits: ProcessLimits::current(),
                reserving: Mutex::default(),
                runs: AtomicU64::new(0),
            }),
            closing: watch::Sender::new(StopSignal::Continue),
        })
    }

    /// Each device's name, with what is held of its budget.
    pub fn usage(&self) -> Vec<(&str, Usage)> {
        self.shared.places.iter().map(|place| (place.name.as_str(), place.ledger.usage())).collect()
    }

    /// Says what [`run_exp`](Self::run_exp) would need.
    pub async fn plan(&self, config: String) -> Result<PlanReport> {
        match self.launch(Task::Plan, config, PlanPolicy::NearFastest, None)?.ending().await? {
            RunOutput::Planned(plan) => Ok(plan),
            RunOutput::Trained(_) => Err(unexpected_message()),
        }
    }

    /// Trains to the end.
    pub async fn run_exp(&self, config: String) -> Result<Report> {
        self.launch(Task::Train, config, PlanPolicy::NearFastest, None)?.wait_without_log().await
    }

    /// Shows data or exports a model, which a worker does as it would a run.
    pub async fn perform(&self, task: Task, config: String) -> Result<Report> {
        self.launch(task, config, PlanPolicy::NearFastest, None)?.wait().await
    }

    /// Returns once the run has its memory, waits in Slurm's queue, or has been refused.
    pub async fn start(&self, config: String, plan_policy: PlanPolicy) -> Result<Run> {
        let run = self.launch(Task::Train, config, plan_policy, None)?;
        run.admitted().await?;
        Ok(run)
    }

    /// Returns once the model is loaded.
    pub async fn open(&self, config: String) -> Result<Trainer> {
        let (requests, inbox) = mpsc::channel(1);
        Trainer::opened(self.launch(Task::Trainer, config, PlanPolicy::Leanest, Some(inbox))?, requests).await
    }

    /// Asks every run to save and end after its current step, refuses new ones, and returns when all have ended.
    pub async fn stop(&self) {
        self.closing.send_modify(|signal| *signal = StopSignal::Stop.max(*signal));
        self.closing.closed().await;
    }

    /// Cancels every run, refuses new ones, and returns when nothing of any is left.
    pub async fn close(&self) {
        self.closing.send_replace(StopSignal::Cancel);
        self.closing.closed().await;
    }

    fn launch(
        &self,
        task: Task,
        config: String,
        plan_policy: PlanPolicy,
        inbox: Option<mpsc::Receiver<TrainerRequest>>,
    ) -> Result<Run> {
        let settings = if task == Task::Trainer { Settings::for_trainer(&config) } else { Settings::parse(&config) }?;
        let places = granted_device::choose(
            &self.shared.places,
            self.shared.options.usual_devices,
            settings.devices.as_deref(),
        )?;
        if task == Task::Train {
            settings.check_runnable()?;
        }
        let closing = self.closing.subscribe();
        if *closing.borrow() != StopSignal::Continue {
            return Err(cancelled());
        }
        let (run, reporter) = Run::new();
        let number = self.shared.runs.fetch_add(1, Ordering::Relaxed) + 1;
        let supervisor = Supervisor {
            shared: Arc::clone(&self.shared),
            places,
            number,
            task,
            settings,
            plan_policy,
            reporter,
            closing,
        };
        tokio::spawn(supervisor.supervise(config, inbox));
        Ok(run)
    }
}

fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, Reason::Cancelled, "the run was cancelled")
}

fn unexpected_message() -> Error {
    Error::failed(Reason::Internal, "the worker spoke out of turn")
}
