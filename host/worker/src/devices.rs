//! Opens the device that a job names.

use std::env;

use fthost_backend::{Candle, Compiler, Cpu, Cuda, Device, Kernels};
use fthost_model::device_error;
use fthost_protocol::{BackendKind, FromWorker, Job};
use fthost_types::{Bytes, DeviceKind, Error, Reason, Result};

use crate::link::{Link, Outbox};
use crate::team::ProcessGroup;
use crate::{Candidate, process};

/// Names a slower set of CPU kernels to use, for comparing them.
const CPU_KERNELS: &str = "FTHOST_CPU_KERNELS";
/// Names a folder of CUDA sources that replace the built-in ones.
const CUDA_KERNELS: &str = "FTHOST_CUDA_KERNELS";
/// If set, every CUDA kernel is timed.
const CUDA_PROFILE: &str = "FTHOST_CUDA_PROFILE";

pub fn compiler() -> Compiler {
    Compiler { kernel_folder: env::var_os(CUDA_KERNELS).map(Into::into), cache: fthost_files::cache_folder("kernels") }
}

/// Takes all the memory of the plan. The process's exit frees it, and until then the broker can see what it takes.
pub fn commit(job: &Job, candidate: &Candidate, link: &Link, team: &ProcessGroup) -> Result<&'static mut Device> {
    process::release_code();
    let device = Box::leak(open(job, candidate, &link.outbox)?);
    team.connect(device, job.device_kind)?;
    link.outbox.send(&FromWorker::Committed);
    Ok(device)
}

/// What is free where the CPU would offload to, and a warning if that is memory.
pub fn free_disk() -> Result<(Bytes, Option<String>)> {
    let folder = Cpu::offload_folder();
    let located =
        |cause: rustix::io::Errno| Error::io(format_args!("{} (set by TMPDIR)", folder.display()), &cause.into());
    let disk = rustix::fs::statfs(&folder).map_err(located)?;
    let warning = fthost_files::is_in_memory(&folder).then(|| {
        let remedy = "set TMPDIR to a folder on a disk";
        format!("{} is in memory, so what is offloaded there counts against the budget; {remedy}", folder.display())
    });
    Ok((Bytes(disk.f_bavail.saturating_mul(disk.f_bsize.unsigned_abs())), warning))
}

fn open(job: &Job, candidate: &Candidate, outbox: &Outbox) -> Result<Box<Device>> {
    let layout = candidate.layout;
    let threads = job.threads;
    if job.device_kind == DeviceKind::Cuda {
        // No `RLIMIT_DATA` here: the driver reserves far more address space than it uses.
        return Ok(Box::new(
            Cuda::device(layout, &compiler(), env::var_os(CUDA_PROFILE).is_some()).map_err(device_error)?,
        ));
    }
    process::start_threads(threads)?;
    if job.backend == BackendKind::Candle {
        outbox.notice("the candle engine's memory is outside the plan".to_owned());
        return Ok(Box::new(Candle::device(layout)));
    }
    process::limit_data(candidate.offer.bytes, threads)?;
    Ok(Box::new(Cpu::device(layout, threads, cpu_kernels()?).map_err(device_error)?))
}

fn cpu_kernels() -> Result<Kernels> {
    let Ok(asked) = env::var(CPU_KERNELS) else { return Ok(Kernels::fastest()) };
    let available = Kernels::available();
    available.iter().copied().find(|kernels| kernels.to_string() == asked).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(Kernels::to_string).collect();
        Error::invalid(
            Reason::BadValue,
            format!("{CPU_KERNELS}: found {asked:?}; this processor runs {}", names.join(", ")),
        )
    })
}
