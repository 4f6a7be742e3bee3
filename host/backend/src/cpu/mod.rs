//! The tuned CPU path. This file hands each operation to a kernel.
//!
//! Work is cut into tasks that write disjoint parts of the output, and every sum runs in an order
//! that the shapes alone decide. So the number of threads never changes a bit of the result.
#![allow(unsafe_code)]

mod attention;
mod conv;
mod decoding;
mod dots;
mod gemm;
mod heads;
mod isa;
mod math;
mod matmul;
mod microkernel;
mod offload_file;
mod pack;
mod pool;
mod rowwise;
mod scan;
mod view;

use std::ops::Range;
use std::path::PathBuf;

use memmap2::{Advice, MmapMut, MmapRaw};
use rayon::prelude::*;

use self::attention::Stage;
pub use self::isa::Kernels;
use self::offload_file::OffloadFile;
use self::pool::ThreadPool;
use self::view::{Memory, OperandView};
use crate::{
    AdamW, Attention, Backend, Buf, CachedAttention, Checked, Conv, Device, Direction, Dropout, Error, Fill, Layout,
    OffloadSlot, Operand, Qkv, Result, RopeStyle, SampleTokens, Scan, Sink,
};

const PAGE: usize = 4096;

pub struct Cpu {
    // Before `mapping`, so that its transfers end first.
    offload_file: Option<OffloadFile>,
    /// The arena, then each thread's scratch.
    mapping: MmapRaw,
    arena_len: usize,
    kernels: Kernels,
}

impl Cpu {
    /// What a device holds besides its arena.
    pub fn workspace_bytes(threads: usize) -> usize {
        threads.max(1) * pool::SCRATCH_LEN * size_of::<f32>()
    }

