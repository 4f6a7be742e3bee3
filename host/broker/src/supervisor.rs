//! One task owns each worker and its reservation, from the spawn to the last byte's return.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fthost_config::Settings;
use fthost_files::{Files, OutputDir};
use fthost_protocol::{Bytes, Call, Error, PROCESS_ALLOWANCE, Task};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::choice::Limits;
use crate::conversation::{Conversation, WORKER_LOST};
use crate::ledger::{Ledger, Reservation};
use crate::places::Place;
use crate::process::Worker;
use crate::run::{Reporter, Wish};
use crate::trainer::Request;
use crate::{Appetite, Device, Shared, cancelled};

/// How long a trainer that has logged gets to bring its plots up to date.
const CLOSING_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) struct Supervisor {
    pub shared: Arc<Shared>,
    /// The index of its device.
    pub place: usize,
    pub number: u64,
    pub task: Task,
    pub settings: Settings,
    pub appetite: Appetite,
    pub reporter: Reporter,
    /// What is wished of all the experiment's runs.
    pub closing: watch::Receiver<Wish>,
}

/// What one worker holds in the ledgers.
pub struct Shares<'a> {
    pub device: Reservation<'a>,
    /// Where the device is a card.
    pub host: Option<Reservation<'a>>,
}

impl Supervisor {
    pub fn place(&self) -> &Place {
        &self.shared.places[self.place]
    }

    /// A trainer has an `inbox` of calls.
    pub async fn supervise(self, config: String, inbox: Option<mpsc::Receiver<Request>>) {
        let Place { device, ledger, .. } = self.place();
        let host_ledger = self.shared.host_ledger.as_ref().filter(|_| !matches!(device, Device::Cpu));
        let mut shares = Shares { device: ledger.reservation(), host: host_ledger.map(Ledger::reservation) };
        let left = shares.device.resize(|left| (Bytes::ZERO, left));
        // A budget too small even for this still gets its answer, which is a refusal.
        shares.host.as_mut().unwrap_or(&mut shares.device).resize(|_| (PROCESS_ALLOWANCE, ()));
        let ending = match Worker::spawn(device) {
            Ok(mut worker) => {
                let mut talk = Conversation::new(&self, &mut worker);
                // A trainer has nothing of its own to save when it is asked to stop.
                let fatal = if self.task == Task::Serve { Wish::Stop } else { Wish::Cancel };
                let ending = tokio::select! {
                    ending = talk.hold(config, left, &mut shares, inbox) => ending,
                    () = self.wished(fatal) => Err(cancelled()),
                };
                if talk.can_close {
                    let _ = timeout(CLOSING_DEADLINE, talk.call(Call::Close)).await;
                }
                let (checkpoint, writing) = (talk.checkpoint.take(), talk.writing.take());
                let status = worker.reap().await;
                if let Some(dir) = writing.filter(|_| ending.is_err()) {
                    self.sweep(dir).await;
                }
                ending
                    .map_err(|error| match status {
                        Ok(status) if error.reason == WORKER_LOST => {
                            Error { message: format!("{error} ({status})"), ..error }
                        }
                        _ => error,
                    })
                    .map_err(|error| error.after(checkpoint))
            }
            Err(cause) => Err(Error::failed("spawn", format!("could not start a worker: {cause}"))),
        };
        drop(shares);
        self.shared.options.observer.ended(self.number);
        self.reporter.end(ending);
    }

    /// Returns once the run's owner or its experiment wishes for `wish` or more. While the experiment
    /// stops, an owner that gives up does not cost the run its checkpoint.
    pub async fn wished(&self, wish: Wish) {
        let mut closing = self.closing.clone();
        tokio::select! {
            () = self.reporter.wished(wish) => if *self.closing.borrow() != Wish::Stop { return },
            _ = closing.wait_for(|heard| *heard >= wish) => return,
        }
        let _ = closing.wait_for(|heard| *heard >= wish).await;
    }

    /// Taking the folder's lock clears what a killed worker left half written.
    async fn sweep(&self, dir: PathBuf) {
        let files = Files::new(self.shared.options.grants.clone());
        // If it cannot be locked, another run has it, and that one has swept it.
        let _ = tokio::task::spawn_blocking(move || drop(OutputDir::existing(&files, &dir))).await;
    }

    pub fn limits(&self, left: Bytes, free: Option<Bytes>) -> Limits {
        Limits { budget: self.place().ledger.limit, left, memory_budget: self.settings.memory_budget, free }
    }
}
