//! The tuned CPU backend. This file owns its memory, and hands each operation to a kernel.
//!
//! Work is cut into tasks that write disjoint parts of the output, and every sum runs in an order that the shapes alone
//! decide. So the number of threads never changes a bit of the result.
#![allow(unsafe_code)]

mod attention;
mod conv;
mod decoding;
mod delta;
mod dispatch;
mod dora;
mod dots;
mod element;
mod elementwise;
mod experts;
mod flash_attention;
mod gemm;
mod glu;
mod heads;
mod isa;
mod logits;
mod math;
mod matmul;
mod microkernel;
mod noise;
mod offload_file;
mod pack;
mod pool;
mod rope;
mod rowwise;
mod sampling;
mod scan;
mod scratch;
mod view;

use std::ops::Range;
use std::path::PathBuf;

use memmap2::{Advice, MmapMut, MmapRaw};
use rayon::prelude::*;

pub use self::dispatch::Kernels;
use self::matmul::Addend;
use self::offload_file::OffloadFile;
use self::pool::ThreadPool;
use self::scan::ChunkedScan;
use self::view::{Inputs, Memory, OperandView, ViewMut};
use crate::{
    Activation, AdamW, Attention, Backend, Buf, CachedAttention, Checked, Conv, CrossEntropy, Device, Direction,
    Dropout, Error, Fill, Layout, OffloadSlot, Operand, QkNormRope, Qkv, Result, RopeAngles, SampleTokens, Scan, Sink,
    SoftCrossEntropy, TopLogProbs, UniformNoise,
};

const PAGE: usize = 4096;

/// The backend that computes on this machine's processors.
pub struct Cpu {
    // This field comes before `mapping`, so that its transfers end before the memory is unmapped.
    offload_file: Option<OffloadFile>,
    /// The arena, then each thread's scratch.
    mapping: MmapRaw,
    arena_len: usize,
    kernels: Kernels,
}

impl Cpu {
    /// Returns the bytes that a device holds besides its arena.
    pub fn workspace_bytes(threads: usize) -> usize {
        threads.max(1) * scratch::SCRATCH_LEN * size_of::<f32>()
    }

    /// Returns the folder for the offload file. The default is `/var/tmp`, because `/tmp` is often memory.
    pub fn offload_folder() -> PathBuf {
        std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty()).map_or("/var/tmp".into(), PathBuf::from)
    }

    /// Allocates all of the device's memory and makes it resident. Work runs on at most `threads` threads of the
    /// current rayon pool.
    pub fn device(layout: Layout, threads: usize, kernels: Kernels) -> Result<Device<Checked<Self>>> {
        let bytes = layout.total() + Self::workspace_bytes(threads);
        let mut mapping = MmapMut::map_anon(bytes).map_err(|cause| Error::Commit { bytes, cause })?;
        // Huge pages only add speed, and not every Linux kernel offers them.
        let _ = mapping.advise(Advice::HugePage);
        let touch = |part: &mut [u8]| part.chunks_mut(PAGE).for_each(|page| page[0] = std::hint::black_box(0));
        mapping.par_chunks_mut(bytes.div_ceil(threads.max(1)).next_multiple_of(PAGE)).for_each(touch);
        let offload_file = (layout.offload > 0).then(|| OffloadFile::open(&Self::offload_folder(), layout.offload));
        let offload_file = offload_file.transpose().map_err(Error::OffloadFile)?;
        let mapping = mapping.into();
        Ok(Checked::device(layout, Self { offload_file, mapping, arena_len: layout.total(), kernels }))
    }

    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.end <= self.mapping.len(), "{range:?} is not ours");
        self.mapping.as_mut_ptr().wrapping_add(range.start)
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: they are mapped, and `Checked` lets nothing write a buffer that is in transit.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    /// Starts an operation that writes `outputs`. It returns the threads, a writable view of each output, and the rest
    /// of the arena for reading.
    fn begin<const N: usize>(&mut self, outputs: [Buf; N]) -> (ThreadPool<'_>, [ViewMut<'_>; N], Inputs<'_>) {
        // SAFETY: the arena is mapped for as long as `self` is borrowed. Only the offloading thread can touch it
        // meanwhile, and `Checked` keeps operations off the buffers that are in transit.
        let memory = unsafe { Memory::new(self.mapping.as_mut_ptr(), self.arena_len) };
        let (outputs, inputs) = memory.split(outputs);
        let kernels = self.kernels;
        let scratch = bytemuck::cast_slice_mut(self.bytes_mut(self.arena_len..self.mapping.len()));
        (ThreadPool::new(kernels, scratch), outputs, inputs)
    }
}

