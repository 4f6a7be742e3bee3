//! One task owns each worker and its reservation, from the spawn to the last byte's return.

use std::sync::Arc;
use std::time::Duration;

use fthost_config::Settings;
use fthost_files::{Files, OutputDir};
use fthost_protocol::{
    Bytes, Engine, Error, EvalEntry, Event, FromWorker, Job, LogEntry, Offer, PROCESS_ALLOWANCE, Report, Result, Task,
    ToWorker, TrainEntry,
};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval};

use crate::cards::Meter;
use crate::choice::Limits;
use crate::ledger::{Ledger, Reservation};
use crate::process::Worker;
use crate::run::{Ending, Reporter, Wish};
use crate::{Appetite, Device, Shared, cancelled, machine, out_of_turn};

/// How long a worker may be silent before it has its memory.
const PLANNING_DEADLINE: Duration = Duration::from_secs(60);
/// The same while it downloads.
const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(600);
const WATCH_EVERY: Duration = Duration::from_millis(100);

const WORKER_LOST: &str = "worker-lost";

pub(crate) struct Supervisor {
    pub shared: Arc<Shared>,
    pub number: u64,
    pub task: Task,
    pub settings: Settings,
    pub appetite: Appetite,
    pub reporter: Reporter,
    /// What is wished of all the experiment's runs.
    pub closing: watch::Receiver<Wish>,
}

/// What one worker holds in the ledgers.
struct Shares<'a> {
    device: Reservation<'a>,
    /// Where the device is a card.
    host: Option<Reservation<'a>>,
}

