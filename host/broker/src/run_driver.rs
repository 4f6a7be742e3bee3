//! The broker's side of the protocol with a run's workers: admission, and then either a run to its end or a
//! trainer's calls.

use std::path::PathBuf;
use std::time::Duration;

use fthost_config::Settings;
use fthost_files::Files;
use fthost_protocol::{
    BackendKind, Call, DeviceReport, Event, FromWorker, Job, LogEntry, Outcome, Reply, Task, ToWorker,
};
use fthost_types::{DeviceKind, Error, ErrorCode, Grants, Offer, PlanReport, RankInfo, Reason, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};

use crate::admission::{PlanDecision, RunReservations, WorkerOffers};
use crate::context::RunContext;
use crate::device::Device;
use crate::errors::{cancelled, expect_messages, unexpected_message};
use crate::gpu_meter::GpuMemoryMeter;
use crate::memory_lock;
use crate::report::{History, Report};
use crate::run::{RunOutput, StopSignal};
use crate::trainer::TrainerRequest;
use crate::worker_group::{WATCHDOG_INTERVAL, Worker, WorkerGroup};

/// How long planning may take.
const PLANNING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a download may show no progress, and how long the workers may take to commit their memory.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);

/// How [`RunDriver::admit`] ended, if it did not refuse the run.
pub(crate) enum Admission {
    /// The workers have committed their memory, and go on to run.
    Committed,
    /// The workers were only to plan, either for the run's owner or for the size of a request to Slurm.
    PlanOnly(Box<PlanReport>),
}

/// Drives one run's workers through the protocol, and collects what goes into the run's report.
pub(crate) struct RunDriver<'a> {
    run: &'a RunContext,
    pub group: WorkerGroup<'a>,
    watchdog: Interval,
    /// When the current phase of admission times out. It is `None` once the workers have their memory.
    admission_deadline: Option<Instant>,
    stop_sent: bool,
    /// The folder in which rank 0 may have something half written.
    pub dir_being_written: Option<PathBuf>,
    /// Whether this is a trainer that has logged and is between two calls, so that it can still update its plots.
    pub needs_close_call: bool,
    /// The last checkpoint that the run saved or resumed from.
    pub checkpoint: Option<String>,
    log_history: History,
    eval_history: History,
    notices: Vec<String>,
}

