//! The worker's side of `fthost doctor`, and of choosing a device. Only a worker may load NVIDIA's libraries.

use fthost_backend::conformance::{self, LAYOUT};
use fthost_backend::{Backend, Compiler, Cpu, Cuda, Device, Error, Kernels, Library};
use fthost_protocol::{Finding, Inspection, Status};
use fthost_types::{Bytes, DeviceKind};

use crate::devices::cuda_compiler;

/// The CPU's kernels are checked with this many threads on any machine, so that their work is split.
const THREADS: usize = 3;

pub fn inspect(inspection: Inspection) -> Vec<Finding> {
    let load = |library: Library| finding(library.name(), library.load());
    match inspection {
        Inspection::Libraries => Library::NEEDED.map(load).into(),
        Inspection::Nccl => vec![load(Library::Nccl)],
        Inspection::Operations(DeviceKind::Cpu) => {
            let check = |kernels| check_operations(&format!("{kernels} "), Cpu::device(LAYOUT, THREADS, kernels));
            Kernels::available().into_iter().flat_map(check).collect()
        }
        Inspection::Operations(DeviceKind::Cuda) => check_operations("", Cuda::device(LAYOUT, &cuda_compiler(), false)),
        Inspection::Compilation(architectures) => architectures.iter().map(|name| check_compilation(name)).collect(),
    }
}

fn finding(subject: &str, result: Result<String, Error>) -> Finding {
    match result {
        Ok(detail) => Finding::new(subject, Status::Ok, detail),
        Err(error @ (Error::Unavailable(_) | Error::Commit { .. })) => {
            Finding::new(subject, Status::Missing, error.to_string())
        }
        Err(error) => Finding::new(subject, Status::Failed, error.to_string()),
    }
}

/// Compares every operation with its specification. Returns one finding if all agree, and otherwise one for each fault.
fn check_operations(prefix: &str, device: Result<Device<impl Backend + 'static>, Error>) -> Vec<Finding> {
    let subject = format!("{prefix}operations");
    let mut device = match device {
        Ok(device) => device,
        Err(error) => return vec![finding(&subject, Err(error))],
    };
    let mut findings = Vec::new();
    for (operation, verdict) in conformance::check(&mut device) {
        if let Err(fault) = verdict {
            findings.push(Finding::new(format!("{prefix}{operation}"), Status::Failed, fault));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::new(subject, Status::Ok, "all agree with candle, in f32 and bf16"));
    }
    findings
}

/// A user who asks for this wants to know that the kernels compile, so a missing NVRTC is a failure too.
fn check_compilation(architecture: &str) -> Finding {
    let subject = format!("kernels for {architecture}");
    let uncached = Compiler { cache: None, ..cuda_compiler() };
    match uncached.cubins(architecture) {
        Ok(cubins) => {
            let sizes: Vec<_> =
                cubins.iter().map(|(name, cubin)| format!("{name} {}", Bytes::from(cubin.len()))).collect();
            Finding::new(subject, Status::Ok, sizes.join(", "))
        }
        Err(error) => Finding::new(subject, Status::Failed, error.to_string()),
    }
}
