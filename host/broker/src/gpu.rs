//! Lists this machine's NVIDIA GPUs and measures their memory, through NVML.
//!
//! NVML opens no CUDA context, so it takes none of a GPU's memory.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use fthost_types::{Bytes, Error, Reason, Result};
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use crate::host_memory;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// The oldest major version of the compute capability that fthost's kernels run on.
const MIN_COMPUTE_CAPABILITY: i32 = 8;

/// One of this machine's GPUs.
#[derive(Clone)]
pub struct Gpu {
    /// The N of `cuda:N`.
    pub number: usize,
    /// The name of the product.
    pub name: String,
    /// The compute capability, as its major and minor version.
    pub capability: [i32; 2],
    /// Whether the GPU has no memory of its own and takes the host's, as an integrated one such as GB10 does.
    pub shares_host_memory: bool,
    pub(crate) uuid: String,
    /// The GPU's file under `/dev`, if it has one.
    pub(crate) device_file: Option<PathBuf>,
    is_mig_enabled: bool,
    nvml: Arc<Nvml>,
    /// The GPU's index in NVML, which ignores `CUDA_VISIBLE_DEVICES`.
    nvml_index: u32,
}

/// Returns the GPUs that `CUDA_VISIBLE_DEVICES` lists, in its order, or else all in the order of `nvidia-smi`.
/// The list is never empty: the error says why there are none.
pub fn visible_gpus() -> Result<Vec<Gpu>, String> {
    let visible_list = std::env::var(VISIBLE_DEVICES).ok();
    if visible_list.as_deref().is_some_and(|list| ["", "-1"].contains(&list.trim())) {
        return Err(format!("{VISIBLE_DEVICES} hides every GPU"));
    }
    let all = all_gpus()?;
    let order = match &visible_list {
        Some(list) => {
            let uuids: Vec<_> = all.iter().map(|gpu| gpu.uuid.as_str()).collect();
            parse_visible_devices(list, &uuids)
        }
        None => (0..all.len()).collect(),
    };
    if order.is_empty() {
        return Err(match visible_list {
            Some(list) => format!("{VISIBLE_DEVICES}={list} names no whole GPU"),
            None => "the NVIDIA driver finds no GPU".to_owned(),
        });
    }
    Ok(order.into_iter().enumerate().map(|(number, index)| Gpu { number, ..all[index].clone() }).collect())
}

/// Returns every GPU that NVML can describe, in NVML's order and not yet numbered.
fn all_gpus() -> Result<Vec<Gpu>, String> {
    let nvml = Arc::new(Nvml::init().map_err(|cause| match cause {
        NvmlError::LibloadingError(_) => "no NVIDIA driver is installed".to_owned(),
        other => format!("the NVIDIA driver does not answer: {other}"),
    })?);
    let listing_error = |cause| format!("NVML cannot list the GPUs: {cause}");
    let mut gpus = Vec::new();
    let mut last_error = None;
    for nvml_index in 0..nvml.device_count().map_err(listing_error)? {
        match Gpu::query(&nvml, nvml_index) {
            Ok(gpu) => gpus.push(gpu),
            // A GPU that is lost, or that this user may not open, is not there for CUDA either.
            Err(cause) => last_error = Some(cause),
        }
    }
    match last_error {
        Some(cause) if gpus.is_empty() => Err(listing_error(cause)),
        _ => Ok(gpus),
    }
}

/// Returns the indices in `uuids` of the GPUs that `list` names. Its entries are numbers or the beginnings of UUIDs.
/// As in CUDA, the list ends at the first entry that does not name exactly one GPU.
fn parse_visible_devices(list: &str, uuids: &[&str]) -> Vec<usize> {
    let find = |entry: &str| {
        let mut matching = (0..uuids.len()).filter(|index| {
            entry == index.to_string() || (entry.starts_with("GPU-") && uuids[*index].starts_with(entry))
        });
        let first = matching.next()?;
        matching.next().is_none().then_some(first)
    };
    list.split(',').map(str::trim).map_while(find).collect()
}

