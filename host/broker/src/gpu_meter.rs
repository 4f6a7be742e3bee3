//! Measures the GPU memory that the driver charges a worker.
//!
//! NVML lists a charge for each process, but in a container it lists them by the host's pids, or not at all. Under WSL2
//! it knows no charges.

use std::collections::BTreeSet;

use fthost_types::Bytes;

use crate::gpu::Gpu;

/// The most that the kernels which a worker loads during its first step are taken to add. Any more is put down to
/// another process, since a second worker's context and workspace alone are expected to take more.
const MAX_KERNEL_GROWTH: Bytes = Bytes::mib(192);

/// Tracks the most GPU memory that the driver has charged one worker.
pub(crate) struct GpuMemoryMeter<'a> {
    gpu: &'a Gpu,
    /// The pid by which NVML knows the worker. It is `None` once NVML is found not to know the worker.
    nvml_pid: Option<u32>,
    /// The processes that NVML listed before the worker opened the GPU.
    pids_before: BTreeSet<u32>,
    /// The GPU's free memory before the worker opened it, until it has been used for the last time.
    free_before: Option<Bytes>,
    peak: Bytes,
}

impl<'a> GpuMemoryMeter<'a> {
    /// Starts to measure. It must be called before the worker opens the GPU.
    pub fn new(gpu: &'a Gpu, pid: u32) -> Self {
        let pids_before = gpu.charges().into_keys().collect();
        Self { gpu, nvml_pid: Some(pid), pids_before, free_before: gpu.free_memory().ok(), peak: Bytes::ZERO }
    }

    /// Takes a sample once the worker has committed its memory, while the GPU's memory lock is still held.
    ///
    /// If NVML does not list the worker's pid, the one process that is new under the lock is the worker. If there is no
    /// such process, the drop in the GPU's free memory stands in for the charge.
    pub fn record_commit(&mut self) {
        let new_pids: Vec<_> = self.gpu.charges().into_keys().filter(|pid| !self.pids_before.contains(pid)).collect();
        self.nvml_pid = match new_pids[..] {
            [only] => Some(only),
            _ => self.nvml_pid.filter(|pid| new_pids.contains(pid)),
        };
        if self.nvml_pid.is_none() {
            self.peak = self.drop_in_free_memory().unwrap_or_default();
        }
        self.sample();
    }

    /// Reads the drop in free memory once more, after the worker has computed, since cuBLAS loads each kernel when it
    /// is first used. Only the first call counts, because other processes may come and go once the lock is released.
    pub fn record_kernels_loaded(&mut self) {
        if self.nvml_pid.is_none()
            && let Some(taken) = self.drop_in_free_memory()
            && taken <= self.peak + MAX_KERNEL_GROWTH
        {
            self.peak = self.peak.max(taken);
        }
        self.free_before = None;
    }

    fn drop_in_free_memory(&self) -> Option<Bytes> {
        Some(self.free_before? - self.gpu.free_memory().ok()?)
    }

    /// Reads the current charge, and returns the peak so far.
    pub fn sample(&mut self) -> Bytes {
        if let Some(pid) = self.nvml_pid
            && let Some(charge) = self.gpu.charges().remove(&pid)
        {
            self.peak = self.peak.max(charge);
        }
        self.peak
    }
}

impl Gpu {
    /// Returns a function that measures what this process is charged, on a GPU that Slurm has given to it alone. It
    /// must be made before the process opens the GPU.
    pub fn into_sole_user_meter(self) -> impl Fn() -> Bytes + Send + Sync {
        let free_before = self.free_memory().unwrap_or_default();
        move || match self.charges().remove(&std::process::id()) {
            Some(charge) => charge,
            // The host's free memory changes with all that runs on the node.
            None if self.shares_host_memory => Bytes::ZERO,
            None => free_before - self.free_memory().unwrap_or(free_before),
        }
    }
}
