//! The GEMM for outputs with few columns, such as LoRA's. A register tile would leave most of its lanes idle there, so
//! here the lanes run along the inner dimension, and each sum is a dot product.

use super::element::with_element;
use super::gemm::{Accumulator, PACKING_LEN, Term};
use super::isa::Isa;
use super::pack::{across_to_words, per_word, prefetch_row, to_words};
use super::view::OperandView;
use crate::chunk_ranges;

/// The most columns of the output, which is also the accumulator's stride.
pub const COLS: usize = 16;
/// The number of rows of `a` that are multiplied by each column while it is in a register.
const ROWS: usize = 3;
/// The most words of the inner dimension that are packed at once. It is no power of two, so that rows share few sets of
/// the cache.
const DEPTH: usize = 784;

const _: () = assert!((COLS + ROWS) * DEPTH <= PACKING_LEN);

/// Tells whether this kernel can compute `terms`. The answer does not depend on the number of rows, so that splitting a
/// batch changes no bit.
pub fn applies_to(terms: &[Term]) -> bool {
    terms.iter().all(|(a, b)| b.shape()[1] <= COLS && !a.transposed && !b.view.dtype().is_quantized())
}

/// Packs each row of `operand` as `DEPTH` words, with zeros after it up to `len`.
#[inline(always)]
fn pack<I: Isa>(operand: OperandView, words: &mut [u32], len: usize) {
    let view = &operand.view;
    let [rows, inner] = operand.shape();
    let filled = inner.div_ceil(per_word::<I>());
    with_element!(view, E => if operand.transposed {
        for depth in 0..filled {
            let mut column = [0; COLS];
            across_to_words::<I, E>(view, depth, 0, rows, &mut column);
            (0..rows).for_each(|row| words[row * DEPTH + depth] = column[row]);
        }
    } else {
        for (row, words) in words.chunks_exact_mut(DEPTH).take(rows).enumerate() {
            prefetch_row(view, row + 2 * ROWS);
            to_words::<I, E>(view.row_slice(row, 0, inner), words);
        }
    });
    if filled < len {
        words.chunks_exact_mut(DEPTH).take(rows).for_each(|row| row[filled..len].fill(0));
    }
}

/// Computes `sums += Σ a·b` over `terms`.
///
/// # Safety
/// The processor must have the instruction set.
pub unsafe fn dots<I: Isa>(sums: Accumulator, terms: &[Term], packing: &mut [u32]) {
    assert_eq!(sums.stride, COLS);
    let (columns, strip) = packing[..(COLS + ROWS) * DEPTH].split_at_mut(COLS * DEPTH);
    for (a, b) in terms {
        let [rows, inner] = a.shape();
        let [_, cols] = b.shape();
        for inner in chunk_ranges(0..inner, DEPTH * per_word::<I>()) {
            let len = inner.len().div_ceil(per_word::<I>()).next_multiple_of(I::LANES);
            // SAFETY: our caller has the instruction set, and `add_dots` gets whole rows of `DEPTH`.
            unsafe {
                I::with_features(
                    #[inline(always)]
                    || {
                        pack::<I>(b.part(inner.clone(), 0..cols).flipped(), columns, len);
                        for rows in chunk_ranges(0..rows, ROWS) {
                            pack::<I>(a.part(rows.clone(), inner.clone()), strip, len);
                            let sums = &mut sums.values[rows.start * sums.stride..rows.end * sums.stride];
                            match I::VECTORS {
                                4 => add_dots::<I, 2>(sums, strip, columns, cols, len),
                                _ => add_dots::<I, 1>(sums, strip, columns, cols, len),
                            }
                        }
                    },
                );
            }
        }
    }
}

/// Adds the dot products of packed rows and packed columns to `sums`, for `4 · FOURS` columns at a time. Sums past the
/// last column are unspecified.
#[inline(always)]
unsafe fn add_dots<I: Isa, const FOURS: usize>(sums: &mut [f32], a: &[u32], b: &[u32], cols: usize, len: usize) {
    assert!(a.len() == ROWS * DEPTH && b.len() == COLS * DEPTH && cols <= COLS && len <= DEPTH);
    for first in (0..cols).step_by(4 * FOURS) {
        let row = |row: usize| a.as_ptr().wrapping_add(row * DEPTH);
        let column = |col: usize| b.as_ptr().wrapping_add((first + col) * DEPTH);
        // SAFETY: our caller has the instruction set, and `len` is whole vectors of the rows that were just checked.
        unsafe { add_dot_tile::<I, ROWS, FOURS>(&mut sums[first..], COLS, row, column, len) };
    }
}

/// Adds the dot products of `R` rows and `4 · FOURS` columns to `sums`, except for those past its end. `row` and
/// `column` give the address of each one's `len` words.
///
/// # Safety
/// The processor must have the instruction set, `len` must be whole vectors, and all those words must be readable.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
pub unsafe fn add_dot_tile<I: Isa, const R: usize, const FOURS: usize>(
    sums: &mut [f32],
    stride: usize,
    row: impl Fn(usize) -> *const u32,
    column: impl Fn(usize) -> *const u32,
    len: usize,
) {
    // SAFETY: our caller promises it.
    unsafe {
        let mut accumulators = [[[I::splat(0); 4]; FOURS]; R];
        for at in (0..len).step_by(I::LANES) {
            let mut rows = [I::splat(0); R];
            for r in 0..R {
                rows[r] = row(r).add(at).cast::<I::Vector>().read_unaligned();
            }
            for c in 0..4 * FOURS {
                let column = column(c).add(at).cast::<I::Vector>().read_unaligned();
                for r in 0..R {
                    accumulators[r][c / 4][c % 4] = I::multiply_add(accumulators[r][c / 4][c % 4], rows[r], column);
                }
            }
        }
        for r in 0..R {
            for four in 0..FOURS {
                if let Some(sums) = sums.get_mut(r * stride + 4 * four..).and_then(<[f32]>::first_chunk_mut::<4>) {
                    let horizontal_sums = I::horizontal_sums(accumulators[r][four]);
                    *sums = std::array::from_fn(|c| sums[c] + horizontal_sums[c]);
                }
            }
        }
    }
}
