//! The tuned backend for NVIDIA GPUs: cuBLAS for matmuls, and the kernels in `kernels/` for the rest.
//!
//! Operations only enqueue work on one stream, so a kernel's fault shows in a later call.
#![allow(unsafe_code)]

mod blas;
mod cached_attention;
mod compile;
mod conv;
mod copy_stream;
mod decoding;
mod delta;
mod dora;
mod experts;
mod fused_attention;
mod gpu;
mod libraries;
mod logits;
mod matmul;
mod nccl;
mod quantized;
mod rope;
mod scan;
mod self_test;
mod tiled_attention;

use std::ffi::c_void;

use self::blas::Blas;
pub use self::compile::{Compiled, Compiler};
use self::copy_stream::CopyStream;
use self::gpu::{Gpu, KernelTiming, Launch, arguments, checked_cast};
pub use self::libraries::{Architecture, Library};
pub use self::nccl::{Communicator, PendingCommunicator};
use self::self_test::SelfTest;

use crate::arena::Arena;
use crate::{
    Activation, AdamW, Attention, Backend, Buf, CachedAttention, Checked, Conv, CrossEntropy, DType, Device, Direction,
    Dropout, Error, Fill, Layout, OffloadSlot, Operand, QkNormRope, Qkv, Result, RopeAngles, SampleTokens, Scan, Sink,
    SoftCrossEntropy, TopLogProbs, UniformNoise,
};

/// The bytes of cuBLAS's workspace. NVIDIA recommends this many for Hopper, and older GPUs need fewer.
const BLAS_WORKSPACE: usize = 32 << 20;
/// The bytes of scratch for converted operands, tiles of attention and partial sums.
const SCRATCH: usize = 64 << 20;

/// The most threads in a block of an elementwise or a row kernel.
const THREADS: usize = 256;
/// The threads in a warp.
const WARP: usize = 32;

/// One copy of `copy_many`. `elementwise.cu` declares the same layout.
#[repr(C)]
struct CopyArgs {
    shape: [u64; 2],
    out: gpu::Tensor,
    x: gpu::Tensor,
}

const _: () = assert!(size_of::<CopyArgs>() == 48);

/// The backend that computes on one NVIDIA GPU.
pub struct Cuda {
    // These two fields come before `gpu`, so that they are dropped before its context is released.
    blas: Blas,
    copy_stream: Option<CopyStream>,
    gpu: Gpu,
    /// The NCCL communicator, once `set_communicator` has given one.
    communicator: Option<Communicator>,
    /// The scratch's offset in the GPU's allocation.
    scratch: usize,
    /// The self-tests that have run, each with whether it passed.
    self_tests: Vec<(SelfTest, bool)>,
    notices: Vec<String>,
}

impl Cuda {
    /// The bytes that a device's one allocation holds besides its arena.
    pub const WORKSPACE_BYTES: usize = BLAS_WORKSPACE + SCRATCH;
    /// The bytes of host memory that a device pins for uploads and downloads.
    pub const PINNED_BYTES: usize = gpu::PINNED;

    /// Allocates all of the device's memory on the first visible GPU. With `profile`, every kernel is waited for and
    /// timed.
    pub fn device(layout: Layout, compiler: &Compiler, profile: bool) -> Result<Device<Checked<Self>>> {
        let mut gpu = Gpu::open(layout.total() + Self::WORKSPACE_BYTES, compiler)?;
        gpu.profile = profile.then(Default::default);
        let workspace = Arena::at(layout.total(), BLAS_WORKSPACE).push([1, BLAS_WORKSPACE / 4], DType::F32)?;
        let blas = Blas::open(&gpu, workspace)?;
        let scratch = workspace.bytes().end;
        let copy_stream = (layout.offload > 0).then(|| CopyStream::open(layout.offload)).transpose()?;
        let cuda =
            Self { blas, copy_stream, gpu, communicator: None, scratch, self_tests: Vec::new(), notices: Vec::new() };
        Ok(Checked::device(layout, cuda))
    }

    /// Returns an allocator over all of the scratch, which belongs to one operation at a time.
    fn scratch(&self) -> Arena {
        Arena::at(self.scratch, SCRATCH)
    }

