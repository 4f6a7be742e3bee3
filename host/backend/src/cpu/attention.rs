//! Cuts causal attention into tasks for the threads. `flash_attention.rs` holds what each task computes.

use super::flash_attention::{Context, Saved, Stage, Task, resident_vectors};
use super::pool::ThreadPool;
use super::view::{Inputs, View, ViewMut};
use crate::{Attention, DType, chunk_ranges};

/// What the backward writes.
pub struct Gradients<'a> {
    pub dq: ViewMut<'a>,
    pub dk: ViewMut<'a>,
    pub dv: ViewMut<'a>,
    /// δ = rowsum(dO·O), as `[tokens, heads]`. The first stage writes it for the second.
    pub deltas: ViewMut<'a>,
}

pub fn forward(mut pool: ThreadPool, inputs: &Inputs, op: &Attention, mut out: ViewMut, mut lse: ViewMut) {
    run_stage(&mut pool, inputs, op, Stage::Forward { out: out.share(), lse: lse.share() });
}

pub fn backward(mut pool: ThreadPool, inputs: &Inputs, op: &Attention, d_out: View, gradients: Gradients) {
    let Gradients { mut dq, mut dk, mut dv, mut deltas } = gradients;
    let saved = Saved { out: inputs.view(op.out), lse: inputs.view(op.lse), d_out };
    run_stage(&mut pool, inputs, op, Stage::BackwardQueries { saved, dq: dq.share(), deltas: deltas.share() });
    let deltas = deltas.view();
    run_stage(&mut pool, inputs, op, Stage::BackwardKeys { saved, deltas, dk: dk.share(), dv: dv.share() });
}

/// Runs a task for each block of resident vectors of each row and KV head.
fn run_stage(pool: &mut ThreadPool, inputs: &Inputs, op: &Attention, stage: Stage) {
    let q = inputs.view(op.heads.q);
    let k = inputs.view(op.heads.k);
    let v = inputs.view(op.heads.v);
    let kv_heads = k.cols() / op.head_dim;
    let group = q.cols() / k.cols();
    let sinks = op.sinks.map(|sinks| inputs.view(sinks));
    let context = Context { op, stage, q, k, v, sinks, kv_heads, group };

    let block_len = resident_vectors(op.head_dim);
    let mut blocks = Vec::new();
    let mut start = 0;
    for &len in op.row_lens {
        let vectors = if stage.keys_are_resident() { len } else { len * group };
        blocks.extend(chunk_ranges(0..vectors, block_len).map(|resident| (start..start + len, resident)));
        start += len;
    }
    // Late queries and early keys have the most work, so they go first.
    if !stage.keys_are_resident() {
        blocks.reverse();
    }

    let kernels = pool.kernels.gemm_kernels();
    let kernels = if q.dtype() == DType::Bf16 { kernels.rounding } else { kernels.exact };
    pool.run(blocks.len() * kv_heads, |index, scratch| {
        let (row, resident) = blocks[index / kv_heads].clone();
        let task = Task { context: &context, row, kv_head: index % kv_heads, resident };
        // SAFETY: the rows are disjoint, and so are the blocks of each row. Each index is another block or another KV
        // head, so no two tasks have a resident vector in common. Our callers lend the outputs to this stage alone.
        unsafe { kernels.attend(&task, scratch) };
    });
}
