//! What a supervisor says to a run's workers and hears from them.

use std::path::PathBuf;
use std::time::Duration;

use fthost_config::Settings;
use fthost_files::Files;
use fthost_protocol::{BackendKind, Call, Event, FromWorker, Job, LogEntry, Outcome, Reply, Task, ToWorker};
use fthost_types::{DeviceKind, Error, ErrorCode, Grants, Offer, PlanReport, RankInfo, Reason, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};

use crate::admission::RunReservations;
use crate::gpu::GpuMemoryMeter;
use crate::run::{RunOutput, StopSignal};
use crate::supervisor::Supervisor;
use crate::trainer::TrainerRequest;
use crate::worker_group::{WATCH_EVERY, WorkerGroup, each};
use crate::{Device, History, Report, Sighting, cancelled, memory_lock, unexpected_message};

/// How long planning may take.
const PLANNING_DEADLINE: Duration = Duration::from_secs(60);
/// The same for a download that shows no progress, and for taking the memory.
const LONG_DEADLINE: Duration = Duration::from_secs(600);

pub struct RunDriver<'a> {
    supervisor: &'a Supervisor,
    pub group: WorkerGroup<'a>,
    watch: Interval,
    /// None once the workers have their memory.
    deadline: Option<Instant>,
    stop_sent: bool,
    /// The folder in which the leader may have something half written.
    pub writing: Option<PathBuf>,
    /// Whether it is a trainer that has logged, and is between two calls.
    pub can_close: bool,
    pub checkpoint: Option<String>,
    log_history: History,
    eval_history: History,
    notices: Vec<String>,
}

