//! The training loop: steps, and the evaluations and checkpoints between them.

mod saving;

use std::time::{Duration, Instant};

use fthost_backend::Device;
use fthost_data::Datasets;
use fthost_files::OutputDir;
use fthost_model::SavedAdapter;
use fthost_protocol::{EvalEntry, Event, LogEntry, Outcome, Progress, TrainEntry};
use fthost_types::Result;

use crate::feed::{DataLoader, diverged};
use crate::identity::RunFingerprint;
use crate::orders::Order;
use crate::output::checkpoints::CheckpointManager;
use crate::output::journal::{Journal, Record};
use crate::output::manifest::{self, Ending};
use crate::output::results::Results;
use crate::resume::{Resumed, Start};
use crate::run::Run;
use crate::schedule::Schedule;
use crate::standing::RunProgress;
use crate::{StepResult, TrainState, process};

/// What stays the same while a run trains.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub run: &'a Run<'a>,
    pub data: &'a Datasets,
    pub schedule: &'a Schedule<'a>,
    pub identity: &'a RunFingerprint,
    pub output: &'a OutputDir,
    pub results: &'a Results<'a>,
}

struct Loop<'a> {
    of: Training<'a>,
    device: &'a mut Device,
    learner: TrainState,
    standing: RunProgress,
    journal: Journal,
    shelf: CheckpointManager,
    /// The sequence of the checkpoint in `output_dir` that holds the run as it is now, if one does.
    saved_as: Option<u64>,
    best: Option<SavedAdapter>,
    feed: DataLoader<'a>,
    /// When `standing.seconds` was last brought up to date.
    since: Instant,
    /// The tokens and time of this process's steps, but for the first, which warms caches up.
    timed: Option<(u64, Duration)>,
}

impl Training<'_> {
    pub fn execute(self, device: &mut Device, learner: TrainState, start: Start) -> Result<Outcome> {
        let Run { link, files, settings, .. } = *self.run;
        let journal = Journal::new(self.schedule.total_steps)?;
        link.outbox.notices(start.passed_over(settings));
        let Start { shelf, has_result, resumed, .. } = start;
        let standing = RunProgress::default();
        let since = Instant::now();
        let mut run = Loop {
            of: self,
            device,
            learner,
            standing,
            journal,
            shelf,
            saved_as: None,
            best: None,
            feed: DataLoader::new(self.run, self.data),
            since,
            timed: None,
        };
        let resumed_from_step = resumed.as_ref().map(|resumed| resumed.record.standing.steps);
        if let Some(resumed) = &resumed
            && let Some(ending) = run.resume(resumed)?
        {
            return Ok(Outcome { resumed_from_step, ..run.outcome(ending) });
        }

        run.ensure_room()?;
        // An earlier result keeps its log until this run has saved something of its own.
        if resumed.is_some() || !has_result {
            run.journal.show(self.output)?;
        }
        run.journal.report(files, &settings.output)?;
        let paused = run.train()?;
        let ending = run.finish(paused)?;
        Ok(Outcome { resumed_from_step, ..run.outcome(ending) })
    }
}

