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

use crate::conversation::Conversation;
use crate::places::Place;
use crate::run::{Ending, Reporter, Wish};
use crate::shares::Shares;
use crate::slurm::Booking;
use crate::trainer::Request;
use crate::{Appetite, Shared, cancelled, out_of_turn};

/// How long a trainer that has logged gets to bring its plots up to date.
const CLOSING_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) struct Supervisor {
    pub shared: Arc<Shared>,
    /// The indices of its devices, in the order of their ranks.
    pub places: Vec<usize>,
    pub number: u64,
    pub task: Task,
    pub settings: Settings,
    pub appetite: Appetite,
    pub reporter: Reporter,
    /// What is wished of all the experiment's runs.
    pub closing: watch::Receiver<Wish>,
}

impl Supervisor {
    pub fn places(&self) -> impl Iterator<Item = &Place> {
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
            .map_or(processors / self.places.len(), |slurm| slurm.usual_threads(processors, self.places.len()));
        options.threads.map_or(usual.max(1), usize::from)
    }

    pub fn notice(&self, text: String) {
        self.shared.options.observer.event(self.number, &Event::Notice(text));
    }

    /// A trainer has an `inbox` of calls.
    pub async fn supervise(self, config: String, inbox: Option<mpsc::Receiver<Request>>) {
        let mut shares = Shares::new(&self);
        let mut talk = Conversation::new(&self);
        let mut booking = Booking::default();
        // A trainer has nothing of its own to save when it is asked to stop.
        let fatal = if self.task == Task::Trainer { Wish::Stop } else { Wish::Cancel };
        let ending = tokio::select! {
            ending = self.conduct(&mut talk, &mut shares, &mut booking, &config, inbox) => ending,
            () = self.wished(fatal) => Err(cancelled()),
        };
        if talk.can_close {
            let _ = timeout(CLOSING_DEADLINE, talk.call(Some(Call::Close))).await;
        }
        let ending = talk.crew.dismiss(ending).await;
        booking.release().await;
        if let Some(dir) = talk.writing.filter(|_| ending.is_err()) {
            self.sweep(dir).await;
        }
        drop(shares);
        self.shared.options.observer.ended(self.number);
        self.reporter.end(ending.map_err(|error| error.after(talk.checkpoint)));
    }

    /// Whatever it starts belongs to `talk` or `booking`, so it may be dropped at any point.
    async fn conduct<'a>(
        &'a self,
        talk: &mut Conversation<'a>,
        shares: &mut Shares<'_>,
        booking: &mut Booking,
        config: &str,
        inbox: Option<mpsc::Receiver<Request>>,
    ) -> Result<Ending> {
        // Under Slurm, one worker plans here for all, since the plan says what to ask for.
        let slurm = self.shared.options.slurm.as_ref();
        talk.crew.start_here(self.places().take(slurm.map_or(usize::MAX, |_| 1)))?;
        match (talk.admit(config, shares).await?, slurm.filter(|_| self.task != Task::Plan)) {
            (Some(plan), Some(slurm)) => {
                std::mem::take(&mut talk.crew).dismiss(Ok(())).await?;
                let mut closing = self.closing.clone();
                tokio::select! {
                    started = slurm.start(self, &plan, &mut talk.crew, booking) => started?,
                    _ = closing.wait_for(|heard| *heard != Wish::Continue) => return Err(cancelled()),
                }
                talk.admit(config, shares).await?.map_or(Ok(()), |_| Err(out_of_turn()))?;
            }
            (Some(plan), None) => return Ok(Ending::Planned(plan)),
            (None, _) => {}
        }
        self.reporter.admit();
        match inbox {
            Some(inbox) => talk.relay(inbox).await,
            None => talk.train().await,
        }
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
}
