//! Flash attention as cuBLAS GEMMs over tiles of queries and keys. It is slower than `fused_attention.rs`, but takes
//! any head size and type.
//!
//! Tiles ignore where rows begin and end, because the mask keeps rows apart. A batch holds one query head for each of
//! several KV heads. A tile takes as many queries as the scratch holds, so that few KV heads do not mean many small
//! launches. The formulas are in `fused_attention.cuh`.

use std::ops::Range;

use super::Cuda;
use super::blas::{Gemm, Matrix};
use super::gpu::{Launch, arguments, checked_cast};
use crate::{Attention, Buf, DType, Operand, Qkv, Result, chunk_ranges};

/// The keys of a tile of scores. Its height is a multiple of this. `tiled_attention.cu` has the same constant.
const TILE: usize = 256;

/// Returns the rows that the scratch has room for, which the heads of a batch share.
fn scratch_rows(head_dim: usize) -> usize {
    if head_dim <= 256 { 32 * TILE } else { 16 * TILE }
}

/// The first argument of every kernel. `tiled_attention.cu` declares the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tile {
    positions: u64,
    first_query: u32,
    first_key: u32,
    keys: u32,
    window: u32,
    heads: u32,
    first_head: u32,
    head_step: u32,
    dim: u32,
    height: u32,
    scale: f32,
}

/// What the backward reads besides the forward's buffers.
#[derive(Clone, Copy)]
struct Upstream {
    d_out: Buf,
    /// δ = rowsum(dO·O)
    deltas: Buf,
}

/// One batch of KV heads, with its share of the scratch.
struct HeadBatch<'a> {
    cuda: &'a mut Cuda,
    op: &'a Attention<'a>,
    kv_heads: Range<usize>,
    /// The number of query heads that share a KV head.
    group: usize,
    /// The most queries of a tile, and the rows that each head has in the buffers below.
    height: usize,
    /// The first token of each row.
    row_starts: Vec<usize>,
    /// S, in f32.
    scores: Buf,
    /// dP, in f32.
    d_probs: Buf,
    /// P, in the activations' type.
    probs: Buf,
    /// dS, stored like P.
    d_scores: Buf,
    /// The f32 accumulator for O, dq or dk.
    sums: Buf,
    /// The f32 accumulator for dv.
    dv_sums: Buf,
    /// The online softmax of each query: its maximum and its sum so far.
    softmaxes: Buf,
}

impl Cuda {
    fn for_each_batch(&mut self, op: &Attention, mut work: impl FnMut(&mut HeadBatch) -> Result) -> Result {
        let Qkv { q, k, .. } = op.heads;
        let rows = scratch_rows(op.head_dim);
        for kv_heads in chunk_ranges(0..k.cols / op.head_dim, rows / TILE) {
            let height = TILE * (rows / TILE / kv_heads.len()).min(op.out.rows.div_ceil(TILE)).max(1);
            let mut row_starts = Vec::new();
            let mut start = 0;
            for len in op.row_lens {
                row_starts.push(start);
                start += len;
            }
            let mut scratch = self.scratch();
            let mut push = |cols, dtype| scratch.push([kv_heads.len() * height, cols], dtype);
            work(&mut HeadBatch {
                scores: push(TILE, DType::F32)?,
                d_probs: push(TILE, DType::F32)?,
                probs: push(TILE, q.dtype)?,
                d_scores: push(TILE, q.dtype)?,
                sums: push(op.head_dim, DType::F32)?,
                dv_sums: push(op.head_dim, DType::F32)?,
                softmaxes: push(2, DType::F32)?,
                row_starts,
                height,
                group: q.cols / k.cols,
                cuda: self,
                op,
                kv_heads,
            })?;
        }
        Ok(())
    }

    pub(super) fn tiled_attention(&mut self, op: &Attention) -> Result {
        self.for_each_batch(op, |batch| {
            for (queries, member) in batch.query_tiles() {
                batch.forward(&queries, member)?;
            }
            Ok(())
        })
    }

    /// Writes `grads`. `deltas` must hold δ.
    pub(super) fn tiled_attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        let upstream = Upstream { d_out, deltas };
        self.for_each_batch(op, |batch| {
            for (queries, member) in batch.query_tiles() {
                batch.backward_queries(&queries, member, upstream, grads.q)?;
            }
            for keys in chunk_ranges(0..op.out.rows, TILE) {
                batch.backward_keys(&keys, upstream, grads)?;
            }
            Ok(())
        })
    }
}

