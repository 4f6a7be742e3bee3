//! Adds what a worker takes outside its arena to the arena itself, and names each part for `fthost plan`.

use fthost_backend::{Cpu, Cuda, Layout};
use fthost_model::Batch;
use fthost_types::{Bytes, DeviceKind, PROCESS_ALLOWANCE, Part};

use crate::params::Params;

/// The touched part of each thread's stack and heap.
const BYTES_PER_THREAD: usize = 256 << 10;

/// A CUDA context with cuBLAS, on the GPU. This is an estimate, which no real GPU has confirmed yet.
const CUDA_CONTEXT: Bytes = Bytes::mib(768);
/// What the CUDA driver, cuBLAS and NVRTC take of the host's memory, with their code.
const CUDA_LIBRARIES: Bytes = Bytes::mib(2048);
/// NCCL's kernels and buffers on the GPU, with the channels that the broker allows it. This is an estimate too.
const NCCL_ON_GPU: Bytes = Bytes::mib(512);
const NCCL_ON_HOST: Bytes = Bytes::mib(128);
/// A GPU's page tables take one byte for this many bytes of pinned host memory.
const PINNED_BYTES_PER_TABLE_BYTE: usize = 512;

/// Where an engine will run, and what its client needs of the host's memory beside it.
#[derive(Clone, Copy, Debug)]
pub struct Environment {
    pub device_kind: DeviceKind,
    pub threads: usize,
    pub world_size: u64,
    /// Whether the CPU would offload to a tmpfs, whose files are memory like any other.
    pub offloads_to_tmpfs: bool,
    pub tokenizer_bytes: Bytes,
    /// What the client takes to read and hold rows.
    pub data_bytes: Bytes,
}

pub(crate) struct MemoryBreakdown {
    /// The parts of the device's memory. They add up to whole MiB.
    pub parts: Vec<Part>,
    /// What a run on a GPU also takes of the host's memory, in whole MiB.
    pub host_bytes: Bytes,
}

impl MemoryBreakdown {
    /// `peak` is the whole arena, and `resident` is its part that stays in use between calls. A reference model
    /// needs `reference_excess` bytes more than that arena.
    pub fn new(
        environment: &Environment,
        peak: Layout,
        resident: Layout,
        reference_excess: usize,
        params: &Params,
        micro_batch_tokens: usize,
    ) -> Self {
        let values = Bytes::from(size_of::<f32>() * params.values.elements());
        let grads = Bytes::from(size_of::<f32>() * params.grads.elements());
        let mut breakdown = Self { parts: Vec::new(), host_bytes: Bytes::ZERO };
        breakdown.add("frozen weights", Bytes::from(peak.frozen));
        breakdown.add("adapter", values);
        breakdown.add("gradients", grads);
        breakdown.add("optimizer state", Bytes::from(resident.stack) - values - grads);
        breakdown.add("activations", Bytes::from(peak.stack - resident.stack));
        if reference_excess > 0 {
            breakdown.add("larger ref_model", Bytes::from(reference_excess));
        }

        let row_bytes = environment.data_bytes + Bytes::from(micro_batch_tokens * Batch::BYTES_PER_TOKEN);
        match environment.device_kind {
            DeviceKind::Cpu => breakdown.add_cpu_parts(environment, peak, row_bytes),
            DeviceKind::Cuda => breakdown.add_gpu_parts(environment, peak, row_bytes),
        }
        breakdown
    }

    pub fn device_bytes(&self) -> Bytes {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    fn add(&mut self, name: &str, bytes: Bytes) {
        self.parts.push(Part { name: name.to_owned(), bytes });
    }

    /// Adds the last part, enlarged so that the total is whole MiB.
    fn add_rounding_up(&mut self, name: &str, bytes: Bytes) {
        let others = self.device_bytes();
        self.add(name, Bytes::mib((others + bytes).ceil_mib()) - others);
    }

    fn add_cpu_parts(&mut self, environment: &Environment, peak: Layout, row_bytes: Bytes) {
        let threads = environment.threads;
        self.add("threads", Bytes::from(Cpu::workspace_bytes(threads) + threads * BYTES_PER_THREAD));
        self.add("tokenizer", environment.tokenizer_bytes);
        self.add("dataset rows", row_bytes);
        if environment.offloads_to_tmpfs && peak.offload > 0 {
            self.add("offload in tmpfs", Bytes::from(peak.offload));
        }
        self.add_rounding_up("process", PROCESS_ALLOWANCE);
    }

    fn add_gpu_parts(&mut self, environment: &Environment, peak: Layout, row_bytes: Bytes) {
        let mut host_bytes = PROCESS_ALLOWANCE + CUDA_LIBRARIES + environment.tokenizer_bytes + row_bytes;
        host_bytes += Bytes::from(Cuda::PINNED_BYTES + peak.offload);
        self.add("workspace", Bytes::from(Cuda::WORKSPACE_BYTES));
        if environment.world_size > 1 {
            self.add("NCCL", NCCL_ON_GPU);
            host_bytes += NCCL_ON_HOST;
        }
        let page_tables = Bytes::from(peak.offload / PINNED_BYTES_PER_TABLE_BYTE);
        self.add_rounding_up("CUDA context", CUDA_CONTEXT + page_tables);
        self.host_bytes = Bytes::mib(host_bytes.ceil_mib());
    }
}
