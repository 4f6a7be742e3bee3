//! One thread's GEMM for a large weight that meets few rows, as an expert's does.
//!
//! Fetching such a weight from memory takes about as long as multiplying it, so the two must overlap. These kernels
//! walk through the weight in the order in which it is stored, and prefetch its next block while they multiply this
//! one. They never transpose it. The order of each sum does not depend on the number of rows.

use crate::cpu::dots::add_dot_tile;
use crate::cpu::element::with_element;
use crate::cpu::gemm::Accumulator;
use crate::cpu::isa::{Isa, prefetch};
use crate::cpu::microkernel::{TileOperands, microkernel};
use crate::cpu::pack::{self, STRIP, per_word, to_words};
use crate::cpu::view::{OperandView, View};
use crate::{DType, chunk_ranges};

/// The most rows of the output.
pub const MAX_ROWS: usize = 144;
/// The most columns of the output. It is a multiple of every tile's width.
pub const MAX_COLS: usize = 512;
/// The accumulator's stride. It has room for a last, partial tile, and spreads rows over the sets of the cache.
pub const SUMS_STRIDE: usize = MAX_COLS + 16;

/// The most words of the inner dimension in one dot product.
const DOT_DEPTH: usize = 1024;
const DOT_STRIDE: usize = DOT_DEPTH + 16;
/// The rows of x in a tile of dot products.
const DOT_ROWS: usize = 3;
/// The most rows of the weight in such a tile, which stay in the L1 cache.
const DOT_COLS: usize = 8;

/// The words of the inner dimension in a block of panels. Each panel stays in the L1 cache.
const PANEL_DEPTH: usize = 64;

/// The number of words of scratch that the kernels need. The last two rows hold one decoded row of the weight.
pub const PACKING_LEN: usize = (MAX_ROWS + DOT_COLS + 2) * DOT_STRIDE;

const _: () = assert!(MAX_COLS <= pack::MAX_QUANTIZED_ROW && MAX_ROWS.is_multiple_of(STRIP));

/// Prefetches a block of the weight in equal shares, one before each tile of arithmetic.
struct BlockPrefetch {
    /// The next line to prefetch, and the end of the row that it is in.
    next: *const u8,
    row_end: *const u8,
    row_bytes: usize,
    stride_bytes: usize,
    lines_left: usize,
    lines_per_share: usize,
}

impl BlockPrefetch {
    const LINE: usize = 64;

    /// Prepares to prefetch `block`. A quantized block is left to the processor, since decoding it takes longer.
    #[inline(always)]
    fn new(block: View, shares: usize) -> Self {
        let next = block.address(0, 0).cast_const();
        let row_bytes = (block.cols() * block.dtype().size()).next_multiple_of(Self::LINE);
        let lines_left = if block.dtype().is_quantized() { 0 } else { block.rows() * row_bytes / Self::LINE };
        Self {
            next,
            row_end: next.wrapping_add(row_bytes),
            row_bytes,
            stride_bytes: block.address(1, 0).addr() - next.addr(),
            lines_left,
            lines_per_share: lines_left.div_ceil(shares),
        }
    }

    #[inline(always)]
    fn fetch_share(&mut self) {
        let lines = self.lines_per_share.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            prefetch(self.next);
            self.next = self.next.wrapping_add(Self::LINE);
            if self.next == self.row_end {
                self.row_end = self.row_end.wrapping_add(self.stride_bytes);
                self.next = self.row_end.wrapping_sub(self.row_bytes);
            }
        }
    }
}

/// Computes `sums = x·weight`.
///
/// # Safety
/// The processor must have the instruction set.
pub unsafe fn streamed<I: Isa>(sums: Accumulator, x: View, weight: OperandView, packing: &mut [u32]) {
    let [inner, cols] = weight.shape();
    assert!(x.rows() <= MAX_ROWS && cols <= MAX_COLS && x.cols() == inner && sums.stride == SUMS_STRIDE);
    // SAFETY: our caller has the instruction set.
    unsafe {
        if weight.transposed {
            I::with_features(
                #[inline(always)]
                || match I::VECTORS {
                    4 => by_dot_products::<I, 2>(sums.values, x, weight.view, packing),
                    _ => by_dot_products::<I, 1>(sums.values, x, weight.view, packing),
                },
            );
        } else {
            I::with_features(
                #[inline(always)]
                || by_panels::<I>(sums.values, x, weight.view, packing),
            );
        }
    }
}

/// Packs the rows of `view` `stride` words apart, each with zeros after it up to a whole vector. A quantized row
/// passes through `decoded`.
#[inline(always)]
fn pack_rows<I: Isa>(view: View, words: &mut [u32], stride: usize, decoded: &mut [f32]) {
    let filled = view.cols().div_ceil(per_word::<I>());
    for (row, words) in words.chunks_exact_mut(stride).take(view.rows()).enumerate() {
        if view.dtype().is_quantized() {
            view.dequantize(row, &mut decoded[..view.cols()]);
            to_words::<I, f32>(&decoded[..view.cols()], words);
        } else {
            with_element!(view, E => to_words::<I, E>(view.row_slice(row, 0, view.cols()), words));
        }
        if !filled.is_multiple_of(I::LANES) {
            words[filled..filled.next_multiple_of(I::LANES)].fill(0);
        }
    }
}

