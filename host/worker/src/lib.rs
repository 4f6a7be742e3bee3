//! The worker: one process that plans one run, takes the memory that it is granted, trains or serves a
//! guest's calls, and exits.
//!
//! It talks to the broker over its standard input and output, and knows nothing of Wasm, of other
//! runs, or of where its budget comes from.

mod adapter_origin;
mod advice;
mod blueprint;
mod chore;
mod collective;
mod datasets;
mod devices;
mod export;
mod feed;
mod identity;
mod inspect;
mod learner;
mod link;
mod orders;
mod output;
mod planner;
mod preview;
mod process;
mod resume;
mod run;
mod sampler;
mod schedule;
mod session;
mod standing;
mod team;
mod training;
mod worker;

pub use blueprint::ModelFiles;
pub use learner::{StepResult, TrainState};
pub use link::Gauge;
pub use planner::{Candidate, Planner};
pub use process::{hear_warnings, peak_resident};
pub use worker::worker_main;
