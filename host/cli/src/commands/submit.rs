//! `fthost submit`: uploads a guest or a config to a server as a job, and waits for it if asked.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use fthost_server::api::{Job, JobRequest, Kind};
use fthost_types::{Bytes, Error, Reason, Result};
use reqwest::Method;
use reqwest::multipart::{Form, Part};
use serde_json::json;

use crate::client::follow::{LogFollower, RawStreams};
use crate::client::{Client, ServerArguments, upload};
use crate::display::{to_stderr, to_stdout};
use crate::flags::{ConfigArguments, Flags};
use crate::interrupt::Interrupts;

#[derive(Args)]
pub struct Arguments {
    /// A guest, or a YAML or JSON config
    #[arg(value_name = "GUEST.wasm|CONFIG")]
    program: PathBuf,
    /// Values that replace a config's
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Upload this folder, for the job to read under the same path
    #[arg(long, value_name = "PATH")]
    dir: Vec<String>,
    /// Let the job write this folder, besides saves/ and a config's output_dir
    #[arg(long, value_name = "PATH")]
    write: Vec<String>,
    /// Relay the job's output, and end with its exit code
    #[arg(long)]
    wait: bool,
    /// What ps and the page call it [default: the file's name]
    #[arg(long)]
    name: Option<String>,
    /// Start a guest again if the server stops under it; a config always goes on
    #[arg(long)]
    restart: bool,
    /// The limit on the guest's own memory [default: the server's]
    #[arg(long, value_name = "SIZE")]
    guest_memory: Option<Bytes>,
    /// How many workers a guest has on GPUs at once [default: 2 for each GPU]
    #[arg(long, value_name = "COUNT")]
    workers: Option<u64>,
    /// The host's memory for all its workers on GPUs, in place of --workers; offloading needs more than usual
    #[arg(long, value_name = "SIZE", conflicts_with = "workers")]
    host_memory: Option<Bytes>,
    /// Arguments for the guest
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
    #[command(flatten)]
    server: ServerArguments,
}

/// Submits the job. With `--wait` it returns the job's exit code, and otherwise 0.
pub async fn execute(given: Arguments, flags: &Flags) -> Result<u8> {
    let Arguments { program, overrides, dir: dirs, write: writes, restart, workers, arguments, .. } = given;
    let client = given.server.connect()?;
    let mut interrupts = Interrupts::new(None)?;
    let name = given.name.unwrap_or_else(|| program.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let (kind, program) = program_part(program, overrides)?;
    let mut folders = Vec::new();
    for dir in &dirs {
        folders.push(upload::folder(Path::new(dir)).map_err(|error| error.at("--dir"))?);
    }
    let request = JobRequest {
        devices: flags.device.iter().map(ToString::to_string).collect(),
        memory_bytes: flags.memory.map(|bytes| bytes.0),
        guest_memory_bytes: given.guest_memory.map(|bytes| bytes.0),
        host_memory_bytes: given.host_memory.map(|bytes| bytes.0),
        threads: flags.threads.map(usize::from),
        timeout_seconds: flags.timeout.map(|timeout| timeout.as_secs_f64()),
        json: flags.json,
        name,
        kind,
        arguments,
        dirs,
        writes,
        workers,
        restart,
    };
    let mut form = Form::new().text("request", json!(request).to_string()).part("program", program);
    for folder in folders {
        form = form.part("dir", Part::stream(folder));
    }
    let job: Job = interrupts.guard(client.json(client.request(Method::POST, "jobs").multipart(form))).await??;

    if given.wait {
        return wait_for(&job, &client, &mut interrupts, flags).await;
    }
    if let Some(why) = &job.waiting {
        to_stderr(&format!("job {} waits: {why}", job.id));
    }
    to_stdout(&if flags.json { json!(job).to_string() } else { job.id.to_string() })?;
    Ok(0)
}

/// Returns what kind of program the file at `path` is, and the part of the form that carries it.
fn program_part(path: PathBuf, overrides: Vec<String>) -> Result<(Kind, Part)> {
    let is_guest = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("wasm"));
    if !is_guest {
        let config = ConfigArguments { config: path, overrides }.read()?;
        return Ok((Kind::Config, Part::text(config)));
    }
    if !overrides.is_empty() {
        return Err(Error::invalid(Reason::Usage, "a guest's arguments follow `--`"));
    }
    Ok((Kind::Guest, Part::stream(upload::file(&path)?)))
}

/// Relays the job's output until it ends, and returns its exit code. An interrupt leaves the job running.
async fn wait_for(job: &Job, client: &Client, interrupts: &mut Interrupts, flags: &Flags) -> Result<u8> {
    to_stderr(&format!("job {0} is accepted; its results will be under jobs/{0}", job.id));
    let raw = RawStreams { stdout: !io::stdout().is_terminal(), stderr: !io::stderr().is_terminal() };
    let mut follower = LogFollower::new(client, job.id, raw);
    let followed = interrupts.guard(follower.follow_until_ended()).await.map_err(Error::from).flatten();
    let ended = followed.map_err(|error| Error {
        message: format!("{error}. Job {0} goes on; `fthost cancel {0}` ends it", job.id),
        ..error
    })?;
    // A full disk may have had no room for the error in the job's own logs.
    if let Some(error) = ended.error.filter(|error| error.reason == Reason::DiskFull) {
        to_stderr(&format!("job {} failed, and its logs may be cut short: {}", job.id, error.message));
        if flags.json && !follower.has_shown_stdout() {
            to_stdout(&json!({ "error": error }).to_string())?;
        }
    }
    Ok(ended.exit_code.unwrap_or(1))
}
