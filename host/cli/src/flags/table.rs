//! Which command takes which of the shared flags. Help, completions, refusals and notices all follow this one table.
//!
//! The parser accepts every shared flag at every level. So a flag may come before its command, and a flag that the
//! command does not take gets a better message than "unexpected argument".

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};
use fthost_broker::DeviceChoice;
use fthost_protocol::BackendKind;
use fthost_types::{Error, Reason, Result};

use self::SharedFlag::{Device, Engine, Launcher, Memory, Threads, Timeout};
use super::{Flags, SlurmFlags};

const MAX_DEVICES: usize = 256;

/// A shared flag that only some commands take. `--json` is not one, since every command can print its error as JSON.
#[derive(Clone, Copy, PartialEq)]
enum SharedFlag {
    Memory,
    Device,
    Threads,
    Engine,
    Timeout,
    /// `--launcher`, together with the flags for Slurm.
    Launcher,
}

/// The table. `command` is the words that name a command, such as `ls` or `tenant add`.
fn flags_taken_by(command: &str) -> &'static [SharedFlag] {
    match command {
        "run" | "train" | "plan" | "chat" => &[Memory, Device, Threads, Engine, Timeout, Launcher],
        "serve" | "submit" => &[Memory, Device, Threads, Timeout],
        "data" | "export" => &[Memory, Timeout],
        "doctor" => &[Device, Timeout],
        "tenant add" | "tenant set" => &[Memory],
        "ps" | "logs" | "cancel" | "push" | "ls" | "pull" | "rm" => &[Timeout],
        _ => &[],
    }
}

/// Returns the help for a flag whose meaning in `command` differs from the usual one, which is in [`Flags`].
fn special_help(command: &str, flag: SharedFlag) -> Option<&'static str> {
    match (command, flag) {
        ("doctor", Device) => Some("The devices to check: auto for all, cpu, cuda or cuda:N, or a comma list"),
        ("export" | "data", Memory) => Some("The budget of host memory, such as 512MiB [default: what is free]"),
        ("serve", Device) => Some("The devices to share: auto, cpu, cuda or cuda:N, or a comma list"),
        ("serve", Memory) => Some("The capacity of each device, such as 24GiB [default: what is free]"),
        ("submit", Memory) => Some("The job's budget on each device, such as 16GiB [default: your cap]"),
        ("submit", Timeout) => Some("Stop the job once it has run this long [default: your cap]"),
        ("tenant add" | "tenant set", Memory) => Some("The tenant's cap on each device, such as 24GiB"),
        _ => None,
    }
}

impl SharedFlag {
    const ALL: [Self; 6] = [Memory, Device, Threads, Engine, Timeout, Launcher];

    /// Returns the flag's name without its dashes, which is also clap's id for it.
    fn name(self) -> &'static str {
        match self {
            Memory => "memory",
            Device => "device",
            Threads => "threads",
            Engine => "engine",
            Timeout => "timeout",
            Launcher => "launcher",
        }
    }

    /// Returns the entry of the table that decides about one of the arguments of [`Flags`].
    fn governing(argument: &Arg) -> Option<Self> {
        match argument.get_id().as_str() {
            "partition" | "account" | "time" | "slurm_option" | "node_binary" => Some(Launcher),
            id => Self::ALL.into_iter().find(|flag| flag.name() == id),
        }
    }

    fn differs_from_default(self, flags: &Flags) -> bool {
        match self {
            Memory => flags.memory.is_some(),
            Device => flags.device != [DeviceChoice::Auto],
            Threads => flags.threads.is_some(),
            Engine => flags.backend() != BackendKind::Native,
            Timeout => flags.timeout.is_some(),
            Launcher => flags.launcher != super::Launcher::Local,
        }
    }
}

/// What a tree of commands is built for, which decides what becomes of the flags that a command does not take.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Such flags are accepted, but hidden from the help.
    Parsing,
    /// Such flags are left out, since clap's completion scripts offer hidden flags too.
    Completions,
}

/// Adds the shared flags to `root` and to every command below it.
pub fn add_shared_flags(root: Command, purpose: Purpose) -> Command {
    let shared = Flags::augment_args(Command::new("shared"));
    add_recursively(root, "", &shared, purpose)
}

fn add_recursively(mut command: Command, path: &str, shared: &Command, purpose: Purpose) -> Command {
    for argument in shared.get_arguments() {
        // clap carries a global flag's value between levels, and lets each level have its own definition of the flag.
        let mut argument = argument.clone().global(purpose == Purpose::Parsing);
        if let Some(flag) = SharedFlag::governing(&argument) {
            let is_taken = flags_taken_by(path).contains(&flag);
            if !is_taken && purpose == Purpose::Completions {
                continue;
            }
            argument = argument.hide(!is_taken);
            if let Some(help) = special_help(path, flag) {
                argument = argument.help(help);
            }
        }
        command = command.arg(argument);
    }
    command.mut_subcommands(|subcommand| {
        let path = format!("{path} {}", subcommand.get_name());
        add_recursively(subcommand, path.trim_start(), shared, purpose)
    })
}

/// Returns the words that name the command on a parsed command line, such as `tenant add`.
fn command_path(mut matches: &ArgMatches) -> String {
    let mut names = Vec::new();
    while let Some((name, inner)) = matches.subcommand() {
        names.push(name);
        matches = inner;
    }
    names.join(" ")
}

/// Refuses shared flags that the command does not take, and returns a notice for each one that it lets pass.
///
/// Scripts may rely on two cases that pass: a flag that only spells out its default, and `--memory` on any action of
/// `tenant`.
pub fn check_shared_flags(flags: &Flags, matches: &ArgMatches) -> Result<Vec<String>> {
    if flags.launcher == super::Launcher::Local && flags.slurm != SlurmFlags::default() {
        let names = "--partition, --account, --time, --slurm-option and --node-binary";
        return Err(Error::invalid(Reason::Usage, format!("{names} need --launcher slurm")));
    }
    if flags.device.len() > MAX_DEVICES {
        return Err(Error::invalid(Reason::Usage, format!("--device lists more than the limit of {MAX_DEVICES}")));
    }

    let command = command_path(matches);
    let mut notices = Vec::new();
    for flag in SharedFlag::ALL {
        let is_given = matches.value_source(flag.name()) == Some(ValueSource::CommandLine);
        if !is_given || flags_taken_by(&command).contains(&flag) {
            continue;
        }
        let message = format!("--{} means nothing to this command; leave it out", flag.name());
        let is_tolerated = flag == Memory && command.starts_with("tenant ");
        if flag.differs_from_default(flags) && !is_tolerated {
            return Err(Error::invalid(Reason::Usage, message));
        }
        notices.push(message);
    }
    Ok(notices)
}
