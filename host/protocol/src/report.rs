//! Field names here are JSON keys that users' programs read: add to them, but rename none.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Offer};

/// How a plan trades memory for speed. It changes results only by rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strategy {
    /// The most tokens in one forward and backward pass.
    pub micro_batch_tokens: usize,
    /// Layers that keep their activations. The others recompute them.
    pub kept_layers: usize,
    pub mlp_chunk_tokens: usize,
    pub loss_chunk_tokens: usize,
}

impl Strategy {
    /// Whether both give the same bits. A layer that is computed again gives those that it gave before.
    pub fn rounds_like(&self, other: &Self) -> bool {
        *self == Self { kept_layers: self.kept_layers, ..*other }
    }
}

/// What is kept beside the device, and not on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offload {
    None,
    /// Each layer's input, between the forward and the backward.
    Activations,
    /// The layers' frozen weights too.
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub bytes: Bytes,
}

/// A change that would make refused work fit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// As it is typed on the command line, such as `cutoff_len=1024`.
    pub change: String,
    /// The leanest plan after the change.
    pub leanest_bytes: Bytes,
    /// What that plan takes of the host's memory for each card.
    #[serde(default)]
    pub host_bytes: Bytes,
    /// What that plan offloads to a file for each CPU device.
    #[serde(default)]
    pub disk_bytes: Bytes,
}

impl Advice {
    /// `leanest` is the leanest plan after the `change`.
    pub fn new(change: String, leanest: &Offer) -> Self {
        Self { change, leanest_bytes: leanest.bytes, host_bytes: leanest.host_bytes, disk_bytes: leanest.disk_bytes }
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (needs {}", self.change, self.leanest_bytes)?;
        if self.host_bytes > Bytes::ZERO {
            write!(f, ", and {} of the host's memory for each card", self.host_bytes)?;
        }
        if self.disk_bytes > Bytes::ZERO {
            write!(f, ", and {} of disk", self.disk_bytes)?;
        }
        f.write_str(")")
    }
}

/// Where the memory would go, on each device. If nothing fits, it describes the leanest plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlanReport {
    pub fits: bool,
    pub device: String,
    pub planned_bytes: Bytes,
    /// The least `--memory` that trains.
    pub leanest_bytes: Bytes,
    pub available_bytes: Bytes,
    /// What a run on a card takes of the host's memory as well.
    pub host_bytes: Bytes,
    /// What a run on the CPU offloads to a file.
    pub disk_bytes: Bytes,
    /// Why it does not fit, if the device's memory is not the cause.
    pub obstacle: Option<String>,
    /// Which file of the dataset adds to the plan, if any does, and how to avoid that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dataset_note: Option<String>,
    /// Of the base model.
    pub parameters: u64,
    pub trainable_parameters: u64,
    pub layers: usize,
    /// They add up to `planned_bytes`.
    pub parts: Vec<Part>,
    pub strategy: Strategy,
    pub advice: Vec<Advice>,
}

impl PlanReport {
    pub fn advice_text(&self) -> String {
        match &self.dataset_note {
            Some(note) => format!("{}\n{note}", self.changes_text()),
            None => self.changes_text(),
        }
    }

    fn changes_text(&self) -> String {
        if self.advice.is_empty() {
            return "No change to the config makes it fit: free some of the device's memory, or take a smaller model."
                .to_owned();
        }
        let lines = self.advice.iter().map(|advice| format!("\n  {advice}"));
        format!("Any one of these makes it fit:{}", lines.collect::<String>())
    }
}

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
