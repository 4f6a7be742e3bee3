//! Packs a GEMM's operands into the words and the order that the microkernel reads. This is where any stored type
//! becomes f32 or pairs of bf16, and where transposes are paid for.

use super::element::{Element, pair, with_element, zip_map};
use super::isa::Isa;
use super::view::{OperandView, View};
use crate::chunk_ranges;

/// The most words of the inner dimension that are packed at once.
pub const DEPTH: usize = 304;
/// The number of rows in a strip, and so in the register tile.
pub const STRIP: usize = 6;
/// The staging buffer has this many rows of `DEPTH` words. It holds a strip, or a group of columns on its way into a
/// panel.
pub const STAGING_ROWS: usize = 8;

/// The longest stored row of a quantized operand that can be packed into panels.
pub const MAX_QUANTIZED_ROW: usize = 2 * DEPTH;

/// Returns the number of elements in a packed word.
pub const fn per_word<I: Isa>() -> usize {
    if I::PAIRS { 2 } else { 1 }
}

/// Packs `elements` into `words`, one or two to a word.
#[inline(always)]
pub fn to_words<I: Isa, E: Element>(elements: &[E], words: &mut [u32]) {
    if I::PAIRS {
        let (pairs, odd) = elements.as_chunks::<2>();
        zip_map(words, pairs, pairs, |[low, high], _| pair(low, high));
        if let [last] = odd {
            words[pairs.len()] = last.to_bf16_bits();
        }
    } else {
        zip_map(words, elements, elements, |element, _| element.to_f32().to_bits());
    }
}

/// Packs a word for each of `len` columns of `view`, from the row or the pair of rows at `depth`.
#[inline(always)]
pub fn across_to_words<I: Isa, E: Element>(view: &View, depth: usize, col: usize, len: usize, words: &mut [u32]) {
    let row = depth * per_word::<I>();
    let low = view.row_slice::<E>(row, col, len);
    if !I::PAIRS {
        to_words::<I, E>(low, words);
    } else if row + 1 < view.rows() {
        zip_map(words, low, view.row_slice(row + 1, col, len), pair);
    } else {
        zip_map(words, low, low, |low, _| low.to_bf16_bits());
    }
}

/// Prefetches a row. Rows are too short and too far apart for the processor's own prefetcher.
#[inline(always)]
pub fn prefetch_row(view: &View, row: usize) {
    view.prefetch(row, 0, view.cols());
}

/// Packs at most `STRIP` rows of the left operand as rows of `DEPTH` words.
///
/// # Safety
/// The processor must have the instruction set.
#[inline(always)]
pub unsafe fn strip<I: Isa>(a: OperandView, words: &mut [u32], fetch_next: bool) {
    let view = &a.view;
    let [rows, inner] = a.shape();
    if view.dtype().is_quantized() {
        // SAFETY: our caller has the instruction set.
        return unsafe {
            I::with_features(
                #[inline(always)]
                || quantized_strip::<I>(a, words),
            );
        };
    }
    with_element!(view, E => if a.transposed {
        for depth in 0..inner.div_ceil(per_word::<I>()) {
            let mut column = [0; STRIP];
            across_to_words::<I, E>(view, depth, 0, rows, &mut column);
            for (row, word) in column.into_iter().enumerate() {
                words[row * DEPTH + depth] = word;
            }
        }
    } else {
        for (row, words) in words.chunks_exact_mut(DEPTH).take(rows).enumerate() {
            if fetch_next {
                prefetch_row(view, row + STRIP);
            }
            to_words::<I, E>(view.row_slice(row, 0, inner), words);
        }
    })
}

/// Packs a strip of a quantized operand, which is never transposed.
#[inline(always)]
fn quantized_strip<I: Isa>(a: OperandView, words: &mut [u32]) {
    assert!(!a.transposed);
    let values = &mut [0.0; 2 * DEPTH][..a.view.cols()];
    for (row, words) in words.chunks_exact_mut(DEPTH).take(a.view.rows()).enumerate() {
        a.view.dequantize(row, values);
        to_words::<I, f32>(values, words);
    }
}