impl<'a> RunDriver<'a> {
    pub fn new(run: &'a RunContext) -> Self {
        let mut watchdog = interval(WATCHDOG_INTERVAL);
        watchdog.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            run,
            group: WorkerGroup::default(),
            watchdog,
            admission_deadline: None,
            stop_sent: false,
            dir_being_written: None,
            needs_close_call: false,
            checkpoint: None,
            log_history: History::default(),
            eval_history: History::default(),
            notices: Vec::new(),
        }
    }

    /// Sends each worker its job, collects the plans that it offers, and grants one to every rank or to none.
    pub async fn admit(&mut self, config: &str, reservations: &mut RunReservations<'_>) -> Result<Admission> {
        let run = self.run;
        let world_size = self.group.world_size();
        self.admission_deadline = Some(Instant::now() + PLANNING_TIMEOUT);
        for rank in 0..world_size {
            let job = self.job(rank, config, reservations);
            self.group.send(rank, &ToWorker::Job(job))?;
        }
        let round = self.next_round(world_size).await?;
        let offers =
            expect_messages!(round, FromWorker::Offers(plans, free_disk) => WorkerOffers { plans, free_disk })?;

        // Other `fthost` processes are locked out from when free memory is measured until the workers have taken it.
        let is_local = run.options().slurm.is_none();
        let will_run = run.task != Task::Plan && (is_local || self.group.is_remote);
        let mut device_files = Vec::new();
        if will_run && is_local {
            device_files.extend(run.devices().map(|device| device.hardware.device_file()));
        }
        let mut memory_locks = memory_lock::lock(device_files, |text| run.observer.notice(text)).await;
        let mut decisions = reservations.decide(&self.group.workers, &offers, will_run)?;
        let refused_rank = decisions.iter().position(|decision| decision.offer_index.is_none());
        let all_fit = refused_rank.is_none();
        if !all_fit {
            memory_locks.clear();
        }
        for (rank, decision) in decisions.iter().enumerate() {
            let offer = if all_fit { decision.offer_index } else { None };
            if will_run && let Some(index) = offer {
                self.apply_plan(rank, offers[rank].plans[index]);
            }
            let message = ToWorker::Decision { offer, available: decision.available, device: run.device_names() };
            self.group.send(rank, &message)?;
        }
        self.admission_deadline = Some(Instant::now() + STALL_TIMEOUT);
        let round = self.next_round(world_size).await?;

        if will_run && all_fit {
            expect_messages!(round, FromWorker::Committed => ())?;
            for worker in &mut self.group.workers {
                if let Some(meter) = &mut worker.gpu_meter {
                    meter.record_commit();
                }
            }
            drop(memory_locks);
            self.admission_deadline = None;
            return Ok(Admission::Committed);
        }

        let reported_rank = refused_rank.unwrap_or(0);
        let mut plan = expect_messages!(round, FromWorker::Planned(plan) => plan)?.swap_remove(reported_rank);
        let mut decision = decisions.swap_remove(reported_rank);
        if !all_fit && decision.obstacle.is_none() {
            let leanest = &offers[reported_rank].plans[0];
            if let Some(advice) = decision.limits.advice(leanest) {
                plan.advice.insert(0, advice);
            }
        }
        describe_obstacle(&mut plan, &mut decision);
        if all_fit || run.task == Task::Plan {
            return Ok(Admission::PlanOnly(Box::new(plan)));
        }
        Err(decision.obstacle.unwrap_or_else(|| Error::over_budget(plan)))
    }

    /// Builds the first message to the worker of `rank`.
    fn job(&self, rank: usize, config: &str, reservations: &RunReservations) -> Job {
        let options = self.run.options();
        let worker = &self.group.workers[rank];
        let is_remote = self.group.is_remote;
        let mut grants = options.grants.clone();
        // Rank 0 writes the results, so on another node it must check that it sees the folder that we see.
        let mut shared_folder = None;
        if is_remote && rank == 0 {
            shared_folder = Files::new(grants.clone()).nearest_folder_inode(&self.run.settings.output.dir);
        }
        // Another machine numbers its file systems differently, so there only the inode identifies a granted folder.
        if is_remote && let Grants::Only(grants) = &mut grants {
            for grant in grants {
                grant.identity.0 = None;
            }
        }
        Job {
            device_kind: worker.device.kind(),
            task: self.run.task,
            config: config.to_owned(),
            is_chat: self.run.is_chat,
            follows_stored_precision: self.run.follows_stored_precision,
            grants,
            hub_models: options.hub_models.clone(),
            backend: options.backend,
            threads: self.run.threads_per_worker(),
            max_device_bytes: reservations.ceiling(rank, worker),
            rank_info: RankInfo { rank, world_size: self.group.world_size() },
            devices: self.run.world_size(),
            dry_run: options.slurm.is_some() && !is_remote,
            shared_folder,
        }
    }

    /// Holds the worker of `rank` to the plan that it was granted, and starts to measure its GPU.
    fn apply_plan(&mut self, rank: usize, plan: Offer) {
        let worker = &mut self.group.workers[rank];
        let backend = self.run.options().backend;
        let host_bytes = if worker.device.kind() == DeviceKind::Cpu { plan.bytes } else { plan.host_bytes };
        worker.planned = plan.bytes;
        // Only the native backend allocates as it planned.
        worker.host_memory_limit = (backend == BackendKind::Native).then_some(host_bytes);
        if let Device::Gpu(gpu) = &worker.device.hardware {
            worker.gpu_meter = worker.process.child.id().map(|pid| GpuMemoryMeter::new(gpu, pid));
        }
    }

    /// Follows a run that has its memory to its end, and builds its report.
    pub async fn run_to_end(&mut self) -> Result<RunOutput> {
        let settings = &self.run.settings;
        self.dir_being_written = match self.run.task {
            Task::Export => settings.export.dir.clone(),
            Task::Train => Some(settings.output.dir.clone()),
            _ => None,
        };
        let round = self.next_round(self.group.world_size()).await?;
        let outcome = expect_messages!(round, FromWorker::Finished(outcome) => outcome)?.swap_remove(0);
        self.group.record_kernels_loaded();
        self.sample_memory();
        let devices: Vec<_> = self.group.workers.iter_mut().map(Worker::report).collect();
        self.warn_of_gpus_past_plan(&devices)?;
        if outcome.stopped {
            if *self.run.experiment_signal.borrow() != StopSignal::Continue {
                return Err(cancelled());
            }
            if self.group.has_time_limit_warning() {
                return Err(stopped_at_time_limit());
            }
        }
        let planned_bytes = devices.iter().map(|device| device.planned_bytes).max().unwrap_or_default();
        let peak_bytes = devices.iter().map(|device| device.peak_bytes).max().unwrap_or_default();
        Ok(RunOutput::Finished(Report {
            outcome: Outcome { planned_bytes, peak_bytes, ..outcome },
            device: self.run.device_names(),
            devices,
            checkpoint: self.checkpoint.take(),
            log_history: std::mem::take(&mut self.log_history),
            eval_history: std::mem::take(&mut self.eval_history),
            notices: std::mem::take(&mut self.notices),
        }))
    }

    /// Gives a notice for each GPU on which the driver charged more than was planned. `reports` are in rank order.
    fn warn_of_gpus_past_plan(&mut self, reports: &[DeviceReport]) -> Result<()> {
        for (report, device) in reports.iter().zip(self.run.devices()) {
            let DeviceReport { name, planned_bytes, peak_bytes, .. } = report;
            if peak_bytes > planned_bytes && device.kind() == DeviceKind::Cuda {
                let text = format!("the driver charged {peak_bytes} on {name}, more than the {planned_bytes} planned");
                self.handle_event(Event::Notice(text))?;
            }
        }
        Ok(())
    }

    /// Passes a trainer's calls on to its workers, until a worker fails or the trainer's owner is gone.
    pub async fn serve_trainer(&mut self, mut requests: mpsc::Receiver<TrainerRequest>) -> Result<RunOutput> {
        let mut next_request = requests.recv().await;
        let mut output_dir = self.run.settings.output.dir.clone();
        // A trainer writes to `output_dir` only once it has logged.
        let mut has_logged = false;
        while let Some(TrainerRequest { call, reply_to }) = next_request {
            let dir_after_reset = match &call {
                Some(Call::Reset(config)) => Settings::for_trainer(config).ok().map(|settings| settings.output.dir),
                _ => None,
            };
            has_logged |= matches!(call, Some(Call::Log(_)));
            self.dir_being_written = match &call {
                Some(Call::Save(dir)) => Some(dir.into()),
                _ => has_logged.then(|| output_dir.clone()),
            };
            self.needs_close_call = false;

            let reply = self.call(call).await?;

            if reply.is_ok()
                && let Some(dir) = dir_after_reset
            {
                output_dir = dir;
            }
            self.dir_being_written = has_logged.then(|| output_dir.clone());
            self.needs_close_call = has_logged;
            let _ = reply_to.send(reply);
            // The workers are watched between calls too, when they have nothing to say but events and heartbeats.
            next_request = tokio::select! {
                request = requests.recv() => request,
                round = self.next_round(1) => {
                    round?;
                    return Err(unexpected_message());
                }
            };
        }
        Err(cancelled())
    }

    /// Sends a trainer's call to the ranks that take part in it, and merges their replies. With no call, it waits for
    /// the trainer to open. The outer error ends the trainer, and the inner one fails only this call.
    pub async fn call(&mut self, call: Option<Call>) -> Result<Result<Reply>> {
        let ranks = if call.as_ref().is_none_or(Call::goes_to_all_ranks) { self.group.world_size() } else { 1 };
        let replaces_adapter = matches!(call, Some(Call::Reset(_) | Call::Load(_)));
        let computes = call.as_ref().is_some_and(Call::runs_the_model);
        if let Some(call) = call {
            let message = ToWorker::Call(call);
            for rank in 0..ranks {
                self.group.send(rank, &message)?;
            }
        }
        let replies = expect_messages!(self.next_round(ranks).await?, FromWorker::Reply(reply) => reply)?;
        if computes {
            self.group.record_kernels_loaded();
        }
        if replaces_adapter
            && replies.iter().any(Result::is_ok)
            && let Some((rank, Err(error))) = replies.iter().enumerate().find(|(_, reply)| reply.is_err())
        {
            // Some ranks replaced their adapter and some did not, so the trainer cannot go on.
            return Err(self.group.attribute_failure(rank, Error { code: ErrorCode::Failed, ..error.clone() }));
        }
        replies.into_iter().reduce(|merged, next| Ok(merged?.merge(next?))).ok_or_else(unexpected_message)
    }

    /// Waits for the next message of each of the first `ranks` workers. Meanwhile it handles events, passes on a
    /// request to stop, and holds all the workers to their limits.
    async fn next_round(&mut self, ranks: usize) -> Result<Vec<FromWorker>> {
        loop {
            if let Some(round) = self.group.take_round(ranks)? {
                return Ok(round);
            }
            tokio::select! {
                received = self.group.receive() => {
                    if let Some(event) = received.map_err(|error| self.explain_cancellation(error))? {
                        self.handle_event(event)?;
                    }
                }
                () = self.run.signalled(StopSignal::Stop), if !self.stop_sent => self.send_stop()?,
                _ = self.watchdog.tick() => self.watchdog_tick()?,
            }
        }
    }

    /// Puts a worker's cancellation down to Slurm's time limit, if Slurm has warned of that.
    fn explain_cancellation(&self, error: Error) -> Error {
        if error.code == ErrorCode::Cancelled && self.group.has_time_limit_warning() {
            stopped_at_time_limit()
        } else {
            error
        }
    }

    /// Asks the workers to save and end after their current step.
    fn send_stop(&mut self) -> Result<()> {
        self.stop_sent = true;
        self.group.broadcast(&ToWorker::Stop)
    }

    /// Passes an event to the observer and to the run's owner, and keeps what the report needs of it.
    fn handle_event(&mut self, mut event: Event) -> Result<()> {
        match &mut event {
            Event::Progress(progress) => {
                if progress.loss.is_some() {
                    self.group.record_kernels_loaded();
                }
                let peaks = self.group.workers.iter_mut().map(Worker::peak_memory);
                progress.peak_bytes = peaks.max().unwrap_or_default();
            }
            // Every rank may give the same notice, and it is shown once.
            Event::Notice(text) if self.notices.contains(text) => return Ok(()),
            _ => {}
        }
        self.run.observer.event(&event);
        if let Event::Log(entry) = &event {
            self.run.reporter.log(entry.clone());
        }
        match event {
            // A trainer has no report to keep notices for.
            Event::Notice(text) if self.run.task != Task::Trainer => self.notices.push(text),
            // A trainer may download after it has its memory, and then no deadline applies.
            Event::Download { .. } if self.admission_deadline.is_some() => {
                self.admission_deadline = Some(Instant::now() + STALL_TIMEOUT);
            }
            Event::Log(entry) | Event::ReplayedLog(entry) => match entry {
                LogEntry::Train(entry) => self.log_history.push(entry)?,
                LogEntry::Eval(entry) => self.eval_history.push(entry)?,
            },
            Event::Checkpoint(path) => self.checkpoint = Some(path),
            _ => {}
        }
        Ok(())
    }

    fn workers_have_memory(&self) -> bool {
        self.admission_deadline.is_none()
    }

    /// Tells the observer how much memory each worker uses, once the workers have their memory.
    fn sample_memory(&mut self) {
        if self.workers_have_memory() {
            let samples = self.group.workers.iter_mut().filter_map(Worker::sample_memory).collect();
            self.run.observer.memory_sampled(samples);
        }
    }

    /// Checks the workers' memory and heartbeats, Slurm's time limit, and the deadline of admission.
    fn watchdog_tick(&mut self) -> Result<()> {
        self.sample_memory();
        let ddp_timeout = self.workers_have_memory().then_some(self.run.settings.train.ddp_timeout);
        self.group.watchdog_tick(ddp_timeout)?;
        if self.group.has_time_limit_warning() && !self.stop_sent {
            let consequence = match self.run.task {
                Task::Trainer => "a trainer saves only when its experiment says so",
                _ => "saving after this step",
            };
            self.handle_event(Event::Notice(format!("Slurm's time is nearly up: {consequence}")))?;
            self.send_stop()?;
        }
        if self.admission_deadline.is_some_and(|deadline| Instant::now() > deadline) {
            let message = "the worker stalled while planning or downloading, and was killed";
            return Err(Error::failed(Reason::Deadline, message));
        }
        Ok(())
    }
}

/// Writes the decision's obstacle into the plan's report. A lack of host memory first gains the plan's note on the
/// dataset, since the dataset may be the cause.
fn describe_obstacle(plan: &mut PlanReport, decision: &mut PlanDecision) {
    if let Some(obstacle) = &mut decision.obstacle
        && obstacle.reason == Reason::OutOfMemory
        && let Some(note) = &plan.dataset_note
    {
        obstacle.message = format!("{obstacle}. {}", note.trim_end_matches('.'));
    }
    plan.obstacle = decision.obstacle.as_ref().map(Error::to_string);
}

fn stopped_at_time_limit() -> Error {
    Error::new(ErrorCode::Cancelled, Reason::TimeLimit, "the run saved and stopped at Slurm's warning signal")
}
