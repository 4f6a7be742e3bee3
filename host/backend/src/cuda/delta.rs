//! The gated delta rule on a GPU. `crate::delta` has the formulas.
//!
//! A span takes 7 launches forward and 14 backward, whatever its numbers of heads and chunks. Only the kernel
//! `delta_carry` goes from chunk to chunk. All else is batched over *items*: one for each chunk and value head.

use std::ffi::c_void;
use std::ops::Range;

use super::Cuda;
use super::blas::{Gemm, Matrix};
use super::gpu::{Launch, Tensor, arguments, checked_cast};
use crate::delta::{CHUNK, SPAN};
use crate::{Buf, DType, DeltaOps, DeltaRule, DeltaScan, DeltaShape, MAX_DELTA_DIM, Result, chunk_ranges};

/// The threads in a block of most kernels. `delta_span.cuh` has the same constant.
const THREADS: usize = 256;
/// The threads in a block of `delta_cached`.
const CACHED_THREADS: usize = 128;
/// The threads in a block of `delta_norms_backward`: a warp for q, and one for k.
const NORM_THREADS: usize = 64;
/// The columns of a state that a block of `delta_carry` or of `delta_cached` takes.
const COLS: usize = 32;
/// The number of f32 in a token's `Gate`.
const GATE_LEN: usize = 4;

// The number of f32 in each kernel's shared memory. Most are the size of the struct of that name in its source.
const LOAD_TILES: usize = CHUNK * GATE_LEN;
const SOLVE_TILES: usize = 2 * CHUNK * CHUNK;
const CARRY_TILES: usize = CHUNK * (MAX_DELTA_DIM + CHUNK) + (MAX_DELTA_DIM + 2 * CHUNK) * COLS;
const FLOW_TILES: usize = THREADS / 32 + 2 * CHUNK + CHUNK * (CHUNK + 1);
const TOKEN_TILES: usize = 2 * MAX_DELTA_DIM;

/// `delta_rule.cuh` declares the same layout, as `DeltaRule`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RuleArgs {
    qkv: Tensor,
    gates: Tensor,
    dt_bias: u64,
    a_log: u64,
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
}

/// The first argument of each kernel of the chunked scan. `delta_span.cuh` declares the same layout, as `Span`.
#[derive(Clone, Copy)]
#[repr(C)]
struct SpanArgs {
    rule: RuleArgs,
    positions: u64,
    gates: u64,
    qk: u64,
    scores: u64,
    mixing: u64,
    updates: u64,
    d_read: u64,
    d_qk: u64,
    temporary: u64,
    states: u64,
    d_states: u64,
    len: u32,
}

/// A matrix of f32 for each item.
#[derive(Clone, Copy)]
struct Batch {
    matrix: Matrix,
    /// The shape that a GEMM sees.
    shape: [usize; 2],
}

impl Batch {
    /// Describes matrices of this shape that lie end to end at the start of `buf`.
    fn packed(buf: Buf, shape @ [rows, cols]: [usize; 2]) -> Self {
        Self { matrix: Matrix::at(Buf::at(buf.region, buf.offset, shape, DType::F32), [0, 0], rows * cols), shape }
    }

    /// Describes the same memory as matrices of another shape, which may not be larger.
    fn repacked(self, shape: [usize; 2]) -> Self {
        Self::packed(self.matrix.buf, shape)
    }

    /// Returns the first `CHUNK` rows of each matrix.
    fn upper(self) -> Self {
        Self { shape: [CHUNK, self.shape[1]], ..self }
    }

    /// Returns the second `CHUNK` rows of each matrix.
    fn lower(self) -> Self {
        Self { matrix: Matrix::at(self.matrix.buf, [CHUNK, 0], self.matrix.step), ..self.upper() }
    }

    fn t(self) -> Self {
        Self { matrix: self.matrix.t(), shape: [self.shape[1], self.shape[0]] }
    }
}

