//! The worker's side of `fthost doctor`, and of choosing a device.

use fthost_backend::conformance::{self, LAYOUT};
use fthost_backend::{Cpu, Cuda, Device, Error, Kernels, Library};
use fthost_protocol::{Finding, Inspection, Status};
use fthost_types::{Bytes, DeviceKind};

use crate::devices::compiler;

/// Enough to share work out, on any machine.
const THREADS: usize = 3;

pub fn inspect(inspection: Inspection) -> Vec<Finding> {
    let load = |library: Library| finding(library.name(), library.load());
    match inspection {
        Inspection::Libraries => Library::NEEDED.map(load).into(),
        Inspection::Nccl => vec![load(Library::Nccl)],
        Inspection::Operations(DeviceKind::Cpu) => {
            let check = |kernels: Kernels| operations(&format!("{kernels} "), Cpu::device(LAYOUT, THREADS, kernels));
            Kernels::available().into_iter().flat_map(check).collect()
        }
        Inspection::Operations(DeviceKind::Cuda) => operations("", Cuda::device(LAYOUT, &compiler(), false)),
        Inspection::Compilation(architectures) => architectures.iter().map(|name| compilation(name)).collect(),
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

/// One finding if all is well, and otherwise one for each fault.
fn operations(prefix: &str, device: Result<Device<impl fthost_backend::Backend + 'static>, Error>) -> Vec<Finding> {
    let all = format!("{prefix}operations");
    let verdicts = match device {
        Ok(mut device) => conformance::check(&mut device),
        Err(error) => return vec![finding(&all, Err(error))],
    };
    let faults = verdicts
        .into_iter()
        .filter_map(|(name, verdict)| Some(Finding::new(format!("{prefix}{name}"), Status::Failed, verdict.err()?)));
    match faults.collect::<Vec<_>>() {
        none if none.is_empty() => vec![Finding::new(all, Status::Ok, "all agree with candle, in f32 and bf16")],
        faults => faults,
    }
}

/// Whoever asks for this wants to know that it works, so a missing NVRTC is a failure too.
fn compilation(architecture: &str) -> Finding {
    let subject = format!("kernels for {architecture}");
    match (fthost_backend::Compiler { cache: None, ..compiler() }).cubins(architecture) {
        Ok(cubins) => {
            let sizes: Vec<_> =
                cubins.iter().map(|(name, cubin)| format!("{name} {}", Bytes::from(cubin.len()))).collect();
            Finding::new(subject, Status::Ok, sizes.join(", "))
        }
        Err(error) => Finding::new(subject, Status::Failed, error.to_string()),
    }
}
