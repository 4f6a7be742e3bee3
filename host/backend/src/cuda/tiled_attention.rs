//! Attention as cuBLAS products over tiles of queries and keys, for any head size and type.
//!
//! Tiles ignore where rows begin and end: the mask sees to that. A batch holds one query head for
//! each of several key heads. The formulas are in `fused_attention.cu`.

use std::ops::Range;

use super::Cuda;
use super::blas::{Gemm, Matrix};
use super::gpu::{Launch, arguments, checked_cast};
use crate::{Attention, Buf, DType, Operand, Qkv, Result, chunk_ranges};

/// As in `tiled_attention.cu`.
const TILE: usize = 256;
/// The most key heads in a batch.
const BATCH: usize = 32;

/// As in `tiled_attention.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tile {
    positions: u64,
    /// first_query, first_key, keys, window, heads, first_head, head_step, dim
    sizes: [u32; 8],
    scale: f32,
}

/// One batch of key heads, with its share of the scratch.
struct HeadBatch<'a> {
    cuda: &'a mut Cuda,
    op: &'a Attention<'a>,
    kv_heads: Range<usize>,
    /// Query heads for each key head.
    group: usize,
    /// Where each row starts.
    starts: Vec<usize>,
    /// S and dP, in f32.
    scores: [Buf; 2],
    /// P and dS, in the activations' type: one plane of f32, or two of bf16 that add up.
    weights: [Buf; 2],
    sums: [Buf; 2],
    softmaxes: Buf,
}

impl Cuda {
    fn for_each_batch(&mut self, op: &Attention, mut work: impl FnMut(&mut HeadBatch) -> Result) -> Result {
        let Qkv { q, k, .. } = op.heads;
        let planes = DType::F32.size() / q.dtype.size();
        chunk_ranges(0..k.cols / op.head_dim, BATCH).try_for_each(|kv_heads| {
            let mut scratch = self.scratch();
            let mut push = |cols, dtype| scratch.push([kv_heads.len() * TILE, cols], dtype);
            work(&mut HeadBatch {
                scores: [push(TILE, DType::F32)?, push(TILE, DType::F32)?],
                weights: [push(TILE * planes, q.dtype)?, push(TILE * planes, q.dtype)?].map(|buf| buf.with_cols(TILE)),
                sums: [push(op.head_dim, DType::F32)?, push(op.head_dim, DType::F32)?],
                softmaxes: push(2, DType::F32)?,
                starts: op.row_lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect(),
                group: q.cols / k.cols,
                cuda: self,
                op,
                kv_heads,
            })
        })
    }

    pub(super) fn tiled_attention(&mut self, op: &Attention) -> Result {
        self.for_each_batch(op, |batch| {
            batch.query_tiles().try_for_each(|(queries, member)| batch.forward(&queries, member))
        })
    }

    /// `deltas` holds δ.
    pub(super) fn tiled_attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        self.for_each_batch(op, |batch| {
            batch
                .query_tiles()
                .try_for_each(|(queries, member)| batch.backward_queries(&queries, member, [d_out, deltas], grads.q))?;
            chunk_ranges(0..op.out.rows, TILE).try_for_each(|keys| batch.backward_keys(&keys, [d_out, deltas], grads))
        })
    }
}

