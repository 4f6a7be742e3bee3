//! One task owns each run's workers and their reservations, from the spawn to the last byte's return.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fthost_config::Settings;
use fthost_files::{Files, OutputDir};
use fthost_protocol::{Call, Event, Task};
use fthost_types::Result;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::admission::RunReservations;
use crate::granted_device::GrantedDevice;
use crate::run::{RunOutput, RunReporter, StopSignal};
use crate::run_driver::RunDriver;
use crate::slurm::Allocation;
use crate::trainer::TrainerRequest;
use crate::{BrokerState, PlanPolicy, cancelled, unexpected_message};

/// How long a trainer that has logged gets to bring its plots up to date.
const CLOSING_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) struct Supervisor {
    pub shared: Arc<BrokerState>,
    /// The indices of its devices, in the order of their ranks.
    pub places: Vec<usize>,
    pub number: u64,
    pub task: Task,
    pub settings: Settings,
    pub plan_policy: PlanPolicy,
    pub reporter: RunReporter,
    /// What is wished of all the experiment's runs.
    pub closing: watch::Receiver<StopSignal>,
}

impl Supervisor {
    pub fn places(&self) -> impl Iterator<Item = &GrantedDevice> {
        self.places.iter().map(|index| &self.shared.places[*index])
    }

    pub fn device_names(&self) -> String {
        self.places().map(|place| place.name.as_str()).collect::<Vec<_>>().join(",")
    }

    /// For each worker.
    pub fn threads(&self) -> usize {
        let options = &self.shared.options;
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let usual = options
            .slurm
            .as_ref()
            .map_or(processors / self.places.len(), |slurm| slurm.default_threads(processors, self.places.len()));
        options.threads.map_or(usual.max(1), usize::from)
    }

    pub fn notice(&self, text: String) {
        self.shared.options.observer.event(self.number, &Event::Notice(text));
    }

    /// A trainer has an `inbox` of calls.
    pub async fn supervise(self, config: String, inbox: Option<mpsc::Receiver<TrainerRequest>>) {
        let mut reservations = RunReservations::new(&self);
        let mut driver = RunDriver::new(&self);
        let mut allocation = Allocation::default();
        // A trainer has nothing of its own to save when it is asked to stop.
        let fatal = if self.task == Task::Trainer { StopSignal::Stop } else { StopSignal::Cancel };
        let ending = tokio::select! {
            ending = self.execute(&mut driver, &mut reservations, &mut allocation, &config, inbox) => ending,
            () = self.signalled(fatal) => Err(cancelled()),
        };
        if driver.can_close {
            let _ = timeout(CLOSING_DEADLINE, driver.call(Some(Call::Close))).await;
        }
        let ending = driver.group.shut_down(ending).await;
        allocation.release().await;
        if let Some(dir) = driver.writing.filter(|_| ending.is_err()) {
            self.remove_partial_files(dir).await;
        }
        drop(reservations);
        self.shared.options.observer.ended(self.number);
        self.reporter.end(ending.map_err(|error| error.after(driver.checkpoint)));
    }

    /// Whatever it starts belongs to `driver` or `allocation`, so it may be dropped at any point.
    async fn execute<'a>(
        &'a self,
        driver: &mut RunDriver<'a>,
        reservations: &mut RunReservations<'_>,
        allocation: &mut Allocation,
        config: &str,
        inbox: Option<mpsc::Receiver<TrainerRequest>>,
    ) -> Result<RunOutput> {
        // Under Slurm, one worker plans here for all, since the plan says what to ask for.
        let slurm = self.shared.options.slurm.as_ref();
        driver.group.start_here(self.places().take(slurm.map_or(usize::MAX, |_| 1)))?;
        match (driver.admit(config, reservations).await?, slurm.filter(|_| self.task != Task::Plan)) {
            (Some(plan), Some(slurm)) => {
                std::mem::take(&mut driver.group).shut_down(Ok(())).await?;
                let mut closing = self.closing.clone();
                tokio::select! {
                    started = slurm.start(self, &plan, &mut driver.group, allocation) => started?,
                    _ = closing.wait_for(|heard| *heard != StopSignal::Continue) => return Err(cancelled()),
                }
                driver.admit(config, reservations).await?.map_or(Ok(()), |_| Err(unexpected_message()))?;
            }
            (Some(plan), None) => return Ok(RunOutput::Planned(plan)),
            (None, _) => {}
        }
        self.reporter.admit();
        match inbox {
            Some(inbox) => driver.relay(inbox).await,
            None => driver.train().await,
        }
    }

    /// Returns once the run's owner or its experiment wishes for `signal` or more. While the experiment
    /// stops, an owner that gives up does not cost the run its checkpoint.
    pub async fn signalled(&self, signal: StopSignal) {
        let mut closing = self.closing.clone();
        tokio::select! {
            () = self.reporter.signalled(signal) => if *self.closing.borrow() != StopSignal::Stop { return },
            _ = closing.wait_for(|heard| *heard >= signal) => return,
        }
        let _ = closing.wait_for(|heard| *heard >= signal).await;
    }

    /// Taking the folder's lock clears what a killed worker left half written.
    async fn remove_partial_files(&self, dir: PathBuf) {
        let files = Files::new(self.shared.options.grants.clone());
        // If it cannot be locked, another run has it, and that one has swept it.
        let _ = tokio::task::spawn_blocking(move || drop(OutputDir::existing(&files, &dir))).await;
    }
}
