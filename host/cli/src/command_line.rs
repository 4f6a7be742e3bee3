//! The grammar of the command line, and the dispatch to each command's module.
//!
//! The doc comments on clap's types, here and in `commands` and `flags`, are the text of `--help`.

use std::ffi::OsString;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use fthost_types::{Error, Reason, Result};

use crate::commands::{
    cancel, chat, completions, data, doctor, export, logs, ls, new, plan, ps, pull, push, rm, run, serve, submit,
    tenant, train,
};
use crate::display::to_stderr;
use crate::flags::{self, Flags, Purpose};
use crate::interrupt::Interrupts;
use crate::runtime::{self, DEFAULT_BLOCKING_THREADS};

/// Fine-tune language models inside a memory budget.
#[derive(Parser)]
#[command(name = "fthost", version, after_help = "`fthost COMMAND --help` lists the flags of a command.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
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
    /// Show a config's rows as they will be trained, and how long they are
    #[command(after_help = "Example: fthost data train.yaml dataset=answers.csv --rows 10")]
    Data(data::Arguments),
    /// Merge adapters into their model, from a config or an adapter's folder
    #[command(after_help = "Example: fthost export saves/lora export_dir=merged")]
    Export(flags::ConfigArguments),
    /// Talk to a model, from a config or an adapter's folder
    #[command(after_help = "Example: fthost chat saves/lora")]
    Chat(flags::ConfigArguments),
    /// Start an experiment in a new folder, which `make` builds
    #[command(after_help = "Example: fthost new sweep --lang python")]
    New(new::Arguments),
    /// Check this machine, and every operation on each of its devices
    #[command(after_help = "Example: fthost doctor --device cuda:1")]
    Doctor(doctor::Arguments),
    /// Share this machine's devices among tenants; --memory is the capacity of each
    #[command(after_help = "Example: fthost serve --state /var/lib/fthost --allow-model 'Qwen/*' --share /srv/models")]
    Serve(serve::Arguments),
    /// Manage a server's tenants
    #[command(after_help = "Example: fthost tenant add vision --state /var/lib/fthost --memory 40GiB")]
    Tenant(tenant::Arguments),
    /// Queue a guest or a config on a server, and print the job's id
    #[command(after_help = "Example: fthost submit train.yaml --dir data --memory 16GiB --wait")]
    Submit(submit::Arguments),
    /// Show your jobs, and why any of them waits
    #[command(after_help = "Example: fthost ps --all")]
    Ps(ps::Arguments),
    /// Show a job's standard output and standard error
    #[command(after_help = "Example: fthost logs 12 --follow")]
    Logs(logs::Arguments),
    /// Cancel jobs
    #[command(after_help = "Example: fthost cancel 12 13")]
    Cancel(cancel::Arguments),
    /// Upload to your lasting folder, which is your jobs' current folder
    #[command(after_help = "Example: fthost push data")]
    Push(push::Arguments),
    /// List your files on a server
    #[command(after_help = "Example: fthost ls jobs/12/saves")]
    Ls(ls::Arguments),
    /// Download from your lasting folder, or a job's results
    #[command(after_help = "Example: fthost pull jobs/12/saves/lora adapter")]
    Pull(pull::Arguments),
    /// Remove your files, or jobs that have ended, from a server
    #[command(after_help = "Example: fthost rm data/old.jsonl jobs/12")]
    Rm(rm::Arguments),
    /// Print a script with which a shell completes commands and flags
    #[command(after_help = "Example: fthost completions bash > ~/.local/share/bash-completion/completions/fthost")]
    Completions(completions::Arguments),
}

fn command_tree(purpose: Purpose) -> clap::Command {
    flags::add_shared_flags(Cli::command(), purpose)
}

/// Parses a whole command line, whose first word is the name of the program.
pub fn parse(words: Vec<OsString>) -> Result<ArgMatches, clap::Error> {
    command_tree(Purpose::Parsing).try_get_matches_from(flags::rewrite_key_flags(words))
}

/// Runs the command on a parsed command line, and returns its exit code.
pub fn execute(matches: &ArgMatches) -> Result<u8> {
    let usage_error = |cause: clap::Error| Error::invalid(Reason::Usage, cause.to_string());
    let command = Cli::from_arg_matches(matches).map_err(usage_error)?.command;
    let flags = Flags::from_arg_matches(matches).map_err(usage_error)?;
    for notice in flags::check_shared_flags(&flags, matches)? {
        to_stderr(&format!("notice: {notice}"));
    }
    let blocking_threads = match command {
        // A server has a blocking thread for each transfer, and a submission has one for each of its folders.
        Command::Serve(_) | Command::Submit(_) => 1024,
        _ => DEFAULT_BLOCKING_THREADS,
    };
    runtime::block_on(blocking_threads, dispatch(command, &flags))
}

async fn dispatch(command: Command, flags: &Flags) -> Result<u8> {
    let interrupts = || Interrupts::new(flags.timeout);
    match command {
        // These commands choose their own exit code.
        Command::Run(arguments) => return run::execute(arguments, flags).await,
        Command::Doctor(arguments) => return doctor::execute(arguments, flags).await,
        Command::Submit(arguments) => return submit::execute(arguments, flags).await,

        Command::Train(arguments) => train::execute(&arguments, flags).await?,
        Command::Plan(arguments) => plan::execute(&arguments, flags).await?,
        Command::Data(arguments) => data::execute(arguments, flags).await?,
        Command::Export(arguments) => export::execute(&arguments, flags).await?,
        Command::Chat(arguments) => chat::execute(&arguments, flags).await?,
        Command::New(arguments) => new::execute(&arguments, flags)?,
        Command::Completions(arguments) => completions::execute(arguments, command_tree(Purpose::Completions))?,
        Command::Serve(arguments) => serve::execute(arguments, flags).await?,
        Command::Tenant(arguments) => tenant::execute(arguments, flags)?,

        // These clients of a server have nothing to save, so an interrupt just drops their work.
        Command::Ps(arguments) => interrupts()?.guard(ps::execute(arguments, flags)).await??,
        Command::Logs(arguments) => interrupts()?.guard(logs::execute(arguments)).await??,
        Command::Cancel(arguments) => interrupts()?.guard(cancel::execute(arguments, flags)).await??,
        Command::Push(arguments) => interrupts()?.guard(push::execute(arguments, flags)).await??,
        Command::Ls(arguments) => interrupts()?.guard(ls::execute(arguments, flags)).await??,
        Command::Pull(arguments) => interrupts()?.guard(pull::execute(arguments, flags)).await??,
        Command::Rm(arguments) => interrupts()?.guard(rm::execute(arguments)).await??,
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(parent: &clap::Command, path: &str) {
        for command in parent.get_subcommands() {
            let path = format!("{path} {}", command.get_name());
            let help = command.get_after_help().expect(&path).to_string();
            let example = help.trim_start_matches("Example: ").split(" > ").next().unwrap();
            assert!(example.starts_with(&path), "{example}");
            let words = example.split(' ').map(Into::into).collect();
            assert_eq!(parse(words).err().map(|usage| usage.to_string()), None);
            check_examples(command, &path);
        }
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        check_examples(&Cli::command(), "fthost");
    }
}
