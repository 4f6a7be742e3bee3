//! Checkpoints and results. Both stream out of the arena, so saving adds nothing to the peak.

use fthost_config::{Interval, Resume};
use fthost_model::{SavedAdapter, device_error};
use fthost_protocol::{EvalEntry, Event};
use fthost_types::{Bytes, Result};
use serde_json::{Value, json};

use super::{Loop, Training};
use crate::feed::diverged;
use crate::output::checkpoints::{self, OPTIMIZER, Shelved};
use crate::output::manifest::{self, Ending, RunRecord, Saved};
use crate::output::results::stage_figures;
use crate::resume::GO_ON;

impl Loop<'_> {
    /// Fails now, not after hours of training, if the disk cannot take a checkpoint and the result.
    pub(super) fn ensure_room(&self) -> Result<()> {
        let Training { run, output, results, .. } = self.of;
        let save = &self.of.run.settings.save;
        let saves =
            !self.is_complete() && (save.every != Interval::Never || save.on_best || run.settings.evaluation.load_best);
        output.ensure_room(results.size(false) + if saves { results.size(!save.only_model) } else { Bytes::ZERO })
    }

    /// Whether the newest checkpoint in `output_dir` is the one with this record.
    pub(super) fn is_newest(&self, record: &RunRecord) -> bool {
        let newest =
            self.shelf.checkpoints.last().map(|newest| self.of.output.folder.join(checkpoints::name(newest.step)));
        newest.and_then(|folder| manifest::read(&folder).ok()?).is_some_and(|found| json!(found) == json!(record))
    }

    /// No later step's loss vouches for the last update, so this also checks that the adapter is fit to save.
    fn record(&mut self, sequence: u64) -> Result<RunRecord> {
        if !self.learner.is_finite(self.device).map_err(device_error)? {
            return Err(diverged(self.standing.steps, "the adapter's values overflowed"));
        }
        self.seconds();
        let identity = self.of.identity.clone();
        let standing = self.standing.clone();
        Ok(RunRecord {
            sequence,
            identity,
            standing,
            strategy: self.of.run.candidate.strategy,
            optimizer_steps: None,
            ending: None,
        })
    }

    /// `trainer_state.json`, without its entries.
    fn state(&self) -> Value {
        let standing = &self.standing;
        let decoder = &self.learner.decoder;
        let worked = decoder.parameters - decoder.embedding_parameters() + self.of.run.plan.trainable_parameters;
        json!({
            "global_step": standing.steps,
            "max_steps": self.of.schedule.total_steps,
            "epoch": self.of.schedule.epochs(standing.steps),
            "total_flos": 6.0 * standing.tokens as f64 * worked as f64,
            "best_metric": standing.best.map(|best| best.eval_loss),
            "best_global_step": standing.best.map(|best| best.step),
            "best_model_checkpoint": standing.best_checkpoint,
        })
    }

    pub(super) fn save_checkpoint(&mut self, paused: bool) -> Result<()> {
        let Training { run, output, results, .. } = self.of;
        let step = self.standing.steps;
        let save = &run.settings.save;
        let load_best = run.settings.evaluation.load_best;
        let name = checkpoints::name(step);
        if save.only_model && paused {
            self.notice(format!("{name} holds the optimizer in spite of save_only_model, so that the run can go on"));
        }
        if self.standing.is_at_best() {
            self.standing.best_checkpoint = Some(output.place(&name));
        }
        let optimizer_steps = (paused || !save.only_model).then_some(self.learner.steps);
        let record = RunRecord { optimizer_steps, ..self.record(self.shelf.next_sequence())? };
        let best_step = self.standing.best.filter(|_| load_best || save.on_best).map(|best| best.step);
        run.link.uninterrupted(|| {
            let staging = output.stage(Some(&name))?;
            results.stage(&staging, self.device, &self.learner.adapter, &Saved::Run(record.clone().into()))?;
            if optimizer_steps.is_some() {
                staging.write(OPTIMIZER, |out| self.learner.write_optimizer(self.device, out))?;
            }
            self.journal.stage_state(&staging, &self.state(), None)?;
            self.journal.stage_history(&staging)?;
            staging.publish()?;
            run.link.outbox.event(Event::Checkpoint(output.place(&name)));
            self.shelf.add(Shelved { sequence: record.sequence, step });
            save.limit.map_or(Ok(()), |limit| self.shelf.prune(output, limit, best_step))
        })?;
        self.saved_as = Some(record.sequence);
        if let Some(best) = self.standing.best.map(|best| checkpoints::name(best.step)) {
            self.standing.best_checkpoint.take_if(|path| *path == output.place(&best) && !output.contains(&best));
        }
        if paused && run.settings.output.overwrite && save.resume == Resume::ByItself {
            self.notice(GO_ON.to_owned());
        }
        if load_best && self.standing.is_at_best() {
            self.best = Some(SavedAdapter::open(&output.folder.join(&name))?);
        }
        self.journal.show(output)
    }

    pub(super) fn save_result(&mut self, ending: Ending, evaluation: Option<EvalEntry>) -> Result<()> {
        let Training { run, output, results, schedule, .. } = self.of;
        let steps = self.standing.steps;
        let record =
            RunRecord { ending: Some(ending), ..self.record(self.saved_as.unwrap_or(self.shelf.next_sequence()))? };
        let state = self.state();
        let seconds = self.standing.seconds;
        let figures = json!({
            "epoch": state["epoch"],
            "total_flos": state["total_flos"],
            "train_loss": self.standing.loss.get(),
            "train_runtime": seconds,
            "train_samples_per_second": self.standing.rows as f64 / seconds,
            "train_steps_per_second": steps as f64 / seconds,
        });
        let mut summary = figures.clone();
        summary["step"] = steps.into();

        let plots = run.link.uninterrupted(|| {
            let staging = output.stage(None)?;
            results.stage(&staging, self.device, &self.learner.adapter, &Saved::Run(record.clone().into()))?;
            stage_figures(&staging, run.settings.data.stage, Some(&figures), evaluation)?;
            self.journal.stage_state(&staging, &state, Some(&summary))?;
            self.journal.stage_log(&staging, steps, schedule.epochs(steps), seconds)?;
            let plots = (run.settings.output.plot_loss == Some(true))
                .then(|| self.journal.stage_plots(&staging))
                .transpose()?;
            staging.publish()?;
            results.remove_stale(output, plots.as_deref().unwrap_or_default(), evaluation.is_some());
            Ok::<_, fthost_types::Error>(plots)
        })?;
        if plots.is_some_and(|drawn| drawn.is_empty()) {
            self.notice("plot_loss drew nothing: no loss was logged; lower logging_steps".to_owned());
        }
        Ok(())
    }
}
