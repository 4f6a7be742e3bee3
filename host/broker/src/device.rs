//! A device that a worker can run on, and its name.

use std::fmt;
use std::path::Path;

use fthost_types::{Bytes, DeviceKind, Result};

use crate::gpu::Gpu;
use crate::host_memory;

#[derive(Clone)]
pub enum Device {
    Cpu,
    /// One of this machine's GPUs.
    Gpu(Gpu),
    /// A GPU that need not exist on this machine: one to plan for, or one that Slurm will find.
    AnyGpu,
}

impl Device {
    pub fn kind(&self) -> DeviceKind {
        if matches!(self, Self::Cpu) { DeviceKind::Cpu } else { DeviceKind::Cuda }
    }

    pub(crate) fn free_memory(&self) -> Result<Bytes> {
        match self {
            Self::Cpu => host_memory::free_memory(),
            Self::Gpu(gpu) => gpu.free_memory(),
            Self::AnyGpu => Ok(Bytes::ZERO),
        }
    }

    /// Whether this is a GPU that takes its memory from the host's.
    pub(crate) fn is_integrated_gpu(&self) -> bool {
        matches!(self, Self::Gpu(gpu) if gpu.shares_host_memory)
    }

    /// Returns the file under `/dev` that stands for a GPU's own memory, if there is one.
    pub(crate) fn device_file(&self) -> Option<&Path> {
        match self {
            Self::Gpu(gpu) if !gpu.shares_host_memory => gpu.device_file.as_deref(),
            _ => None,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(gpu) => write!(f, "cuda:{}", gpu.number),
            Self::AnyGpu => f.write_str("cuda"),
        }
    }
}

/// Gives each device a name of its own. Devices that would share one are numbered: several CPU devices, or several
/// GPUs that are not on this machine.
pub fn device_names(devices: &[Device]) -> Vec<String> {
    let plain_names: Vec<_> = devices.iter().map(Device::to_string).collect();
    let mut unique_names = Vec::new();
    for (index, name) in plain_names.iter().enumerate() {
        let count_in = |names: &[String]| names.iter().filter(|other| *other == name).count();
        if count_in(&plain_names) > 1 {
            unique_names.push(format!("{name}:{}", count_in(&plain_names[..index])));
        } else {
            unique_names.push(name.clone());
        }
    }
    unique_names
}
