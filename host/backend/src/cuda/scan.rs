//! Mamba-2's scan as cuBLAS products over one chunk at a time, batched over heads or groups.
//! `cpu/scan.rs` has the formulas. Scratch is f32, and is multiplied as TF32 if the activations are bf16.

use std::ffi::c_void;
use std::ops::Range;

use super::Cuda;
use super::blas::{Matrix, Product};
use super::gpu::{Launch, arguments, narrow};
use crate::scan::CHUNK;
use crate::{Buf, DType, Result, Scan, ScanShape, chunk_ranges};

/// As in `scan.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Chunk {
    /// positions, steps, dt_bias, a_log, d
    addresses: [u64; 5],
    /// len, heads, dim, per_group
    sizes: [u32; 4],
    dt_limits: [f32; 2],
}

/// As in `scan.cu`.
#[repr(C)]
struct Paths {
    /// xbc, dy, g, m, dm, from_state, to_state, h, dh
    addresses: [u64; 9],
    /// channels, state
    sizes: [u32; 2],
}

/// Which of a token's two weights: from the state that enters its chunk, or to the one that leaves.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Side {
    Entering,
    Leaving,
}

struct Pass<'a> {
    cuda: &'a mut Cuda,
    op: &'a Scan,
    tokens: Range<usize>,
    states: Buf,
    d_state: Buf,      // [inner, state]
    steps: Buf,        // [heads · CHUNK, 4]
    xbc: Buf,          // [CHUNK, channels]
    dy: Buf,           // [CHUNK, inner]
    weighed: [Buf; 2], // [CHUNK, inner], by side: dy and x
    across: [Buf; 2],  // [groups · CHUNK, inner / groups], by side: C·Hᵀ and B·dHᵀ
    within: Buf,       // [heads · CHUNK, head_dim]
    g: [Buf; 2],       // [groups · CHUNK, CHUNK]: G and dG
    m: [Buf; 2],       // [heads · CHUNK, CHUNK]: M and dM
    d_shared: Buf,     // [2 · groups · CHUNK, state]: dB, then dC
}

/// A scratch buffer as a batch: `CHUNK` rows for each head or group.
fn stacked(buf: Buf) -> Matrix {
    Matrix::at(buf, [0, 0], CHUNK * buf.cols)
}

impl Cuda {
    pub(super) fn chunked_scan(&mut self, op: &Scan, out: Buf) -> Result {
        let mut pass = Pass::new(self, op)?;
        chunk_ranges(0..out.rows, CHUNK).try_for_each(|tokens| {
            pass.enter(tokens)?;
            pass.forward(out)?;
            pass.pass_state_on()
        })
    }

    pub(super) fn chunked_scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let mut pass = Pass::new(self, op)?;
        let chunks = chunk_ranges(0..d_out.rows, CHUNK).collect::<Vec<_>>();
        for tokens in chunks.iter().filter(|tokens| tokens.end < d_out.rows) {
            pass.enter(tokens.clone())?;
            pass.pass_state_on()?;
        }
        pass.cuda.gpu.zero(pass.d_state)?;
        chunks.into_iter().rev().try_for_each(|tokens| {
            let [d_out, d_xbc, d_dt] = [d_out, d_xbc, d_dt].map(|buf| buf.slice(tokens.clone()));
            pass.enter(tokens)?;
            pass.backward(d_out, d_xbc, d_dt)
        })
    }
}

