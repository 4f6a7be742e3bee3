//! Launches `decoding.cu`.

use super::Cuda;
use super::gpu::{Launch, Tensor, arguments, checked_cast};
use crate::{Buf, CachedAttention, MAX_HEAD_DIM, Result, SampleTokens, Scan, ScanShape};

/// As in `decoding.cu`.
const THREADS: usize = 256;

/// As in `decoding.cu`.
#[repr(C)]
struct CachedAttentionArgs {
    /// q, keys, values, out
    tensors: [Tensor; 4],
    spans: u64,
    /// heads, key_heads, dim, window
    sizes: [u32; 4],
    scale: f32,
}

/// As in `decoding.cu`.
#[repr(C)]
struct CachedScanArgs {
    /// xbc, dt, out
    tensors: [Tensor; 3],
    /// dt_bias, a_log, d, runs, states
    addresses: [u64; 5],
    /// heads, dim, groups, state
    sizes: [u32; 4],
    dt_limits: [f32; 2],
}

impl Cuda {
    pub(super) fn launch_attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        let dim = op.head_dim;
        let window = op.window.map_or(op.keys.rows, |window| window.min(op.keys.rows));
        let cached = CachedAttentionArgs {
            tensors: self.tensors([op.q, op.keys, op.values, out]),
            spans: self.gpu.address(op.spans),
            sizes: [
                checked_cast(out.cols / dim)?,
                checked_cast(op.keys.cols / dim)?,
                checked_cast(dim)?,
                checked_cast(window)?,
            ],
            scale: op.scale(),
        };
        let shared_bytes = THREADS / 32 * MAX_HEAD_DIM * size_of::<f32>();
        let launch = Launch { blocks: [out.rows, out.cols / dim], threads: THREADS, shared_bytes };
        self.gpu.launch("attend_cached", launch, arguments![cached])
    }

    pub(super) fn launch_scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let ScanShape { heads, head_dim, groups, state } = op.shape;
        let recurrence = CachedScanArgs {
            tensors: self.tensors([op.xbc, op.dt, out]),
            addresses: [op.dt_bias, op.a_log, op.d, runs, states].map(|buf| self.gpu.address(buf)),
            sizes: [checked_cast(heads)?, checked_cast(head_dim)?, checked_cast(groups)?, checked_cast(state)?],
            dt_limits: op.dt_limits,
        };
        let launch = Launch { blocks: [runs.rows, heads], threads: head_dim.next_multiple_of(32), shared_bytes: 0 };
        self.gpu.launch("scan_cached", launch, arguments![recurrence])
    }

    pub(super) fn launch_sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        let [logits, uniforms, to] = [op.logits, op.uniforms, out].map(|buf| self.gpu.address(buf));
        let [vocab, allowed, top_k]: [u32; 3] = [
            checked_cast(op.logits.cols)?,
            checked_cast(op.allowed)?,
            checked_cast(op.effective_top_k().unwrap_or(0))?,
        ];
        let launch = Launch { blocks: [out.rows, 1], threads: THREADS, shared_bytes: THREADS * size_of::<f32>() };
        self.gpu.launch(
            "sample_tokens",
            launch,
            arguments![logits, uniforms, to, vocab, allowed, op.temperature, top_k, op.top_p],
        )
    }
}
