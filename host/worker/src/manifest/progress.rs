//! How far a run has come. A checkpoint stores this.

use fthost_config::BestMetric;
use fthost_engine::MetricSums;
use fthost_protocol::EvalEntry;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RunningMean {
    sum: f64,
    count: u64,
}

impl RunningMean {
    fn add(&mut self, value: f64) {
        self.sum += value;
        self.count += 1;
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunProgress {
    /// The optimizer steps taken so far.
    pub steps: u64,
    /// The rows trained on so far, over all epochs.
    pub rows: u64,
    /// How far the position in the data is ahead of `rows`. It is 0 unless the run was resumed on more or fewer rows.
    #[serde(default)]
    pub row_shift: i64,
    pub tokens: u64,
    /// The run's duration, over all the processes that have resumed it.
    pub seconds: f64,
    /// The mean loss of all steps.
    pub loss: RunningMean,
    /// The mean loss of the steps since the last log entry.
    #[serde(rename = "unlogged")]
    pub unlogged_loss: RunningMean,
    /// The stage's own metrics over the same steps.
    #[serde(default, skip_serializing_if = "MetricSums::is_empty")]
    pub unlogged_metrics: MetricSums,
    /// The latest of the evaluations that `eval_strategy` calls for.
    #[serde(rename = "evaluation")]
    pub last_evaluation: Option<EvalEntry>,
    /// The best of those evaluations.
    pub best: Option<EvalEntry>,
    /// The rule that chose `best`, as [`best_rule`] words it. Earlier releases stored none, and took the lowest loss.
    #[serde(default, rename = "best_rule", skip_serializing_if = "Option::is_none")]
    pub stored_best_rule: Option<String>,
    /// Where the checkpoint of the best evaluation was saved, if it was.
    pub best_checkpoint: Option<String>,
    /// Early stopping compares this with `early_stopping_steps`.
    pub evaluations_since_best: u64,
    /// The evaluation of the run's result. A checkpoint has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub final_evaluation: Option<EvalEntry>,
}

/// Describes what makes an evaluation the best. Checkpoints store this text and compare it, so it must not change.
fn best_rule(metric: &BestMetric) -> String {
    format!("the {} {}", if metric.greater_is_better { "highest" } else { "lowest" }, metric.name)
}

impl RunProgress {
    /// The position in the data: the finished epochs times the rows of one, plus the rows done in the present epoch.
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

    /// Forgets the evaluations so far, because later ones cannot be compared with them.
    pub fn forget_evaluations(&mut self) {
        self.last_evaluation = None;
        self.best = None;
        self.best_checkpoint = None;
        self.evaluations_since_best = 0;
    }

    /// Counts a step on this many `rows` and `tokens`. A step with nothing to train on has no loss, not a loss of zero.
    pub fn add_step(&mut self, rows: u64, tokens: u64, loss: Option<f64>, metrics: &MetricSums) {
        self.steps += 1;
        self.rows += rows;
        self.tokens += tokens;
        if let Some(loss) = loss {
            self.loss.add(loss);
            self.unlogged_loss.add(loss);
            self.unlogged_metrics.merge(metrics);
            self.unlogged_metrics.retain_finite();
        }
    }

    /// An evaluation that lacks the `metric` is never the best.
    pub fn add_evaluation(&mut self, entry: EvalEntry, metric: &BestMetric) {
        let is_better = |value| self.best_value(metric).is_none_or(|best| metric.is_better(value, best));
        if entry.scores().remove(&metric.name).is_some_and(is_better) {
            self.stored_best_rule = Some(best_rule(metric));
            self.best = Some(entry.clone());
            self.best_checkpoint = None;
            self.evaluations_since_best = 0;
        } else {
            self.evaluations_since_best += 1;
        }
        self.last_evaluation = Some(entry);
    }

    /// Returns the evaluation of the adapter as it is now, if there is one.
    pub fn current_evaluation(&self) -> Option<&EvalEntry> {
        self.last_evaluation.as_ref().filter(|entry| entry.step == self.steps)
    }

    /// The value of `metric` in the best evaluation.
    pub fn best_value(&self, metric: &BestMetric) -> Option<f64> {
        self.best.as_ref()?.scores().remove(&metric.name)
    }

    /// Returns the rule that chose the best evaluation and the rule of `metric`, if the two differ.
    pub fn changed_best_rule(&self, metric: &BestMetric) -> Option<(String, String)> {
        let earlier = self.stored_best_rule.as_deref().unwrap_or("the lowest eval_loss");
        let now = best_rule(metric);
        (self.best.is_some() && earlier != now).then(|| (earlier.to_owned(), now))
    }

    pub fn best_step(&self) -> Option<u64> {
        self.best.as_ref().map(|best| best.step)
    }

    pub fn is_at_best(&self) -> bool {
        self.best_step() == Some(self.steps)
    }
}
