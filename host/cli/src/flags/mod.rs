//! The flags and arguments that several commands share, and the devices, broker and config that they describe.

mod broker;
mod config;
mod saved_folder;
mod table;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use fthost_broker::DeviceChoice;
use fthost_protocol::BackendKind;
use fthost_types::{Bytes, Result};

pub use self::config::{ConfigArguments, rewrite_key_flags};
pub use self::table::{Purpose, add_shared_flags, check_shared_flags};

const MAX_THREADS: usize = 1024;

/// The flags that several commands share. `table.rs` says which command takes which.
#[derive(Args)]
#[command(next_help_heading = "Shared options")]
pub struct Flags {
    /// The budget of all workers together on each device, such as 512MiB [default: what is free]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// Where to train: auto, cpu, cuda or cuda:N, or a comma list to train on several together
    #[arg(long, default_value = "auto", value_delimiter = ',')]
    pub device: Vec<DeviceChoice>,
    /// Threads for each worker [default: the processors, divided among a run's workers]
    #[arg(long, value_name = "COUNT", value_parser = parse_threads)]
    pub threads: Option<NonZeroUsize>,
    /// The backend that does the arithmetic
    #[arg(long, value_enum, default_value = "native")]
    engine: Engine,
    /// Cancel everything after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub timeout: Option<Duration>,
    /// Print the result or the error as JSON
    #[arg(long)]
    pub json: bool,
    /// What starts the workers
    #[arg(long, value_enum, default_value = "local")]
    launcher: Launcher,
    #[command(flatten)]
    slurm: SlurmFlags,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With --launcher slurm")]
struct SlurmFlags {
    /// The partition for the workers' Slurm jobs
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
    /// The account for the workers' Slurm jobs
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// The time limit of each Slurm job, in Slurm's format
    #[arg(long, value_name = "TIME")]
    time: Option<String>,
    /// Any other option for the Slurm jobs, such as --slurm-option=--qos=long
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    slurm_option: Vec<String>,
    /// The path of fthost on the nodes [default: the path of this binary]
    #[arg(long, value_name = "PATH")]
    node_binary: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Launcher {
    /// This machine
    Local,
    /// srun, in this allocation or in jobs of their own
    Slurm,
}

#[derive(Clone, Copy, ValueEnum)]
enum Engine {
    /// fthost's own kernels
    Native,
    /// candle-core, for a second opinion: slow, and outside the plan
    Candle,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a number of seconds above 0")
}

fn parse_threads(text: &str) -> Result<NonZeroUsize, String> {
    let count = text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= MAX_THREADS);
    count.ok_or_else(|| format!("expected a number from 1 to {MAX_THREADS}"))
}

impl Flags {
    fn backend(&self) -> BackendKind {
        match self.engine {
            Engine::Native => BackendKind::Native,
            Engine::Candle => BackendKind::Candle,
        }
    }
}
