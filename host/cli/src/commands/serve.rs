//! `fthost serve`: starts the server that shares this machine's devices among tenants.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::Args;
use fthost_protocol::Task;
use fthost_server::{Options, Security, Server};
use fthost_types::{Access, Bytes, Grant, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::client::DEFAULT_ADDRESS;
use crate::display::to_stdout;
use crate::flags::Flags;
use crate::interrupt::Interrupts;

#[derive(Args)]
pub struct Arguments {
    /// The folder for the database and the tenants' files
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The address and port; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = parse_address)]
    listen: SocketAddr,
    /// A certificate chain in PEM, to serve HTTPS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP on an address that is not loopback, since a proxy encrypts for it
    #[arg(long, conflicts_with = "tls_cert")]
    behind_proxy: bool,
    /// A hub model that jobs may name; owner/* is all of an owner's, and * is any
    #[arg(long, value_name = "MODEL", value_delimiter = ',')]
    allow_model: Vec<String>,
    /// A folder that every job may read, by this same path or as NAME=PATH
    #[arg(long, value_name = "PATH")]
    share: Vec<String>,
    /// The host's memory for guests, compiling and workers on GPUs [default: what the devices leave]
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<Bytes>,
    /// The limit on each guest's own memory
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    guest_memory: Bytes,
    /// The processor time that compiling a guest may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    compile_seconds: u64,
    /// The most that a job may write to its standard output, and to its standard error
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    log_limit: Bytes,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next())
        .ok_or("expected an address and a port, such as 127.0.0.1:7470")
}

pub async fn execute(arguments: Arguments, flags: &Flags) -> Result<()> {
    let mut interrupts = Interrupts::new(flags.timeout)?;
    log_json_to_stderr();
    raise_open_file_limit();

    let Arguments { state, listen, host_memory, guest_memory, compile_seconds, log_limit, .. } = arguments;
    let security = match arguments.tls_cert.zip(arguments.tls_key) {
        Some((certificate, key)) => Security::Tls { certificate, key },
        None if arguments.behind_proxy => Security::BehindProxy,
        None => Security::Loopback,
    };
    let options = Options {
        devices: flags.local_devices(Task::Trainer, &|line| tracing::info!("{line}")).await?,
        memory: flags.memory,
        hub_models: arguments.allow_model,
        shared_folders: arguments.share.iter().map(|given| shared_folder(given)).collect::<Result<_>>()?,
        threads: flags.threads,
        state,
        listen,
        security,
        host_memory,
        guest_memory,
        compile_seconds,
        log_limit,
    };
    let server = interrupts.guard(Server::open(options)).await??;
    tracing::info!(url = server.url(), "listening");
    let url = server.url();
    let greeting = if flags.json { json!({ "url": url }).to_string() } else { format!("listening on {url}") };
    // The server must start even if its stdout is on a full disk, since tenants need it to clear that disk.
    if let Err(error) = to_stdout(&greeting) {
        tracing::error!(%error, "the address could not be printed");
    }
    let shutdown = async {
        let _ = interrupts.guard(std::future::pending::<()>()).await;
    };
    server.run(shutdown).await;
    Ok(())
}

fn log_json_to_stderr() {
    let log = tracing_subscriber::fmt().json().flatten_event(true).with_target(false).with_writer(std::io::stderr);
    // To report that stderr is on a full disk, the subscriber would print to stderr, and panic.
    log.log_internal_errors(false).init();
}

/// Each connection takes two file descriptors. If the limit cannot be raised, the server accepts fewer connections.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Returns the read-only grant for a value of `--share`, which is `PATH` or `NAME=PATH`.
fn shared_folder(given: &str) -> Result<Grant> {
    let grant = match given.split_once('=') {
        Some((name, path)) => fthost_files::grant_as(name, path.as_ref(), Access::Read),
        None => fthost_files::grant(given, Access::Read),
    };
    grant.map_err(|error| error.at("--share"))
}
