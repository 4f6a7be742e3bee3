//! The `fthost` command. It parses arguments and shows results, and leaves the work to the other crates.
//!
//! The same binary is also a worker and a server's job, which hidden commands select. Only as a worker may it touch a
//! tensor or open a CUDA context.

mod client;
mod command_line;
mod commands;
mod display;
mod flags;
mod interrupt;
mod job;
mod runtime;
mod worker;

use std::process::ExitCode;

use fthost_broker::NODE_COMMAND;
use fthost_protocol::WORKER_COMMAND;
use fthost_server::job_protocol::JOB_COMMAND;
use fthost_types::{Error, Reason};

fn main() -> ExitCode {
    fthost_files::limit_malloc_arenas();
    fthost_files::ignore_sigxfsz();
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    match &words[..] {
        [command, arguments @ ..] if command == WORKER_COMMAND => worker::run_local(arguments),
        [command, _folder, device_kind] if command == NODE_COMMAND => {
            // The folder is read again, since its name need not be UTF-8.
            let folder = std::env::args_os().nth(2).unwrap_or_default();
            worker::run_on_slurm_node(&folder, device_kind)
        }
        [command] if command == JOB_COMMAND => job::main(),
        _ => run_user_command(&words),
    }
}

fn run_user_command(words: &[String]) -> ExitCode {
    // `--json` is looked for by hand, so that it also applies to a command line that does not parse.
    let wants_json = words.iter().take_while(|word| *word != "--").any(|word| word == "--json");
    let result = match command_line::parse(std::env::args_os().collect()) {
        Ok(matches) => command_line::execute(&matches),
        Err(usage) if wants_json && usage.use_stderr() => {
            Err(Error::invalid(Reason::Usage, usage.to_string().trim().trim_start_matches("error: ")))
        }
        Err(usage) => usage.exit(),
    };
    ExitCode::from(result.unwrap_or_else(|error| display::report_error(&error, wants_json)))
}