/// Packs the right operand as panels of one tile's width, each `[depth][width]` and `panel_len` words apart. Columns
/// past the last are zero up to a whole vector.
///
/// # Safety
/// The processor must have the instruction set.
pub unsafe fn panels<I: Isa>(b: OperandView, words: &mut [u32], panel_len: usize, staging: &mut [u32]) {
    // SAFETY: our caller has the instruction set.
    unsafe {
        if b.view.dtype().is_quantized() {
            I::with_features(
                #[inline(always)]
                || quantized_panels::<I>(b, words, panel_len, staging),
            );
        } else {
            I::with_features(
                #[inline(always)]
                || with_element!(b.view, E => stored_rows::<I, E>(b, 0, words, panel_len, staging)),
            );
        }
    }
}

/// Packs the panels of a quantized operand, which is dequantized a few stored rows at a time.
#[inline(always)]
fn quantized_panels<I: Isa>(b: OperandView, words: &mut [u32], panel_len: usize, staging: &mut [u32]) {
    /// This many rows make whole vectors in any instruction set.
    const AT_ONCE: usize = 16;
    let mut values = [0.0; AT_ONCE * MAX_QUANTIZED_ROW];
    let len = b.view.cols();
    for rows in chunk_ranges(0..b.view.rows(), AT_ONCE) {
        for (row, values) in rows.clone().zip(values.chunks_exact_mut(len)) {
            b.view.dequantize(row, values);
        }
        let widened = OperandView { view: View::of(&values, [rows.len(), len], len), transposed: b.transposed };
        stored_rows::<I, f32>(widened, rows.start, words, panel_len, staging);
    }
}

/// Packs `b`, which holds an operand's stored rows from `start` on, into its place in that operand's panels.
#[inline(always)]
fn stored_rows<I: Isa, E: Element>(
    b: OperandView,
    start: usize,
    words: &mut [u32],
    panel_len: usize,
    staging: &mut [u32],
) {
    let view = &b.view;
    let [inner, cols] = b.shape();
    let width = I::LANES * I::VECTORS;
    let depth = inner.div_ceil(per_word::<I>());
    if b.transposed {
        for first in (0..cols.next_multiple_of(I::LANES)).step_by(8) {
            for (col, words) in (first..).zip(staging[..8 * DEPTH].chunks_exact_mut(DEPTH)) {
                if col < cols {
                    prefetch_row(view, col + 16);
                    to_words::<I, E>(view.row_slice(col, 0, inner), words);
                } else {
                    words[..depth].fill(0);
                }
            }
            let panel = (start + first) / width;
            let place = (start + first) % width;
            let panel = &mut words[panel * panel_len..][..depth.next_multiple_of(8) * width];
            for at in (0..depth).step_by(8) {
                let from = &staging[at..][..7 * DEPTH + 8];
                let to = &mut panel[at * width + place..][..7 * width + 8];
                // SAFETY: both slices hold eight rows of eight words, and our caller has the instruction set.
                unsafe { I::transpose(from.as_ptr(), DEPTH, to.as_mut_ptr(), width) };
            }
        }
    } else {
        let whole = cols / width;
        let rest = cols % width;
        let words = &mut words[start / per_word::<I>() * width..];
        for at in 0..depth {
            for ahead in 0..per_word::<I>() {
                prefetch_row(view, at * per_word::<I>() + ahead + 16);
            }
            for panel in 0..whole {
                let words = &mut words[panel * panel_len + at * width..][..width];
                across_to_words::<I, E>(view, at, panel * width, width, words);
            }
            if rest > 0 {
                let words = &mut words[whole * panel_len + at * width..][..width];
                words.fill(0);
                across_to_words::<I, E>(view, at, whole * width, rest, words);
            }
        }
    }
}
