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

/// Returns the guest's exit code.
pub async fn execute(arguments: Arguments, flags: &Flags) -> Result<u8> {
    let mut interrupts = Interrupts::new(flags.timeout)?;
    let display = Display::new(true);
    let grants = grants(&arguments, &display)?;
    let broker = flags.broker(Grants::Only(grants.clone()), display.clone(), Task::Train).await?;
    let Arguments { guest, guest_memory, arguments, .. } = arguments;
    let cache = cache_folder("guests");
    let compiled = Arc::default();
    supervise(
        Experiment { guest, arguments, grants, guest_memory, cache, compiled, has_stdin: true, broker },
        &display,
        &mut interrupts,
    )
    .await
}

/// When it returns, nothing of the experiment is left.
pub async fn supervise(experiment: Experiment, display: &Display, interrupts: &mut Interrupts) -> Result<u8> {
    let broker = experiment.broker.clone();
    // On a task of its own, a guest that blocks cannot keep us from hearing an interrupt.
    let (freeze, frozen) = oneshot::channel::<()>();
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
        // So that nothing of its output follows our last words, unless it is blocked on a full pipe.
        let _ = tokio::time::timeout(Duration::from_secs(1), guest).await;
    }
    broker.close().await;
    ended
        .map_err(|interrupt| display.interrupt_error(interrupt))?
        .map_err(|cause| Error::failed(Reason::Internal, format!("the sandbox failed: {cause}")))?
}

fn grants(arguments: &Arguments, display: &Display) -> Result<Vec<Grant>> {
    let writable = |path: &str| {
        fs::create_dir_all(path).map_err(|cause| Error::io(path, &cause))?;
        grant(path, Access::Write)
    };
    let mut asked = Vec::new();
    for path in &arguments.write {
        asked.push(writable(path).map_err(|error| error.at("--write"))?);
    }
    for path in &arguments.dir {
        asked.push(grant(path, Access::Read).map_err(|error| error.at("--dir"))?);
    }
    match writable(SAVES) {
        Ok(saves) => asked.push(saves),
        Err(error) => display.print_line(&format!("notice: the guest cannot write under {error}")),
    }
    asked.push(grant(".", Access::Read)?);

    // A folder that is named twice gets the wider access.
    asked.sort_by(|a, b| a.guest_path.cmp(&b.guest_path).then(b.access.cmp(&a.access)));
    asked.dedup_by(|later, first| later.guest_path == first.guest_path);
    Ok(asked)
}
