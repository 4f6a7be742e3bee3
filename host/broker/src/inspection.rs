//! Checks CUDA's libraries and a device's kernels in a short-lived worker, for `fthost doctor` and `--device`.

use std::time::Duration;

use fthost_protocol::{Finding, FromWorker, Inspection, ToWorker};
use fthost_types::{Error, Reason, Result};
use rustix::process::Signal;

use crate::device::Device;
use crate::process::WorkerProcess;

/// How long the worker gets to exit by itself after it has answered, so that a sanitizer can finish its report.
const EXIT_GRACE: Duration = Duration::from_secs(5);

/// Runs `inspection` in a worker of its own, so that this process loads nothing of CUDA, and a crash is only an error.
pub async fn inspect(device: &Device, inspection: Inspection) -> Result<Vec<Finding>> {
    let io_error = |cause| Error::io("the inspecting worker", &cause);
    let mut process = WorkerProcess::spawn_local(device).map_err(io_error)?;
    process.send(&ToWorker::Inspect(inspection)).map_err(io_error)?;
    let answer = process.receive().await;
    let _ = tokio::time::timeout(EXIT_GRACE, process.receive()).await;
    let status = process.signal_and_reap(Some(Signal::KILL)).await.map_err(io_error)?;
    match answer.map_err(io_error)? {
        Some(FromWorker::Findings(findings)) => Ok(findings),
        Some(FromWorker::Failed(error)) => Err(error),
        _ => Err(Error::failed(Reason::WorkerLost, format!("the inspecting worker died ({status})"))),
    }
}
