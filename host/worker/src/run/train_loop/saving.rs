//! Saves a run's checkpoints and its result.

use fthost_config::{Interval, Resume};
use fthost_protocol::Event;
use fthost_types::Result;
use serde_json::{Value, json};

use super::{TrainLoop, Training};
use crate::checkpoint::{CheckpointEntry, OpenCheckpoint, checkpoint_name};
use crate::manifest::{Record, RunEnding, RunRecord};
use crate::metrics::{MetricsRecord, Results, remove_stale_plots};
use crate::run::context::diverged;
use crate::run::start::RESUME_MUST_BE_ASKED_FOR;

impl TrainLoop<'_, '_> {
    /// Fails now, and not after hours of training, if the disk cannot take a checkpoint and the result.
    pub(super) fn check_disk_space(&self) -> Result<()> {
        let Training { run, output, writer, .. } = self.training;
        let save = &run.settings.save;
        let saves_checkpoints = save.every != Interval::Never || save.on_best || run.settings.evaluation.load_best;
        let mut needed = writer.size(false);
        if saves_checkpoints && !self.is_complete() {
            needed += writer.size(!save.only_model);
        }
        output.check_free_space(needed)
    }

    pub(super) fn save_checkpoint(&mut self, paused: bool) -> Result<()> {
        let Training { run, output, writer, .. } = self.training;
        let save = &run.settings.save;
        let step = self.progress.steps;
        let name = checkpoint_name(step);
        if save.only_model && paused {
            run.notice(format!("{name} holds the optimizer in spite of save_only_model, so that the run can go on"));
        }
        if self.progress.is_at_best() {
            self.progress.best_checkpoint = Some(output.display_path(&name));
        }
        let sequence = self.checkpoints.next_sequence();
        let optimizer_steps = (paused || !save.only_model).then_some(self.driver.engine.optimizer_steps());
        let record = Record::Run(Box::new(RunRecord { optimizer_steps, ..self.record(sequence)? }));
        let state = self.trainer_state();

        run.worker.link.uninterrupted(|| {
            writer.write_checkpoint(output, Some(&name), &mut self.driver.engine, &record, |staging| {
                self.history.write_trainer_state(staging, &state, None)?;
                self.history.write(staging)?;
                self.driver.stage.save(staging)
            })?;
            run.worker.outbox().event(Event::Checkpoint(output.display_path(&name)));
            self.checkpoints.add(CheckpointEntry { sequence, step });
            self.prune_checkpoints()
        })?;
        self.saved_sequence = Some(sequence);

        if paused && run.settings.output.overwrite && save.resume == Resume::Auto {
            run.notice(RESUME_MUST_BE_ASKED_FOR.to_owned());
        }
        if run.settings.evaluation.load_best && self.progress.is_at_best() {
            self.best_adapter = Some(OpenCheckpoint::open(&output.folder.join(&name), None)?);
        }
        if !self.logger.has_log_file() {
            self.logger.start_log_file(output, self.history.records()?)?;
        }
        Ok(())
    }

    /// Applies `save_total_limit`. The best checkpoint is kept only if the config asks for it.
    fn prune_checkpoints(&mut self) -> Result<()> {
        let Training { run, output, .. } = self.training;
        let best_step = self.progress.best_step();
        if let Some(limit) = run.settings.save.limit {
            let keeps_best = run.settings.evaluation.load_best || run.settings.save.on_best;
            self.checkpoints.prune(output, limit, best_step.filter(|_| keeps_best))?;
        }
        // `trainer_state.json` must not name a best checkpoint that is gone.
        if let Some(best) = best_step.map(checkpoint_name) {
            self.progress
                .best_checkpoint
                .take_if(|path| *path == output.display_path(&best) && !output.contains(&best));
        }
        Ok(())
    }

    pub(super) fn save_result(&mut self, ending: RunEnding) -> Result<()> {
        let Training { run, output, writer, schedule, .. } = self.training;
        let sequence = self.saved_sequence.unwrap_or(self.checkpoints.next_sequence());
        let record = Record::Run(Box::new(RunRecord { ending: Some(ending), ..self.record(sequence)? }));
        let step = self.progress.steps;
        let seconds = self.progress.seconds;
        let state = self.trainer_state();
        let train_results = json!({
            "epoch": state["epoch"],
            "total_flos": state["total_flos"],
            "train_loss": self.progress.loss.get(),
            "train_runtime": seconds,
            "train_samples_per_second": self.progress.rows as f64 / seconds,
            "train_steps_per_second": step as f64 / seconds,
        });
        let mut summary = train_results.clone();
        summary["step"] = step.into();
        let mut results = Results { training: Some(train_results), ..Results::default() };
        if let Some(entry) = &self.progress.final_evaluation {
            results.set_evaluation(entry);
        }
        // LLaMA-Factory closes its log with a line that has no metrics.
        let last_line =
            MetricsRecord { step, epoch: Some(schedule.epochs(step)), seconds, metrics: Default::default() };

        let plots = run.worker.link.uninterrupted(|| -> Result<_> {
            let plots = writer.write_checkpoint(output, None, &mut self.driver.engine, &record, |staging| {
                results.write(staging)?;
                self.history.write_trainer_state(staging, &state, Some(&summary))?;
                self.logger.write_log_file(staging, self.history.records()?.chain([Ok(last_line)]))?;
                self.logger.write_plots(staging)
            })?;
            results.remove_others(output);
            remove_stale_plots(output, &plots)?;
            Ok(plots)
        })?;
        if self.logger.has_plots() && plots.is_empty() {
            run.notice("plot_loss drew nothing: no loss was logged; lower logging_steps".to_owned());
        }
        Ok(())
    }

    /// Returns the run's record as it is now. It first checks that the adapter is fit to save, because no later step's
    /// loss has vouched for the last update.
    fn record(&mut self, sequence: u64) -> Result<RunRecord> {
        if !self.driver.engine.is_finite()? {
            return Err(diverged(self.progress.steps, "the adapter's values overflowed"));
        }
        self.update_clock();
        Ok(RunRecord {
            sequence,
            fingerprint: self.training.fingerprint.clone(),
            progress: self.progress.clone(),
            strategy: self.training.run.plan.strategy,
            optimizer_steps: None,
            ending: None,
        })
    }

    /// Returns the keys of `trainer_state.json` other than `log_history`.
    fn trainer_state(&self) -> Value {
        let Training { run, schedule, .. } = self.training;
        let progress = &self.progress;
        let model = self.driver.engine.model();
        // transformers estimates 6 operations for each token and each parameter outside the embeddings.
        let parameters = model.parameters - model.embedding_parameters() + run.report.trainable_parameters;
        json!({
            "global_step": progress.steps,
            "max_steps": schedule.total_steps,
            "epoch": schedule.epochs(progress.steps),
            "total_flos": 6.0 * progress.tokens as f64 * parameters as f64,
            "best_metric": progress.best_value(&run.settings.evaluation.best_metric),
            "best_global_step": progress.best_step(),
            "best_model_checkpoint": progress.best_checkpoint,
        })
    }
}
