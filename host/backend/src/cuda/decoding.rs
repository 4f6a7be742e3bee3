//! Launches two kernels of generation: the scan from cached states, and token sampling.

use super::Cuda;
use super::gpu::{Launch, Tensor, arguments, checked_cast};
use crate::{Buf, MAX_SAMPLING_VOCAB, Result, SampleTokens, Scan, ScanShape};

/// The threads in a block of `sample_tokens`. `sample_tokens.cu` has the same constant.
const THREADS: usize = 256;
/// The bins of that kernel's histograms. Each thread has a histogram, and one more holds their total.
const BINS: usize = 64;
/// The ids in a run of that kernel's search.
const RUN: usize = 512;

// The search keeps one run's weights, and the sum of every run, in the shared memory of the histograms.
const _: () = assert!(RUN + MAX_SAMPLING_VOCAB / RUN <= (THREADS + 1) * BINS);

/// `cached_scan.cu` declares the same layout.
#[repr(C)]
struct CachedScanArgs {
    xbc: Tensor,
    dt: Tensor,
    out: Tensor,
    dt_bias: u64,
    a_log: u64,
    d: u64,
    runs: u64,
    states: u64,
    heads: u32,
    dim: u32,
    groups: u32,
    state: u32,
    dt_limits: [f32; 2],
}

impl Cuda {
    pub(super) fn launch_scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let ScanShape { heads, head_dim, groups, state } = op.shape;
        let args = CachedScanArgs {
            xbc: self.gpu.tensor(op.xbc),
            dt: self.gpu.tensor(op.dt),
            out: self.gpu.tensor(out),
            dt_bias: self.gpu.address(op.dt_bias),
            a_log: self.gpu.address(op.a_log),
            d: self.gpu.address(op.d),
            runs: self.gpu.address(runs),
            states: self.gpu.address(states),
            heads: checked_cast(heads)?,
            dim: checked_cast(head_dim)?,
            groups: checked_cast(groups)?,
            state: checked_cast(state)?,
            dt_limits: op.dt_limits,
        };
        let launch = Launch { blocks: [runs.rows, heads], threads: head_dim.next_multiple_of(32), shared_bytes: 0 };
        self.gpu.launch("scan_cached", launch, arguments![args])
    }

    pub(super) fn launch_sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        let logits = self.gpu.address(op.logits);
        let uniforms = self.gpu.address(op.uniforms);
        let to = self.gpu.address(out);
        let vocab: u32 = checked_cast(op.logits.cols)?;
        let allowed: u32 = checked_cast(op.allowed)?;
        let top_k: u32 = checked_cast(op.effective_top_k().unwrap_or(0))?;
        let shared_bytes = (THREADS + 1) * BINS * size_of::<f32>();
        let launch = Launch { blocks: [out.rows, 1], threads: THREADS, shared_bytes };
        self.gpu.launch(
            "sample_tokens",
            launch,
            arguments![logits, uniforms, to, vocab, allowed, op.temperature, top_k, op.top_p],
        )
    }
}