    /// Where the store's file goes. `/tmp` is often memory, and `/var/tmp` is not.
    pub fn offload_folder() -> PathBuf {
        std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty()).map_or("/var/tmp".into(), PathBuf::from)
    }

    /// Takes all of the device's memory and makes it resident. Work runs on at most `threads`
    /// threads of the current rayon pool.
    pub fn device(layout: Layout, threads: usize, kernels: Kernels) -> Result<Device<Checked<Self>>> {
        let bytes = layout.total() + Self::workspace_bytes(threads);
        let mut mapping = MmapMut::map_anon(bytes).map_err(|cause| Error::Commit { bytes, cause })?;
        // Only a matter of speed, and not every kernel offers it.
        let _ = mapping.advise(Advice::HugePage);
        let touch = |part: &mut [u8]| part.chunks_mut(PAGE).for_each(|page| page[0] = std::hint::black_box(0));
        mapping.par_chunks_mut(bytes.div_ceil(threads.max(1)).next_multiple_of(PAGE)).for_each(touch);
        let offload_file = (layout.offload > 0).then(|| OffloadFile::open(&Self::offload_folder(), layout.offload));
        let offload_file = offload_file.transpose().map_err(Error::Spill)?;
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

    fn begin(&mut self) -> (Memory<'_>, ThreadPool<'_>) {
        // SAFETY: the arena is mapped for as long as `self` is borrowed.
        let memory = unsafe { Memory::new(self.mapping.as_mut_ptr(), self.arena_len) };
        let kernels = self.kernels;
        (memory, ThreadPool::new(kernels, bytemuck::cast_slice_mut(self.bytes_mut(self.arena_len..self.mapping.len()))))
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
            .map_err(Error::Spill)
    }

    fn wait_transfers(&mut self) -> Result {
        self.offload_file.iter_mut().try_for_each(OffloadFile::wait_transfers).map_err(Error::Spill)
    }

    fn zero(&mut self, buf: Buf) -> Result {
        self.bytes_mut(buf.bytes()).fill(0);
        Ok(())
    }

    fn copy(&mut self, out: Buf, x: Buf) -> Result {
        let (memory, pool) = self.begin();
        rowwise::copy_rows(pool, memory.view(out), memory.view(x), x.rows, |i| (i, i));
        Ok(())
    }

    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result {
        let (memory, pool) = self.begin();
        let [out, table, ids] = memory.views([out, table, ids]);
        rowwise::copy_rows(pool, out, table, ids.rows(), |i| (i, ids.id(i) as usize));
        Ok(())
    }

    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result {
        let (memory, pool) = self.begin();
        let [out, rows, ids] = memory.views([out, rows, ids]);
        // On one thread, so that not even repeated ids could make a race.
        rowwise::copy_rows(pool.alone(), out, rows, ids.rows(), |i| (ids.id(i) as usize, i));
        Ok(())
    }

    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result {
        let (memory, pool) = self.begin();
        let factor = |of: &Operand| OperandView { view: memory.view(of.buf), transposed: of.transposed };
        let terms = terms.iter().map(|(a, b)| (factor(a), factor(b))).collect();
        let addends: Vec<_> = addends.iter().map(|addend| memory.view(*addend)).collect();
        matmul::matmul(pool, memory.view(out), scale, terms, &addends);
        Ok(())
    }

    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result {
        let (memory, pool) = self.begin();
        rowwise::rms_norm(pool, memory.views([out, x, weight]), eps);
        Ok(())
    }

    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result {
        let (memory, pool) = self.begin();
        rowwise::rms_norm_backward(pool, memory.views([dx, dy, x, weight]), eps, accumulate);
        Ok(())
    }

    fn rope_angles(&mut self, out: Buf, positions: Buf, frequencies: Buf) -> Result {
        let (memory, pool) = self.begin();
        rowwise::rope_angles(pool, memory.views([out, positions, frequencies]));
        Ok(())
    }

    fn rope(&mut self, x: Buf, angles: Buf, rope_style: RopeStyle, inverse: bool) -> Result {
        let (memory, pool) = self.begin();
        rowwise::rope(pool, memory.views([x, angles]), rope_style, rope_style.head_dim(angles), inverse);
        Ok(())
    }

    fn attention(&mut self, op: &Attention) -> Result {
        let (memory, mut pool) = self.begin();
        attention::FlashAttention::new(memory, op, None).run(&mut pool, Stage::Forward);
        Ok(())
    }

    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result {
        let (memory, mut pool) = self.begin();
        let pass =
            attention::FlashAttention::new(memory, op, Some(memory.views([d_out, grads.q, grads.k, grads.v, scratch])));
        pass.run(&mut pool, Stage::BackwardQueries);
        pass.run(&mut pool, Stage::BackwardKeys);
        Ok(())
    }

    fn conv(&mut self, op: &Conv, out: Buf) -> Result {
        let (memory, pool) = self.begin();
        conv::forward(pool, memory.view(out), memory.views(op.inputs()));
        Ok(())
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        let (memory, pool) = self.begin();
        conv::backward(pool, memory.views([dx, d_out]), memory.views(op.inputs()));
        Ok(())
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        let (memory, pool) = self.begin();
        scan::ChunkedScan::new(memory, &pool, op).forward(pool, memory.view(out));
        Ok(())
    }

    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let (memory, pool) = self.begin();
        scan::ChunkedScan::new(memory, &pool, op).backward(pool, memory.views([d_out, d_xbc, d_dt]));
        Ok(())
    }

    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let (memory, pool) = self.begin();
        decoding::scan_cached(memory, pool, op, memory.views([runs, states, out]));
        Ok(())
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        let (memory, pool) = self.begin();
        decoding::attend_cached(memory, pool, op, memory.view(out));
        Ok(())
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        let (memory, pool) = self.begin();
        decoding::sample_tokens(pool, op, memory.views([op.logits, op.uniforms, out]));
        Ok(())
    }

    fn swiglu(&mut self, out: Buf, gate: Buf, up: Buf) -> Result {
        let (memory, pool) = self.begin();
        rowwise::swiglu(pool, memory.views([out, gate, up]));
        Ok(())
    }

    fn swiglu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf) -> Result {
        let (memory, pool) = self.begin();
        rowwise::swiglu_backward(pool, memory.views([gate, up, d_out]));
        Ok(())
    }

    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result {
        let (memory, pool) = self.begin();
        rowwise::dropout(pool, memory.views([out, x, mask.seeds]), mask, accumulate);
        Ok(())
    }

    fn cross_entropy(&mut self, logits: Buf, targets: Buf, weights: Buf, log_probs: Buf, temperature: f32) -> Result {
        let (memory, pool) = self.begin();
        rowwise::cross_entropy(pool, memory.views([logits, targets, weights, log_probs]), 1.0 / temperature);
        Ok(())
    }

    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result {
        let (memory, pool) = self.begin();
        rowwise::add_dot(pool, memory.views([total, a, b]));
        Ok(())
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        let (memory, pool) = self.begin();
        if let Some(clip) = op.clip_factor(memory.view(op.squared_norm).get(0, 0)) {
            rowwise::adamw(pool, memory.views([op.values, op.grads, op.first_moments, op.second_moments]), op, clip);
        }
        Ok(())
    }
}