pub struct GpuMemory {
    pub free: Bytes,
    pub total: Bytes,
}

impl Gpu {
    fn query(nvml: &Arc<Nvml>, nvml_index: u32) -> Result<Self, NvmlError> {
        let device = nvml.device_by_index(nvml_index)?;
        let capability = device.cuda_compute_capability()?;
        Ok(Self {
            number: 0,
            // Under WSL2, some drivers give a name that is not UTF-8.
            name: device.name().unwrap_or_else(|_| "NVIDIA GPU".to_owned()),
            // nvml.h documents this answer for integrated GPUs.
            shares_host_memory: matches!(device.memory_info(), Err(NvmlError::NotSupported)),
            capability: [capability.major, capability.minor],
            uuid: device.uuid()?,
            device_file: device.minor_number().ok().map(|minor| format!("/dev/nvidia{minor}").into()),
            is_mig_enabled: device.mig_mode().is_ok_and(|mode| mode.current != 0),
            nvml: Arc::clone(nvml),
            nvml_index,
        })
    }

    /// Says why fthost cannot train on this GPU, if it cannot.
    pub fn unsupported_reason(&self) -> Option<String> {
        let [major, minor] = self.capability;
        if major < MIN_COMPUTE_CAPABILITY {
            return Some(format!("{self} has compute capability {major}.{minor}, and 8.0 or later is needed"));
        }
        if self.is_mig_enabled {
            return Some(format!("{self} is partitioned with MIG, which is not supported"));
        }
        self.memory().err().map(|error| error.message)
    }

    /// Returns the version of the NVIDIA driver, or else NVML's error as text.
    pub fn driver_version(&self) -> String {
        self.nvml.sys_driver_version().unwrap_or_else(|cause| cause.to_string())
    }

    pub fn memory(&self) -> Result<GpuMemory> {
        if self.shares_host_memory {
            return Ok(GpuMemory { free: host_memory::system_available()?, total: host_memory::system_total()? });
        }
        let memory = self.nvml.device_by_index(self.nvml_index).and_then(|device| device.memory_info());
        let memory = memory
            .map_err(|cause| Error::failed(Reason::Device, format!("{self} does not report its memory: {cause}")))?;
        Ok(GpuMemory { free: Bytes(memory.free), total: Bytes(memory.total) })
    }

    pub(crate) fn free_memory(&self) -> Result<Bytes> {
        Ok(self.memory()?.free)
    }

    /// Returns how much of the GPU's memory the driver charges to each process that NVML knows of, by NVML's pid.
    pub(crate) fn charges(&self) -> BTreeMap<u32, Bytes> {
        let processes =
            self.nvml.device_by_index(self.nvml_index).and_then(|device| device.running_compute_processes());
        let mut charges = BTreeMap::new();
        for process in processes.unwrap_or_default() {
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                charges.insert(process.pid, Bytes(bytes));
            }
        }
        charges
    }

    /// Whether this is the only GPU that the process can reach, whatever `CUDA_VISIBLE_DEVICES` says.
    pub(crate) fn is_only_reachable_gpu(&self) -> bool {
        let count = self.nvml.device_count().unwrap_or(0);
        (0..count).filter(|index| self.nvml.device_by_index(*index).is_ok()).count() == 1
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.number, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_visible_list_reorders_and_ends_at_its_first_bad_entry() {
        let uuids = ["GPU-aa11", "GPU-aa22", "GPU-bb33"];
        for (list, order) in
            [("2, 0", &[2, 0][..]), ("GPU-b,1", &[2, 1]), ("0,-1,1", &[0]), ("GPU-aa", &[]), ("3,0", &[])]
        {
            assert_eq!(parse_visible_devices(list, &uuids), order, "{list}");
        }
    }
}