    /// Launches a thread for every eight values of each row. The kernel's first argument is the shape.
    fn launch_elementwise(&mut self, name: &'static str, [rows, cols]: [usize; 2], rest: &[*mut c_void]) -> Result {
        let blocks = (rows * cols.div_ceil(8)).div_ceil(THREADS);
        // Kernels number their threads in 32 bits.
        checked_cast::<u32>(blocks * THREADS)?;
        let launch = Launch { blocks: [blocks, 1], threads: THREADS, shared_bytes: 0 };
        self.gpu.launch(name, launch, &[arguments![[rows as u64, cols as u64]], rest].concat())
    }

    /// Launches a block for each row. The kernel's first argument is the row's length.
    fn launch_per_row(&mut self, name: &'static str, shape: [usize; 2], rest: &[*mut c_void]) -> Result {
        self.launch_per_row_sharing(name, shape, 0, rest)
    }

    /// Works like [`Self::launch_per_row`], with `own_bytes` of shared memory after those that a reduction uses.
    fn launch_per_row_sharing(
        &mut self,
        name: &'static str,
        [rows, cols]: [usize; 2],
        own_bytes: usize,
        rest: &[*mut c_void],
    ) -> Result {
        let threads = cols.div_ceil(8).next_multiple_of(32).min(THREADS);
        let launch = Launch { blocks: [rows, 1], threads, shared_bytes: THREADS / WARP * size_of::<f32>() + own_bytes };
        self.gpu.launch(name, launch, &[arguments![cols as u64], rest].concat())
    }

    fn tensors<const N: usize>(&self, bufs: [Buf; N]) -> [gpu::Tensor; N] {
        bufs.map(|buf| self.gpu.tensor(buf))
    }

    fn tensor_or_null(&self, buf: Option<Buf>) -> gpu::Tensor {
        buf.map_or_else(gpu::Tensor::default, |buf| self.gpu.tensor(buf))
    }

    /// Computes `out = x + addend`, in any types. The addend may be a single row, and either input may be `out`.
    fn launch_add(&mut self, out: Buf, x: Buf, addend: Option<Buf>) -> Result {
        let [to, from, more] = self.tensors([out, x, addend.unwrap_or(x)]);
        self.launch_elementwise("add", out.shape(), arguments![to, from, more, addend.map_or(0, Buf::rows) as u64])
    }

    /// Corrects `op.out` and `op.lse`, which were computed without sinks.
    fn add_sinks(&mut self, op: &Attention, sinks: Buf) -> Result {
        let lanes = op.head_dim.div_ceil(8).next_power_of_two().min(WARP);
        let heads = checked_cast::<u32>(sinks.cols)?;
        let dim = checked_cast::<u32>(op.head_dim)?;
        let out = self.gpu.tensor(op.out);
        let [lse, sinks] = [op.lse, sinks].map(|buf| self.gpu.address(buf));
        self.launch_elementwise("add_sinks", [op.lse.elements(), 8 * lanes], arguments![out, lse, sinks, heads, dim])
    }

    /// Computes `out[i] = Σ a·b` over the i-th span of `len` values.
    fn row_dots(&mut self, out: Buf, a: Buf, b: Buf, len: usize) -> Result {
        let total = a.elements();
        let [left, right] = self.tensors([a, b]);
        self.launch_per_row(
            "row_dots",
            [total.div_ceil(len), len],
            arguments![self.gpu.address(out), left, right, total as u64],
        )
    }
}

impl Backend for Cuda {
    fn upload(&mut self, buf: Buf, fill: Fill) -> Result {
        self.gpu.upload(buf, fill)
    }

    fn download(&mut self, buf: Buf, sink: Sink) -> Result {
        self.gpu.download(buf, sink)
    }

    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result {
        self.copy_stream.as_ref().ok_or(Error::ArenaFull)?.start(&self.gpu, buf, slot, direction)
    }

    fn wait_transfers(&mut self) -> Result {
        if let Some(copy_stream) = &self.copy_stream {
            copy_stream.wait_transfers(&self.gpu)?;
        }
        Ok(())
    }

    fn set_communicator(&mut self, communicator: Communicator) -> Result {
        self.communicator = Some(communicator);
        Ok(())
    }

    fn all_reduce(&mut self, buf: Buf) -> Result {
        self.communicator.as_ref().ok_or(Error::Shape("all_reduce"))?.all_reduce(&self.gpu, buf)
    }

