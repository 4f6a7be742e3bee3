//! The factors of attention's products, in the order that the register tile reads.
//!
//! A task holds some heads' vectors across the lanes of its panels, and other vectors pass by as rows. Scores are
//! then `[passing][held]`, so a softmax never sums across lanes, and its weights are a panel as they stand.
//!
//! # Safety
//! Every unsafe function here needs a processor with the instruction set `I`.

use std::ops::Range;

use super::isa::{Isa, Line};
use super::pack::{STRIP, pair, per_word, to_words};
use super::tile::{Factors, tiles};
use super::view::{Element, View, convert, with_element};
use crate::chunk_ranges;

/// The held vectors in a panel.
pub const fn width<I: Isa>() -> usize {
    (I::LANES * I::VECTORS).next_multiple_of(16)
}

/// The vectors of the heads that share a key head. Number `n` is head `n % group` of token `n / group`.
#[derive(Clone, Copy)]
pub struct Vectors<'a> {
    view: View<'a>, // [tokens, group · dim]
    pub group: usize,
    pub dim: usize,
}

impl<'a> Vectors<'a> {
    pub fn new(view: View<'a>, dim: usize) -> Self {
        Self { view, group: view.cols() / dim, dim }
    }

    /// `dim`, up to whole lines.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.dim.next_multiple_of(16)
    }

    /// The row and the first column of each of `some`.
    #[inline(always)]
    fn places(&self, some: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let mut next = (some.start / self.group, some.start % self.group * self.dim);
        let Self { view, dim, group } = *self;
        some.map(move |_| {
            let place = next;
            next = if place.1 + dim < group * dim { (place.0, place.1 + dim) } else { (place.0 + 1, 0) };
            view.prefetch(place.0 + 8, place.1, dim);
            place
        })
    }

    /// Vectors lie `stride` apart in `into`.
    #[inline(always)]
    pub fn load(&self, some: Range<usize>, into: &mut [f32], stride: usize) {
        for ((row, col), into) in self.places(some).zip(into.chunks_mut(stride)) {
            self.view.load(row, col, &mut into[..self.dim]);
        }
    }

    #[inline(always)]
    pub fn store(&self, some: Range<usize>, from: &[f32], stride: usize) {
        for ((row, col), from) in self.places(some).zip(from.chunks(stride)) {
            self.view.store(row, col, &from[..self.dim]);
        }
    }

    /// Packs a row of words for each of `some`, and rows of zeros up to a multiple of eight.
    #[inline(always)]
    fn pack_rows<I: Isa>(&self, some: Range<usize>, words: &mut [u32]) {
        let len = self.stride() / per_word::<I>();
        words[some.len() * len..some.len().next_multiple_of(8) * len].fill(0);
        with_element!(self.view, E => for ((row, col), words) in self.places(some).zip(words.chunks_exact_mut(len)) {
            to_words::<I, E>(self.view.run(row, col, self.dim), words);
        });
    }

    /// Packs a row of words for each two of `some`.
    #[inline(always)]
    fn pack_pairs(&self, some: Range<usize>, words: &mut [u32]) {
        let mut places = self.places(some);
        let mut rows = words.chunks_exact_mut(self.stride());
        with_element!(self.view, E => while let (Some((row, col)), Some(words)) = (places.next(), rows.next()) {
            let low = self.view.run::<E>(row, col, self.dim);
            match places.next() {
                Some((row, col)) => convert(words, low, self.view.run(row, col, self.dim), pair),
                None => convert(words, low, low, |low, _| low.to_bf16_bits()),
            }
        });
    }
}

/// Packs `some` as a panel `[dim][width]`.
pub unsafe fn hold<I: Isa>(vectors: Vectors, some: Range<usize>, panel: &mut [f32], staging: &mut [f32]) {
    let len = vectors.stride() / per_word::<I>();
    let staging = bytemuck::cast_slice_mut(staging);
    // SAFETY: our caller has the instruction set.
    unsafe {
        I::compiled(
            #[inline(always)]
            || {
                let count = some.len();
                vectors.pack_rows::<I>(some, staging);
                staging[count * len..count.next_multiple_of(16) * len].fill(0);
                let shape = [count.next_multiple_of(16), len];
                transpose::<I>(staging, len, shape, bytemuck::cast_slice_mut(panel), width::<I>());
            },
        );
    }
}

