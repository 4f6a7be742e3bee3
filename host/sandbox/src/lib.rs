//! Runs an experiment's guest in wasmtime, under its grants and limits, and serves the WIT
//! interfaces from a broker.
//!
//! This crate touches no tensor and starts no process itself.

mod bindings;
mod componentize;
mod convert;
mod experiment;
mod host_state;
mod limits;
mod runs;
mod runtime;
mod training;

pub use experiment::Experiment;
pub use runtime::run;