    fn zero(&mut self, buf: Buf) -> Result {
        self.gpu.zero(buf)
    }

    fn copy(&mut self, out: Buf, x: Buf) -> Result {
        self.launch_add(out, x, None)
    }

    fn copy_many(&mut self, pairs: &[(Buf, Buf)]) -> Result {
        /// The most blocks that share one copy.
        const MAX_BLOCKS: usize = 32;
        let describe = |&(out, x): &(Buf, Buf)| CopyArgs {
            shape: out.shape().map(|len| len as u64),
            out: self.gpu.tensor(out),
            x: self.gpu.tensor(x),
        };
        let copies: Vec<_> = pairs.iter().map(describe).collect();
        // SAFETY: `CopyArgs` holds only integers, and has no padding.
        let bytes = unsafe { std::slice::from_raw_parts(copies.as_ptr().cast::<u8>(), size_of_val(&copies[..])) };
        let table = self.scratch().push([1, bytes.len() / size_of::<u32>()], DType::U32)?;
        self.write(table, bytes)?;
        let largest = pairs.iter().map(|(out, _)| out.elements()).max().unwrap_or(0);
        let blocks = [pairs.len(), largest.div_ceil(8 * THREADS).min(MAX_BLOCKS)];
        let launch = Launch { blocks, threads: THREADS, shared_bytes: 0 };
        self.gpu.launch("copy_many", launch, arguments![self.gpu.address(table)])
    }

    fn add(&mut self, out: Buf, x: Buf) -> Result {
        self.launch_add(out, out, Some(x))
    }

    fn scale(&mut self, x: Buf, factor: f32) -> Result {
        self.launch_elementwise("scale", x.shape(), arguments![self.gpu.tensor(x), factor])
    }

    fn soft_cap(&mut self, x: Buf, cap: f32) -> Result {
        self.launch_elementwise("soft_cap", x.shape(), arguments![self.gpu.tensor(x), cap])
    }

    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result {
        let [to, from] = self.tensors([out, table]);
        self.launch_elementwise("gather", out.shape(), arguments![to, from, self.gpu.address(ids)])
    }

    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result {
        let [to, from] = self.tensors([out, rows]);
        self.launch_elementwise("scatter", rows.shape(), arguments![to, from, self.gpu.address(ids)])
    }

    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result {
        self.matmul_by_cublas(out, scale, terms, addends)
    }

    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result {
        let shape = x.shape();
        let weight_rows = checked_cast::<u32>(weight.rows)?;
        let [out, x, weight] = self.tensors([out, x, weight]);
        self.launch_per_row("rms_norm", shape, arguments![out, x, weight, weight_rows, eps])
    }

    fn add_rms_norm(&mut self, out: Buf, sum: Buf, addend: Buf, weight: Buf, eps: f32) -> Result {
        let shape = sum.shape();
        let [out, sum, addend, weight] = self.tensors([out, sum, addend, weight]);
        self.launch_per_row("add_rms_norm", shape, arguments![out, sum, addend, weight, eps])
    }

    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result {
        let shape = x.shape();
        let weight_rows = checked_cast::<u32>(weight.rows)?;
        let [dx, dy, x, weight] = self.tensors([dx, dy, x, weight]);
        self.launch_per_row(
            "rms_norm_backward",
            shape,
            arguments![dx, dy, x, weight, weight_rows, eps, u32::from(accumulate)],
        )
    }

    fn rope_angles(&mut self, op: &RopeAngles, out: Buf) -> Result {
        self.launch_rope_angles(op, out)
    }

    fn qk_norm_rope(&mut self, op: &QkNormRope, out: Buf) -> Result {
        self.launch_qk_norm_rope("qk_norm_rope", op, out)
    }

    fn qk_norm_rope_backward(&mut self, op: &QkNormRope, grad: Buf) -> Result {
        self.launch_qk_norm_rope("qk_norm_rope_backward", op, grad)
    }