impl HeadBatch<'_> {
    /// Each tile of queries, with each member of a group.
    fn query_tiles(&self) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let group = self.group;
        chunk_ranges(0..self.op.out.rows, TILE)
            .flat_map(move |queries| (0..group).map(move |member| (queries.clone(), member)))
    }

    fn first_key(&self, query: usize) -> usize {
        let row_start = self.starts[self.starts.partition_point(|start| *start <= query) - 1];
        row_start.max((query + 1).saturating_sub(self.op.window.unwrap_or(usize::MAX)))
    }

    fn of_queries(&self, buf: Buf, queries: &Range<usize>, member: usize) -> Matrix {
        let dim = self.op.head_dim;
        Matrix::at(buf, [queries.start, (self.kv_heads.start * self.group + member) * dim], self.group * dim)
    }

    fn of_keys(&self, buf: Buf, keys: &Range<usize>) -> Matrix {
        Matrix::at(buf, [keys.start, self.kv_heads.start * self.op.head_dim], self.op.head_dim)
    }

    fn gemm(&mut self, out: Buf, a: Matrix, b: Matrix, mnk: [usize; 3], add: bool) -> Result {
        let gemm = Gemm { out: in_scratch(out), a, b, mnk, batch: self.kv_heads.len(), scale: 1.0, add, tf32: false };
        self.cuda.blas.gemm(&mut self.cuda.gpu, gemm)
    }

    /// `sums += weights·b`, plane by plane.
    fn accumulate(&mut self, sums: Buf, weights: Operand, b: Matrix, mnk: [usize; 3]) -> Result {
        chunk_ranges(0..weights.buf.rows, self.kv_heads.len() * TILE).try_for_each(|plane| {
            let a = Matrix { transposed: weights.transposed, ..in_scratch(weights.buf.slice(plane)) };
            self.gemm(sums, a, b, mnk, true)
        })
    }

    /// With `member`, the tile's rows are queries. Without, they are keys.
    fn tile(&self, rows: &Range<usize>, keys: &Range<usize>, member: Option<usize>) -> Result<(Launch, Tile)> {
        let op = self.op;
        let step = member.map_or(1, |_| self.group);
        let heads = op.lse.cols / self.group * step;
        let first_head = self.kv_heads.start * step + member.unwrap_or(0);
        let mut sizes = [0; 8];
        for (size, value) in sizes.iter_mut().zip([
            rows.start,
            keys.start,
            keys.len(),
            op.effective_window(),
            heads,
            first_head,
            step,
            op.head_dim,
        ]) {
            *size = checked_cast(value)?;
        }
        let launch = Launch { blocks: [rows.len(), self.kv_heads.len()], threads: 32, shared_bytes: 0 };
        Ok((launch, Tile { positions: self.cuda.gpu.address(op.positions), sizes, scale: op.scale() }))
    }

    /// `softmax` is where the denominators are and where their logs go, if the sums are to be divided.
    fn store_sums(
        &mut self,
        out: Buf,
        sums: Buf,
        rows: &Range<usize>,
        member: Option<usize>,
        softmax: Option<[Buf; 2]>,
    ) -> Result {
        let (launch, tile) = self.tile(rows, rows, member)?;
        let gpu = &mut self.cuda.gpu;
        let [softmaxes, lse] = softmax.map_or([0; 2], |bufs| bufs.map(|buf| gpu.address(buf)));
        gpu.launch("store_sums", launch, arguments![tile, gpu.tensor(out), gpu.address(sums), softmaxes, lse])
    }

    fn forward(&mut self, queries: &Range<usize>, member: usize) -> Result {
        let Attention { heads, out, lse, head_dim: dim, .. } = *self.op;
        let softmaxes = self.softmaxes;
        let [scores, _] = self.scores;
        let [probs, _] = self.weights;
        let [sums, _] = self.sums;
        self.cuda.gpu.zero(sums)?;
        for (index, keys) in chunk_ranges(self.first_key(queries.start)..queries.end, TILE).enumerate() {
            let q = self.of_queries(heads.q, queries, member);
            let k = self.of_keys(heads.k, &keys);
            let v = self.of_keys(heads.v, &keys);
            self.gemm(scores, q, k.t(), [queries.len(), keys.len(), dim], false)?;
            let (launch, tile) = self.tile(queries, &keys, Some(member))?;
            let gpu = &mut self.cuda.gpu;
            let [from, to] = [scores, probs].map(|buf| gpu.tensor(buf));
            let [sums_at, softmaxes] = [sums, softmaxes].map(|buf| gpu.address(buf));
            gpu.launch("absorb_scores", launch, arguments![tile, from, to, sums_at, softmaxes, u32::from(index == 0)])?;
            self.accumulate(sums, probs.n(), v, [queries.len(), dim, keys.len()])?;
        }
        self.store_sums(out, sums, queries, Some(member), Some([softmaxes, lse]))
    }

    /// Leaves P and dS in `weights`.
    fn score_gradients(
        &mut self,
        queries: &Range<usize>,
        keys: &Range<usize>,
        member: usize,
        [d_out, deltas]: [Buf; 2],
    ) -> Result {
        let heads = self.op.heads;
        let mnk = [queries.len(), keys.len(), self.op.head_dim];
        for (out, (a, b)) in self.scores.into_iter().zip([(heads.q, heads.k), (d_out, heads.v)]) {
            self.gemm(out, self.of_queries(a, queries, member), self.of_keys(b, keys).t(), mnk, false)?;
        }
        let (launch, tile) = self.tile(queries, keys, Some(member))?;
        let gpu = &mut self.cuda.gpu;
        let [[scores, d_probs], [probs, d_scores]] =
            [self.scores, self.weights].map(|pair| pair.map(|buf| gpu.tensor(buf)));
        let [lse, deltas] = [self.op.lse, deltas].map(|buf| gpu.address(buf));
        gpu.launch("score_gradients", launch, arguments![tile, scores, d_probs, lse, deltas, probs, d_scores])
    }

    fn backward_queries(&mut self, queries: &Range<usize>, member: usize, upstream: [Buf; 2], dq: Buf) -> Result {
        let [_, d_scores] = self.weights;
        let [sums, _] = self.sums;
        self.cuda.gpu.zero(sums)?;
        for keys in chunk_ranges(self.first_key(queries.start)..queries.end, TILE) {
            self.score_gradients(queries, &keys, member, upstream)?;
            let mnk = [queries.len(), self.op.head_dim, keys.len()];
            self.accumulate(sums, d_scores.n(), self.of_keys(self.op.heads.k, &keys), mnk)?;
        }
        self.store_sums(dq, sums, queries, Some(member), None)
    }

    fn backward_keys(&mut self, keys: &Range<usize>, upstream @ [d_out, _]: [Buf; 2], grads: Qkv) -> Result {
        let [probs, d_scores] = self.weights;
        let [k_sums, v_sums] = self.sums;
        self.sums.into_iter().try_for_each(|sums| self.cuda.gpu.zero(sums))?;
        for queries in chunk_ranges(keys.start..self.op.out.rows, TILE) {
            if self.first_key(queries.start) >= keys.end {
                break;
            }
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

/// A scratch buffer as a batch: `TILE` rows for each head.
fn in_scratch(buf: Buf) -> Matrix {
    Matrix::at(buf, [0, 0], TILE * buf.cols)
}
