//! DoRA's operations.

use super::Cpu;
use super::math::dot;
use super::pool::TileOrder;
use super::rowwise::PIECE;
use super::scratch::take_scratch;
use super::view::View;
use crate::{Buf, DoraCorrection, DoraOps, Result, RowNorms, Unbiased, chunk_ranges};

/// The number of a layer's outputs that one task takes, where each needs a long sum.
const TASK_OUTPUTS: usize = 128;

/// Returns `value / norm`, or zero if the norm is zero.
#[inline(always)]
fn over_norm(value: f32, norm: f32) -> f32 {
    if norm == 0.0 { 0.0 } else { value / norm }
}

/// Fills `into` from the bias, starting at `col`, or with zeros if there is no bias.
#[inline(always)]
fn load_bias(bias: Option<View>, col: usize, into: &mut [f32]) {
    match bias {
        Some(bias) => bias.load(0, col, into),
        None => into.fill(0.0),
    }
}

/// Returns the sum of the squares of one row of a matrix that may be quantized.
#[inline(always)]
fn squared_norm(matrix: View, row: usize, scratch: &mut [f32]) -> f32 {
    let mut sum = 0.0;
    for cols in chunk_ranges(0..matrix.cols(), PIECE) {
        let values = &mut scratch[..cols.len()];
        matrix.part(row..row + 1, cols).dequantize(0, values);
        sum += dot(values, values);
    }
    sum
}

impl DoraOps for Cpu {
    fn row_norms(&mut self, op: &RowNorms, norms: Buf) -> Result {
        let (mut pool, [norms], inputs) = self.begin([norms]);
        let [weight, b, cross] = [op.weight, op.b, op.cross].map(|buf| inputs.view(buf));
        pool.run_tiles(
            [norms.into_tiles([1, TASK_OUTPUTS])],
            TileOrder::RowMajor,
            #[inline(always)]
            |[_, across], [mut norms], scratch| {
                for col in 0..norms.cols() {
                    let output = across * TASK_OUTPUTS + col;
                    let of_lora: f32 = (0..b.cols()).map(|rank| b.get(output, rank) * cross.get(rank, output)).sum();
                    let square = squared_norm(weight, output, scratch) + 2.0 * op.scale * of_lora;
                    // Unlike `max`, this keeps a NaN.
                    let norm = if square < 0.0 { 0.0 } else { square.sqrt() };
                    norms.store(0, col, &[norm]);
                }
            },
        );
        Ok(())
    }

    fn dora_correction(&mut self, op: &DoraCorrection, out: Buf, accumulate: bool) -> Result {
        let is_in_place = op.x.values == out;
        let (mut pool, [out], inputs) = self.begin([out]);
        let x = (!is_in_place).then(|| inputs.view(op.x.values));
        let bias = op.x.bias.map(|bias| inputs.view(bias));
        let [magnitudes, norms] = [op.magnitudes, op.norms].map(|buf| inputs.view(buf));
        pool.run_blocks(
            [out],
            #[inline(always)]
            |rows, cols, [mut out], scratch| {
                for piece in chunk_ranges(0..cols.len(), PIECE) {
                    let first = cols.start + piece.start;
                    let [factors, offsets, values] = take_scratch(&mut &mut *scratch, piece.len());
                    magnitudes.load(0, first, factors);
                    norms.load(0, first, values);
                    for (factor, norm) in factors.iter_mut().zip(&*values) {
                        *factor = over_norm(*factor - norm, *norm);
                    }
                    load_bias(bias, first, offsets);
                    for (block_row, row) in rows.clone().enumerate() {
                        match x {
                            Some(x) => x.load(row, first, values),
                            None => out.view().load(block_row, piece.start, values),
                        }
                        for ((value, factor), offset) in values.iter_mut().zip(&*factors).zip(&*offsets) {
                            *value = factor * (*value - offset);
                        }
                        if accumulate {
                            out.view().add_to(block_row, piece.start, values);
                        }
                        out.store(block_row, piece.start, values);
                    }
                }
            },
        );
        Ok(())
    }

    fn add_magnitude_grad(&mut self, grad: Buf, dy: Buf, x: Unbiased, norms: Buf) -> Result {
        let (mut pool, [grad], inputs) = self.begin([grad]);
        let bias = x.bias.map(|bias| inputs.view(bias));
        let [dy, x, norms] = [dy, x.values, norms].map(|buf| inputs.view(buf));
        pool.run_tiles(
            [grad.into_tiles([1, TASK_OUTPUTS])],
            TileOrder::RowMajor,
            #[inline(always)]
            |[_, across], [mut grad], mut scratch| {
                let first = across * TASK_OUTPUTS;
                let [sums, offsets, values, d_values] = take_scratch(&mut scratch, grad.cols());
                sums.fill(0.0);
                load_bias(bias, first, offsets);
                for row in 0..dy.rows() {
                    x.load(row, first, values);
                    dy.load(row, first, d_values);
                    for (((sum, value), offset), d) in sums.iter_mut().zip(&*values).zip(&*offsets).zip(&*d_values) {
                        *sum += d * (value - offset);
                    }
                }
                norms.load(0, first, values);
                for (sum, norm) in sums.iter_mut().zip(&*values) {
                    *sum = over_norm(*sum, *norm);
                }
                grad.view().add_to(0, 0, sums);
                grad.store(0, 0, sums);
            },
        );
        Ok(())
    }
}
