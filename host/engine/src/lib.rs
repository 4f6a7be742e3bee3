//! The training engine. `run-exp` and a guest's trainer are both clients of it.
//!
//! The engine keeps four things apart:
//!
//! - a `Model` is the frozen weights on a device, and never changes;
//! - [`Params`] is the table of trained tensors, which a [`TuningMethod`] such as [`Lora`] fills;
//! - an [`Objective`] or a [`GroupObjective`] is the loss;
//! - [`Rows`] is one batch of data.
//!
//! [`Engine`] offers the calls that put them together, and [`Planner`] finds out in advance how much memory those calls
//! take. This crate knows no pipe, job, config or `output_dir`, so its tests run in process.

mod distributed;
mod engine;
mod memory_breakdown;
mod micro_batch;
mod objectives;
mod optimizer;
mod params;
mod planner;
mod rows;
mod sampler;
mod train_state;
mod tuning;

pub use distributed::{ProcessGroup, Relay};
pub use engine::*;
pub use memory_breakdown::Environment;
pub use objectives::*;
pub use optimizer::{SavedOptimizer, StepResult};
pub use params::{ParamHyperparameters, ParamSpec, Params};
pub use planner::{Plan, Planner, Workload};
pub use rows::{Row, RowLogProbs, RowSize, Rows};
pub use sampler::{SampleRequest, StopCheck};
pub use tuning::*;
