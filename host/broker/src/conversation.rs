//! What a supervisor says to its worker and hears from it, while it holds the worker to its allowance.

use std::path::PathBuf;
use std::time::Duration;

use fthost_config::Settings;
use fthost_protocol::{
    Bytes, Call, Engine, Error, EvalEntry, Event, FromWorker, Job, LogEntry, Offer, PROCESS_ALLOWANCE, Reply, Report,
    Result, Task, ToWorker, TrainEntry,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval};

use crate::cards::Meter;
use crate::choice::Limits;
use crate::places::Place;
use crate::process::Worker;
use crate::run::{Ending, Wish};
use crate::supervisor::{Shares, Supervisor};
use crate::trainer::Request;
use crate::{Device, Sighting, cancelled, machine, out_of_turn};

/// How long a worker may be silent before it has its memory.
const PLANNING_DEADLINE: Duration = Duration::from_secs(60);
/// The same while it downloads.
const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(600);
const WATCH_EVERY: Duration = Duration::from_millis(100);

pub const WORKER_LOST: &str = "worker-lost";

pub struct Conversation<'a> {
    supervisor: &'a Supervisor,
    worker: &'a mut Worker,
    /// What the worker may have resident, if that is limited.
    allowance: Option<Bytes>,
    /// None once the worker has its memory.
    deadline: Option<Instant>,
    /// What the driver charges the worker, where the device is a card.
    meter: Option<Meter<'a>>,
    /// Once it has its memory.
    planned: Option<Bytes>,
    stop_sent: bool,
    /// The folder in which it may have something half written.
    pub writing: Option<PathBuf>,
    /// Whether it is a trainer that has logged, and is between two calls.
    pub can_close: bool,
    pub checkpoint: Option<String>,
    log_history: Vec<TrainEntry>,
    eval_history: Vec<EvalEntry>,
    notices: Vec<String>,
}

fn pipe_error(cause: std::io::Error) -> Error {
    Error::failed(WORKER_LOST, format!("the pipe to the worker failed: {cause}"))
}

impl<'a> Conversation<'a> {
    pub fn new(supervisor: &'a Supervisor, worker: &'a mut Worker) -> Self {
        let (allowance, deadline) = (Some(PROCESS_ALLOWANCE), Some(Instant::now() + PLANNING_DEADLINE));
        Self {
            supervisor,
            worker,
            allowance,
            deadline,
            meter: None,
            planned: None,
            stop_sent: false,
            writing: None,
            can_close: false,
            checkpoint: None,
            log_history: Vec::new(),
            eval_history: Vec::new(),
            notices: Vec::new(),
        }
    }

