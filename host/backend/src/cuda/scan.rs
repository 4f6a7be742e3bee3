//! Mamba-2's scan as cuBLAS GEMMs over one chunk at a time, batched over heads or groups. `cpu/scan.rs` has the
//! formulas. Scratch is f32, and is multiplied as TF32 if the activations are bf16.

use std::ffi::c_void;
use std::ops::Range;

use super::Cuda;
use super::blas::{Gemm, Matrix};
use super::gpu::{Launch, arguments, checked_cast};
use crate::scan::CHUNK;
use crate::{Buf, DType, Result, Scan, ScanShape, chunk_ranges};

/// The first argument of every kernel. `scan.cu` declares the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
struct Chunk {
    positions: u64,
    steps: u64,
    dt_bias: u64,
    a_log: u64,
    d: u64,
    len: u32,
    heads: u32,
    dim: u32,
    heads_per_group: u32,
    dt_limits: [f32; 2],
}

/// What the gradient for dt is computed from. `scan.cu` declares the same layout.
#[repr(C)]
struct Paths {
    xbc: u64,
    dy: u64,
    g: u64,
    m: u64,
    dm: u64,
    from_state: u64,
    to_state: u64,
    h: u64,
    dh: u64,
    channels: u32,
    state: u32,
}

/// One of a token's two weights: that from the state that enters its chunk, or that to the state that leaves it. Arrays
/// that are "by side" are indexed by this.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Side {
    Entering,
    Leaving,
}

/// One scan in progress, with the buffers that its scratch is divided into.
struct ChunkedScan<'a> {
    cuda: &'a mut Cuda,
    op: &'a Scan,
    /// The chunk that is being worked on.
    tokens: Range<usize>,
    states: Buf,
    d_state: Buf,       // [inner, state]
    steps: Buf,         // [heads · CHUNK, 4]
    xbc: Buf,           // [CHUNK, channels]
    dy: Buf,            // [CHUNK, inner]
    weighted: [Buf; 2], // [CHUNK, inner], by side: dy and x
    across: [Buf; 2],   // [groups · CHUNK, inner / groups], by side: C·Hᵀ and B·dHᵀ
    within: Buf,        // [heads · CHUNK, head_dim]
    g: Buf,             // [groups · CHUNK, CHUNK]
    dg: Buf,            // [groups · CHUNK, CHUNK]
    m: Buf,             // [heads · CHUNK, CHUNK]
    dm: Buf,            // [heads · CHUNK, CHUNK]
    d_shared: Buf,      // [2 · groups · CHUNK, state]: dB, then dC
}

/// Describes a scratch buffer as a batch, with `CHUNK` rows for each head or group.
fn stacked(buf: Buf) -> Matrix {
    Matrix::at(buf, [0, 0], CHUNK * buf.cols)
}

impl Cuda {
    pub(super) fn chunked_scan(&mut self, op: &Scan, out: Buf) -> Result {
        let mut scan = ChunkedScan::new(self, op)?;
        for tokens in chunk_ranges(0..out.rows, CHUNK) {
            scan.load_chunk(tokens)?;
            scan.forward(out)?;
            scan.propagate_state()?;
        }
        Ok(())
    }

    pub(super) fn chunked_scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let mut scan = ChunkedScan::new(self, op)?;
        let chunks = chunk_ranges(0..d_out.rows, CHUNK).collect::<Vec<_>>();
        for tokens in chunks.iter().filter(|tokens| tokens.end < d_out.rows) {
            scan.load_chunk(tokens.clone())?;
            scan.propagate_state()?;
        }
        scan.cuda.gpu.zero(scan.d_state)?;
        for tokens in chunks.into_iter().rev() {
            let [d_out, d_xbc, d_dt] = [d_out, d_xbc, d_dt].map(|buf| buf.slice(tokens.clone()));
            scan.load_chunk(tokens)?;
            scan.backward(d_out, d_xbc, d_dt)?;
        }
        Ok(())
    }
}

impl<'a> ChunkedScan<'a> {
    fn new(cuda: &'a mut Cuda, op: &'a Scan) -> Result<Self> {
        let shape @ ScanShape { heads, head_dim, groups, state } = op.shape;
        let (states, mut rest) = op.states();
        cuda.gpu.zero(states.slice(0..shape.inner().min(states.rows)))?;
        let mut take = |rows: usize, cols: usize| {
            let taken = rest.slice(0..rows * cols).with_cols(cols);
            rest = rest.slice(taken.elements().next_multiple_of(64)..rest.rows);
            taken
        };
        Ok(Self {
            d_state: take(shape.inner(), state),
            steps: take(heads * CHUNK, 4),
            xbc: take(CHUNK, shape.channels()),
            dy: take(CHUNK, shape.inner()),
            weighted: [(); 2].map(|()| take(CHUNK, shape.inner())),
            across: [(); 2].map(|()| take(groups * CHUNK, shape.inner() / groups)),
            within: take(heads * CHUNK, head_dim),
            g: take(groups * CHUNK, CHUNK),
            dg: take(groups * CHUNK, CHUNK),
            m: take(heads * CHUNK, CHUNK),
            dm: take(heads * CHUNK, CHUNK),
            d_shared: take(2 * groups * CHUNK, state),
            tokens: 0..0,
            states,
            cuda,
            op,
        })
    }

