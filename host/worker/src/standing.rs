//! How far a run has come. Checkpoints hold these fields, so add to them but rename none.

use fthost_data::Row;
use fthost_protocol::EvalEntry;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mean {
    sum: f64,
    count: u64,
}

impl Mean {
    fn with(self, value: f64) -> Self {
        Self { sum: self.sum + value, count: self.count + 1 }
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunProgress {
    pub steps: u64,
    pub rows: u64,
    /// How far the position in the data is ahead of `rows`. It is 0 unless the run was resumed on more or fewer rows.
    #[serde(default)]
    pub row_shift: i64,
    pub tokens: u64,
    /// Up to the last save, over all the run's processes.
    pub seconds: f64,
    pub loss: Mean,
    /// The same since the last log entry.
    pub unlogged: Mean,
    /// The last of the evaluations that `eval_strategy` calls for, and the best of them.
    pub evaluation: Option<EvalEntry>,
    pub best: Option<EvalEntry>,
    /// Where the best one's checkpoint was saved, if it was.
    pub best_checkpoint: Option<String>,
    pub evaluations_since_best: u64,
}

impl RunProgress {
    /// The position in the data: the finished epochs times the rows of one, plus the rows done of the present epoch.
    pub fn position(&self) -> u64 {
        self.rows.saturating_add_signed(self.row_shift)
    }

    /// Carries the position over to data with another number of rows. The epoch stays, and so does the share of it.
    pub fn rescale_position(&mut self, rows_before: u64, rows_now: u64) {
        let scaled = (u128::from(self.position()) * u128::from(rows_now)).checked_div(rows_before.into());
        if let Some(position) = scaled {
            self.row_shift = (position as u64).wrapping_sub(self.rows).cast_signed();
        }
    }

    /// Forgets the evaluations so far, with which later ones cannot be compared.
    pub fn forget_evaluations(&mut self) {
        self.evaluation = None;
        self.best = None;
        self.best_checkpoint = None;
        self.evaluations_since_best = 0;
    }

    pub fn add_step(&mut self, rows: &[Row], loss: f64) {
        self.steps += 1;
        self.rows += rows.len() as u64;
        self.tokens += rows.iter().map(|row| row.tokens as u64).sum::<u64>();
        // A step with nothing to train on has no loss, not a loss of zero.
        if rows.iter().any(|row| row.labels > 0) {
            (self.loss, self.unlogged) = (self.loss.with(loss), self.unlogged.with(loss));
        }
    }

    pub fn add_evaluation(&mut self, entry: EvalEntry) {
        self.evaluation = Some(entry);
        if self.best.is_none_or(|best| entry.eval_loss < best.eval_loss) {
            self.best = Some(entry);
            self.best_checkpoint = None;
            self.evaluations_since_best = 0;
        } else {
            self.evaluations_since_best += 1;
        }
    }

    /// The evaluation of the adapter as it is now, if there is one.
    pub fn current_evaluation(&self) -> Option<EvalEntry> {
        self.evaluation.filter(|entry| entry.step == self.steps)
    }

    pub fn is_at_best(&self) -> bool {
        self.best.is_some_and(|best| best.step == self.steps)
    }
}
