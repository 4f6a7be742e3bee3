//! The grouped products. Each task takes a block of one expert's output, and computes it on its own thread.

use std::ops::Range;

use super::streamed::{MAX_COLS, MAX_ROWS, PACKING_LEN, SUMS_STRIDE};
use crate::cpu::gemm::Accumulator;
use crate::cpu::matmul::{Addend, OutputTile, matmul};
use crate::cpu::pool::{ThreadPool, TileOrder};
use crate::cpu::scratch::{SCRATCH_LEN, take_scratch};
use crate::cpu::view::{Inputs, OperandView, View, ViewMut};
use crate::{DType, GroupedMatmul, GroupedWeightGrad, chunk_ranges};

/// A matrix with a shorter side than this, such as LoRA's, is left to the ordinary matmul.
const MIN_STREAMED_SIDE: usize = 64;

const _: () = assert!(PACKING_LEN + MAX_ROWS * SUMS_STRIDE <= SCRATCH_LEN);

/// Returns an expert's range of the sorted rows.
fn rows_of(offsets: View, expert: usize) -> Range<usize> {
    offsets.id(expert) as usize..offsets.id(expert + 1) as usize
}

/// Cuts each expert's rows into bands of about equal height, and returns each band with its expert. No two bands
/// share a row.
fn bands(offsets: View) -> Vec<(usize, Range<usize>)> {
    let mut bands = Vec::new();
    for expert in 0..offsets.rows() - 1 {
        let rows = rows_of(offsets, expert);
        assert!(rows.start <= rows.end, "two experts share a row");
        if !rows.is_empty() {
            let height = rows.len().div_ceil(rows.len().div_ceil(MAX_ROWS));
            bands.extend(chunk_ranges(rows, height).map(|band| (expert, band)));
        }
    }
    bands
}

pub fn grouped_matmul(mut pool: ThreadPool, inputs: &Inputs, op: &GroupedMatmul, mut out: ViewMut) {
    let x = inputs.view(op.x);
    let stack = inputs.view(op.weights.buf);
    let bias = op.bias.map(|bias| inputs.view(bias));
    let [stored_rows, stored_cols] = op.stored_shape();
    let bands = bands(inputs.view(op.offsets));
    let tasks_per_band = out.cols().div_ceil(MAX_COLS);
    let kernels = pool.kernels;
    let gemm_kernels = kernels.gemm_kernels();
    let isa_kernels = if x.dtype() == DType::Bf16 { gemm_kernels.rounding } else { gemm_kernels.exact };
    let out = out.share();

    pool.run(
        bands.len() * tasks_per_band,
        #[inline(always)]
        |task, mut scratch| {
            let (expert, rows) = bands[task / tasks_per_band].clone();
            let left = task % tasks_per_band * MAX_COLS;
            let cols = left..out.cols().min(left + MAX_COLS);
            let x = x.part(rows.clone(), 0..x.cols());
            let matrix = stack.part(expert * stored_rows..(expert + 1) * stored_rows, 0..stored_cols);
            let weight = OperandView { view: matrix, transposed: op.weights.transposed };
            let weight = weight.part(0..x.cols(), cols.clone());
            let bias = bias.map(|bias| Addend::Input(bias.part(expert..expert + 1, cols.clone())));
            let addends: Vec<_> = bias.into_iter().chain(op.accumulate.then_some(Addend::Output)).collect();
            // SAFETY: no two bands share a row, and each of a band's tasks has other columns.
            let tile = unsafe { out.part(rows.clone(), cols.clone()).assume_exclusive() };

            if stored_rows.min(stored_cols) < MIN_STREAMED_SIDE {
                return matmul(ThreadPool::new(kernels, scratch), tile, op.scale, vec![(x.n(), weight)], &addends);
            }
            let [sums] = take_scratch(&mut scratch, MAX_ROWS * SUMS_STRIDE);
            isa_kernels.streamed(Accumulator { values: sums, stride: SUMS_STRIDE }, x, weight, scratch);
            let mut out = OutputTile { tile, origin: [0, 0], scale: op.scale, addends: &addends };
            for (row, sums) in sums.chunks_exact_mut(SUMS_STRIDE).take(rows.len()).enumerate() {
                out.finish_row(row, &mut sums[..cols.len()]);
            }
        },
    );
}

pub fn grouped_weight_grad(mut pool: ThreadPool, inputs: &Inputs, op: &GroupedWeightGrad, grad: ViewMut) {
    let offsets = inputs.view(op.offsets);
    let dy = inputs.view(op.dy);
    let x = inputs.view(op.x);
    let kernels = pool.kernels;
    let addends: &[Addend] = if op.accumulate { &[Addend::Output] } else { &[] };
    let tiles = grad.into_tiles([dy.cols(), MAX_COLS]);
    pool.run_tiles([tiles], TileOrder::RowMajor, |[expert, across], [mut block], scratch| {
        let rows = rows_of(offsets, expert);
        if !rows.is_empty() {
            let cols = across * MAX_COLS..across * MAX_COLS + block.cols();
            let term = (dy.part(rows.clone(), 0..dy.cols()).t(), x.part(rows, cols).n());
            matmul(ThreadPool::new(kernels, scratch), block, op.scale, vec![term], addends);
        } else if !op.accumulate {
            for row in 0..block.rows() {
                block.store(row, 0, &[0.0; MAX_COLS][..block.cols()]);
            }
        }
    });
}