impl Backend for Cpu {
    fn upload(&mut self, buf: Buf, fill: Fill) -> Result {
        Ok(fill(self.bytes_mut(buf.bytes()))?)
    }

    fn download(&mut self, buf: Buf, sink: Sink) -> Result {
        // SAFETY: they are mapped, and `Checked` lets nothing read a buffer that is coming in.
        Ok(sink(unsafe { std::slice::from_raw_parts(self.start_of(&buf.bytes()), buf.bytes().len()) })?)
    }

    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result {
        let start = self.start_of(&buf.bytes());
        // SAFETY: `Checked` has matched the lengths, and keeps other operations off the buffer until `wait_transfers`.
        unsafe { self.offload_file.as_mut().ok_or(Error::ArenaFull)?.start(start, slot, direction) }
            .map_err(Error::OffloadFile)
    }

    fn wait_transfers(&mut self) -> Result {
        if let Some(file) = &mut self.offload_file {
            file.wait_transfers().map_err(Error::OffloadFile)?;
        }
        Ok(())
    }

    fn zero(&mut self, buf: Buf) -> Result {
        self.bytes_mut(buf.bytes()).fill(0);
        Ok(())
    }

    fn copy(&mut self, out: Buf, x: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rowwise::gather(pool, out, inputs.view(x), |row| row);
        Ok(())
    }

    fn add(&mut self, out: Buf, x: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        elementwise::add(pool, out, inputs.view(x));
        Ok(())
    }

    fn scale(&mut self, x: Buf, factor: f32) -> Result {
        let (pool, [x], _) = self.begin([x]);
        elementwise::scale(pool, x, factor);
        Ok(())
    }