/// Returns the address of the words of each of the weight's rows, which are packed only if they are not stored that
/// way. If there are fewer than `DOT_COLS` rows, the last is repeated.
#[inline(always)]
fn weight_words<I: Isa>(weight: View, packed: &mut [u32], decoded: &mut [f32]) -> [*const u32; DOT_COLS] {
    let row_of = |col: usize| col.min(weight.rows() - 1);
    let packed_dtype = if I::PAIRS { DType::Bf16 } else { DType::F32 };
    if weight.dtype() == packed_dtype && weight.cols().is_multiple_of(per_word::<I>() * I::LANES) {
        return std::array::from_fn(|col| weight.address(row_of(col), 0).cast_const().cast());
    }
    pack_rows::<I>(weight, packed, DOT_STRIDE, decoded);
    std::array::from_fn(|col| packed[row_of(col) * DOT_STRIDE..][..DOT_STRIDE].as_ptr())
}

/// Computes `sums = x·weightᵀ`. The lanes run along the inner dimension, as both operands are stored. A tile of dot
/// products has `4 · FOURS` columns.
#[inline(always)]
unsafe fn by_dot_products<I: Isa, const FOURS: usize>(sums: &mut [f32], x: View, weight: View, packing: &mut [u32]) {
    let rows = x.rows();
    let cols = weight.rows();
    let (packed_x, rest) = packing.split_at_mut(MAX_ROWS * DOT_STRIDE);
    let (packed_weight, decoded) = rest.split_at_mut(DOT_COLS * DOT_STRIDE);
    let decoded = bytemuck::cast_slice_mut(decoded);
    // The parts of the inner dimension have equal depth, and do not split a block of a quantized weight.
    let parts = x.cols().div_ceil(DOT_DEPTH * per_word::<I>());
    let depth = x.cols().div_ceil(parts).next_multiple_of(64);
    sums[..rows * SUMS_STRIDE].fill(0.0);

    for inner in chunk_ranges(0..x.cols(), depth) {
        let len = inner.len().div_ceil(per_word::<I>()).next_multiple_of(I::LANES);
        pack_rows::<I>(x.part(0..rows, inner.clone()), packed_x, DOT_STRIDE, decoded);
        for block in chunk_ranges(0..cols, 4 * FOURS) {
            let columns = weight_words::<I>(weight.part(block.clone(), inner.clone()), packed_weight, decoded);
            let next_block = weight.part(block.end..cols.min(block.end + 4 * FOURS), inner.clone());
            let mut ahead = BlockPrefetch::new(next_block, rows.div_ceil(DOT_ROWS));
            for tile in chunk_ranges(0..rows, DOT_ROWS) {
                ahead.fetch_share();
                let tile_x = &packed_x[tile.start * DOT_STRIDE..tile.end * DOT_STRIDE];
                let row = |row: usize| tile_x.as_ptr().wrapping_add(row * DOT_STRIDE);
                let column = |col: usize| columns[col];
                let sums = &mut sums[tile.start * SUMS_STRIDE + block.start..];
                // SAFETY: our caller has the instruction set. A packed row has room for `len` words, and a row that is
                // read in place has exactly that many.
                unsafe {
                    match tile.len() {
                        1 => add_dot_tile::<I, 1, FOURS>(sums, SUMS_STRIDE, row, column, len),
                        2 => add_dot_tile::<I, 2, FOURS>(sums, SUMS_STRIDE, row, column, len),
                        _ => add_dot_tile::<I, DOT_ROWS, FOURS>(sums, SUMS_STRIDE, row, column, len),
                    }
                }
            }
        }
    }
}

/// Computes `sums = x·weight` with the microkernel, for a few of the weight's rows at a time.
#[inline(always)]
unsafe fn by_panels<I: Isa>(sums: &mut [f32], x: View, weight: View, packing: &mut [u32]) {
    let rows = x.rows();
    let cols = weight.cols();
    let tile_width = I::LANES * I::VECTORS;
    let panel_len = PANEL_DEPTH * tile_width + 16;
    let block_rows = PANEL_DEPTH * per_word::<I>();
    let (packed_x, panels) = packing.split_at_mut(MAX_ROWS * PANEL_DEPTH);
    let tiles = rows.div_ceil(STRIP) * cols.div_ceil(tile_width);

    for inner in chunk_ranges(0..weight.rows(), block_rows) {
        let depth = inner.len().div_ceil(per_word::<I>());
        pack_rows::<I>(x.part(0..rows, inner.clone()), packed_x, PANEL_DEPTH, &mut []);
        // SAFETY: our caller has the instruction set.
        unsafe { pack::panels::<I>(weight.part(inner.clone(), 0..cols).n(), panels, panel_len, &mut []) };
        let later = inner.end..weight.rows().min(inner.end + block_rows);
        let mut ahead = BlockPrefetch::new(weight.part(later, 0..cols), tiles);
        for (tile_cols, panel) in chunk_ranges(0..cols, tile_width).zip(panels.chunks_exact(panel_len)) {
            let vectors = tile_cols.len().div_ceil(I::LANES);
            for tile_rows in chunk_ranges(0..rows, STRIP) {
                ahead.fetch_share();
                let height = tile_rows.len().next_multiple_of(2);
                let strip = &packed_x[tile_rows.start * PANEL_DEPTH..][..height * PANEL_DEPTH];
                let first = tile_rows.start * SUMS_STRIDE + tile_cols.start;
                let sums = &mut sums[first..][..(height - 1) * SUMS_STRIDE + vectors * I::LANES];
                let operands = TileOperands {
                    depth,
                    strip: strip.as_ptr(),
                    row_step: PANEL_DEPTH,
                    depth_step: 1,
                    panel: panel.as_ptr(),
                    panel_step: tile_width,
                    far: false,
                };
                let add = inner.start > 0;
                // SAFETY: the slices above hold all that a tile of this size touches.
                unsafe { microkernel::<I>([height, vectors], operands, sums.as_mut_ptr(), SUMS_STRIDE, add, None) };
            }
        }
    }
}
