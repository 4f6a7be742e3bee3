//! Packs and multiplies the operands of flash attention's GEMMs, in the order that the microkernel reads.
//!
//! A task's resident vectors lie across the lanes of its panels, and the streamed vectors are rows. Scores are then
//! `[streamed][resident]`, so a softmax never sums across lanes, and its weights are a panel as they stand.
//!
//! # Safety
//! Every unsafe function here that is generic over `I` needs a processor with that instruction set.

use std::ops::{Deref, Range};

use super::element::{Element, pair, with_element, zip_map};
use super::isa::{Isa, Line};
use super::microkernel::{TileOperands, microkernel};
use super::pack::{STRIP, per_word, to_words};
use super::view::{RawMatrix, SharedViewMut, View};
use crate::chunk_ranges;

/// Returns the number of resident vectors in a panel.
pub const fn panel_width<I: Isa>() -> usize {
    (I::LANES * I::VECTORS).next_multiple_of(16)
}

/// The vectors of the heads that share a KV head. Vector `n` is head `n % group` of token `n / group`.
#[derive(Clone, Copy)]
pub struct HeadVectors<V> {
    view: V, // [tokens, group · dim]
    pub group: usize,
    pub dim: usize,
}

impl<V: Deref<Target = RawMatrix> + Copy> HeadVectors<V> {
    pub fn new(view: V, dim: usize) -> Self {
        Self { view, group: view.cols() / dim, dim }
    }

    /// Returns `dim`, rounded up to whole cache lines.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.dim.next_multiple_of(16)
    }

    /// Yields the row and the first column of each vector in `range`, and prefetches the rows ahead.
    #[inline(always)]
    fn places(&self, range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let mut next = (range.start / self.group, range.start % self.group * self.dim);
        let Self { view, dim, group } = *self;
        range.map(move |_| {
            let place = next;
            next = if place.1 + dim < group * dim { (place.0, place.1 + dim) } else { (place.0 + 1, 0) };
            view.prefetch(place.0 + 8, place.1, dim);
            place
        })
    }
}

impl HeadVectors<SharedViewMut<'_>> {
    /// Writes the vectors in `range`, which lie `stride` values apart in `from`.
    ///
    /// # Safety
    /// Nothing else may touch those vectors.
    #[inline(always)]
    pub unsafe fn store(&self, range: Range<usize>, from: &[f32], stride: usize) {
        for ((row, col), from) in self.places(range).zip(from.chunks(stride)) {
            // SAFETY: these are the elements of one of the vectors that our caller owns.
            unsafe { self.view.store(row, col, &from[..self.dim]) };
        }
    }
}

impl HeadVectors<View<'_>> {
    /// Reads the vectors in `range` as f32, and lays them `stride` values apart in `into`.
    #[inline(always)]
    pub fn load(&self, range: Range<usize>, into: &mut [f32], stride: usize) {
        for ((row, col), into) in self.places(range).zip(into.chunks_mut(stride)) {
            self.view.load(row, col, &mut into[..self.dim]);
        }
    }

    /// Packs a row of words for each vector in `range`, and then rows of zeros up to a multiple of eight.
    #[inline(always)]
    fn pack_rows<I: Isa>(&self, range: Range<usize>, words: &mut [u32]) {
        let len = self.stride() / per_word::<I>();
        words[range.len() * len..range.len().next_multiple_of(8) * len].fill(0);
        with_element!(self.view, E => for ((row, col), words) in self.places(range).zip(words.chunks_exact_mut(len)) {
            to_words::<I, E>(self.view.row_slice(row, col, self.dim), words);
        });
    }

    /// Packs a row of words for each two vectors in `range`.
    #[inline(always)]
    fn pack_pairs(&self, range: Range<usize>, words: &mut [u32]) {
        let mut places = self.places(range);
        let mut rows = words.chunks_exact_mut(self.stride());
        with_element!(self.view, E => while let (Some((row, col)), Some(words)) = (places.next(), rows.next()) {
            let low = self.view.row_slice::<E>(row, col, self.dim);
            match places.next() {
                Some((row, col)) => zip_map(words, low, self.view.row_slice(row, col, self.dim), pair),
                None => zip_map(words, low, low, |low, _| low.to_bf16_bits()),
            }
        });
    }
}

