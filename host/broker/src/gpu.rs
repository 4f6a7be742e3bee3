//! Lists this machine's NVIDIA GPUs and measures their memory, through NVML.
//!
//! NVML opens no CUDA context, so it takes none of a GPU's memory.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use fthost_types::{Bytes, Error, Reason, Result};
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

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
        return Err(format!("{VISIBLE_DEVICES} hides every card"));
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
            Some(list) => format!("{VISIBLE_DEVICES}={list} names no whole card"),
            None => "the NVIDIA driver finds no card".to_owned(),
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
    let listing_error = |cause| format!("NVML cannot list the cards: {cause}");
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
            name: device.name()?,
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
        self.is_mig_enabled.then(|| format!("{self} is partitioned with MIG, which is not supported"))
    }

    /// Returns the version of the NVIDIA driver, or else NVML's error as text.
    pub fn driver_version(&self) -> String {
        self.nvml.sys_driver_version().unwrap_or_else(|cause| cause.to_string())
    }

    pub fn memory(&self) -> Result<GpuMemory> {
        let memory = self.nvml.device_by_index(self.nvml_index).and_then(|device| device.memory_info());
        let memory = memory.map_err(|cause| Error::failed(Reason::Device, format!("{self}: {cause}")))?;
        Ok(GpuMemory { free: Bytes(memory.free), total: Bytes(memory.total) })
    }

    pub(crate) fn free_memory(&self) -> Result<Bytes> {
        Ok(self.memory()?.free)
    }

    /// Returns how much of the GPU's memory the driver charges to a process, if NVML knows.
    pub fn memory_used_by(&self, pid: u32) -> Option<Bytes> {
        let processes = self.nvml.device_by_index(self.nvml_index).ok()?.running_compute_processes().ok()?;
        match processes.into_iter().find(|process| process.pid == pid)?.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(Bytes(bytes)),
            UsedGpuMemory::Unavailable => None,
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.number, self.name)
    }
}

/// Tracks the most GPU memory that the driver has charged one worker.
pub(crate) struct GpuMemoryMeter<'a> {
    gpu: &'a Gpu,
    pid: u32,
    /// The GPU's free memory before the worker opened it.
    free_before: Option<Bytes>,
    peak: Bytes,
}

impl<'a> GpuMemoryMeter<'a> {
    /// Starts to measure. It must be called before the worker opens the GPU.
    pub fn new(gpu: &'a Gpu, pid: u32) -> Self {
        Self { gpu, pid, free_before: gpu.free_memory().ok(), peak: Bytes::ZERO }
    }

    /// Takes a sample once the worker has committed its memory, while the GPU's memory lock is still held.
    ///
    /// In a container, NVML knows the worker by another pid and shows no charge. The drop in the GPU's free memory
    /// under the lock then stands in for it.
    pub fn record_commit(&mut self) {
        if self.sample() == Bytes::ZERO
            && let Some(free_before) = self.free_before
            && let Ok(free_now) = self.gpu.free_memory()
        {
            self.peak = free_before - free_now;
        }
    }

    /// Reads the current charge, and returns the peak so far.
    pub fn sample(&mut self) -> Bytes {
        self.peak = self.peak.max(self.gpu.memory_used_by(self.pid).unwrap_or_default());
        self.peak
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
