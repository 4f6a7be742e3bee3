//! Field names here are JSON keys that users' programs read: add to them, but rename none.

use serde::{Deserialize, Serialize};

use fthost_types::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum LogEntry {
    Train(TrainEntry),
    Eval(EvalEntry),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalEntry {
    pub step: u64,
    pub epoch: f64,
    /// The total loss over the total of trained tokens.
    pub eval_loss: f64,
    pub eval_runtime: f64,
    pub eval_samples_per_second: f64,
    pub eval_steps_per_second: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainEntry {
    pub step: u64,
    pub epoch: f64,
    /// The mean over the steps since the last entry.
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub learning_rate: f64,
}

/// The state of a run: once before its first step, then after each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub step: u64,
    pub total_steps: u64,
    pub loss: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub peak_bytes: Bytes,
    pub planned_bytes: Bytes,
}

/// What a worker knows of its finished run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub steps: u64,
    pub train_loss: Option<f64>,
    pub eval_loss: Option<f64>,
    pub tokens: u64,
    /// Unpadded, with the first step left out.
    pub tokens_per_second: Option<f64>,
    pub planned_bytes: Bytes,
    /// As the system measured.
    pub peak_bytes: Bytes,
    pub output_dir: String,
    /// Whether it was asked to stop before its last step.
    pub stopped: bool,
    /// Whether `early_stopping_steps` ended it.
    pub stopped_early: bool,
    /// The step that it went on from.
    pub resumed_from_step: Option<u64>,
    /// The step whose adapter `load_best_model_at_end` chose.
    pub best_step: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeviceReport {
    pub name: String,
    /// Where Slurm placed it.
    pub node: Option<String>,
    pub planned_bytes: Bytes,
    pub peak_bytes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Absent or unusable, which is no fault.
    Missing,
    Failed,
}

/// One line of `fthost doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub subject: String,
    pub status: Status,
    pub detail: String,
}

impl Finding {
    pub fn new(subject: impl Into<String>, status: Status, detail: impl Into<String>) -> Self {
        Self { subject: subject.into(), status, detail: detail.into() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShownRow {
    /// Labels are unshifted, and -100 where the token is not trained.
    Ids { input_ids: Vec<u32>, labels: Vec<i64> },
    /// Stretches of text, each with whether it is trained.
    Text { tokens: usize, stretches: Vec<(String, bool)> },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lengths {
    pub rows: u64,
    pub tokens: u64,
    pub trained: u64,
    pub held_out: u64,
    /// The longest of each band of lengths, with its count of rows.
    pub bands: Vec<(usize, u64)>,
}