impl<'a> Pass<'a> {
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
            weighed: [(); 2].map(|()| take(CHUNK, shape.inner())),
            across: [(); 2].map(|()| take(groups * CHUNK, shape.inner() / groups)),
            within: take(heads * CHUNK, head_dim),
            g: [(); 2].map(|()| take(groups * CHUNK, CHUNK)),
            m: [(); 2].map(|()| take(heads * CHUNK, CHUNK)),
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
        let chunk = Chunk {
            addresses: self.addresses([positions.slice(self.tokens.clone()), self.steps, dt_bias, a_log, d]),
            sizes: [
                narrow(self.tokens.len())?,
                narrow(shape.heads)?,
                narrow(shape.head_dim)?,
                narrow(shape.per_group())?,
            ],
            dt_limits,
        };
        let launch = Launch { blocks, threads: CHUNK, shared_bytes: 2 * CHUNK * size_of::<f32>() };
        self.cuda.gpu.launch(name, launch, &[arguments![chunk], rest].concat())
    }

    /// A thread for each token and each of `cols`.
    fn over(&self, cols: usize) -> [usize; 2] {
        [cols.div_ceil(CHUNK), self.tokens.len()]
    }

    fn multiply(&mut self, out: Matrix, [a, b]: [Matrix; 2], mnk: [usize; 3], batch: usize, add: bool) -> Result {
        let product = Product { out, a, b, mnk, batch, scale: 1.0, add, tf32: self.op.xbc.dtype == DType::Bf16 };
        self.cuda.blas.multiply(&mut self.cuda.gpu, product)
    }

    /// The width of a group's heads.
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

    /// By side: C reads the entering state, and B writes the leaving one.
    fn shared(&self) -> [Matrix; 2] {
        let [b, c] = self.op.shape.bc_cols(0).map(|cols| Matrix::at(self.xbc, [0, cols.start], cols.len()));
        [c, b]
    }

    /// The state that enters this chunk, or one `later`.
    fn state(&self, later: usize) -> Buf {
        let chunk = self.tokens.start / CHUNK + later;
        let inner = self.op.shape.inner();
        self.states.slice(chunk * inner..(chunk + 1) * inner)
    }

    /// Makes `tokens` the chunk: widens its inputs, and works out its steps.
    fn enter(&mut self, tokens: Range<usize>) -> Result {
        self.cuda.add(self.xbc.slice(0..tokens.len()), self.op.xbc.slice(tokens.clone()), None)?;
        let dt = self.cuda.gpu.tensor(self.op.dt.slice(tokens.clone()));
        self.tokens = tokens;
        self.launch("scan_steps", [self.op.shape.heads, 1], arguments![dt])
    }

    /// What is weighed on a side: dy, or x.
    fn source(&self, side: Side) -> Buf {
        [self.dy, self.xbc][side as usize]
    }

    fn weigh(&mut self, side: Side) -> Result {
        let source = self.source(side);
        let blocks = self.over(self.op.shape.inner());
        let [out, from] = self.addresses([self.weighed[side as usize], source]);
        self.launch("scan_weigh", blocks, arguments![out, from, narrow::<u32>(source.cols)?, side])
    }

    /// Carries a state forward, or its gradient back, with what was weighed on `side`.
    fn carry(&mut self, to: Buf, from: Buf, side: Side) -> Result {
        let ScanShape { heads, head_dim, groups, state } = self.op.shape;
        let [to_at, from_at] = self.addresses([to, from]);
        let size = head_dim * state;
        self.launch("scan_decay", [size.div_ceil(CHUNK), heads], arguments![to_at, from_at, narrow::<u32>(size)?])?;
        let factors = [self.by_group(self.weighed[side as usize]).t(), self.shared()[side as usize]];
        self.multiply(self.state_by_group(to), factors, [self.width(), state, self.tokens.len()], groups, true)
    }

    fn pass_state_on(&mut self) -> Result {
        if self.tokens.end == self.op.xbc.rows {
            return Ok(());
        }
        self.weigh(Side::Leaving)?;
        self.carry(self.state(1), self.state(0), Side::Leaving)
    }

    /// Writes G and M.
    fn mix(&mut self) -> Result {
        let ScanShape { heads, groups, state, .. } = self.op.shape;
        let len = self.tokens.len();
        let [c, b] = self.shared();
        self.multiply(stacked(self.g[0]), [c, b.t()], [len, len, state], groups, false)?;
        let [m, g] = self.addresses([self.m[0], self.g[0]]);
        self.launch("scan_mix", [len, heads], arguments![m, g])
    }

    fn read_state(&mut self, state: Buf, side: Side) -> Result {
        let factors = [self.shared()[side as usize], self.state_by_group(state).t()];
        let mnk = [self.tokens.len(), self.width(), state.cols];
        self.multiply(stacked(self.across[side as usize]), factors, mnk, self.op.shape.groups, false)
    }

    /// `out = mixer·source + weight · across + d · source`, with the weight and `across` of `side`.
    fn combine(&mut self, out: Buf, mixer: Matrix, source: Buf, side: Side) -> Result {
        let shape = self.op.shape;
        let len = self.tokens.len();
        self.multiply(
            stacked(self.within),
            [mixer, self.by_head(source)],
            [len, shape.head_dim, len],
            shape.heads,
            false,
        )?;
        let [within, across, skipped] = self.addresses([self.within, self.across[side as usize], source]);
        let to = self.cuda.gpu.tensor(out);
        let strides = [narrow::<u32>(out.cols)?, narrow(source.cols)?];
        let blocks = self.over(shape.inner());
        self.launch("scan_combine", blocks, arguments![to, strides[0], within, across, skipped, strides[1], side])
    }

    fn forward(&mut self, out: Buf) -> Result {
        self.mix()?;
        self.read_state(self.state(0), Side::Entering)?;
        self.combine(out.slice(self.tokens.clone()), stacked(self.m[0]), self.xbc, Side::Entering)
    }

    /// The buffers are the chunk's own rows.
    fn backward(&mut self, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let shape @ ScanShape { heads, head_dim, groups, state } = self.op.shape;
        let len = self.tokens.len();
        let [g, dg] = self.g;
        let [m, dm] = self.m;
        let [h, dh] = [self.state(0), self.d_state];
        self.cuda.add(self.dy.slice(0..len), d_out, None)?;
        self.mix()?;
        for (side, state) in [(Side::Entering, h), (Side::Leaving, dh)] {
            self.weigh(side)?;
            self.read_state(state, side)?;
        }
        self.combine(d_xbc, stacked(m).t(), self.dy, Side::Leaving)?;

        let factors = [self.by_head(self.dy), self.by_head(self.xbc).t()];
        self.multiply(stacked(dm), factors, [len, len, head_dim], heads, false)?;
        let sizes = [narrow(shape.channels())?, narrow(state)?];
        let addresses = self.addresses([self.xbc, self.dy, g, m, dm, self.across[0], self.across[1], h, dh]);
        let [d_dt, dt, d_xbc] = self.cuda.tensors([d_dt, self.op.dt.slice(self.tokens.clone()), d_xbc]);
        self.launch("scan_steps_backward", [heads, 1], arguments![d_dt, dt, Paths { addresses, sizes }])?;

        let [dg_at, dm_at, d_shared] = self.addresses([dg, dm, self.d_shared]);
        self.launch("scan_mix_backward", [len, groups], arguments![dg_at, dm_at])?;
        let [c, b] = self.shared();
        let [weighed_dy, weighed_x] = self.weighed;
        let sums = [([stacked(dg).t(), c], weighed_x, dh), ([stacked(dg), b], weighed_dy, h)];
        for (rows, (factors, weighed, of_state)) in chunk_ranges(0..self.d_shared.rows, groups * CHUNK).zip(sums) {
            let out = stacked(self.d_shared.slice(rows));
            self.multiply(out, factors, [len, state, len], groups, false)?;
            let factors = [self.by_group(weighed), self.state_by_group(of_state)];
            self.multiply(out, factors, [len, state, self.width()], groups, true)?;
        }
        self.launch(
            "scan_store_shared",
            self.over(2 * groups * state),
            arguments![d_xbc, sizes[0], d_shared, sizes[1]],
        )?;
        self.carry(dh, dh, Side::Entering)
    }
}
