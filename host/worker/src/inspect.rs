//! The worker's side of `fthost doctor`, and of choosing a device. Only a worker may load NVIDIA's libraries.

use fthost_backend::conformance::{self, LAYOUT};
use fthost_backend::{Architecture, Backend, Compiled, Compiler, Cpu, Cuda, Device, Error, Kernels, Library};
use fthost_protocol::{Finding, Inspection, Status};
use fthost_types::{Bytes, DeviceKind};

use crate::devices::cuda_compiler;

/// The CPU's kernels are checked with this many threads on any machine, so that their work is split.
const THREADS: usize = 3;

pub fn inspect(inspection: Inspection) -> Vec<Finding> {
    match inspection {
        Inspection::Libraries(capability) => {
            let loaded = Library::load_needed(capability.map(Architecture::of_capability));
            loaded.into_iter().map(|(library, result)| finding(library.name(), result)).collect()
        }
        Inspection::Nccl => vec![finding(Library::Nccl.name(), Library::Nccl.load(None))],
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
    match uncached.compile_for_name(architecture) {
        Ok(Compiled { nvrtc, modules }) => {
            let sizes: Vec<_> =
                modules.iter().map(|(name, code)| format!("{name} {}", Bytes::from(code.len()))).collect();
            Finding::new(subject, Status::Ok, format!("{}; compiled by NVRTC {nvrtc}", sizes.join(", ")))
        }
        Err(error) => Finding::new(subject, Status::Failed, error.to_string()),
    }
}
