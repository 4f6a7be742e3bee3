//! The crate's entry point: it starts an experiment's runs and trainers, each under a supervisor, and stops them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fthost_config::Settings;
use fthost_protocol::Task;
use fthost_types::{DeviceKind, PlanReport, Result};
use tokio::sync::{mpsc, watch};

use crate::context::{ExperimentContext, RunContext};
use crate::errors::{cancelled, unexpected_message};
use crate::granted_device::select_devices;
use crate::ledger::Usage;
use crate::observer::RunObserver;
use crate::options::Options;
use crate::plan_policy::PlanPolicy;
use crate::report::Report;
use crate::run::{Run, RunOutput, StopSignal};
use crate::supervisor::supervise;
use crate::trainer::Trainer;

/// One experiment's broker. Its methods need a tokio runtime.
#[derive(Clone)]
pub struct Broker {
    experiment: Arc<ExperimentContext>,
    /// The number of runs that were started, from which each run gets its own number.
    runs_started: Arc<AtomicU64>,
    /// The signal to every run. Each supervisor holds a receiver until it has cleaned up.
    signal: watch::Sender<StopSignal>,
}

impl Broker {
    pub fn new(options: Options) -> Result<Self> {
        Ok(Self {
            experiment: Arc::new(ExperimentContext::new(options)?),
            runs_started: Arc::default(),
            signal: watch::Sender::new(StopSignal::Continue),
        })
    }

    /// Returns each device's name, with what is held of its budget.
    pub fn usage(&self) -> Vec<(&str, Usage)> {
        self.experiment.devices.iter().map(|device| (device.name.as_str(), device.ledger.usage())).collect()
    }

    /// Says what [`run_exp`](Self::run_exp) would need.
    pub async fn plan(&self, config: String) -> Result<PlanReport> {
        match self.spawn_run(Task::Plan, config, PlanPolicy::NearFastest)?.output().await? {
            RunOutput::Planned(plan) => Ok(plan),
            RunOutput::Finished(_) => Err(unexpected_message()),
        }
    }

    /// Trains to the end.
    pub async fn run_exp(&self, config: String) -> Result<Report> {
        self.spawn_run(Task::Train, config, PlanPolicy::NearFastest)?.wait_without_log().await
    }

    /// Shows data or exports a model. A worker does either under a budget, as it would a training run.
    pub async fn perform(&self, task: Task, config: String) -> Result<Report> {
        self.spawn_run(task, config, PlanPolicy::NearFastest)?.wait().await
    }

    /// Starts a training run. Returns once the run has its memory, waits in Slurm's queue, or has been refused.
    pub async fn start(&self, config: String, plan_policy: PlanPolicy) -> Result<Run> {
        let run = self.spawn_run(Task::Train, config, plan_policy)?;
        run.admitted().await?;
        Ok(run)
    }

    /// Opens a trainer. Returns once its model is loaded.
    pub async fn open(&self, config: String) -> Result<Trainer> {
        let (run, context) = self.prepare_run(Task::Trainer, &config, PlanPolicy::Leanest)?;
        Self::spawn_trainer(run, context, config).await
    }

    /// Opens a trainer for a chat. With `is_precision_open`, it computes in bf16 whatever the config says, if all its
    /// devices are GPUs and the weights are stored in bf16.
    pub async fn open_chat(&self, config: String, is_precision_open: bool) -> Result<Trainer> {
        let (run, context) = self.prepare_run(Task::Trainer, &config, PlanPolicy::Leanest)?;
        let follows_stored_precision =
            is_precision_open && context.devices().all(|device| device.kind() == DeviceKind::Cuda);
        Self::spawn_trainer(run, RunContext { is_chat: true, follows_stored_precision, ..context }, config).await
    }

    /// Asks every run to save and end after its current step, refuses new ones, and returns when all have ended.
    pub async fn stop(&self) {
        self.signal.send_modify(|signal| *signal = StopSignal::Stop.max(*signal));
        self.signal.closed().await;
    }

    /// Cancels every run, refuses new ones, and returns when nothing of any is left.
    pub async fn close(&self) {
        self.signal.send_replace(StopSignal::Cancel);
        self.signal.closed().await;
    }

    /// Checks the config, and spawns the task that supervises the run.
    fn spawn_run(&self, task: Task, config: String, plan_policy: PlanPolicy) -> Result<Run> {
        let (run, context) = self.prepare_run(task, &config, plan_policy)?;
        tokio::spawn(supervise(context, config, None));
        Ok(run)
    }

    /// Spawns the task that supervises a trainer, and waits until its model is loaded.
    async fn spawn_trainer(run: Run, context: RunContext, config: String) -> Result<Trainer> {
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(supervise(context, config, Some(receiver)));
        Trainer::open(run, sender).await
    }

    /// Checks the config, and returns the owner's handle to the run, with what its supervisor needs.
    fn prepare_run(&self, task: Task, config: &str, plan_policy: PlanPolicy) -> Result<(Run, RunContext)> {
        let options = &self.experiment.options;
        let settings = if task == Task::Trainer { Settings::for_trainer(config)? } else { Settings::parse(config)? };
        let device_indices =
            select_devices(&self.experiment.devices, options.default_world_size, settings.devices.as_deref())?;
        if task == Task::Train {
            settings.check_runnable()?;
        }
        let experiment_signal = self.signal.subscribe();
        if *experiment_signal.borrow() != StopSignal::Continue {
            return Err(cancelled());
        }
        let (run, reporter) = Run::new();
        let number = self.runs_started.fetch_add(1, Ordering::Relaxed) + 1;
        let context = RunContext {
            experiment: Arc::clone(&self.experiment),
            device_indices,
            observer: RunObserver::new(Arc::clone(&options.observer), number),
            task,
            settings,
            is_chat: false,
            follows_stored_precision: false,
            plan_policy,
            reporter,
            experiment_signal,
        };
        Ok((run, context))
    }
}