/// Packs the vectors in `range` as a panel `[dim][panel_width]`.
pub unsafe fn pack_resident<I: Isa>(
    vectors: HeadVectors<View>,
    range: Range<usize>,
    panel: &mut [f32],
    staging: &mut [f32],
) {
    let len = vectors.stride() / per_word::<I>();
    let staging = bytemuck::cast_slice_mut(staging);
    // SAFETY: our caller has the instruction set.
    unsafe {
        I::with_features(
            #[inline(always)]
            || {
                let count = range.len();
                vectors.pack_rows::<I>(range, staging);
                staging[count * len..count.next_multiple_of(16) * len].fill(0);
                let shape = [count.next_multiple_of(16), len];
                transpose::<I>(staging, len, shape, bytemuck::cast_slice_mut(panel), panel_width::<I>());
            },
        );
    }
}

/// Writes the vectors in `range` from `sums`, which is a panel `[dim][panel_width]`. Each vector is first multiplied
/// by its entry of `scales`.
///
/// # Safety
/// The processor must have the instruction set, and nothing else may touch those vectors.
pub unsafe fn store_resident<I: Isa>(
    vectors: HeadVectors<SharedViewMut>,
    range: Range<usize>,
    sums: &[f32],
    scales: &[f32],
    staging: &mut [f32],
) {
    let stride = vectors.stride();
    // SAFETY: our caller has the instruction set, and owns the vectors in `range`.
    unsafe {
        I::with_features(
            #[inline(always)]
            || {
                let from = bytemuck::cast_slice(sums);
                let shape = [stride, range.len().next_multiple_of(8)];
                transpose::<I>(from, panel_width::<I>(), shape, bytemuck::cast_slice_mut(staging), stride);
                for (vector, scale) in staging.chunks_exact_mut(stride).zip(&scales[..range.len()]) {
                    vector.iter_mut().for_each(|value| *value *= scale);
                }
                vectors.store(range, staging, stride);
            },
        );
    }
}

/// Transposes a matrix of words whose `rows` and `cols` are multiples of eight.
#[inline(always)]
unsafe fn transpose<I: Isa>(from: &[u32], from_stride: usize, [rows, cols]: [usize; 2], to: &mut [u32], stride: usize) {
    for row in (0..rows).step_by(8) {
        for col in (0..cols).step_by(8) {
            let from = &from[row * from_stride + col..][..7 * from_stride + 8];
            let to = &mut to[col * stride + row..][..7 * stride + 8];
            // SAFETY: both slices hold eight rows of eight words, and our caller has the instruction set.
            unsafe { I::transpose(from.as_ptr(), from_stride, to.as_mut_ptr(), stride) };
        }
    }
}

/// A block of streamed vectors, packed for both of the GEMMs that read it.
pub struct StreamedBlock<'a> {
    /// The number of the block's first vector.
    start: usize,
    dim: usize,
    stride: usize,
    /// A row of words for each vector.
    rows: &'a [u32],
    /// A row of words for each two vectors if the instructions take pairs, and otherwise the same as `rows`.
    pairs: &'a [u32],
}

impl<'a> StreamedBlock<'a> {
    /// Packs the vectors in `range`. `staging` needs `stride` values for each, with their number rounded up to a
    /// multiple of eight.
    pub unsafe fn pack<I: Isa>(vectors: HeadVectors<View>, range: Range<usize>, staging: &'a mut [f32]) -> Self {
        let words = bytemuck::cast_slice_mut(staging);
        let stride = vectors.stride();
        let start = range.start;
        let (rows, pairs) = words.split_at_mut(range.len().next_multiple_of(8) * stride / per_word::<I>());
        // SAFETY: our caller has the instruction set.
        unsafe {
            I::with_features(
                #[inline(always)]
                || {
                    vectors.pack_rows::<I>(range.clone(), rows);
                    if I::PAIRS {
                        vectors.pack_pairs(range, pairs);
                    }
                },
            );
        }
        Self { start, dim: vectors.dim, stride, rows, pairs: if I::PAIRS { pairs } else { rows } }
    }