/// The parts of the scratch.
#[derive(Clone, Copy)]
struct Scratch {
    gates: Batch,     // [CHUNK, GATE_LEN]
    qk: Batch,        // [2 · CHUNK, key_dim]: Q, then K
    scores: Batch,    // [2 · CHUNK, CHUNK]: Q·Kᵀ, then K·Kᵀ
    mixing: Batch,    // [2 · CHUNK, CHUNK]: P and T, and later G and H
    updates: Batch,   // [CHUNK, value_dim]: β ∘ V, and later U
    d_read: Batch,    // [2 · CHUNK, value_dim]: dO, then dR
    d_qk: Batch,      // [2 · CHUNK, key_dim]: dQ, then dK
    temporary: Batch, // [CHUNK, value_dim], with room for [CHUNK, key_dim]
    states: Batch,    // [key_dim, value_dim]: S
    d_states: Batch,  // [key_dim, value_dim]: dS'
    /// entering ∘ Q, which lies in the memory of `d_qk` until that is written.
    decayed_queries: Batch, // [CHUNK, key_dim]
    /// The gradient for the states of all heads, between two spans.
    carried_gradient: Buf,
}

impl Scratch {
    fn new(op: &DeltaScan) -> Self {
        let DeltaShape { value_heads, key_dim, value_dim, .. } = op.rule.shape;
        let items = op.rule.qkv.rows.min(SPAN).div_ceil(CHUNK) * value_heads;
        let mut rest = op.scratch;
        let mut take = |shape: [usize; 2]| {
            let batch = Batch::packed(rest, shape);
            rest = rest.slice(items * shape[0] * shape[1]..rest.rows);
            batch
        };
        let d_qk = take([2 * CHUNK, key_dim]);
        Self {
            gates: take([CHUNK, GATE_LEN]),
            qk: take([2 * CHUNK, key_dim]),
            scores: take([2 * CHUNK, CHUNK]),
            mixing: take([2 * CHUNK, CHUNK]),
            updates: take([CHUNK, value_dim]),
            d_read: take([2 * CHUNK, value_dim]),
            d_qk,
            temporary: take([CHUNK, key_dim.max(value_dim)]).repacked([CHUNK, value_dim]),
            states: take([key_dim, value_dim]),
            d_states: take([key_dim, value_dim]),
            decayed_queries: d_qk.repacked([CHUNK, key_dim]),
            carried_gradient: rest.slice(0..op.rule.shape.state_len()),
        }
    }
}

/// What a GEMM does with its product.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Set,
    Add,
}

/// The scan of one span.
struct SpanScan<'a> {
    cuda: &'a mut Cuda,
    op: &'a DeltaScan,
    tokens: Range<usize>,
    scratch: Scratch,
    args: SpanArgs,
}

impl Cuda {
    fn rule_args(&self, rule: &DeltaRule) -> Result<RuleArgs> {
        Ok(RuleArgs {
            qkv: self.gpu.tensor(rule.qkv),
            gates: self.gpu.tensor(rule.gates),
            dt_bias: self.gpu.address(rule.dt_bias),
            a_log: self.gpu.address(rule.a_log),
            key_heads: checked_cast(rule.shape.key_heads)?,
            value_heads: checked_cast(rule.shape.value_heads)?,
            key_dim: checked_cast(rule.shape.key_dim)?,
            value_dim: checked_cast(rule.shape.value_dim)?,
        })
    }
}

impl DeltaOps for Cuda {
    fn delta_scan(&mut self, op: &DeltaScan, out: Buf) -> Result {
        for tokens in chunk_ranges(0..out.rows, SPAN) {
            SpanScan::new(self, op, tokens.clone())?.forward(out.slice(tokens))?;
        }
        Ok(())
    }