    fn addresses<const N: usize>(&self, bufs: [Buf; N]) -> [u64; N] {
        bufs.map(|buf| self.cuda.gpu.address(buf))
    }

    fn launch(&mut self, name: &'static str, blocks: [usize; 2], rest: &[*mut c_void]) -> Result {
        let Scan { shape, positions, dt_bias, a_log, d, dt_limits, .. } = *self.op;
        let gpu = &self.cuda.gpu;
        let chunk = Chunk {
            positions: gpu.address(positions.slice(self.tokens.clone())),
            steps: gpu.address(self.steps),
            dt_bias: gpu.address(dt_bias),
            a_log: gpu.address(a_log),
            d: gpu.address(d),
            len: checked_cast(self.tokens.len())?,
            heads: checked_cast(shape.heads)?,
            dim: checked_cast(shape.head_dim)?,
            heads_per_group: checked_cast(shape.heads_per_group())?,
            dt_limits,
        };
        let launch = Launch { blocks, threads: CHUNK, shared_bytes: 2 * CHUNK * size_of::<f32>() };
        self.cuda.gpu.launch(name, launch, &[arguments![chunk], rest].concat())
    }

    /// Returns a grid with a thread for each token and each of `cols` columns.
    fn blocks_per_token(&self, cols: usize) -> [usize; 2] {
        [cols.div_ceil(CHUNK), self.tokens.len()]
    }

    fn gemm(&mut self, out: Matrix, [a, b]: [Matrix; 2], mnk: [usize; 3], batch: usize, add: bool) -> Result {
        let gemm = Gemm { out, a, b, mnk, batch, scale: 1.0, add, tf32: self.op.xbc.dtype == DType::Bf16 };
        self.cuda.blas.gemm(&mut self.cuda.gpu, gemm)
    }

    /// Returns the width of a group's heads together.
    fn width(&self) -> usize {
        self.op.shape.inner() / self.op.shape.groups
    }

    fn by_head(&self, buf: Buf) -> Matrix {
        Matrix::at(buf, [0, 0], self.op.shape.head_dim)
    }

    fn by_group(&self, buf: Buf) -> Matrix {
        Matrix::at(buf, [0, 0], self.width())
    }

    fn state_by_group(&self, state: Buf) -> Matrix {
        Matrix::at(state, [0, 0], self.width() * state.cols)
    }

    /// Returns C and B, which is by side: C reads the entering state, and B writes the leaving one.
    fn c_and_b(&self) -> [Matrix; 2] {
        let [b, c] = self.op.shape.bc_cols(0).map(|cols| Matrix::at(self.xbc, [0, cols.start], cols.len()));
        [c, b]
    }

    /// Returns the state that enters this chunk, or the chunk that is `later` chunks on.
    fn state(&self, later: usize) -> Buf {
        let chunk = self.tokens.start / CHUNK + later;
        let inner = self.op.shape.inner();
        self.states.slice(chunk * inner..(chunk + 1) * inner)
    }

    /// Makes `tokens` the current chunk: it widens their inputs to f32, and computes their step sizes.
    fn load_chunk(&mut self, tokens: Range<usize>) -> Result {
        self.cuda.launch_add(self.xbc.slice(0..tokens.len()), self.op.xbc.slice(tokens.clone()), None)?;
        let dt = self.cuda.gpu.tensor(self.op.dt.slice(tokens.clone()));
        self.tokens = tokens;
        self.launch("scan_steps", [self.op.shape.heads, 1], arguments![dt])
    }

    /// Returns what a side's weights multiply: dy, or x.
    fn source(&self, side: Side) -> Buf {
        [self.dy, self.xbc][side as usize]
    }

    /// Fills `weighted` for one side.
    fn weigh(&mut self, side: Side) -> Result {
        let source = self.source(side);
        let blocks = self.blocks_per_token(self.op.shape.inner());
        let [out, from] = self.addresses([self.weighted[side as usize], source]);
        self.launch("scan_weigh", blocks, arguments![out, from, checked_cast::<u32>(source.cols)?, side])
    }

    /// Carries a state forward through the chunk, or its gradient back, with `weighted` of `side`.
    fn carry(&mut self, to: Buf, from: Buf, side: Side) -> Result {
        let ScanShape { heads, head_dim, groups, state } = self.op.shape;
        let [to_at, from_at] = self.addresses([to, from]);
        let size = head_dim * state;
        self.launch(
            "scan_decay",
            [size.div_ceil(CHUNK), heads],
            arguments![to_at, from_at, checked_cast::<u32>(size)?],
        )?;
        let operands = [self.by_group(self.weighted[side as usize]).t(), self.c_and_b()[side as usize]];
        self.gemm(self.state_by_group(to), operands, [self.width(), state, self.tokens.len()], groups, true)
    }

