//! Chooses an experiment's device, keeps its ledger of memory, and starts, watches and reaps one worker process per run.
//!
//! Whatever a run held is back in the ledger before anyone hears that it has ended, however it
//! ended. This crate touches no tensor, opens no CUDA context, and knows nothing of Wasm.

mod cards;
mod choice;
mod device;
mod ledger;
mod machine;
mod process;
mod run;
mod supervisor;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use cards::{Card, visible_cards};
pub use choice::Appetite;
pub use device::{Device, DeviceChoice};
use fthost_config::Settings;
use fthost_protocol::{Bytes, Engine, Error, ErrorCode, Event, Grants, PlanReport, Report, Result, Target, Task};
pub use ledger::Usage;
pub use machine::free_memory;
pub use process::inspect;
pub use run::{LOG_BACKLOG, Run};
use tokio::sync::watch;

use crate::ledger::Ledger;
use crate::run::{Ending, Wish};
use crate::supervisor::Supervisor;

/// Hears what runs do, to show it. Runs are numbered from one.
pub trait Observer: Send + Sync {
    fn event(&self, run: u64, event: &Event);
    fn ended(&self, run: u64);
}

pub struct Options {
    pub device: Device,
    /// The experiment's budget on the device. By default it is what is free now.
    pub memory: Option<Bytes>,
    pub grants: Grants,
    pub engine: Engine,
    /// For each worker. By default, one for each processor.
    pub threads: Option<NonZeroUsize>,
    pub observer: Arc<dyn Observer>,
}

struct Shared {
    options: Options,
    ledger: Ledger,
    /// The host's memory, where the device is a card.
    host_ledger: Option<Ledger>,
    runs: AtomicU64,
}

/// One experiment's broker. Its methods need a tokio runtime.
#[derive(Clone)]
pub struct Broker {
    shared: Arc<Shared>,
    /// What is wished of every run. Each supervisor holds a receiver until it has cleaned up.
    closing: watch::Sender<Wish>,
}

impl Broker {
    pub fn new(options: Options) -> Result<Self> {
        let ledger = Ledger::new(options.memory.map_or_else(|| options.device.free_memory(), Ok)?);
        let host_ledger = (options.device.target() == Target::Cuda).then(free_memory).transpose()?.map(Ledger::new);
        Ok(Self {
            shared: Arc::new(Shared { options, ledger, host_ledger, runs: AtomicU64::new(0) }),
            closing: watch::Sender::new(Wish::Continue),
        })
    }

    pub fn device(&self) -> &Device {
        &self.shared.options.device
    }

    pub fn usage(&self) -> Usage {
        self.shared.ledger.usage()
    }

    /// Says what [`run_exp`](Self::run_exp) would need.
    pub async fn plan(&self, config: String) -> Result<PlanReport> {
        match self.launch(Task::Plan, config, Appetite::Fast)?.ending().await? {
            Ending::Planned(plan) => Ok(plan),
            Ending::Trained(_) => Err(out_of_turn()),
        }
    }

    /// Trains to the end.
    pub async fn run_exp(&self, config: String) -> Result<Report> {
        self.launch(Task::Train, config, Appetite::Fast)?.wait().await
    }

    /// Returns once the run has its memory, or has been refused.
    pub async fn start(&self, config: String, appetite: Appetite) -> Result<Run> {
        let run = self.launch(Task::Train, config, appetite)?;
        run.admitted().await?;
        Ok(run)
    }

    /// Asks every run to save and end after its current step, refuses new ones, and returns when all have ended.
    pub async fn stop(&self) {
        self.closing.send_modify(|wish| *wish = Wish::Stop.max(*wish));
        self.closing.closed().await;
    }

    /// Cancels every run, refuses new ones, and returns when nothing of any is left.
    pub async fn close(&self) {
        self.closing.send_replace(Wish::Cancel);
        self.closing.closed().await;
    }

    fn launch(&self, task: Task, config: String, appetite: Appetite) -> Result<Run> {
        let settings = Settings::parse(&config)?;
        if task == Task::Train {
            settings.check_runnable()?;
        }
        let closing = self.closing.subscribe();
        if *closing.borrow() != Wish::Continue {
            return Err(cancelled());
        }
        let (run, reporter) = Run::new();
        let number = self.shared.runs.fetch_add(1, Ordering::Relaxed) + 1;
        let supervisor =
            Supervisor { shared: Arc::clone(&self.shared), number, task, settings, appetite, reporter, closing };
        tokio::spawn(supervisor.supervise(config));
        Ok(run)
    }
}

fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, "cancelled", "the run was cancelled")
}

fn out_of_turn() -> Error {
    Error::failed("internal", "the worker spoke out of turn")
}