impl<'a> RunDriver<'a> {
    pub fn new(supervisor: &'a Supervisor) -> Self {
        let mut watch = interval(WATCH_EVERY);
        watch.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            supervisor,
            group: WorkerGroup::default(),
            watch,
            deadline: None,
            stop_sent: false,
            writing: None,
            can_close: false,
            checkpoint: None,
            log_history: History::default(),
            eval_history: History::default(),
            notices: Vec::new(),
        }
    }

    fn job(&self, rank: usize, config: &str, reservations: &RunReservations) -> Job {
        let Supervisor { shared, task, settings, .. } = self.supervisor;
        let is_remote = self.group.is_remote;
        let options = &shared.options;
        let mut grants = shared.options.grants.clone();
        let shared_folder =
            (is_remote && rank == 0).then(|| Files::new(grants.clone()).nearest_folder_inode(&settings.output.dir));
        if let (Grants::Only(grants), true) = (&mut grants, is_remote) {
            grants.iter_mut().for_each(|grant| grant.identity.0 = None);
        }
        Job {
            device_kind: self.group.members[rank].place.device.kind(),
            task: *task,
            config: config.to_owned(),
            grants,
            hub_models: options.hub_models.clone(),
            backend: options.backend,
            threads: self.supervisor.threads(),
            ceiling: reservations.ceiling(rank, &self.group.members[rank]),
            rank_info: RankInfo { rank, world_size: self.group.members.len() },
            devices: self.supervisor.places.len(),
            dry_run: options.slurm.is_some() && !is_remote,
            shared_folder: shared_folder.flatten(),
        }
    }

    /// Returns the plan if that is all that was asked for, and otherwise nothing, once the workers have their memory.
    pub async fn admit(&mut self, config: &str, reservations: &mut RunReservations<'_>) -> Result<Option<PlanReport>> {
        let Supervisor { shared, task, .. } = self.supervisor;
        let workers = self.group.members.len();
        let is_here = shared.options.slurm.is_none();
        self.deadline = Some(Instant::now() + PLANNING_DEADLINE);
        (0..workers)
            .try_for_each(|rank| self.group.send(rank, &ToWorker::Job(self.job(rank, config, reservations))))?;
        let offers = each!(self.round(workers).await?, FromWorker::Offers(offers, free_disk) => (offers, free_disk))?;

        let to_run = *task != Task::Plan && (is_here || self.group.is_remote);
        let nodes = self.supervisor.places().map(|place| place.device.node()).filter(|_| to_run && is_here);
        let machine_locks = memory_lock::lock(nodes.collect(), |text| self.supervisor.notice(text)).await;
        let mut decisions = reservations.decide(&self.group.members, &offers, to_run)?;
        let refused = decisions.iter().position(|decision| decision.offer.is_none());
        let machine_locks = refused.is_none().then_some(machine_locks);
        for (rank, decision) in decisions.iter().enumerate() {
            let offer = decision.offer.filter(|_| refused.is_none());
            let room = decision.room;
            offer.filter(|_| to_run).into_iter().for_each(|index| self.grant(rank, offers[rank].0[index]));
            self.group.send(rank, &ToWorker::Decision { offer, room, device: self.supervisor.device_names() })?;
        }
        self.deadline = Some(Instant::now() + LONG_DEADLINE);
        let round = self.round(workers).await?;

        if to_run && refused.is_none() {
            each!(round, FromWorker::Committed => ())?;
            self.group.members.iter_mut().flat_map(|member| &mut member.meter).for_each(GpuMemoryMeter::committed);
            drop(machine_locks);
            self.deadline = None;
            return Ok(None);
        }
        let shown = refused.unwrap_or(0);
        let mut plan = each!(round, FromWorker::Planned(plan) => plan)?.swap_remove(shown);
        let mut decision = decisions.swap_remove(shown);
        if refused.is_some() && decision.obstacle.is_none() {
            plan.advice.splice(..0, decision.limits.advice(&offers[shown].0[0]));
        }
        if let (Some(obstacle), Some(note)) = (&mut decision.obstacle, &plan.dataset_note)
            && obstacle.reason == Reason::OutOfMemory
        {
            obstacle.message = format!("{obstacle}. {}", note.trim_end_matches('.'));
        }
        plan.obstacle = decision.obstacle.as_ref().map(Error::to_string);
        match refused.filter(|_| *task != Task::Plan) {
            Some(_) => Err(decision.obstacle.unwrap_or_else(|| Error::over_budget(plan))),
            None => Ok(Some(plan)),
        }
    }

    fn grant(&mut self, rank: usize, offer: Offer) {
        let member = &mut self.group.members[rank];
        let backend = self.supervisor.shared.options.backend;
        let allowance = if member.place.device.kind() == DeviceKind::Cpu { offer.bytes } else { offer.host_bytes };
        member.planned = offer.bytes;
        member.allowance = (backend == BackendKind::Native).then_some(allowance);
        if let Device::Card(card) = &member.place.device {
            member.meter = member.worker.child.id().map(|pid| GpuMemoryMeter::new(card, pid));
        }
    }

    /// Follows a run that has its memory to its end.
    pub async fn train(&mut self) -> Result<RunOutput> {
        let Supervisor { task, settings, .. } = self.supervisor;
        self.writing = match task {
            Task::Export => settings.export.dir.clone(),
            _ => (*task == Task::Train).then(|| settings.output.dir.clone()),
        };
        let round = self.round(self.group.members.len()).await?;
        let outcome = each!(round, FromWorker::Finished(outcome) => outcome)?.swap_remove(0);
        self.sample_memory();
        let devices: Vec<_> = self.group.members.iter_mut().map(|member| member.report()).collect();
        for (device, place) in devices.iter().zip(self.supervisor.places()) {
            let charged = device.peak_bytes;
            let planned = device.planned_bytes;
            if charged > planned && place.device.kind() == DeviceKind::Cuda {
                let name = &device.name;
                self.handle_event(Event::Notice(format!(
                    "the driver charged {charged} on {name}, more than the {planned} planned"
                )))?;
            }
        }
        if outcome.stopped && *self.supervisor.closing.borrow() != StopSignal::Continue {
            return Err(cancelled());
        } else if outcome.stopped && self.group.is_warned() {
            return Err(self.out_of_time());
        }
        let planned_bytes = devices.iter().map(|device| device.planned_bytes).max().unwrap_or_default();
        let peak_bytes = devices.iter().map(|device| device.peak_bytes).max().unwrap_or_default();
        Ok(RunOutput::Trained(Report {
            outcome: Outcome { planned_bytes, peak_bytes, ..outcome },
            device: self.supervisor.device_names(),
            devices,
            checkpoint: self.checkpoint.take(),
            log_history: std::mem::take(&mut self.log_history),
            eval_history: std::mem::take(&mut self.eval_history),
            notices: std::mem::take(&mut self.notices),
        }))
    }

    fn out_of_time(&self) -> Error {
        Error::new(ErrorCode::Cancelled, Reason::TimeLimit, "the run saved and stopped at Slurm's warning signal")
    }

    /// Passes a trainer's calls on, until a worker fails or its owner is gone.
    pub async fn relay(&mut self, mut inbox: mpsc::Receiver<TrainerRequest>) -> Result<RunOutput> {
        let mut request = inbox.recv().await;
        let mut output_dir = self.supervisor.settings.output.dir.clone();
        let mut has_logged = false;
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
            let reply = self.call(call).await?;
            output_dir = next_dir.filter(|_| reply.is_ok()).unwrap_or(output_dir);
            self.writing = has_logged.then(|| output_dir.clone());
            self.can_close = has_logged;
            let _ = answer.send(reply);
            request = tokio::select! {
                request = inbox.recv() => request,
                unasked = self.round(1) => return unasked.and(Err(unexpected_message())),
            };
        }
        Err(cancelled())
    }

    /// With no call, it waits for the trainer to open.
    pub async fn call(&mut self, call: Option<Call>) -> Result<Result<Reply>> {
        let count = if call.as_ref().is_none_or(Call::is_shared) { self.group.members.len() } else { 1 };
        let must_agree = matches!(call, Some(Call::Reset(_) | Call::Load(_)));
        if let Some(message) = call.map(ToWorker::Call) {
            (0..count).try_for_each(|rank| self.group.send(rank, &message))?;
        }
        let replies = each!(self.round(count).await?, FromWorker::Reply(reply) => reply)?;
        if let Some((rank, Err(error))) = replies.iter().enumerate().find(|(_, reply)| reply.is_err())
            && must_agree
            && replies.iter().any(Result::is_ok)
        {
            // The workers' adapters now differ.
            return Err(self.group.blame(rank, Error { code: ErrorCode::Failed, ..error.clone() }));
        }
        replies.into_iter().reduce(|merged, next| Ok(merged?.merge(next?))).ok_or_else(unexpected_message)
    }

    /// The next message of each of the first `count` workers. Meanwhile all are held to their limits.
    async fn round(&mut self, count: usize) -> Result<Vec<FromWorker>> {
        loop {
            if let Some(round) = self.group.take_round(count)? {
                return Ok(round);
            }
            tokio::select! {
                event = self.group.listen() => {
                    if let Some(event) = event.map_err(|error| self.explain(error))? {
                        self.handle_event(event)?;
                    }
                }
                () = self.supervisor.signalled(StopSignal::Stop), if !self.stop_sent => self.stop()?,
                _ = self.watch.tick() => self.inspect()?,
            }
        }
    }

    fn explain(&self, error: Error) -> Error {
        if error.code == ErrorCode::Cancelled && self.group.is_warned() { self.out_of_time() } else { error }
    }

    fn stop(&mut self) -> Result<()> {
        self.stop_sent = true;
        self.group.send_to_all(&ToWorker::Stop)
    }

    fn handle_event(&mut self, mut event: Event) -> Result<()> {
        match &mut event {
            Event::Progress(progress) => {
                let peaks = self.group.members.iter_mut().map(|member| member.peak());
                progress.peak_bytes = peaks.max().unwrap_or_default();
            }
            // Each worker may give it.
            Event::Notice(text) if self.notices.contains(text) => return Ok(()),
            _ => {}
        }
        self.supervisor.shared.options.observer.event(self.supervisor.number, &event);
        if let Event::Log(entry) = event {
            self.supervisor.reporter.log(entry);
        }
        match event {
            // A trainer has no report to keep them for.
            Event::Notice(text) => self.notices.extend((self.supervisor.task != Task::Trainer).then_some(text)),
            // A trainer may download after it has its memory, and then no deadline applies.
            Event::Download { .. } => self.deadline = self.deadline.map(|_| Instant::now() + LONG_DEADLINE),
            Event::Log(entry) | Event::Earlier(entry) => match entry {
                LogEntry::Train(entry) => self.log_history.push(entry)?,
                LogEntry::Eval(entry) => self.eval_history.push(entry)?,
            },
            Event::Checkpoint(path) => self.checkpoint = Some(path),
            _ => {}
        }
        Ok(())
    }

    fn sample_memory(&mut self) {
        let sample_memory = |member: &mut crate::worker_group::Worker| {
            Some(Sighting { pid: member.worker.child.id()?, planned: member.planned, peak: member.peak() })
        };
        if self.deadline.is_none() {
            let sightings = self.group.members.iter_mut().filter_map(sample_memory).collect();
            self.supervisor.shared.options.observer.sighted(self.supervisor.number, sightings);
        }
    }

    fn inspect(&mut self) -> Result<()> {
        self.sample_memory();
        self.group.watch(self.deadline.is_none().then_some(self.supervisor.settings.train.ddp_timeout))?;
        if self.group.is_warned() && !self.stop_sent {
            let sequel = match self.supervisor.task {
                Task::Trainer => "a trainer saves only when its experiment says so",
                _ => "saving after this step",
            };
            self.handle_event(Event::Notice(format!("Slurm's time is nearly up: {sequel}")))?;
            self.stop()?;
        }
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Error::failed(
                Reason::Deadline,
                "the worker stalled while planning or downloading, and was killed",
            ));
        }
        Ok(())
    }
}