    fn delta_scan_backward(&mut self, op: &DeltaScan, d_out: Buf, d_qkv: Buf, d_gates: Buf) -> Result {
        let spans: Vec<_> = chunk_ranges(0..d_out.rows, SPAN).collect();
        for tokens in spans.into_iter().rev() {
            let [d_out, d_qkv, d_gates] = [d_out, d_qkv, d_gates].map(|buf| buf.slice(tokens.clone()));
            SpanScan::new(self, op, tokens)?.backward(d_out, d_qkv, d_gates)?;
        }
        Ok(())
    }

    fn delta_scan_cached(&mut self, rule: &DeltaRule, runs: Buf, states: Buf, out: Buf) -> Result {
        let blocks = [runs.rows * rule.shape.value_dim.div_ceil(COLS), rule.shape.value_heads];
        let launch = Launch { blocks, threads: CACHED_THREADS, shared_bytes: TOKEN_TILES * size_of::<f32>() };
        let args = self.rule_args(rule)?;
        let [runs, states] = [runs, states].map(|buf| self.gpu.address(buf));
        let out = self.gpu.tensor(out);
        self.gpu.launch("delta_cached", launch, arguments![args, runs, states, out])
    }
}

impl<'a> SpanScan<'a> {
    fn new(cuda: &'a mut Cuda, op: &'a DeltaScan, tokens: Range<usize>) -> Result<Self> {
        let scratch = Scratch::new(op);
        let address = |batch: Batch| cuda.gpu.address(batch.matrix.buf);
        let args = SpanArgs {
            rule: cuda.rule_args(&op.rule.slice(tokens.clone()))?,
            positions: cuda.gpu.address(op.positions.slice(tokens.clone())),
            gates: address(scratch.gates),
            qk: address(scratch.qk),
            scores: address(scratch.scores),
            mixing: address(scratch.mixing),
            updates: address(scratch.updates),
            d_read: address(scratch.d_read),
            d_qk: address(scratch.d_qk),
            temporary: address(scratch.temporary),
            states: address(scratch.states),
            d_states: address(scratch.d_states),
            len: checked_cast(tokens.len())?,
        };
        Ok(Self { cuda, op, tokens, scratch, args })
    }

    /// Returns a grid with a block for each item.
    fn items(&self) -> [usize; 2] {
        [self.tokens.len().div_ceil(CHUNK), self.op.rule.shape.value_heads]
    }

    /// Launches a block of `threads` for each item, with `tiles` f32 of shared memory.
    fn launch_per_item(&mut self, name: &'static str, threads: usize, tiles: usize, rest: &[*mut c_void]) -> Result {
        self.launch(name, Launch { blocks: self.items(), threads, shared_bytes: tiles * size_of::<f32>() }, rest)
    }

    fn launch(&mut self, name: &'static str, launch: Launch, rest: &[*mut c_void]) -> Result {
        self.cuda.gpu.launch(name, launch, &[arguments![self.args], rest].concat())
    }

    fn gemm(&mut self, out: Batch, a: Batch, b: Batch, mode: Mode, tf32: bool) -> Result {
        let [chunks, heads] = self.items();
        let gemm = Gemm {
            out: out.matrix,
            a: a.matrix,
            b: b.matrix,
            mnk: [a.shape[0], b.shape[1], a.shape[1]],
            batch: chunks * heads,
            scale: 1.0,
            add: mode == Mode::Add,
            tf32,
        };
        self.cuda.blas.gemm(&mut self.cuda.gpu, gemm)
    }

    /// Multiplies two matrices that have a row for each token, and rounds neither.
    fn exact_product(&mut self, out: Batch, a: Batch, b: Batch, mode: Mode) -> Result {
        self.gemm(out, a, b, mode, false)
    }

    /// Computes a product that reads a state, or its gradient. It uses TF32 if the activations are bf16.
    fn state_product(&mut self, out: Batch, a: Batch, b: Batch) -> Result {
        self.gemm(out, a, b, Mode::Set, self.op.rule.qkv.dtype == DType::Bf16)
    }

