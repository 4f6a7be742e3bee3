//! How a job would run, and where its memory would go.
//!
//! The field names here are JSON keys that users' programs read. Add fields, but rename none.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Offer};

/// The choices by which a plan trades memory for speed. They change results only through rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strategy {
    /// The most tokens in one micro-batch, which is one forward and backward pass.
    pub micro_batch_tokens: usize,
    /// The number of layers that keep their activations for the backward pass. The others use gradient checkpointing,
    /// and recompute theirs.
    pub kept_layers: usize,
    /// The most tokens that go through a layer's MLP at once.
    pub mlp_chunk_tokens: usize,
    /// The most tokens whose logits exist at once, while the loss is computed.
    pub loss_chunk_tokens: usize,
}

impl Strategy {
    /// Returns whether both strategies give the same results, bit for bit.
    ///
    /// Only `kept_layers` may differ, because a recomputed layer gives the same bits as it did the first time.
    pub fn is_bitwise_equivalent(&self, other: &Self) -> bool {
        *self == Self { kept_layers: self.kept_layers, ..*other }
    }
}

/// What is moved out of the device's memory: from a GPU to RAM, or from a CPU device to a file.
///
/// The key `offload` sets it. Each variant includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offload {
    /// Nothing is offloaded.
    None,
    /// Each layer's input is offloaded between the forward pass and the backward pass.
    Activations,
    /// The layers' frozen weights are offloaded as well.
    All,
}

/// One line in the breakdown of a plan's memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// What the memory is for, such as `frozen weights` or `activations`.
    pub name: String,
    /// The memory that this part takes on the device.
    pub bytes: Bytes,
}

/// A change to the config or the flags that would make refused work fit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// The change as it is typed on the command line, such as `cutoff_len=1024`.
    pub change: String,
    /// The device memory that the leanest plan needs after the change.
    pub leanest_bytes: Bytes,
    /// The RAM that this plan needs for each GPU.
    #[serde(default)]
    pub host_bytes: Bytes,
    /// The disk space that this plan offloads to for each CPU device.
    #[serde(default)]
    pub disk_bytes: Bytes,
}

impl Advice {
    /// Creates the advice to make `change`. `leanest` is the leanest plan after that change.
    pub fn new(change: String, leanest: &Offer) -> Self {
        Self { change, leanest_bytes: leanest.bytes, host_bytes: leanest.host_bytes, disk_bytes: leanest.disk_bytes }
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (needs {}", self.change, self.leanest_bytes)?;
        if self.host_bytes > Bytes::ZERO {
            write!(f, ", and {} of the host's memory for each GPU", self.host_bytes)?;
        }
        if self.disk_bytes > Bytes::ZERO {
            write!(f, ", and {} of disk", self.disk_bytes)?;
        }
        f.write_str(")")
    }
}

/// A memory plan as users see it. Sizes are for one device. If no plan fits, the report describes the leanest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlanReport {
    /// Whether the plan fits the memory that is available.
    pub fits: bool,
    /// The names of the run's devices.
    pub device: String,
    /// The peak device memory of this plan.
    pub planned_bytes: Bytes,
    /// The peak device memory of the leanest plan, which is the least `--memory` that trains.
    pub leanest_bytes: Bytes,
    /// The device memory that the run may take.
    pub available_bytes: Bytes,
    /// The RAM that a run on a GPU needs as well.
    pub host_bytes: Bytes,
    /// The disk space that a run on the CPU offloads to.
    pub disk_bytes: Bytes,
    /// The reason why the plan does not fit, if the device's memory is not the cause.
    pub obstacle: Option<String>,
    /// A note on which file of the dataset adds to the plan's memory, if any does, and on how to avoid that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dataset_note: Option<String>,
    /// The number of parameters in the base model.
    pub parameters: u64,
    /// The number of parameters that are trained.
    pub trainable_parameters: u64,
    /// The number of decoder layers in the model.
    pub layers: usize,
    /// The breakdown of the memory by purpose. The parts add up to `planned_bytes`.
    pub parts: Vec<Part>,
    /// The micro-batch size, gradient checkpointing and chunk sizes that the plan chose.
    pub strategy: Strategy,
    /// If the plan does not fit, the changes of which any one would make it fit.
    pub advice: Vec<Advice>,
}

impl PlanReport {
    /// Returns `advice` and `dataset_note` as text for people.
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
        let lines: String = self.advice.iter().map(|advice| format!("\n  {advice}")).collect();
        format!("Any one of these makes it fit:{lines}")
    }
}