    /// Writes the state that enters the next chunk, if there is one.
    fn propagate_state(&mut self) -> Result {
        if self.tokens.end == self.op.xbc.rows {
            return Ok(());
        }
        self.weigh(Side::Leaving)?;
        self.carry(self.state(1), self.state(0), Side::Leaving)
    }

    /// Writes G and M.
    fn compute_mixing_matrix(&mut self) -> Result {
        let ScanShape { heads, groups, state, .. } = self.op.shape;
        let len = self.tokens.len();
        let [c, b] = self.c_and_b();
        self.gemm(stacked(self.g), [c, b.t()], [len, len, state], groups, false)?;
        let [m, g] = self.addresses([self.m, self.g]);
        self.launch("scan_mix", [len, heads], arguments![m, g])
    }

    /// Fills `across` for one side, from the entering state or from the leaving state's gradient.
    fn read_state(&mut self, state: Buf, side: Side) -> Result {
        let operands = [self.c_and_b()[side as usize], self.state_by_group(state).t()];
        let mnk = [self.tokens.len(), self.width(), state.cols];
        self.gemm(stacked(self.across[side as usize]), operands, mnk, self.op.shape.groups, false)
    }

    /// Computes `out = mixer·source + weight · across + d · source`, with the weight and `across` of `side`.
    fn combine(&mut self, out: Buf, mixer: Matrix, source: Buf, side: Side) -> Result {
        let shape = self.op.shape;
        let len = self.tokens.len();
        self.gemm(stacked(self.within), [mixer, self.by_head(source)], [len, shape.head_dim, len], shape.heads, false)?;
        let [within, across, skipped] = self.addresses([self.within, self.across[side as usize], source]);
        let to = self.cuda.gpu.tensor(out);
        let out_stride: u32 = checked_cast(out.cols)?;
        let source_stride: u32 = checked_cast(source.cols)?;
        let blocks = self.blocks_per_token(shape.inner());
        self.launch("scan_combine", blocks, arguments![to, out_stride, within, across, skipped, source_stride, side])
    }

    fn forward(&mut self, out: Buf) -> Result {
        self.compute_mixing_matrix()?;
        self.read_state(self.state(0), Side::Entering)?;
        self.combine(out.slice(self.tokens.clone()), stacked(self.m), self.xbc, Side::Entering)
    }

    /// Writes the current chunk's gradients. The buffers hold only that chunk's rows.
    fn backward(&mut self, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let shape @ ScanShape { heads, head_dim, groups, state } = self.op.shape;
        let len = self.tokens.len();
        let Self { g, dg, m, dm, .. } = *self;
        let h = self.state(0);
        let dh = self.d_state;
        self.cuda.launch_add(self.dy.slice(0..len), d_out, None)?;
        self.compute_mixing_matrix()?;
        for (side, state) in [(Side::Entering, h), (Side::Leaving, dh)] {
            self.weigh(side)?;
            self.read_state(state, side)?;
        }
        self.combine(d_xbc, stacked(m).t(), self.dy, Side::Leaving)?;

        let operands = [self.by_head(self.dy), self.by_head(self.xbc).t()];
        self.gemm(stacked(dm), operands, [len, len, head_dim], heads, false)?;
        let channels: u32 = checked_cast(shape.channels())?;
        let state_size: u32 = checked_cast(state)?;
        let gpu = &self.cuda.gpu;
        let paths = Paths {
            xbc: gpu.address(self.xbc),
            dy: gpu.address(self.dy),
            g: gpu.address(g),
            m: gpu.address(m),
            dm: gpu.address(dm),
            from_state: gpu.address(self.across[Side::Entering as usize]),
            to_state: gpu.address(self.across[Side::Leaving as usize]),
            h: gpu.address(h),
            dh: gpu.address(dh),
            channels,
            state: state_size,
        };
        let [d_dt, dt, d_xbc] = self.cuda.tensors([d_dt, self.op.dt.slice(self.tokens.clone()), d_xbc]);
        self.launch("scan_steps_backward", [heads, 1], arguments![d_dt, dt, paths])?;

        let [dg_at, dm_at, d_shared] = self.addresses([dg, dm, self.d_shared]);
        self.launch("scan_mix_backward", [len, groups], arguments![dg_at, dm_at])?;
        let [c, b] = self.c_and_b();
        let [weighted_dy, weighted_x] = self.weighted;
        let sums = [([stacked(dg).t(), c], weighted_x, dh), ([stacked(dg), b], weighted_dy, h)];
        for (rows, (operands, weighted, of_state)) in chunk_ranges(0..self.d_shared.rows, groups * CHUNK).zip(sums) {
            let out = stacked(self.d_shared.slice(rows));
            self.gemm(out, operands, [len, state, len], groups, false)?;
            let operands = [self.by_group(weighted), self.state_by_group(of_state)];
            self.gemm(out, operands, [len, state, self.width()], groups, true)?;
        }
        self.launch(
            "scan_store_shared",
            self.blocks_per_token(2 * groups * state),
            arguments![d_xbc, channels, d_shared, state_size],
        )?;
        self.carry(dh, dh, Side::Entering)
    }
}