    pub async fn hold(
        &mut self,
        config: String,
        left: Bytes,
        shares: &mut Shares<'_>,
        inbox: Option<mpsc::Receiver<Request>>,
    ) -> Result<Ending> {
        let Supervisor { shared, task, reporter, .. } = self.supervisor;
        let (options, Place { device, name, .. }) = (&shared.options, self.supervisor.place());
        let threads = options.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
        let ceiling = self.supervisor.limits(left, None).available();
        let job = Job {
            target: device.target(),
            task: *task,
            config,
            grants: options.grants.clone(),
            hub_models: options.hub_models.clone(),
            engine: options.engine,
            threads,
            ceiling,
        };
        self.worker.send(&ToWorker::Job(job)).await.map_err(pipe_error)?;
        let FromWorker::Offers(offers) = self.next().await? else { return Err(out_of_turn()) };

        let machine_lock = if *task != Task::Plan { machine::lock(device.node()).await } else { None };
        let (limits, offer) = self.decide(&offers, shares)?;
        if let Device::Card(card) = device {
            self.meter = self.worker.id().map(|pid| Meter::new(card, pid));
        }
        let machine_lock = machine_lock.filter(|_| offer.is_some());
        self.deadline = Some(Instant::now() + PLANNING_DEADLINE);
        self.worker
            .send(&ToWorker::Decision { offer, available: limits.available(), device: name.clone() })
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

        (self.deadline, self.planned) = (None, offer.map(|granted| offers[granted].bytes));
        reporter.admit();
        if let Some(inbox) = inbox {
            return self.relay(inbox).await;
        }
        self.writing = Some(self.supervisor.settings.output.dir.clone());
        let FromWorker::Finished(mut outcome) = self.next().await? else { return Err(out_of_turn()) };
        self.sight();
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
            device: name.clone(),
            checkpoint: self.checkpoint.take(),
            log_history: std::mem::take(&mut self.log_history),
            eval_history: std::mem::take(&mut self.eval_history),
            notices: std::mem::take(&mut self.notices),
        }))
    }

    /// Passes a trainer's calls on, until its worker fails or its owner is gone.
    async fn relay(&mut self, mut inbox: mpsc::Receiver<Request>) -> Result<Ending> {
        let (mut request, mut output_dir, mut has_logged) =
            (inbox.recv().await, self.supervisor.settings.output.dir.clone(), false);
        while let Some((call, answer)) = request {
            let next_dir = match &call {
                Some(Call::Reset(config)) => Settings::for_trainer(config).ok().map(|settings| settings.output.dir),
                _ => None,
            };
            has_logged |= matches!(call, Some(Call::Log(_)));
            self.writing = if let Some(Call::Save(dir)) = &call {
                Some(dir.into())
            } else {
                has_logged.then(|| output_dir.clone())
            };
            self.can_close = false;
            let reply = match call {
                Some(call) => self.call(call).await?,
                None => self.reply().await?,
            };
            output_dir = next_dir.filter(|_| reply.is_ok()).unwrap_or(output_dir);
            (self.writing, self.can_close) = (has_logged.then(|| output_dir.clone()), has_logged);
            let _ = answer.send(reply);
            request = tokio::select! {
                request = inbox.recv() => request,
                unasked = self.next() => return unasked.and(Err(out_of_turn())),
            };
        }
        Err(cancelled())
    }

    pub async fn call(&mut self, call: Call) -> Result<Result<Reply>> {
        self.worker.send(&ToWorker::Call(call)).await.map_err(pipe_error)?;
        self.reply().await
    }

    async fn reply(&mut self) -> Result<Result<Reply>> {
        if let FromWorker::Reply(reply) = self.next().await? { Ok(reply) } else { Err(out_of_turn()) }
    }

    /// Chooses an offer and, for a run, reserves it in the same step.
    fn decide(&mut self, offers: &[Offer], shares: &mut Shares) -> Result<(Limits, Option<usize>)> {
        let Supervisor { shared, task, appetite, .. } = self.supervisor;
        let hypothetical = *task == Task::Plan && shared.options.memory.is_some();
        let free = if hypothetical { None } else { Some(self.supervisor.place().device.free_memory()?) };
        let while_planning = if shares.host.is_some() { Bytes::ZERO } else { PROCESS_ALLOWANCE };
        let (limits, offer, granted) = shares.device.resize(|left| {
            let limits = self.supervisor.limits(left, free);
            let offer = limits.choose(offers, *appetite);
            let granted = offer.filter(|_| *task != Task::Plan).map(|index| offers[index]);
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
                    let remedy = shared.options.host_memory.map_or("", |_| "; submit the job with more --workers");
                    let message = format!(
                        "a run on a card also needs {host_bytes} of the host's memory, and {room} is free{remedy}"
                    );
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
                    None => return Err(Error::failed(WORKER_LOST, "the worker process died")),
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
            // A trainer has no report to keep them for.
            Event::Notice(text) => self.notices.extend((self.supervisor.task != Task::Serve).then_some(text)),
            Event::Download { .. } => self.deadline = Some(Instant::now() + DOWNLOAD_DEADLINE),
            Event::Log(entry) | Event::Earlier(entry) => match entry {
                LogEntry::Train(entry) => self.log_history.push(entry),
                LogEntry::Eval(entry) => self.eval_history.push(entry),
            },
            Event::Checkpoint(path) => self.checkpoint = Some(path),
            Event::Progress(_) | Event::Figures { .. } => {}
        }
    }

    fn sight(&mut self) {
        let peak = self.meter.as_mut().map(Meter::sample).or_else(|| self.worker.peak_resident());
        if let (Some(pid), Some(planned), Some(peak)) = (self.worker.id(), self.planned, peak) {
            self.supervisor.shared.options.observer.sighted(self.supervisor.number, Sighting { pid, planned, peak });
        }
    }

    fn inspect(&mut self) -> Result<()> {
        self.sight();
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
