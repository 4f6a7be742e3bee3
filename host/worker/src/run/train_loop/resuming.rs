//! Puts the training loop back into the state that a checkpoint holds.

use fthost_protocol::Event;
use fthost_types::Result;
use serde_json::json;

use super::{TrainLoop, Training};
use crate::checkpoint::checkpoint_name;
use crate::manifest::{self, RunEnding, RunRecord};
use crate::run::metric_names;
use crate::run::resumable::Resumable;

impl TrainLoop<'_, '_> {
    /// If the run has nothing left to do and its result is saved already, this loads nothing, and returns that
    /// result's ending.
    pub(super) fn resume(&mut self, resumable: &Resumable) -> Result<Option<RunEnding>> {
        let Training { run, train_rows, fingerprint, .. } = self.training;
        let Resumable { folder, record, .. } = resumable;
        let outbox = run.worker.outbox();
        self.progress = resumable.progress(train_rows);
        self.history.restore(&resumable.history, |entry| outbox.event(Event::ReplayedLog(entry)))?;
        outbox.event(Event::Checkpoint(folder.to_string()));
        self.saved_sequence = self.is_newest_checkpoint(record).then_some(record.sequence);
        self.accept_changed_data(resumable);
        self.accept_changed_best_metric(resumable)?;

        let adjustments = fingerprint.adjustments(&record.fingerprint);
        if self.is_complete() || self.is_at_stop_step() {
            if let Some(differences) = adjustments {
                let why =
                    if self.stopped_early() { "was ended by early_stopping_steps" } else { "has no step left to take" };
                return Err(resumable.refuse_finished(why, &differences));
            }
            if let Some(result) = self.up_to_date_result()? {
                run.notice(format!("{folder}: has no step left to take, so the results stay as they are"));
                self.progress.final_evaluation = result.progress.final_evaluation;
                return Ok(result.ending);
            }
        }

        resumable.checkpoint.load_into(&mut self.driver.engine)?;
        self.driver.broadcast_state()?;
        run.notice(format!("resuming from {folder}, after step {}", self.progress.steps));
        if let Some(differences) = adjustments {
            run.notice(format!("the run goes on with other settings: {differences}"));
        }
        if record.optimizer_steps.is_none() && !self.is_complete() {
            run.notice(format!("{folder}: was saved with save_only_model, so the optimizer starts anew"));
        }
        if !record.strategy.is_bitwise_equivalent(&run.plan.strategy) {
            run.notice("the run goes on in another plan, which changes its rounding".to_owned());
        }
        self.reopen_best_adapter(resumable);
        Ok(None)
    }

    /// Whether the newest checkpoint in `output_dir` is the one with this record.
    fn is_newest_checkpoint(&self, record: &RunRecord) -> bool {
        let Some(newest) = self.checkpoints.newest() else { return false };
        let folder = self.training.output.folder.join(checkpoint_name(newest.step));
        matches!(manifest::read_run(&folder), Ok(Some(found)) if json!(found) == json!(record))
    }

    /// Returns the record of the result in `output_dir`, if saving the result again would change nothing.
    fn up_to_date_result(&self) -> Result<Option<RunRecord>> {
        let Training { run, output, .. } = self.training;
        let Some(record @ RunRecord { sequence, ending: Some(ending), .. }) = manifest::read_run(&output.folder)?
        else {
            return Ok(None);
        };
        let is_of_checkpoint = Some(sequence) == self.saved_sequence;
        let ended_alike = ending.paused != self.is_complete();
        let asked = &run.settings.evaluation;
        let has_all_asked = match &record.progress.final_evaluation {
            Some(entry) => metric_names::has_all_asked(run.settings, entry),
            // The result of an earlier release records only the loss.
            None => !(asked.computes_accuracy || asked.generates_in_evaluations || asked.on_each_dataset),
        };
        let lacks_evaluation = asked.at_end && (ending.eval_loss.is_none() || !has_all_asked);
        // The keys for sampling may have changed, so a finished run predicts again.
        let must_predict = asked.predicts && !ending.paused;
        Ok((is_of_checkpoint && ended_alike && !lacks_evaluation && !must_predict).then_some(record))
    }

    /// Evaluations that were compared by another metric cannot tell which is the best now.
    fn accept_changed_best_metric(&mut self, resumable: &Resumable) -> Result<()> {
        let run = self.training.run;
        let Some((earlier, now)) = self.progress.changed_best_rule(&run.settings.evaluation.best_metric) else {
            return Ok(());
        };
        let difference = format!("metric_for_best_model and greater_is_better chose {earlier} and choose {now}");
        if self.progress.steps >= self.training.schedule.total_steps {
            return Err(resumable.refuse_finished("has no step left to take", &difference));
        }
        self.progress.forget_evaluations();
        run.notice(format!("{difference}, so the best evaluation and early stopping start anew"));
        Ok(())
    }

    /// Tells the user if the tokens differ from the checkpoint's, which `resume_with_changed_data` has allowed.
    fn accept_changed_data(&mut self, resumable: &Resumable) {
        let Training { run, train_rows, fingerprint, .. } = self.training;
        let conflicts = fingerprint.conflicts(&resumable.record.fingerprint);
        if conflicts.data.is_empty() {
            return;
        }
        if conflicts.in_evaluation_data && self.progress.best.is_some() {
            self.progress.forget_evaluations();
            run.notice("the evaluation data differs, so the best evaluation and early stopping start anew".to_owned());
        }
        let outlook = if self.is_complete() {
            "No step is left, so nothing is trained on them; raise num_train_epochs or max_steps".to_owned()
        } else {
            let epoch = self.progress.position() as f64 / train_rows as f64;
            format!("The run goes on from epoch {epoch:.2} of the new tokens")
        };
        run.notice(format!(
            "the tokens differ from those of {}, which resume_with_changed_data allows: {conflicts}. {outlook}",
            resumable.folder
        ));
    }

    fn reopen_best_adapter(&mut self, resumable: &Resumable) {
        let run = self.training.run;
        if !run.settings.evaluation.load_best || self.progress.best.is_none() {
            return;
        }
        self.best_adapter = resumable.best_adapter(&run.worker.files);
        if self.best_adapter.is_none() {
            run.notice("the best checkpoint so far is gone, so the best from here on will be loaded".to_owned());
            self.progress.best = None;
            self.progress.last_evaluation = None;
        }
    }
}
