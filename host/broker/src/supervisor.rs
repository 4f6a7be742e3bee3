//! The task that owns one run's workers and reservations, from the spawn to the return of the last byte.

use std::path::PathBuf;
use std::time::Duration;

use fthost_files::{Files, OutputDir};
use fthost_protocol::{Call, Task};
use fthost_types::{Grants, Result};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::admission::RunReservations;
use crate::context::RunContext;
use crate::errors::{cancelled, unexpected_message};
use crate::launcher;
use crate::run::{RunOutput, StopSignal};
use crate::run_driver::{Admission, RunDriver};
use crate::slurm::Allocation;
use crate::trainer::TrainerRequest;

/// How long a trainer that has logged gets to bring its plots up to date.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs one run to its end, and cleans up however it ended. Only a trainer has `requests`.
pub(crate) async fn supervise(run: RunContext, config: String, requests: Option<mpsc::Receiver<TrainerRequest>>) {
    let mut reservations = RunReservations::new(&run);
    let mut driver = RunDriver::new(&run);
    let mut allocation = Allocation::default();
    // A trainer has nothing of its own to save when it is asked to stop, so that signal ends it at once.
    let fatal_signal = if run.task == Task::Trainer { StopSignal::Stop } else { StopSignal::Cancel };
    let result = tokio::select! {
        result = execute(&run, &mut driver, &mut reservations, &mut allocation, &config, requests) => result,
        () = run.signalled(fatal_signal) => Err(cancelled()),
    };
    if driver.needs_close_call {
        let _ = timeout(CLOSE_TIMEOUT, driver.call(Some(Call::Close))).await;
    }

    // The order from here on is a promise: memory returns to the ledgers only after the workers are reaped,
    // and the owner hears of the end only after that.
    let result = driver.group.shut_down(result).await;
    allocation.release().await;
    if result.is_err()
        && let Some(dir) = driver.dir_being_written
    {
        remove_partial_files(run.options().grants.clone(), dir).await;
    }
    drop(reservations);
    run.observer.ended();
    run.reporter.end(result.map_err(|error| error.with_checkpoint(driver.checkpoint)));
}

/// Starts the workers, gets them their memory, and follows them to the end.
///
/// Every process that it starts belongs to `driver` or to `allocation`, so the future may be dropped at any point.
async fn execute<'a>(
    run: &'a RunContext,
    driver: &mut RunDriver<'a>,
    reservations: &mut RunReservations<'_>,
    allocation: &mut Allocation,
    config: &str,
    requests: Option<mpsc::Receiver<TrainerRequest>>,
) -> Result<RunOutput> {
    let slurm = run.options().slurm.as_ref();
    // Under Slurm, one local worker first plans for all ranks, since the plan says how much memory to ask Slurm for.
    let local_workers = if slurm.is_some() { 1 } else { run.world_size() };
    launcher::start_locally(run.devices().take(local_workers), &mut driver.group)?;

    if let Admission::PlanOnly(plan) = driver.admit(config, reservations).await? {
        let Some(slurm) = slurm.filter(|_| run.task != Task::Plan) else {
            return Ok(RunOutput::Planned(*plan));
        };
        std::mem::take(&mut driver.group).shut_down(Ok(())).await?;
        let mut experiment_signal = run.experiment_signal.clone();
        tokio::select! {
            started = launcher::start_on_slurm(slurm, run, &plan, &mut driver.group, allocation) => started?,
            _ = experiment_signal.wait_for(|sent| *sent != StopSignal::Continue) => return Err(cancelled()),
        }
        if let Admission::PlanOnly(_) = driver.admit(config, reservations).await? {
            return Err(unexpected_message());
        }
    }

    run.reporter.mark_admitted();
    match requests {
        Some(requests) => driver.serve_trainer(requests).await,
        None => driver.run_to_end().await,
    }
}

/// Clears what a killed worker left half written in `dir`. Taking the folder's lock does that.
async fn remove_partial_files(grants: Grants, dir: PathBuf) {
    let files = Files::new(grants);
    // If the folder cannot be locked, another run holds it, and that run has cleared it.
    let _ = tokio::task::spawn_blocking(move || drop(OutputDir::open_if_exists(&files, &dir))).await;
}