    /// Computes `scores = streamed·residentᵀ` for the vectors in `range`, rounded up to an even number.
    #[inline(always)]
    pub unsafe fn score<I: Isa>(&self, range: &Range<usize>, resident: &[f32], lanes: usize, scores: &mut [f32]) {
        let len = self.stride / per_word::<I>();
        let depth = self.dim.div_ceil(per_word::<I>());
        let rows = &self.rows[(range.start - self.start) * len..];
        // SAFETY: our caller has the instruction set.
        unsafe { multiply::<I>(scores, [range.len(), depth, lanes], rows, [len, 1], resident, false) }
    }

    /// Computes `sums += streamedᵀ·weights`. `range` must start an even number of vectors into the block.
    #[inline(always)]
    pub unsafe fn accumulate<I: Isa>(&self, range: &Range<usize>, weights: &[f32], lanes: usize, sums: &mut [f32]) {
        let pairs = &self.pairs[(range.start - self.start) / per_word::<I>() * self.stride..];
        let shape = [self.dim, range.len().div_ceil(per_word::<I>()), lanes];
        // SAFETY: our caller has the instruction set.
        unsafe { multiply::<I>(sums, shape, pairs, [1, self.stride], weights, true) }
    }
}

/// Computes `sums (+)= a·panel`. `steps` lead to the next row of `a`, and to its next word of depth.
unsafe fn multiply<I: Isa>(
    sums: &mut [f32],
    shape: [usize; 3],
    a: &[u32],
    steps: [usize; 2],
    panel: &[f32],
    add: bool,
) {
    let [rows, depth, lanes] = shape;
    let [row_step, depth_step] = steps;
    let panel_width = panel_width::<I>();
    let rows = rows.next_multiple_of(2);
    let lanes = lanes.next_multiple_of(16);
    assert!(lanes <= panel_width && rows * panel_width <= sums.len() && depth * panel_width <= panel.len());
    assert!((rows - 1) * row_step + (depth - 1) * depth_step < a.len());
    // SAFETY: our caller has the instruction set, and all that the tiles touch was just checked.
    unsafe {
        I::with_features(
            #[inline(always)]
            || {
                for lanes in chunk_ranges(0..lanes, I::LANES * I::VECTORS) {
                    for rows in chunk_ranges(0..rows, STRIP) {
                        let strip = a.as_ptr().add(rows.start * row_step);
                        let panel = panel.as_ptr().add(lanes.start);
                        let operands = TileOperands {
                            depth,
                            strip,
                            row_step,
                            depth_step,
                            panel: panel.cast(),
                            panel_step: panel_width,
                            far: false,
                        };
                        let sums = sums.as_mut_ptr().add(rows.start * panel_width + lanes.start);
                        microkernel::<I>([rows.len(), lanes.len() / I::LANES], operands, sums, panel_width, add, None);
                    }
                }
            },
        );
    }
}

/// Turns the first `rows` rows of `N` blocks of scores into packed panels of weights, in place, for one line of lanes.
/// `weights(row, lines)` maps a line of each block.
#[inline(always)]
pub unsafe fn scores_to_weights<I: Isa, const N: usize>(
    blocks: [&mut [f32]; N],
    rows: usize,
    line: usize,
    mut weights: impl FnMut(usize, [Line; N]) -> [Line; N],
) {
    let across = panel_width::<I>() / 16;
    let mut blocks = blocks.map(|block| &mut block.as_chunks_mut::<16>().0[line..]);
    for at in 0..rows.div_ceil(per_word::<I>()) {
        let row = at * per_word::<I>();
        let mut words = weights(row, std::array::from_fn(|n| blocks[n][row * across]));
        if I::PAIRS {
            let high = weights(row + 1, std::array::from_fn(|n| blocks[n][(row + 1) * across]));
            for n in 0..N {
                // SAFETY: our caller has the instruction set.
                words[n] = unsafe { I::pairs(words[n], high[n]) };
            }
        }
        for (block, words) in blocks.iter_mut().zip(words) {
            block[at * across] = words;
        }
    }
}
