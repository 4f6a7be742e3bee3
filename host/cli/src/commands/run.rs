//! `fthost run`: runs an experiment, which is a Wasm guest that starts training runs, in the sandbox.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use fthost_files::{cache_folder, grant};
use fthost_protocol::Task;
use fthost_sandbox::Experiment;
use fthost_types::{Access, Bytes, Error, Grant, Grants, Reason, Result};
use tokio::sync::oneshot;

use crate::display::Display;
use crate::flags::Flags;
use crate::interrupt::Interrupts;

/// The folder that every guest may write, in the current directory.
const SAVES: &str = "saves";

#[derive(Args)]
pub struct Arguments {
    /// A WASI 0.2 component, or a core module for WASI preview 1
    #[arg(value_name = "GUEST.wasm")]
    guest: PathBuf,
    /// Let the guest read this folder, besides the current directory
    #[arg(long, value_name = "PATH")]
    dir: Vec<String>,
    /// Let the guest write this folder, besides saves/
    #[arg(long, value_name = "PATH")]
    write: Vec<String>,
    /// The limit on the guest's own memory
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    guest_memory: Bytes,
    /// Arguments for the guest
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

/// Runs the guest, and returns its exit code.
pub async fn execute(arguments: Arguments, flags: &Flags) -> Result<u8> {
    let mut interrupts = Interrupts::new(flags.timeout)?;
    let display = Display::new(true);
    let grants = grants(&arguments, &display)?;
    let broker = flags.broker(Grants::Only(grants.clone()), display.clone(), Task::Train).await?;
    let Arguments { guest, guest_memory, arguments, .. } = arguments;
    let experiment = Experiment {
        guest,
        arguments,
        grants,
        guest_memory,
        cache: cache_folder("guests"),
        compiled: Arc::default(),
        has_stdin: true,
        broker,
    };
    supervise(experiment, &display, &mut interrupts).await
}

/// Runs `experiment` until it ends or is interrupted, and returns the guest's exit code. No worker is left afterwards.
pub async fn supervise(experiment: Experiment, display: &Display, interrupts: &mut Interrupts) -> Result<u8> {
    let broker = experiment.broker.clone();
    // Dropping `freeze` suspends the guest for good.
    let (freeze, frozen) = oneshot::channel::<()>();
    // The guest gets a task of its own, so that it cannot delay an interrupt by blocking.
    let mut guest = tokio::spawn(async move {
        let mut running = std::pin::pin!(fthost_sandbox::run(experiment));
        tokio::select! {
            biased;
            _ = frozen => std::future::pending().await,
            ended = &mut running => ended,
        }
    });
    let ended = interrupts.guard(&mut guest).await;
    // While its runs save, the guest must not hear that they were cancelled, and take that for their result.
    drop(freeze);
    if ended.as_ref().is_err_and(|interrupt| display.on_interrupt(interrupt)) {
        let _ = interrupts.guard(broker.stop()).await;
    }
    if ended.is_err() {
        guest.abort();
        // Waiting keeps the guest's output from following our last message. It may be blocked on a full pipe, though,
        // so the wait is short.
        let _ = tokio::time::timeout(Duration::from_secs(1), guest).await;
    }
    broker.close().await;
    match ended {
        Ok(Ok(result)) => result,
        Ok(Err(cause)) => Err(Error::failed(Reason::Internal, format!("the sandbox failed: {cause}"))),
        Err(interrupt) => Err(display.interrupt_error(interrupt)),
    }
}

/// Returns the folders that the guest may use: those of `--write` and `--dir`, `saves/`, and the current directory.
fn grants(arguments: &Arguments, display: &Display) -> Result<Vec<Grant>> {
    let writable = |path: &str| {
        fs::create_dir_all(path).map_err(|cause| Error::io(path, &cause))?;
        grant(path, Access::Write)
    };
    let mut grants = Vec::new();
    for path in &arguments.write {
        grants.push(writable(path).map_err(|error| error.at("--write"))?);
    }
    for path in &arguments.dir {
        grants.push(grant(path, Access::Read).map_err(|error| error.at("--dir"))?);
    }
    match writable(SAVES) {
        Ok(saves) => grants.push(saves),
        Err(error) => display.print_line(&format!("notice: the guest cannot write under {error}")),
    }
    grants.push(grant(".", Access::Read)?);

    // A folder that is named twice gets the wider access.
    grants.sort_by(|a, b| a.guest_path.cmp(&b.guest_path).then(b.access.cmp(&a.access)));
    grants.dedup_by(|later, first| later.guest_path == first.guest_path);
    Ok(grants)
}