impl HeadBatch<'_> {
    /// Yields each tile of queries once for each `member`, which numbers the query heads that share a KV head.
    fn query_tiles(&self) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let group = self.group;
        chunk_ranges(0..self.op.out.rows, self.height)
            .flat_map(move |queries| (0..group).map(move |member| (queries.clone(), member)))
    }

    /// Returns the first key that `query` sees.
    fn first_key(&self, query: usize) -> usize {
        let row_start = self.row_starts[self.row_starts.partition_point(|start| *start <= query) - 1];
        row_start.max((query + 1).saturating_sub(self.op.window.unwrap_or(usize::MAX)))
    }

    /// Returns those of `queries` that see any of `keys`.
    fn queries_that_see(&self, keys: &Range<usize>, queries: &Range<usize>) -> Range<usize> {
        let last_key = keys.end - 1;
        let next_row = self.row_starts.partition_point(|start| *start <= last_key);
        let row_end = self.row_starts.get(next_row).copied().unwrap_or(self.op.out.rows);
        queries.start.max(keys.start)..queries.end.min(row_end).min(last_key + self.op.effective_window())
    }

    /// Describes a scratch buffer as a batch, with `height` rows for each head.
    fn in_scratch(&self, buf: Buf) -> Matrix {
        Matrix::at(buf, [0, 0], self.height * buf.cols)
    }

    fn of_queries(&self, buf: Buf, queries: &Range<usize>, member: usize) -> Matrix {
        let dim = self.op.head_dim;
        Matrix::at(buf, [queries.start, (self.kv_heads.start * self.group + member) * dim], self.group * dim)
    }

    fn of_keys(&self, buf: Buf, keys: &Range<usize>) -> Matrix {
        Matrix::at(buf, [keys.start, self.kv_heads.start * self.op.head_dim], self.op.head_dim)
    }

    fn gemm(&mut self, out: Buf, a: Matrix, b: Matrix, mnk: [usize; 3], add: bool) -> Result {
        let out = self.in_scratch(out);
        let gemm = Gemm { out, a, b, mnk, batch: self.kv_heads.len(), scale: 1.0, add, tf32: false };
        self.cuda.blas.gemm(&mut self.cuda.gpu, gemm)
    }

    /// Computes `sums += weights·b`.
    fn accumulate(&mut self, sums: Buf, weights: Operand, b: Matrix, mnk: [usize; 3]) -> Result {
        let a = Matrix { transposed: weights.transposed, ..self.in_scratch(weights.buf) };
        self.gemm(sums, a, b, mnk, true)
    }

    /// Describes a tile for a kernel. With `member`, the tile's rows are queries. Without it, they are keys.
    fn tile(&self, rows: &Range<usize>, keys: &Range<usize>, member: Option<usize>) -> Result<(Launch, Tile)> {
        let op = self.op;
        let step = member.map_or(1, |_| self.group);
        let tile = Tile {
            positions: self.cuda.gpu.address(op.positions),
            first_query: checked_cast(rows.start)?,
            first_key: checked_cast(keys.start)?,
            keys: checked_cast(keys.len())?,
            window: checked_cast(op.effective_window())?,
            heads: checked_cast(op.lse.cols / self.group * step)?,
            first_head: checked_cast(self.kv_heads.start * step + member.unwrap_or(0))?,
            head_step: checked_cast(step)?,
            dim: checked_cast(op.head_dim)?,
            height: checked_cast(self.height)?,
            scale: op.scale,
        };
        let launch = Launch { blocks: [rows.len(), self.kv_heads.len()], threads: 32, shared_bytes: 0 };
        Ok((launch, tile))
    }

    /// Writes finished sums to `out`. Given `lse`, it first divides them by their softmaxes' denominators, and writes
    /// the logs of those to `lse`.
    fn store_sums(
        &mut self,
        out: Buf,
        sums: Buf,
        rows: &Range<usize>,
        member: Option<usize>,
        lse: Option<Buf>,
    ) -> Result {
        let (launch, tile) = self.tile(rows, rows, member)?;
        let gpu = &mut self.cuda.gpu;
        // The kernel takes null pointers if there is nothing to divide by.
        let softmaxes = if lse.is_some() { gpu.address(self.softmaxes) } else { 0 };
        let lse = lse.map_or(0, |lse| gpu.address(lse));
        gpu.launch("store_sums", launch, arguments![tile, gpu.tensor(out), gpu.address(sums), softmaxes, lse])
    }

    fn forward(&mut self, queries: &Range<usize>, member: usize) -> Result {
        let Attention { heads, out, lse, head_dim: dim, .. } = *self.op;
        let Self { scores, probs, sums, softmaxes, .. } = *self;
        self.cuda.gpu.zero(sums)?;
        self.cuda.gpu.zero(softmaxes)?;
        for keys in chunk_ranges(self.first_key(queries.start)..queries.end, TILE) {
            let seeing = self.queries_that_see(&keys, queries);
            let [sums, softmaxes] = [sums, softmaxes].map(|buf| skip_rows(buf, seeing.start - queries.start));
            let q = self.of_queries(heads.q, &seeing, member);
            let k = self.of_keys(heads.k, &keys);
            let v = self.of_keys(heads.v, &keys);
            self.gemm(scores, q, k.t(), [seeing.len(), keys.len(), dim], false)?;
            let (launch, tile) = self.tile(&seeing, &keys, Some(member))?;
            let gpu = &mut self.cuda.gpu;
            let [from, to] = [scores, probs].map(|buf| gpu.tensor(buf));
            let [sums_at, softmaxes] = [sums, softmaxes].map(|buf| gpu.address(buf));
            gpu.launch("absorb_scores", launch, arguments![tile, from, to, sums_at, softmaxes])?;
            self.accumulate(sums, probs.n(), v, [seeing.len(), dim, keys.len()])?;
        }
        self.store_sums(out, sums, queries, Some(member), Some(lse))
    }

    /// Computes `probs` and `d_scores` for one tile.
    fn score_gradients(
        &mut self,
        queries: &Range<usize>,
        keys: &Range<usize>,
        member: usize,
        Upstream { d_out, deltas }: Upstream,
    ) -> Result {
        let heads = self.op.heads;
        let mnk = [queries.len(), keys.len(), self.op.head_dim];
        let q = self.of_queries(heads.q, queries, member);
        let d_out = self.of_queries(d_out, queries, member);
        self.gemm(self.scores, q, self.of_keys(heads.k, keys).t(), mnk, false)?;
        self.gemm(self.d_probs, d_out, self.of_keys(heads.v, keys).t(), mnk, false)?;
        let (launch, tile) = self.tile(queries, keys, Some(member))?;
        let gpu = &mut self.cuda.gpu;
        let [scores, d_probs, probs, d_scores] =
            [self.scores, self.d_probs, self.probs, self.d_scores].map(|buf| gpu.tensor(buf));
        let [lse, deltas] = [self.op.lse, deltas].map(|buf| gpu.address(buf));
        gpu.launch("score_gradients", launch, arguments![tile, scores, d_probs, lse, deltas, probs, d_scores])
    }

    fn backward_queries(&mut self, queries: &Range<usize>, member: usize, upstream: Upstream, dq: Buf) -> Result {
        let Self { d_scores, sums, .. } = *self;
        self.cuda.gpu.zero(sums)?;
        for keys in chunk_ranges(self.first_key(queries.start)..queries.end, TILE) {
            let seeing = self.queries_that_see(&keys, queries);
            self.score_gradients(&seeing, &keys, member, upstream)?;
            let sums = skip_rows(sums, seeing.start - queries.start);
            let mnk = [seeing.len(), self.op.head_dim, keys.len()];
            self.accumulate(sums, d_scores.n(), self.of_keys(self.op.heads.k, &keys), mnk)?;
        }
        self.store_sums(dq, sums, queries, Some(member), None)
    }

    fn backward_keys(&mut self, keys: &Range<usize>, upstream: Upstream, grads: Qkv) -> Result {
        let Self { probs, d_scores, sums: k_sums, dv_sums: v_sums, .. } = *self;
        let d_out = upstream.d_out;
        self.cuda.gpu.zero(k_sums)?;
        self.cuda.gpu.zero(v_sums)?;
        for queries in chunk_ranges(self.queries_that_see(keys, &(0..self.op.out.rows)), self.height) {
            for member in 0..self.group {
                self.score_gradients(&queries, keys, member, upstream)?;
                let mnk = [keys.len(), self.op.head_dim, queries.len()];
                self.accumulate(v_sums, probs.t(), self.of_queries(d_out, &queries, member), mnk)?;
                self.accumulate(k_sums, d_scores.t(), self.of_queries(self.op.heads.q, &queries, member), mnk)?;
            }
        }
        self.store_sums(grads.k, k_sums, keys, None, None)?;
        self.store_sums(grads.v, v_sums, keys, None, None)
    }
}

/// Returns a scratch buffer in which each head's rows start `count` rows later.
fn skip_rows(buf: Buf, count: usize) -> Buf {
    buf.slice(count..buf.rows)
}