/// Stores `sums`, which are `[dim][width]`, as `some`, each times its lane of `scales`.
pub unsafe fn release<I: Isa>(vectors: Vectors, some: Range<usize>, sums: &[f32], scales: &[f32], staging: &mut [f32]) {
    let stride = vectors.stride();
    // SAFETY: our caller has the instruction set.
    unsafe {
        I::compiled(
            #[inline(always)]
            || {
                let from = bytemuck::cast_slice(sums);
                let shape = [stride, some.len().next_multiple_of(8)];
                transpose::<I>(from, width::<I>(), shape, bytemuck::cast_slice_mut(staging), stride);
                for (vector, scale) in staging.chunks_exact_mut(stride).zip(&scales[..some.len()]) {
                    vector.iter_mut().for_each(|value| *value *= scale);
                }
                vectors.store(some, staging, stride);
            },
        );
    }
}

/// `rows` and `cols` are multiples of eight.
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

/// Vectors that pass by, packed for both of their products.
pub struct Passing<'a> {
    /// The number of the first.
    start: usize,
    dim: usize,
    stride: usize,
    rows: &'a [u32],
    /// The same, with two vectors in each word if the instructions take pairs.
    pairs: &'a [u32],
}

impl<'a> Passing<'a> {
    /// `room` takes `stride` values for each vector, up to a multiple of eight of them.
    pub unsafe fn pack<I: Isa>(vectors: Vectors, some: Range<usize>, room: &'a mut [f32]) -> Self {
        let words = bytemuck::cast_slice_mut(room);
        let stride = vectors.stride();
        let start = some.start;
        let (rows, pairs) = words.split_at_mut(some.len().next_multiple_of(8) * stride / per_word::<I>());
        // SAFETY: our caller has the instruction set.
        unsafe {
            I::compiled(
                #[inline(always)]
                || {
                    vectors.pack_rows::<I>(some.clone(), rows);
                    if I::PAIRS {
                        vectors.pack_pairs(some, pairs);
                    }
                },
            );
        }
        Self { start, dim: vectors.dim, stride, rows, pairs: if I::PAIRS { pairs } else { rows } }
    }

    /// `scores = passing·heldᵀ`, for `some` and an even number of rows.
    #[inline(always)]
    pub unsafe fn score<I: Isa>(&self, some: &Range<usize>, held: &[f32], lanes: usize, scores: &mut [f32]) {
        let len = self.stride / per_word::<I>();
        let depth = self.dim.div_ceil(per_word::<I>());
        let rows = &self.rows[(some.start - self.start) * len..];
        // SAFETY: our caller has the instruction set.
        unsafe { multiply::<I>(scores, [some.len(), depth, lanes], rows, [len, 1], held, false) }
    }

    /// `sums += passingᵀ·weights`, where `some` starts an even number of vectors in.
    #[inline(always)]
    pub unsafe fn mix<I: Isa>(&self, some: &Range<usize>, weights: &[f32], lanes: usize, sums: &mut [f32]) {
        let pairs = &self.pairs[(some.start - self.start) / per_word::<I>() * self.stride..];
        let shape = [self.dim, some.len().div_ceil(per_word::<I>()), lanes];
        // SAFETY: our caller has the instruction set.
        unsafe { multiply::<I>(sums, shape, pairs, [1, self.stride], weights, true) }
    }
}

/// `sums (+)= a·panel`, where `steps` lead to the next row of `a` and to its next word of depth.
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
    let width = width::<I>();
    let rows = rows.next_multiple_of(2);
    let lanes = lanes.next_multiple_of(16);
    assert!(lanes <= width && rows * width <= sums.len() && depth * width <= panel.len());
    assert!((rows - 1) * row_step + (depth - 1) * depth_step < a.len());
    // SAFETY: our caller has the instruction set, and all that the tiles touch was just checked.
    unsafe {
        I::compiled(
            #[inline(always)]
            || {
                for lanes in chunk_ranges(0..lanes, I::LANES * I::VECTORS) {
                    for rows in chunk_ranges(0..rows, STRIP) {
                        let strip = a.as_ptr().add(rows.start * row_step);
                        let panel = panel.as_ptr().add(lanes.start);
                        let factors = Factors {
                            depth,
                            strip,
                            row_step,
                            depth_step,
                            panel: panel.cast(),
                            panel_step: width,
                            far: false,
                        };
                        let sums = sums.as_mut_ptr().add(rows.start * width + lanes.start);
                        tiles::<I>([rows.len(), lanes.len() / I::LANES], factors, sums, width, add, None);
                    }
                }
            },
        );
    }
}

/// Turns the first `rows` rows of `N` blocks of scores into panels of weights, in one line of lanes.
#[inline(always)]
pub unsafe fn weigh<I: Isa, const N: usize>(
    blocks: [&mut [f32]; N],
    rows: usize,
    line: usize,
    mut weights: impl FnMut(usize, [Line; N]) -> [Line; N],
) {
    let across = width::<I>() / 16;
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
