//! Write fthost experiments in Rust. Build for `wasm32-wasip2`, and start with `fthost run`.
//!
//! ```no_run
//! use fthost_guest::{Config, Result, run_exp};
//!
//! fn main() -> Result {
//!     let config = Config::from_file("train.yaml")?;
//!     for rank in [4, 8, 16] {
//!         let report = run_exp(&config.clone().lora_rank(rank).output_dir(format!("saves/rank-{rank}")))?;
//!         println!("rank {rank}: loss {:?}", report.train_loss);
//!     }
//!     Ok(())
//! }
//! ```
//!
//! A [`Trainer`] offers the single steps of training, so that you can write your own loop and [`losses`].
//!
//! ```no_run
//! use fthost_guest::{Adamw, Chat, Config, Result, Trainer, losses};
//!
//! fn main() -> Result {
//!     let trainer = Trainer::open(&Config::new("HuggingFaceTB/SmolLM2-135M-Instruct").template("smollm2"))?;
//!     let batch = [trainer.encode_chat(&Chat::new().user("Status?").assistant("The lamp is lit."))?.example];
//!     for _ in 0..10 {
//!         trainer.log([("loss", losses::cross_entropy(&trainer, &batch)?)])?;
//!         trainer.optim_step(Adamw::new(1e-4))?;
//!     }
//!     trainer.save("saves/lamp")
//! }
//! ```
//!
//! This crate only wraps the WIT package `fthost:train`. It knows nothing of tensors or devices, which the host owns.

mod config;
mod distillation;
mod error;
mod example;
mod exit;
pub mod losses;
mod metrics;
mod objectives;
mod options;
mod runs;
mod trainer;

mod bindings {
    wit_bindgen::generate!({ path: "wit", world: "experiment" });

    pub use fthost::train::{budget, runs, training, types};
}

pub use config::Config;
pub use distillation::{SoftExample, TokenScores};
pub use error::{Error, Problem, Result, Shortfall};
pub use example::{Chat, Completion, Example, Row};
pub use exit::exit;
pub use metrics::Metrics;
pub use objectives::{LossReport, Rollout};
pub use options::{Adamw, Options, Policy};
pub use runs::{LogEntry, Plan, Report, Run, Usage, budget, plan, run_exp, wait_any};
pub use serde_json::{Value, json};
pub use trainer::{Info, Split, Trainer};

/// Converts a float to JSON. JSON would turn a NaN or an infinity into null, which selects the default. Such a value is
/// sent as text instead, so that the host refuses it.
fn number(value: f64) -> Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}

/// Parses a `details` string from the host, which always holds JSON.
fn parse_details(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_default()
}
