//! The results that workers report and users see: log entries, progress, outcomes and the findings of checks.
//!
//! The field names here are JSON keys that users' programs read. Add fields, but rename none.

use std::collections::BTreeMap;

use fthost_types::Bytes;
use serde::{Deserialize, Serialize};

/// One entry of a run's log. The JSON has no tag: a training entry has `loss`, and an evaluation has `eval_loss`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum LogEntry {
    Train(TrainEntry),
    Eval(EvalEntry),
}

/// The metrics of one evaluation, under the names that transformers gives them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalEntry {
    /// The number of optimizer steps before the evaluation.
    pub step: u64,
    /// The number of epochs that those steps cover, with a fraction.
    pub epoch: f64,
    /// The mean loss of all evaluation rows. In `sft` and `pt`, it is the mean over their trained tokens.
    pub eval_loss: f64,
    /// The duration of the evaluation, in seconds.
    pub eval_runtime: f64,
    /// The number of rows evaluated per second.
    pub eval_samples_per_second: f64,
    /// The number of batches evaluated per second, over all ranks.
    pub eval_steps_per_second: f64,
    /// The other metrics, such as `eval_accuracy`. Each name starts with `eval_`, and each value is finite.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl EvalEntry {
    /// Returns `eval_loss` together with the other metrics, and none of the timings.
    pub fn scores(&self) -> BTreeMap<String, f64> {
        let mut scores = self.metrics.clone();
        scores.insert("eval_loss".to_owned(), self.eval_loss);
        scores
    }
}

/// The metrics that are logged after a training step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainEntry {
    /// The number of optimizer steps so far.
    pub step: u64,
    /// The number of epochs that those steps cover, with a fraction.
    pub epoch: f64,
    /// The mean training loss over the steps since the last entry.
    pub loss: f64,
    /// The L2 norm of this step's gradient, before clipping.
    pub grad_norm: f64,
    /// The learning rate that this step used.
    pub learning_rate: f64,
    /// The stage's own metrics, such as `rewards/accuracies`. Each is a finite mean over the steps since the last
    /// entry.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl TrainEntry {
    /// Returns `loss` together with the stage's own metrics.
    pub fn scores(&self) -> BTreeMap<String, f64> {
        let mut scores = self.metrics.clone();
        scores.insert("loss".to_owned(), self.loss);
        scores
    }
}

/// The state of a run, for the progress bar. A worker sends it before the first step, and after each step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Progress {
    /// The number of optimizer steps so far.
    pub step: u64,
    /// The number of optimizer steps in the whole run.
    pub total_steps: u64,
    /// The training loss of the latest step, if there is one to show.
    pub loss: Option<f64>,
    /// The throughput so far, measured as for [`Outcome::tokens_per_second`].
    pub tokens_per_second: Option<f64>,
    /// The peak device memory that was measured so far, on the fullest device.
    pub peak_bytes: Bytes,
    /// The peak device memory in the plan.
    pub planned_bytes: Bytes,
}

/// The summary that a worker gives of its finished run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The number of optimizer steps, including those before the checkpoint that the run resumed.
    pub steps: u64,
    /// The mean training loss over those steps, or `None` if no step had a loss.
    pub train_loss: Option<f64>,
    /// The evaluation loss of the result, if it was evaluated.
    pub eval_loss: Option<f64>,
    /// The final metrics under their names in `all_results.json`: `train_loss`, and those of the result's evaluation
    /// and prediction, such as `eval_accuracy` and `predict_rouge-l`. Timings are left out.
    #[serde(default)]
    pub metrics: BTreeMap<String, f64>,
    /// The number of tokens in the rows of all steps, whether they have a label or not.
    pub tokens: u64,
    /// The training throughput. It counts no padding, and leaves out the first step, which warms up caches.
    pub tokens_per_second: Option<f64>,
    /// The peak device memory in the plan.
    pub planned_bytes: Bytes,
    /// The peak device memory that the system measured.
    pub peak_bytes: Bytes,
    /// The folder that holds the results.
    pub output_dir: String,
    /// The file that `do_predict` wrote, if it wrote one.
    pub predictions: Option<String>,
    /// Whether the run was asked to stop before its end.
    pub stopped: bool,
    /// Whether early stopping ended the run, as `early_stopping_steps` asks.
    pub stopped_early: bool,
    /// The step of the checkpoint that the run resumed, if it resumed one.
    pub resumed_from_step: Option<u64>,
    /// The step whose adapter `load_best_model_at_end` chose as the result.
    pub best_step: Option<u64>,
}

/// The memory that a run planned and used on one of its devices.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceReport {
    /// The device's name, such as `cuda:0`.
    pub name: String,
    /// The node that Slurm placed the device's worker on. It is `None` for a local run.
    pub node: Option<String>,
    /// The peak memory in the plan for this device.
    pub planned_bytes: Bytes,
    /// The peak memory that the system measured on this device.
    pub peak_bytes: Bytes,
}

/// The result of one check of `fthost doctor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The check passed.
    Ok,
    /// The subject is absent or unusable. That is no failure: a machine need not have a GPU, for example.
    Missing,
    /// The check found a fault.
    Failed,
}

/// One line in the output of `fthost doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// What was checked, such as a library or a device.
    pub subject: String,
    /// Whether the check passed.
    pub status: Status,
    /// What the check found, as text for people.
    pub detail: String,
}

impl Finding {
    pub fn new(subject: impl Into<String>, status: Status, detail: impl Into<String>) -> Self {
        Self { subject: subject.into(), status, detail: detail.into() }
    }
}

/// One dataset row, as `fthost data` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShownRow {
    /// The row as token ids and labels.
    Ids {
        /// The token ids.
        input_ids: Vec<u32>,
        /// One label for each token, not shifted. It is -100 where the token is not trained, as in transformers.
        labels: Vec<i64>,
    },
    /// The row as decoded text.
    Text {
        /// The number of tokens in the row.
        tokens: usize,
        /// The consecutive spans of the text, each with whether its tokens are trained.
        stretches: Vec<(String, bool)>,
    },
    /// A preference pair, each side of which is shown as ids or as text.
    Pair {
        /// The prompt with the chosen reply.
        chosen: Box<ShownRow>,
        /// The prompt with the rejected reply.
        rejected: Box<ShownRow>,
    },
    /// A row of KTO's feedback, each sequence of which is shown as ids or as text.
    Feedback {
        /// The prompt with its reply.
        reply: Box<ShownRow>,
        /// Whether the reply is desirable.
        is_desirable: bool,
        /// The prompt with another row's reply, from which the KL divergence is estimated.
        mismatched: Box<ShownRow>,
    },
}

/// The size of a tokenized dataset, and a histogram of its row lengths, as `fthost data` shows them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LengthHistogram {
    /// The number of training rows.
    pub rows: u64,
    /// The number of tokens in the training rows.
    pub tokens: u64,
    /// The number of those tokens that have a label, and so count in the loss.
    pub trained: u64,
    /// The number of evaluation rows.
    pub held_out: u64,
    /// The bins of the histogram. Each is the longest length in the bin, in tokens, and the number of training rows in
    /// it.
    pub bands: Vec<(usize, u64)>,
}