    fn attention(&mut self, op: &Attention) -> Result {
        if self.can_fuse(op, &[])? {
            self.fused_attention(op)?;
        } else {
            self.tiled_attention(op)?;
        }
        // The backward takes the sinks' effect from `op.out` and `op.lse`, so no other kernel knows of them.
        op.sinks.map_or(Ok(()), |sinks| self.add_sinks(op, sinks))
    }

    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result {
        self.row_dots(scratch, op.out, d_out, op.head_dim)?;
        if self.can_fuse(op, &[d_out, grads.q, grads.k, grads.v])? {
            self.fused_attention_backward(op, d_out, grads, scratch)
        } else {
            self.tiled_attention_backward(op, d_out, grads, scratch)
        }
    }

    fn conv(&mut self, op: &Conv, out: Buf) -> Result {
        self.launch_conv(op, out)
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        self.launch_conv_backward(op, d_out, dx)
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        self.chunked_scan(op, out)
    }

    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        self.chunked_scan_backward(op, d_out, d_xbc, d_dt)
    }

    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        self.launch_scan_cached(op, runs, states, out)
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        self.launch_attend_cached(op, out)
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        self.launch_sample_tokens(op, out)
    }

    fn glu(&mut self, out: Buf, gate: Buf, up: Buf, activation: Activation) -> Result {
        let shape = out.shape();
        let [out, gate, up] = self.tensors([out, gate, up]);
        self.launch_elementwise("glu", shape, arguments![out, gate, up, activation as u32])
    }

    fn glu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf, activation: Activation) -> Result {
        let shape = gate.shape();
        let [gate, up, d_out] = self.tensors([gate, up, d_out]);
        self.launch_elementwise("glu_backward", shape, arguments![gate, up, d_out, activation as u32])
    }

    fn add_noise(&mut self, x: Buf, noise: UniformNoise) -> Result {
        let shape = x.shape();
        let [x] = self.tensors([x]);
        let seeds = self.gpu.address(noise.seeds);
        self.launch_elementwise("add_noise", shape, arguments![x, seeds, noise.salt, noise.bound])
    }

    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result {
        let shape = x.shape();
        let [out, x] = self.tensors([out, x]);
        let seeds = self.gpu.address(mask.seeds);
        self.launch_elementwise(
            "dropout",
            shape,
            arguments![out, x, seeds, mask.salt, mask.threshold(), mask.kept_scale(), u32::from(accumulate)],
        )
    }

    fn cross_entropy(&mut self, op: &CrossEntropy) -> Result {
        let shape = op.logits.shape();
        let [logits, weights, log_probs] = self.tensors([op.logits, op.weights, op.log_probs]);
        let cap_or_zero = op.soft_cap.unwrap_or(0.0);
        self.launch_per_row(
            "cross_entropy",
            shape,
            arguments![logits, self.gpu.address(op.targets), weights, log_probs, 1.0 / op.temperature, cap_or_zero],
        )
    }

    fn soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result {
        self.launch_soft_cross_entropy(op)
    }

    fn top_log_probs(&mut self, op: &TopLogProbs) -> Result {
        self.launch_top_log_probs(op)
    }

    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result {
        const RUN: usize = 1 << 14;
        let parts = self.scratch().push([1, a.elements().div_ceil(RUN)], DType::F32)?;
        self.row_dots(parts, a, b, RUN)?;
        self.launch_per_row(
            "add_up",
            [parts.cols.min(1), parts.cols],
            arguments![self.gpu.address(total), self.gpu.address(parts)],
        )
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        let [values, grads, first, second] = self.tensors([op.values, op.grads, op.first_moments, op.second_moments]);
        let squared_norm = self.gpu.address(op.squared_norm);
        let max_norm = op.max_norm.unwrap_or(f32::INFINITY);
        self.launch_elementwise(
            "adamw",
            [1, op.values.elements()],
            arguments![values, grads, first, second, squared_norm, max_norm, op.coefficients()],
        )
    }

    fn take_notices(&mut self) -> Vec<String> {
        let mut notices = std::mem::take(&mut self.notices);
        if let Some(profile) = &mut self.gpu.profile {
            let mut kernels = Vec::from_iter(std::mem::take(profile));
            kernels.sort_by_key(|(_, timing)| std::cmp::Reverse(timing.time));
            for (name, KernelTiming { calls, time }) in kernels {
                notices.push(format!("kernel {name}: {calls} calls in {:.1} ms", time.as_secs_f64() * 1e3));
            }
        }
        notices
    }
}
