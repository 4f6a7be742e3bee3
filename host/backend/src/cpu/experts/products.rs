//! The grouped products. Each task takes a block of one expert's output, and runs a matmul on its own thread.

use std::ops::Range;

use crate::cpu::gemm::BLOCK_COLS;
use crate::cpu::matmul::{Addend, matmul};
use crate::cpu::pool::{ThreadPool, TileOrder};
use crate::cpu::view::{Inputs, OperandView, View, ViewMut};
use crate::{GroupedMatmul, GroupedWeightGrad};

/// The most columns of the output in a task. One expert may get most rows, so its work must be divisible.
const TASK_COLS: usize = 2 * BLOCK_COLS;

/// Returns an expert's range of the sorted rows.
fn rows_of(offsets: View, expert: usize) -> Range<usize> {
    offsets.id(expert) as usize..offsets.id(expert + 1) as usize
}

pub fn grouped_matmul(mut pool: ThreadPool, inputs: &Inputs, op: &GroupedMatmul, mut out: ViewMut) {
    let offsets = inputs.view(op.offsets);
    let x = inputs.view(op.x);
    let stack = inputs.view(op.weights.buf);
    let bias = op.bias.map(|bias| inputs.view(bias));
    let [stored_rows, stored_cols] = op.stored_shape();
    let experts = offsets.rows() - 1;
    assert!((0..experts).all(|expert| offsets.id(expert) <= offsets.id(expert + 1)), "two experts share a row");

    let kernels = pool.kernels;
    let tasks_per_expert = out.cols().div_ceil(TASK_COLS);
    let out = out.share();
    pool.run(experts * tasks_per_expert, |task, scratch| {
        let expert = task / tasks_per_expert;
        let rows = rows_of(offsets, expert);
        if rows.is_empty() {
            return;
        }
        let left = task % tasks_per_expert * TASK_COLS;
        let cols = left..out.cols().min(left + TASK_COLS);
        let matrix = stack.part(expert * stored_rows..(expert + 1) * stored_rows, 0..stored_cols);
        let weights = OperandView { view: matrix, transposed: op.weights.transposed }.part(0..x.cols(), cols.clone());
        let mut addends = Vec::from_iter(bias.map(|bias| Addend::Input(bias.part(expert..expert + 1, cols.clone()))));
        addends.extend(op.accumulate.then_some(Addend::Output));
        // SAFETY: no two experts share a row, and each of an expert's tasks has other columns.
        let block = unsafe { out.part(rows.clone(), cols).assume_exclusive() };
        let term = (x.part(rows, 0..x.cols()).n(), weights);
        matmul(ThreadPool::new(kernels, scratch), block, op.scale, vec![term], &addends);
    });
}

pub fn grouped_weight_grad(mut pool: ThreadPool, inputs: &Inputs, op: &GroupedWeightGrad, grad: ViewMut) {
    let offsets = inputs.view(op.offsets);
    let dy = inputs.view(op.dy);
    let x = inputs.view(op.x);
    let kernels = pool.kernels;
    let addends: &[Addend] = if op.accumulate { &[Addend::Output] } else { &[] };
    let tiles = grad.into_tiles([dy.cols(), TASK_COLS]);
    pool.run_tiles([tiles], TileOrder::RowMajor, |[expert, across], [mut block], scratch| {
        let rows = rows_of(offsets, expert);
        if !rows.is_empty() {
            let cols = across * TASK_COLS..across * TASK_COLS + block.cols();
            let term = (dy.part(rows.clone(), 0..dy.cols()).t(), x.part(rows, cols).n());
            matmul(ThreadPool::new(kernels, scratch), block, op.scale, vec![term], addends);
        } else if !op.accumulate {
            for row in 0..block.rows() {
                block.store(row, 0, &[0.0; TASK_COLS][..block.cols()]);
            }
        }
    });
}
