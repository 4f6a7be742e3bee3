//! `do_predict` after training. The result is saved first, so a long prediction cannot lose it.

use fthost_protocol::Outcome;
use fthost_types::Result;

use super::{TrainLoop, Training};
use crate::metrics::{PREDICTIONS_FILE, Results};
use crate::process;

impl TrainLoop<'_, '_> {
    /// Predicts with the adapter of the result, and adds what it finds to the result's files and to `outcome`.
    pub(super) fn predict(&mut self, outcome: &mut Outcome) -> Result<()> {
        let Training { run, output, .. } = self.training;
        let step = outcome.best_step.unwrap_or(self.progress.steps);
        if step != self.progress.steps {
            // Rank 0 alone has loaded the best adapter.
            self.driver.broadcast_state()?;
        }
        let predictions = self.evaluator.predict(self.driver, step)?;
        outcome.peak_bytes = process::peak_resident();
        let Some(predictions) = predictions else {
            outcome.stopped = true;
            return self.pause_before_predicting(step);
        };

        let results = Results { prediction: Some(predictions.results()), ..Results::read(output) };
        run.worker.link.uninterrupted(|| {
            let staging = output.stage(None)?;
            results.write(&staging)?;
            predictions.write(&staging)?;
            staging.publish()
        })?;
        outcome.metrics.extend(predictions.scores());
        outcome.predictions = Some(output.display_path(PREDICTIONS_FILE));
        Ok(())
    }

    /// Leaves a checkpoint from which the same config predicts again, unless the adapter of an earlier `step` has
    /// replaced that of the last one.
    fn pause_before_predicting(&mut self, step: u64) -> Result<()> {
        let run = self.training.run;
        run.notice(format!(
            "the adapter is saved, but the prediction was stopped before its end; to predict without training, set \
             `do_train: false` and `adapter_name_or_path: {}`",
            run.settings.output.dir.display()
        ));
        if self.saved_sequence.is_none() && step == self.progress.steps {
            self.progress.final_evaluation = None;
            self.save_checkpoint(true)?;
        }
        Ok(())
    }
}