impl Loop<'_> {
    fn notice(&self, text: String) {
        self.of.run.link.outbox.notice(text);
    }

    fn ended_early(&self) -> bool {
        let early_stopping_patience = self
            .of
            .run
            .settings
            .evaluation
            .early_stopping_patience
            .filter(|_| self.standing.steps < self.of.schedule.total_steps);
        early_stopping_patience
            .is_some_and(|early_stopping_patience| self.standing.evaluations_since_best >= early_stopping_patience)
    }

    fn is_complete(&self) -> bool {
        self.standing.steps >= self.of.schedule.total_steps || self.ended_early()
    }

    fn is_at_pause(&self) -> bool {
        self.of.run.settings.train.stop_at_step.is_some_and(|step| self.standing.steps >= step)
    }

    /// Takes up the checkpoint's state. If nothing is left to do, it returns how the saved result ended.
    fn resume(&mut self, resumed: &Resumed) -> Result<Option<Ending>> {
        let Run { link, files, settings, candidate, .. } = *self.of.run;
        let Resumed { folder, record, .. } = resumed;
        self.standing = resumed.standing(self.of.data.train.rows());
        self.journal.replay(&resumed.history, |entry| link.outbox.event(Event::Earlier(entry)))?;
        link.outbox.event(Event::Checkpoint(folder.to_string()));
        self.saved_as = self.is_newest(record).then_some(record.sequence);
        self.accept_changed_data(resumed);

        let step = self.standing.steps;
        let adjustments = self.of.identity.adjustments(&record.identity);
        if self.is_complete() || self.is_at_pause() {
            if let Some(found) = adjustments {
                let why =
                    if self.ended_early() { "was ended by early_stopping_steps" } else { "has no step left to take" };
                return Err(resumed.refuse_finished(why, &found));
            }
            let result =
                manifest::read(&self.of.output.folder)?.filter(|result| Some(result.sequence) == self.saved_as);
            let lacks_evaluation = |ending: &Ending| settings.evaluation.at_end && ending.eval_loss.is_none();
            let ending = result.and_then(|result| result.ending);
            if let Some(ending) =
                ending.filter(|ending| ending.paused != self.is_complete() && !lacks_evaluation(ending))
            {
                self.notice(format!("{folder}: has no step left to take, so the results stay as they are"));
                return Ok(Some(ending));
            }
        }

        resumed.restore(self.device, &mut self.learner)?;
        self.of.run.order(Order::Adopt)?;
        self.of.run.team.copy_leader(self.device, &mut self.learner)?;
        self.notice(format!("resuming from {folder}, after step {step}"));
        adjustments.into_iter().for_each(|found| self.notice(format!("the run goes on with other settings: {found}")));
        if record.optimizer_steps.is_none() && !self.is_complete() {
            self.notice(format!("{folder}: was saved with save_only_model, so the optimizer starts anew"));
        }
        if !record.strategy.rounds_like(&candidate.strategy) {
            self.notice("the run goes on in another plan, which changes its rounding".to_owned());
        }
        if settings.evaluation.load_best && self.standing.best.is_some() {
            self.best = resumed.best(files);
            if self.best.is_none() {
                self.notice("the best checkpoint so far is gone, so the best from here on will be loaded".to_owned());
                self.standing.best = None;
                self.standing.evaluation = None;
            }
        }
        Ok(None)
    }

    /// Tells the user if the tokens differ from the checkpoint's, which `resume_with_changed_data` has allowed.
    fn accept_changed_data(&mut self, resumed: &Resumed) {
        let conflicts = self.of.identity.conflicts(&resumed.record.identity);
        if conflicts.data.is_empty() {
            return;
        }
        if conflicts.in_evaluation_data && self.standing.best.is_some() {
            self.standing.forget_evaluations();
            self.notice("the evaluation data differs, so the best evaluation and early stopping start anew".to_owned());
        }
        let outlook = match self.is_complete() {
            true => "No step is left, so nothing is trained on them; raise num_train_epochs or max_steps".to_owned(),
            false => {
                let epoch = self.standing.position() as f64 / self.of.data.train.rows() as f64;
                format!("The run goes on from epoch {epoch:.2} of the new tokens")
            }
        };
        self.notice(format!(
            "the tokens differ from those of {}, which resume_with_changed_data allows: {conflicts}. {outlook}",
            resumed.folder
        ));
    }

    /// Returns whether the run paused before its end.
    fn train(&mut self) -> Result<bool> {
        let Run { link, settings, .. } = *self.of.run;
        let schedule = self.of.schedule;
        self.show(None);
        if self.standing.steps == 0 {
            if settings.evaluation.on_start {
                self.evaluate()?;
            }
            self.step()?;
        }
        loop {
            let step = self.standing.steps;
            let mut given_up = false;
            if schedule.evaluates_after(step) && self.standing.current_evaluation().is_none() {
                match self.evaluate()? {
                    Some(entry) => {
                        self.standing.add_evaluation(entry);
                        self.saved_as = None;
                    }
                    None => given_up = true,
                }
            }
            let complete = self.is_complete() && !given_up;
            let paused = !complete && (self.is_at_pause() || link.stop_requested());
            let is_best = self.standing.is_at_best() && (settings.evaluation.load_best || settings.save.on_best);
            if self.saved_as.is_none() && (paused || is_best || schedule.saves_after(step, complete)) {
                self.save_checkpoint(paused)?;
            }
            if complete || paused {
                return Ok(paused);
            }
            self.step()?;
        }
    }

    fn step(&mut self) -> Result<()> {
        let Training { run, schedule, .. } = self.of;
        let started = Instant::now();
        let RunProgress { steps, tokens: tokens_before, .. } = self.standing;
        let position = self.standing.position();
        let learning_rate = schedule.learning_rate(steps);
        let (rows, StepResult { loss, grad_norm }) = self.feed.step(
            self.device,
            &mut self.learner,
            [steps, position],
            run.settings.optimizer.at(learning_rate),
        )?;
        self.standing.add_step(&rows, loss);
        self.saved_as = None;
        let add =
            |(tokens, time): (u64, Duration)| (tokens + self.standing.tokens - tokens_before, time + started.elapsed());
        self.timed = Some(self.timed.map(add).unwrap_or_default());

        let step = self.standing.steps;
        if !(loss.is_finite() && grad_norm.is_finite()) {
            return Err(diverged(step, &format!("the loss is {loss:.4} and its gradient's norm is {grad_norm:.4}")));
        }
        self.show(Some(loss));
        if schedule.logs_after(step)
            && let Some(loss) = std::mem::take(&mut self.standing.unlogged).get()
        {
            self.log(LogEntry::Train(TrainEntry {
                step,
                epoch: schedule.epochs(step),
                loss,
                grad_norm,
                learning_rate,
            }))?;
        }
        Ok(())
    }

    /// None if the run was asked to stop meanwhile.
    fn evaluate(&mut self) -> Result<Option<EvalEntry>> {
        let step = self.standing.steps;
        let entry = self.feed.evaluate(self.device, &self.learner, step, self.of.schedule.epochs(step))?;
        entry.into_iter().try_for_each(|entry| self.log(LogEntry::Eval(entry)))?;
        Ok(entry)
    }

    /// Loads the best adapter if that is asked for, evaluates it, and saves the result.
    fn finish(&mut self, mut paused: bool) -> Result<Ending> {
        let best = self.best.take().zip(self.standing.best).filter(|_| !paused);
        let evaluation = match (&best, self.standing.current_evaluation()) {
            (Some((adapter, entry)), _) => adapter
                .upload(self.device, &self.learner.adapter, self.learner.adapter.values)
                .map(|()| Some(*entry))?,
            (None, None) if self.of.run.settings.evaluation.at_end => self.evaluate()?,
            (None, current) => current,
        };
        if evaluation.is_none() && self.of.run.settings.evaluation.at_end && !paused {
            self.notice("the last evaluation was stopped before its end, so the run is paused before it".to_owned());
            paused = true;
            self.save_checkpoint(paused)?;
        }
        let eval_loss = evaluation.map(|entry| entry.eval_loss);
        let best_step = best.map(|(_, entry)| entry.step);
        let ending = Ending { paused, eval_loss, best_step };
        self.save_result(ending, evaluation).map(|()| ending)
    }

    fn seconds(&mut self) -> f64 {
        self.standing.seconds += std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        self.standing.seconds
    }

    fn log(&mut self, entry: LogEntry) -> Result<()> {
        let seconds = self.seconds();
        self.journal.record(Record { entry, seconds })?;
        self.of.run.link.outbox.event(Event::Log(entry));
        Ok(())
    }

    fn tokens_per_second(&self) -> Option<f64> {
        self.timed.filter(|(_, time)| !time.is_zero()).map(|(tokens, time)| tokens as f64 / time.as_secs_f64())
    }

    fn show(&self, loss: Option<f64>) {
        self.of.run.link.outbox.event(Event::Progress(Progress {
            step: self.standing.steps,
            total_steps: self.of.schedule.total_steps,
            loss,
            tokens_per_second: self.tokens_per_second(),
            peak_bytes: process::peak_resident(),
            planned_bytes: self.of.run.plan.planned_bytes,
        }));
    }

    fn outcome(&self, ending: Ending) -> Outcome {
        Outcome {
            steps: self.standing.steps,
            train_loss: self.standing.loss.get(),
            eval_loss: ending.eval_loss,
            tokens: self.standing.tokens,
            tokens_per_second: self.tokens_per_second(),
            stopped: ending.paused,
            stopped_early: self.ended_early(),
            best_step: ending.best_step,
            ..self.of.run.outcome()
        }
    }
}