impl Supervisor {
    pub async fn supervise(self, config: String) {
        let Shared { options, ledger, host_ledger, .. } = &*self.shared;
        let mut shares = Shares { device: ledger.reservation(), host: host_ledger.as_ref().map(Ledger::reservation) };
        let left = shares.device.resize(|left| (Bytes::ZERO, left));
        // A budget too small even for this still gets its answer, which is a refusal.
        shares.host.as_mut().unwrap_or(&mut shares.device).resize(|_| (PROCESS_ALLOWANCE, ()));
        let ending = match Worker::spawn(&options.device) {
            Ok(mut worker) => {
                let mut talk = Conversation::new(&self, &mut worker);
                let ending = tokio::select! {
                    ending = talk.hold(config, left, &mut shares) => ending,
                    () = self.wished(Wish::Cancel) => Err(cancelled()),
                };
                let checkpoint = talk.checkpoint.take();
                let may_have_staged = talk.deadline.is_none() && ending.is_err();
                let status = worker.reap().await;
                if may_have_staged {
                    self.sweep().await;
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
    async fn wished(&self, wish: Wish) {
        let mut closing = self.closing.clone();
        tokio::select! {
            () = self.reporter.wished(wish) => if *self.closing.borrow() != Wish::Stop { return },
            _ = closing.wait_for(|heard| *heard >= wish) => return,
        }
        let _ = closing.wait_for(|heard| *heard >= wish).await;
    }

    /// Taking the folder's lock clears what a killed worker left half written.
    async fn sweep(&self) {
        let (files, dir) = (Files::new(self.shared.options.grants.clone()), self.settings.output.dir.clone());
        // If it cannot be locked, another run has it, and that one has swept it.
        let _ = tokio::task::spawn_blocking(move || drop(OutputDir::existing(&files, &dir))).await;
    }

    fn limits(&self, left: Bytes, free: Option<Bytes>) -> Limits {
        Limits { budget: self.shared.ledger.limit, left, memory_budget: self.settings.memory_budget, free }
    }
}

struct Conversation<'a> {
    supervisor: &'a Supervisor,
    worker: &'a mut Worker,
    /// What the worker may have resident, if that is limited.
    allowance: Option<Bytes>,
    /// None once the worker has its memory.
    deadline: Option<Instant>,
    /// What the driver charges the worker, where the device is a card.
    meter: Option<Meter<'a>>,
    stop_sent: bool,
    checkpoint: Option<String>,
    log_history: Vec<TrainEntry>,
    eval_history: Vec<EvalEntry>,
    notices: Vec<String>,
}

fn pipe_error(cause: std::io::Error) -> Error {
    Error::failed(WORKER_LOST, format!("the pipe to the worker failed: {cause}"))
}

impl<'a> Conversation<'a> {
    fn new(supervisor: &'a Supervisor, worker: &'a mut Worker) -> Self {
        let (allowance, deadline) = (Some(PROCESS_ALLOWANCE), Some(Instant::now() + PLANNING_DEADLINE));
        Self {
            supervisor,
            worker,
            allowance,
            deadline,
            meter: None,
            stop_sent: false,
            checkpoint: None,
            log_history: Vec::new(),
            eval_history: Vec::new(),
            notices: Vec::new(),
        }
    }

    async fn hold(&mut self, config: String, left: Bytes, shares: &mut Shares<'_>) -> Result<Ending> {
        let Supervisor { shared, task, reporter, .. } = self.supervisor;
        let options = &shared.options;
        let threads = options.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
        let ceiling = self.supervisor.limits(left, None).available();
        let job = Job {
            target: options.device.target(),
            task: *task,
            config,
            grants: options.grants.clone(),
            engine: options.engine,
            threads,
            ceiling,
        };
        self.worker.send(&ToWorker::Job(job)).await.map_err(pipe_error)?;
        let FromWorker::Offers(offers) = self.next().await? else { return Err(out_of_turn()) };

        let machine_lock = if *task == Task::Train { machine::lock(options.device.node()).await } else { None };
        let (limits, offer) = self.decide(&offers, shares)?;
        if let Device::Card(card) = &options.device {
            self.meter = self.worker.id().map(|pid| Meter::new(card, pid));
        }
        let machine_lock = machine_lock.filter(|_| offer.is_some());
        self.deadline = Some(Instant::now() + PLANNING_DEADLINE);
        self.worker
            .send(&ToWorker::Decision { offer, available: limits.available(), device: options.device.to_string() })
            .await
            .map_err(pipe_error)?;
        match self.next().await? {
            FromWorker::Committed => {
                self.meter.iter_mut().for_each(Meter::committed);
                drop(machine_lock);
            }
            FromWorker::Planned(mut plan) => {
                if !plan.fits {
                    plan.advice.splice(..0, limits.advice(plan.leanest_bytes));
                }
                return if *task == Task::Plan { Ok(Ending::Planned(plan)) } else { Err(Error::over_budget(plan)) };
            }
            _ => return Err(out_of_turn()),
        }

        self.deadline = None;
        reporter.admit();
        let FromWorker::Finished(mut outcome) = self.next().await? else { return Err(out_of_turn()) };
        if let Some(charged) = self.meter.as_mut().map(Meter::sample) {
            outcome.peak_bytes = charged;
            if charged > outcome.planned_bytes {
                let planned = outcome.planned_bytes;
                self.hear(Event::Notice(format!("the driver charged {charged}, more than the {planned} planned")));
            }
        }
        if outcome.stopped && *self.supervisor.closing.borrow() != Wish::Continue {
            return Err(cancelled());
        }
        Ok(Ending::Trained(Report {
            outcome,
            device: options.device.to_string(),
            checkpoint: self.checkpoint.take(),
            log_history: std::mem::take(&mut self.log_history),
            eval_history: std::mem::take(&mut self.eval_history),
            notices: std::mem::take(&mut self.notices),
        }))
    }

    /// Chooses an offer and, for a run, reserves it in the same step.
    fn decide(&mut self, offers: &[Offer], shares: &mut Shares) -> Result<(Limits, Option<usize>)> {
        let Supervisor { shared, task, appetite, .. } = self.supervisor;
        let hypothetical = *task == Task::Plan && shared.options.memory.is_some();
        let free = if hypothetical { None } else { Some(shared.options.device.free_memory()?) };
        let while_planning = if shares.host.is_some() { Bytes::ZERO } else { PROCESS_ALLOWANCE };
        let (limits, offer, granted) = shares.device.resize(|left| {
            let limits = self.supervisor.limits(left, free);
            let offer = limits.choose(offers, *appetite);
            let granted = offer.filter(|_| *task == Task::Train).map(|index| offers[index]);
            (granted.map_or(while_planning, |offer| offer.bytes), (limits, offer, granted))
        });
        match (granted, &mut shares.host) {
            (None, _) => {}
            (Some(granted), None) => {
                self.allowance = (shared.options.engine == Engine::Native).then_some(granted.bytes)
            }
            (Some(Offer { host_bytes, .. }), Some(host)) => {
                let room = host.resize(|left| (host_bytes, left)).min(machine::free_memory()?);
                if room < host_bytes {
                    let message =
                        format!("a run on a card also needs {host_bytes} of the host's memory, and {room} is free");
                    return Err(Error::failed("out-of-memory", message));
                }
                self.allowance = Some(host_bytes);
            }
        }
        Ok((limits, offer))
    }

    /// The worker's next message that is not an event. Meanwhile it is held to its allowance and its deadline.
    async fn next(&mut self) -> Result<FromWorker> {
        let mut watch = interval(WATCH_EVERY);
        watch.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                message = self.worker.receive() => match message.map_err(pipe_error)? {
                    Some(FromWorker::Event(event)) => self.hear(event),
                    Some(FromWorker::Failed(error)) => return Err(error),
                    Some(message) => return Ok(message),
                    None => return Err(Error::failed(WORKER_LOST, "the worker process died before the run ended")),
                },
                () = self.supervisor.wished(Wish::Stop), if !self.stop_sent => {
                    self.stop_sent = true;
                    self.worker.send(&ToWorker::Stop).await.map_err(pipe_error)?;
                }
                _ = watch.tick() => self.inspect()?,
            }
        }
    }

    fn hear(&mut self, mut event: Event) {
        if let (Event::Progress(progress), Some(meter)) = (&mut event, &self.meter) {
            progress.peak_bytes = meter.peak;
        }
        self.supervisor.shared.options.observer.event(self.supervisor.number, &event);
        if let Event::Log(entry) = event {
            self.supervisor.reporter.log(entry);
        }
        match event {
            Event::Notice(text) => self.notices.push(text),
            Event::Download { .. } => self.deadline = Some(Instant::now() + DOWNLOAD_DEADLINE),
            Event::Log(entry) | Event::Earlier(entry) => match entry {
                LogEntry::Train(entry) => self.log_history.push(entry),
                LogEntry::Eval(entry) => self.eval_history.push(entry),
            },
            Event::Checkpoint(path) => self.checkpoint = Some(path),
            Event::Progress(_) => {}
        }
    }

    fn inspect(&mut self) -> Result<()> {
        self.meter.as_mut().map(Meter::sample);
        if let Some((taken, allowance)) = self.worker.allocated().zip(self.allowance)
            && taken > allowance
        {
            let remedy = "check the model's and the dataset's files";
            let message = format!("the worker took {taken} where {allowance} was allowed, and was killed; {remedy}");
            return Err(Error::failed("past-plan", message));
        }
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Error::failed("deadline", "the worker stalled while planning or downloading, and was killed"));
        }
        Ok(())
    }
}
