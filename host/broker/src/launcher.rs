//! Starts a worker process for each rank of a run, on this machine or through Slurm.
//!
//! Each process joins the group as soon as it is spawned, so the supervisor reaps it even if the launch fails halfway.

use std::time::Duration;

use fthost_types::{DeviceKind, Error, PROCESS_ALLOWANCE, PlanReport, Reason, Result};
use tokio::time::sleep;

use crate::context::RunContext;
use crate::granted_device::GrantedDevice;
use crate::process::WorkerProcess;
use crate::slurm::{self, Allocation, ResourceRequest, Slurm};
use crate::worker_group::{Worker, WorkerGroup};

/// If its workers have not started after this long, a run is taken to be in Slurm's queue.
const QUEUED_AFTER: Duration = Duration::from_secs(3);

/// Adds to `group` a worker on this machine for each of `devices`.
pub(crate) fn start_locally<'a>(
    devices: impl Iterator<Item = &'a GrantedDevice>,
    group: &mut WorkerGroup<'a>,
) -> Result<()> {
    for device in devices {
        let process = WorkerProcess::spawn_local(&device.hardware)
            .map_err(|cause| Error::failed(Reason::Spawn, format!("could not start a worker: {cause}")))?;
        group.workers.push(Worker::new(device, process));
    }
    Ok(())
}

/// Fills `group` with workers that Slurm starts, and returns once all of them are running.
pub(crate) async fn start_on_slurm<'a>(
    slurm: &Slurm,
    run: &'a RunContext,
    plan: &PlanReport,
    group: &mut WorkerGroup<'a>,
    allocation: &mut Allocation,
) -> Result<()> {
    let mut starting = std::pin::pin!(allocate_and_start(slurm, run, plan, group, allocation));
    tokio::select! {
        started = &mut starting => return started,
        () = sleep(QUEUED_AFTER) => {}
    }
    // A queued run counts as admitted, so that its owner may go on to queue other runs.
    run.reporter.mark_admitted();
    run.observer.notice(format!("waiting for Slurm to start the workers{}", slurm::pending_reasons().await));
    starting.await
}

async fn allocate_and_start<'a>(
    slurm: &Slurm,
    run: &'a RunContext,
    plan: &PlanReport,
    group: &mut WorkerGroup<'a>,
    allocation: &mut Allocation,
) -> Result<()> {
    let has_gpus = run.devices().any(|device| device.kind() == DeviceKind::Cuda);
    let request = ResourceRequest {
        world_size: run.world_size(),
        threads: run.threads_per_worker() as u64,
        memory: if has_gpus { plan.host_bytes } else { plan.planned_bytes },
        has_gpus,
    };
    let srun = slurm.allocate(request, allocation, &run.observer).await?;
    group.is_remote = true;
    for device in run.devices() {
        group.workers.push(Worker::new(device, srun.spawn(&run.observer)?));
    }
    for worker in &mut group.workers {
        let node = srun.wait_for_handshake(&mut worker.process, &worker.device.name).await?;
        worker.host_memory_limit = Some(PROCESS_ALLOWANCE + node.nvml_memory);
        worker.node = Some(node);
    }
    Ok(())
}
