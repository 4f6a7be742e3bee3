//! The worker: one process that plans one job on one device, takes the memory that it is granted, does the job, and exits.
//!
//! `admission` plans the job, and hands it to one of three drivers. `run` is the training loop behind `run-exp` and
//! `fthost train`, and `trainer` answers a guest's calls. Both are clients of `fthost_engine`, and both save through
//! `checkpoint` and log through `metrics`. `one_shot` previews data and exports models, which needs no engine.
//!
//! The worker talks to the broker over its standard input and output. It knows nothing of Wasm, of other runs, or of
//! where its budget comes from.

mod admission;
mod advice;
mod checkpoint;
mod context;
mod devices;
mod entry;
mod inspect;
mod link;
mod manifest;
mod metrics;
mod model_files;
mod one_shot;
mod planning;
mod precision;
mod process;
mod resolver;
mod run;
#[cfg(test)]
mod tests;
mod trainer;

pub use entry::worker_main;
pub use link::PeakMemoryMeter;
pub use process::{install_sigusr1_handler, peak_resident};
