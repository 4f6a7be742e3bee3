//! The worker's side of `fthost doctor`, and of choosing a device. Only a worker may load NVIDIA's libraries.

use fthost_backend::conformance::{self, LAYOUT, Verdicts};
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
            let open = |kernels| (format!("{kernels} "), Cpu::device(LAYOUT, THREADS, kernels));
            check_operations(Kernels::available().into_iter().map(open))
        }
        Inspection::Operations(DeviceKind::Cuda) => {
            check_operations([(String::new(), Cuda::device(LAYOUT, &cuda_compiler(), false))])
        }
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

/// Compares every operation with its specification, on each device. A device comes with the prefix of its findings.
fn check_operations<B: Backend + 'static>(
    devices: impl IntoIterator<Item = (String, Result<Device<B>, Error>)>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut opened = Vec::new();
    for (prefix, device) in devices {
        match device {
            Ok(device) => opened.push((prefix, device)),
            Err(error) => findings.push(finding(&format!("{prefix}operations"), Err(error))),
        }
    }
    if opened.is_empty() {
        return findings;
    }
    let mut devices: Vec<&mut Device> = opened.iter_mut().map(|(_, device)| -> &mut Device { device }).collect();
    let verdicts = conformance::check_each(&mut devices, "");
    for ((prefix, _), verdicts) in opened.iter().zip(verdicts) {
        findings.extend(findings_of(prefix, verdicts));
    }
    findings
}

/// Returns one finding if all operations agree, and otherwise one for each fault.
fn findings_of(prefix: &str, verdicts: Verdicts) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (operation, verdict) in verdicts {
        if let Err(fault) = verdict {
            findings.push(Finding::new(format!("{prefix}{operation}"), Status::Failed, fault));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::new(
            format!("{prefix}operations"),
            Status::Ok,
            "all agree with candle, in f32 and bf16",
        ));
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