    fn soft_cap(&mut self, x: Buf, cap: f32) -> Result {
        let (pool, [x], _) = self.begin([x]);
        elementwise::soft_cap(pool, x, cap);
        Ok(())
    }

    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        let ids = inputs.view(ids);
        rowwise::gather(pool, out, inputs.view(table), |row| ids.id(row) as usize);
        Ok(())
    }

    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rowwise::scatter(pool, out, inputs.view(rows), inputs.view(ids));
        Ok(())
    }

    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result {
        let (pool, [out_view], inputs) = self.begin([out]);
        let operand = |of: &Operand| OperandView { view: inputs.view(of.buf), transposed: of.transposed };
        let addend = |buf: &Buf| if *buf == out { Addend::Output } else { Addend::Input(inputs.view(*buf)) };
        let terms = terms.iter().map(|(a, b)| (operand(a), operand(b))).collect();
        let addends: Vec<_> = addends.iter().map(addend).collect();
        matmul::matmul(pool, out_view, scale, terms, &addends);
        Ok(())
    }

    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rowwise::rms_norm(pool, out, inputs.view(x), inputs.view(weight), eps);
        Ok(())
    }

    fn add_rms_norm(&mut self, out: Buf, sum: Buf, addend: Buf, weight: Buf, eps: f32) -> Result {
        let (pool, [out, sum], inputs) = self.begin([out, sum]);
        rowwise::add_rms_norm(pool, out, sum, inputs.view(addend), inputs.view(weight), eps);
        Ok(())
    }

    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result {
        let in_place = dx == dy;
        let (pool, [dx], inputs) = self.begin([dx]);
        let dy = if in_place { None } else { Some(inputs.view(dy)) };
        rowwise::rms_norm_backward(pool, dx, dy, inputs.view(x), inputs.view(weight), eps, accumulate);
        Ok(())
    }

    fn rope_angles(&mut self, op: &RopeAngles, out: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rope::angles(pool, &inputs, op, out);
        Ok(())
    }

    fn qk_norm_rope(&mut self, op: &QkNormRope, out: Buf) -> Result {
        let in_place = out == op.qk;
        let (pool, [out], inputs) = self.begin([out]);
        rope::forward(pool, &inputs, op, out, in_place);
        Ok(())
    }

    fn qk_norm_rope_backward(&mut self, op: &QkNormRope, grad: Buf) -> Result {
        let (pool, [grad], inputs) = self.begin([grad]);
        rope::backward(pool, &inputs, op, grad);
        Ok(())
    }

    fn attention(&mut self, op: &Attention) -> Result {
        let (pool, [out, lse], inputs) = self.begin([op.out, op.lse]);
        attention::forward(pool, &inputs, op, out, lse);
        Ok(())
    }

    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result {
        let (pool, [dq, dk, dv, deltas], inputs) = self.begin([grads.q, grads.k, grads.v, scratch]);
        attention::backward(pool, &inputs, op, inputs.view(d_out), attention::Gradients { dq, dk, dv, deltas });
        Ok(())
    }

    fn conv(&mut self, op: &Conv, out: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        conv::forward(pool, &inputs, op, out);
        Ok(())
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        let (pool, [d_out, dx], inputs) = self.begin([d_out, dx]);
        conv::backward(pool, &inputs, op, d_out, dx);
        Ok(())
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        let (states, _) = op.states();
        let (pool, [states, out], inputs) = self.begin([states, out]);
        ChunkedScan::new(&pool, &inputs, op).forward(pool, states, out);
        Ok(())
    }

    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let (states, rest) = op.states();
        let d_states = rest.slice(0..states.elements()).with_cols(states.cols());
        let (pool, [states, d_states, d_xbc, d_dt], inputs) = self.begin([states, d_states, d_xbc, d_dt]);
        let gradients = scan::Gradients { d_xbc, d_dt, d_states };
        ChunkedScan::new(&pool, &inputs, op).backward(pool, states, inputs.view(d_out), gradients);
        Ok(())
    }

    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let (pool, [states, out], inputs) = self.begin([states, out]);
        decoding::scan_cached(pool, &inputs, op, inputs.view(runs), states, out);
        Ok(())
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        let (pool, caches, inputs) = self.begin([op.keys, op.values]);
        decoding::append_to_cache(pool, &inputs, op, caches);
        let (pool, [out], inputs) = self.begin([out]);
        decoding::attend_cached(pool, &inputs, op, out);
        Ok(())
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        sampling::sample_tokens(pool, &inputs, op, out);
        Ok(())
    }

    fn glu(&mut self, out: Buf, gate: Buf, up: Buf, activation: Activation) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        glu::forward(pool, out, inputs.view(gate), inputs.view(up), activation);
        Ok(())
    }

    fn glu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf, activation: Activation) -> Result {
        let (pool, [gate, up, d_out], _) = self.begin([gate, up, d_out]);
        glu::backward(pool, gate, up, d_out, activation);
        Ok(())
    }

    fn add_noise(&mut self, x: Buf, noise: UniformNoise) -> Result {
        let (pool, [x], inputs) = self.begin([x]);
        noise::add_noise(pool, x, inputs.view(noise.seeds), noise);
        Ok(())
    }

    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rowwise::dropout(pool, out, inputs.view(x), inputs.view(mask.seeds), mask, accumulate);
        Ok(())
    }

    fn cross_entropy(&mut self, op: &CrossEntropy) -> Result {
        let (pool, [logits, log_probs], inputs) = self.begin([op.logits, op.log_probs]);
        logits::cross_entropy(pool, &inputs, op, logits, log_probs);
        Ok(())
    }

    fn soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result {
        let (pool, [logits, log_probs], inputs) = self.begin([op.logits, op.log_probs]);
        logits::soft_cross_entropy(pool, &inputs, op, logits, log_probs);
        Ok(())
    }

    fn top_log_probs(&mut self, op: &TopLogProbs) -> Result {
        let (pool, [ids, log_probs], inputs) = self.begin([op.ids, op.log_probs]);
        logits::top_log_probs(pool, &inputs, op, ids, log_probs);
        Ok(())
    }

    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result {
        let (pool, [total], inputs) = self.begin([total]);
        rowwise::add_dot(pool, total, inputs.view(a), inputs.view(b));
        Ok(())
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        let (pool, [values, first, second], inputs) = self.begin([op.values, op.first_moments, op.second_moments]);
        if let Some(clip) = op.clip_factor(inputs.view(op.squared_norm).get(0, 0)) {
            elementwise::adamw(pool, values, first, second, inputs.view(op.grads), op.coefficients(), clip);
        }
        Ok(())
    }
}
