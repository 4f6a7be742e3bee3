//! Opens the device that a job names.

use std::env;

use fthost_backend::{Candle, Compiler, Cpu, Cuda, Device, Kernels};
use fthost_engine::Plan;
use fthost_model::device_error;
use fthost_protocol::{BackendKind, Job};
use fthost_types::{Bytes, DeviceKind, Error, Reason, Result};

use crate::link::Outbox;
use crate::process;

/// This variable names a slower set of CPU kernels to use, for comparing them.
const CPU_KERNELS: &str = "FTHOST_CPU_KERNELS";
/// This variable names a folder of CUDA sources that replace the built-in ones.
const CUDA_KERNELS: &str = "FTHOST_CUDA_KERNELS";
/// If this variable is set, every CUDA kernel is timed.
const CUDA_PROFILE: &str = "FTHOST_CUDA_PROFILE";

pub fn cuda_compiler() -> Compiler {
    Compiler { kernel_folder: env::var_os(CUDA_KERNELS).map(Into::into), cache: fthost_files::cache_folder("kernels") }
}

/// Opens the device with the arena of `plan`. For the CPU, this also starts the process's threads and limits its memory.
pub fn open(job: &Job, plan: &Plan, outbox: &Outbox) -> Result<Box<Device>> {
    if job.device_kind == DeviceKind::Cuda {
        // A GPU's worker gets no `RLIMIT_DATA`, because the driver reserves far more address space than it uses.
        let profiles = env::var_os(CUDA_PROFILE).is_some();
        return Ok(Box::new(Cuda::device(plan.layout, &cuda_compiler(), profiles).map_err(device_error)?));
    }
    process::start_threads(job.threads)?;
    if job.backend == BackendKind::Candle {
        outbox.notice("the candle engine's memory is outside the plan".to_owned());
        return Ok(Box::new(Candle::device(plan.layout)));
    }
    process::limit_data(plan.offer.bytes, job.threads)?;
    Ok(Box::new(Cpu::device(plan.layout, job.threads, cpu_kernels()?).map_err(device_error)?))
}

/// Returns the free space in the folder that the CPU offloads to, and a warning if that folder is in memory.
pub fn free_disk() -> Result<(Bytes, Option<String>)> {
    let folder = Cpu::offload_folder();
    let disk = rustix::fs::statfs(&folder)
        .map_err(|cause| Error::io(format_args!("{} (set by TMPDIR)", folder.display()), &cause.into()))?;
    let warning = fthost_files::is_on_tmpfs(&folder).then(|| {
        let remedy = "set TMPDIR to a folder on a disk";
        format!("{} is in memory, so what is offloaded there counts against the budget; {remedy}", folder.display())
    });
    Ok((Bytes(disk.f_bavail.saturating_mul(disk.f_bsize.unsigned_abs())), warning))
}

fn cpu_kernels() -> Result<Kernels> {
    let Ok(asked) = env::var(CPU_KERNELS) else { return Ok(Kernels::fastest()) };
    let available = Kernels::available();
    available.iter().copied().find(|kernels| kernels.to_string() == asked).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(Kernels::to_string).collect();
        let message = format!("{CPU_KERNELS}: found {asked:?}; this processor runs {}", names.join(", "));
        Error::invalid(Reason::BadValue, message)
    })
}