    /// Returns the checkpoint of the span that holds `token`.
    fn checkpoint(&self, token: usize) -> Buf {
        let span = token / SPAN;
        self.op.checkpoints.slice(span..span + 1)
    }

    /// Carries the state `first`, or zeros, through the span. The result goes to `last`, if that is given.
    fn carry(&mut self, first: Option<Buf>, last: Option<Buf>, is_backward: bool) -> Result {
        let shape = self.op.rule.shape;
        let [first, last] = [first, last].map(|state| state.map_or(0, |state| self.cuda.gpu.address(state)));
        let blocks = [shape.value_dim.div_ceil(COLS), shape.value_heads];
        let launch = Launch { blocks, threads: THREADS, shared_bytes: CARRY_TILES * size_of::<f32>() };
        self.launch("delta_carry", launch, arguments![first, last, u32::from(is_backward)])
    }

    /// Computes P, T, U and S for each item. The forward also writes the span's checkpoint, and the backward, which
    /// gives `d_out`, also loads dO.
    fn compute_updates(&mut self, d_out: Option<Buf>) -> Result {
        let Scratch { qk, scores, .. } = self.scratch;
        let is_backward = d_out.is_some();
        let d_out = self.cuda.tensor_or_null(d_out);
        self.launch_per_item("delta_load", THREADS, LOAD_TILES, arguments![d_out])?;
        self.exact_product(scores, qk, qk.lower().t(), Mode::Set)?;
        self.launch_per_item("delta_solve", CHUNK, SOLVE_TILES, &[])?;
        let first = self.tokens.start.checked_sub(1).map(|previous| self.checkpoint(previous));
        let last = (!is_backward).then(|| self.checkpoint(self.tokens.start));
        self.carry(first, last, false)
    }

    /// Writes the span's o. `out` holds only its rows.
    fn forward(&mut self, out: Buf) -> Result {
        let Scratch { mixing, updates, temporary, states, decayed_queries, .. } = self.scratch;
        self.compute_updates(None)?;
        self.state_product(temporary, decayed_queries, states)?;
        self.exact_product(temporary, mixing.upper(), updates, Mode::Add)?;
        let out = self.cuda.gpu.tensor(out);
        self.launch_per_item("delta_store", THREADS, 0, arguments![out])
    }

    /// Writes the span's gradients. The buffers hold only its rows.
    fn backward(&mut self, d_out: Buf, d_qkv: Buf, d_gates: Buf) -> Result {
        let Scratch { qk, mixing, updates, d_read, d_qk, temporary, states, d_states, .. } = self.scratch;
        let Scratch { decayed_queries, carried_gradient, .. } = self.scratch;
        let shape = self.op.rule.shape;
        self.compute_updates(Some(d_out))?;

        self.exact_product(temporary, mixing.upper().t(), d_read.upper(), Mode::Set)?;
        self.exact_product(d_states, decayed_queries.t(), d_read.upper(), Mode::Set)?;
        let has_later_span = self.tokens.end < self.op.rule.qkv.rows;
        self.carry(has_later_span.then_some(carried_gradient), Some(carried_gradient), true)?;

        self.exact_product(mixing, d_read, updates.t(), Mode::Set)?;
        self.state_product(d_qk, d_read, states.t())?;
        self.state_product(temporary.repacked([CHUNK, shape.key_dim]), updates, d_states.t())?;
        let [d_qkv, d_gates] = self.cuda.tensors([d_qkv, d_gates]);
        self.launch_per_item("delta_gates_backward", THREADS, FLOW_TILES, arguments![d_qkv, d_gates])?;

        self.exact_product(d_qk, mixing, qk.lower(), Mode::Add)?;
        self.exact_product(d_qk.lower(), mixing.t(), qk, Mode::Add)?;
        let launch = Launch { blocks: [self.tokens.len(), shape.key_heads], threads: NORM_THREADS, shared_bytes: 0 };
        self.launch("delta_norms_backward", launch, arguments![d_qkv])
    }
}
