//! The state that a run's task reads, split by lifetime: that of the whole experiment, and that of one run.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_config::Settings;
use fthost_protocol::Task;
use fthost_types::{DeviceKind, Result};
use tokio::sync::watch;

use crate::granted_device::GrantedDevice;
use crate::host_memory;
use crate::ledger::Ledger;
use crate::observer::RunObserver;
use crate::options::Options;
use crate::plan_policy::PlanPolicy;
use crate::rlimits::ProcessLimits;
use crate::run::{RunReporter, StopSignal};

/// What all the runs of one experiment share.
pub(crate) struct ExperimentContext {
    pub options: Options,
    pub devices: Vec<GrantedDevice>,
    /// The ledger of the host memory that workers on GPUs take. It exists only if this machine's GPUs are used.
    pub host_ledger: Option<Ledger>,
    /// The `ulimit`s that workers on this machine inherit.
    pub process_limits: ProcessLimits,
    reserving: Mutex<()>,
}

impl ExperimentContext {
    pub fn new(options: Options) -> Result<Self> {
        let devices = GrantedDevice::all(&options)?;
        let has_local_gpu = options.slurm.is_none() && devices.iter().any(|device| device.kind() == DeviceKind::Cuda);
        let mut host_ledger = None;
        if has_local_gpu {
            let limit = match options.host_memory {
                Some(limit) => limit,
                None => host_memory::free_memory()?,
            };
            host_ledger = Some(Ledger::new(limit, true));
        }
        let process_limits = ProcessLimits::current();
        Ok(Self { options, devices, host_ledger, process_limits, reserving: Mutex::default() })
    }

    /// Takes the lock that must be held while any reservation grows, so that two runs never count the same bytes.
    pub fn lock_reservations(&self) -> MutexGuard<'_, ()> {
        self.reserving.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What is fixed for the whole of one run, and the run's channels to its owner.
pub(crate) struct RunContext {
    pub experiment: Arc<ExperimentContext>,
    /// The index in `experiment.devices` of each rank's device.
    pub device_indices: Vec<usize>,
    pub observer: RunObserver,
    pub task: Task,
    pub settings: Settings,
    /// Whether the run is a trainer that serves `fthost chat`.
    pub is_chat: bool,
    /// Whether the workers compute in bf16 if the weights are stored in it.
    pub follows_stored_precision: bool,
    pub plan_policy: PlanPolicy,
    pub reporter: RunReporter,
    /// The signal to all the experiment's runs. `Broker::close` returns once every such receiver is dropped,
    /// so this field comes last.
    pub experiment_signal: watch::Receiver<StopSignal>,
}

impl RunContext {
    pub fn options(&self) -> &Options {
        &self.experiment.options
    }

    /// The number of data parallel ranks, which is one for each of the run's devices.
    pub fn world_size(&self) -> usize {
        self.device_indices.len()
    }

    pub fn device(&self, rank: usize) -> &GrantedDevice {
        &self.experiment.devices[self.device_indices[rank]]
    }

    /// The run's devices, in rank order.
    pub fn devices(&self) -> impl Iterator<Item = &GrantedDevice> {
        (0..self.world_size()).map(|rank| self.device(rank))
    }

    /// The names of the run's devices, as a comma list.
    pub fn device_names(&self) -> String {
        self.devices().map(|device| device.name.as_str()).collect::<Vec<_>>().join(",")
    }

    pub fn threads_per_worker(&self) -> usize {
        if let Some(threads) = self.options().threads {
            return threads.get();
        }
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = match &self.options().slurm {
            Some(slurm) => slurm.default_threads(processors, self.world_size()),
            None => processors / self.world_size(),
        };
        threads.max(1)
    }

    /// Returns once the run's owner or its experiment has sent `signal` or a stronger one.
    ///
    /// While the experiment is stopping, only the experiment's signal counts. An owner that gives up at that time
    /// therefore does not cost the run its checkpoint.
    pub async fn signalled(&self, signal: StopSignal) {
        let mut experiment_signal = self.experiment_signal.clone();
        tokio::select! {
            () = self.reporter.signalled(signal) => {
                if *self.experiment_signal.borrow() != StopSignal::Stop {
                    return;
                }
            }
            _ = experiment_signal.wait_for(|sent| *sent >= signal) => return,
        }
        let _ = experiment_signal.wait_for(|sent| *sent >= signal).await;
    }
}
