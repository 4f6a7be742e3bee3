//! The `fthost` command. It parses arguments and shows results; the work is the other crates'.

mod commands;
mod display;
mod flags;
mod interrupt;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use fthost_protocol::{Error, ErrorCode, Result, WORKER_COMMAND};
use serde_json::json;

use crate::commands::{doctor, new, plan, run, train};
use crate::flags::Flags;

/// Fine-tune language models inside a memory budget.
#[derive(Parser)]
#[command(name = "fthost", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run an experiment: a Wasm guest that trains as often as it likes
    #[command(after_help = "Example: fthost run sweep.wasm --memory 8GiB --dir ../models -- --trials 5")]
    Run(run::Arguments),
    /// Train once from a config
    #[command(after_help = "Example: fthost train train.yaml learning_rate=1e-4")]
    Train(flags::ConfigArguments),
    /// Show where a config's memory would go, without reading weights
    #[command(after_help = "Example: fthost plan train.yaml cutoff_len=4096 --memory 16GiB")]
    Plan(flags::ConfigArguments),
    /// Start an experiment in a new folder, which `make` builds
    #[command(after_help = "Example: fthost new sweep --lang python")]
    New(new::Arguments),
    /// Check this machine, and every operation on each of its devices
    #[command(after_help = "Example: fthost doctor --device cuda:1")]
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if let [command, rest @ ..] = &words[..]
        && command == WORKER_COMMAND
    {
        return fthost_trainer::worker_main(rest);
    }

    let wants_json = words.iter().take_while(|word| *word != "--").any(|word| word == "--json");
    let result = match Cli::try_parse() {
        Ok(cli) => execute(cli),
        Err(usage) if wants_json && usage.use_stderr() => {
            Err(Error::invalid("usage", usage.to_string().trim().trim_start_matches("error: ")))
        }
        Err(usage) => usage.exit(),
    };
    ExitCode::from(result.unwrap_or_else(|error| fail(&error, wants_json)))
}

fn execute(Cli { command, flags }: Cli) -> Result<u8> {
    // One thread may be the guest's, so another is there to supervise.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).max_blocking_threads(4).enable_all().build();
    let runtime = runtime.map_err(|cause| Error::io("starting up", &cause))?;
    let result = runtime.block_on(async {
        match command {
            Command::Run(arguments) => run::execute(arguments, &flags).await,
            Command::Train(arguments) => train::execute(&arguments, &flags).await.map(|()| 0),
            Command::New(arguments) => new::execute(&arguments, &flags).map(|()| 0),
            Command::Doctor(arguments) => doctor::execute(arguments, &flags).await,
            Command::Plan(arguments) => plan::execute(&arguments, &flags).await.map(|()| 0),
        }
    });
    // A stopped guest may still be blocked on its standard streams. Its workers are already gone.
    runtime.shutdown_background();
    result
}

/// Shows the error, and returns the exit code.
fn fail(error: &Error, as_json: bool) -> u8 {
    display::to_stderr(&format!("error: {error}"));
    if as_json {
        // Nothing more can be done about an output that takes no more.
        let _ = display::to_stdout(&json!({ "error": error }).to_string());
    }
    match error.code {
        ErrorCode::Failed | ErrorCode::Cancelled => 1,
        ErrorCode::Invalid | ErrorCode::Denied => 2,
        ErrorCode::OverBudget => 3,
    }
}
