//! Launches the kernels of generation in `decoding.cu`: attention over a KV cache, the cached scan, and token sampling.

use super::Cuda;
use super::gpu::{Launch, Tensor, arguments, checked_cast};
use crate::{Buf, CachedAttention, MAX_HEAD_DIM, Result, SampleTokens, Scan, ScanShape};

/// The threads in a block. `decoding.cu` has the same constant.
const THREADS: usize = 256;

/// `decoding.cu` declares the same layout.
#[repr(C)]
struct CachedAttentionArgs {
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    spans: u64,
    heads: u32,
    kv_heads: u32,
    dim: u32,
    window: u32,
    scale: f32,
}

/// `decoding.cu` declares the same layout.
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
    pub(super) fn launch_attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        let dim = op.head_dim;
        let window = op.window.map_or(op.keys.rows, |window| window.min(op.keys.rows));
        let args = CachedAttentionArgs {
            q: self.gpu.tensor(op.q),
            keys: self.gpu.tensor(op.keys),
            values: self.gpu.tensor(op.values),
            out: self.gpu.tensor(out),
            spans: self.gpu.address(op.spans),
            heads: checked_cast(out.cols / dim)?,
            kv_heads: checked_cast(op.keys.cols / dim)?,
            dim: checked_cast(dim)?,
            window: checked_cast(window)?,
            scale: op.scale(),
        };
        let shared_bytes = THREADS / 32 * MAX_HEAD_DIM * size_of::<f32>();
        let launch = Launch { blocks: [out.rows, out.cols / dim], threads: THREADS, shared_bytes };
        self.gpu.launch("attend_cached", launch, arguments![args])
    }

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
        let launch = Launch { blocks: [out.rows, 1], threads: THREADS, shared_bytes: THREADS * size_of::<f32>() };
        self.gpu.launch(
            "sample_tokens",
            launch,
            arguments![logits, uniforms, to, vocab, allowed, op.temperature, top_k, op.top_p],
        )
    }
}
