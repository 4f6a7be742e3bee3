//! How a job would run, and where its memory would go.
//!
//! The field names here are JSON keys that users' programs read. Add fields, but rename none.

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
