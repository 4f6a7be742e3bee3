//! One thread's GEMM, `sums (+)= Σ a·b`, into f32 scratch.
//!
//! The terms lie end to end along the inner dimension, so LoRA's term is computed in the same pass as the weight's. A
//! block of `b` is packed once, as *panels* of one register tile's width, and stays in the L2 cache. Each *strip* of a
//! few rows of `a` is packed into the L1 cache, and the microkernel sweeps it across those panels.

use std::ops::Range;

use super::isa::Isa;
use super::microkernel::{StripPrefetch, TileOperands, microkernel};
use super::pack::{self, DEPTH, STAGING_ROWS, STRIP, per_word};
use super::view::OperandView;
use crate::chunk_ranges;

/// The most columns of `b` that are packed at once. It is a multiple of every tile's width.
pub const BLOCK_COLS: usize = 192;
/// Transposing writes up to this many words past a block's depth.
const OVERRUN: usize = 8;
/// The number of words that hold the packed panels of `b`.
const PANELS: usize = (DEPTH + OVERRUN) * BLOCK_COLS;
/// The number of f32 values of scratch that a GEMM needs for packing.
pub const PACKING_LEN: usize = PANELS + STAGING_ROWS * DEPTH;

/// The operands `(a, b)` of one product in a sum.
pub type Term<'a> = (OperandView<'a>, OperandView<'a>);

/// A diagonal band of a matrix, in which row `i` has the columns from `i + start` up to `i + end`.
#[derive(Clone, Copy)]
pub struct Band {
    pub start: isize,
    pub end: isize,
}

impl Band {
    /// Returns the columns in `within` that any of `rows` has, counted from the start of `within`.
    #[inline(always)]
    pub fn of(self, rows: &Range<usize>, within: &Range<usize>) -> Range<usize> {
        let clamp = |row: usize, by| row.saturating_add_signed(by).clamp(within.start, within.end) - within.start;
        clamp(rows.start, self.start)..clamp(rows.end - 1, self.end)
    }
}

/// A callback that takes some rows whose sums are complete, while they are still in the cache.
pub type Epilogue<'a> = &'a mut dyn FnMut(Range<usize>, &mut [f32]);

/// What a GEMM does with its sums.
pub enum Mode<'a> {
    /// The sums overwrite the accumulator.
    Set,
    /// The sums are added to the accumulator.
    Add,
    /// The sums go to the callback, and are not left in the accumulator. There are at most `BLOCK_COLS` columns.
    Epilogue(Epilogue<'a>),
    /// Like `Set`, but only the sums inside the band are wanted. The others are left unspecified.
    SetBand(Band),
    /// Like `Add`, for an `a` that is zero outside the band.
    AddFromBand(Band),
}

/// The f32 matrix that a GEMM writes. It must have room for an even number of rows, and for whole vectors of columns.
pub struct Accumulator<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
}

/// Calls `visit(term, inner, offset)` for each term that has a part in `words`, a range of the packed inner dimension.
/// `inner` is that part in the term's own indices, and `offset` is where it begins within `words`.
#[inline(always)]
fn for_each_segment<'a, I: Isa>(
    terms: &[Term<'a>],
    words: &Range<usize>,
    mut visit: impl FnMut(&Term<'a>, Range<usize>, usize),
) {
    let mut start = 0;
    for term in terms {
        let inner = term.0.shape()[1];
        let per_word = per_word::<I>();
        let first = words.start.max(start);
        let end = words.end.min(start + inner.div_ceil(per_word));
        if first < end {
            visit(term, (first - start) * per_word..inner.min((end - start) * per_word), first - words.start);
        }
        start += inner.div_ceil(per_word);
    }
}

/// Computes `Σ a·b` over `terms` with the microkernel, into `sums` as `mode` says.
///
/// # Safety
/// The processor must have the instruction set.
pub unsafe fn gemm<I: Isa>(sums: Accumulator, terms: &[Term], mut mode: Mode, packing: &mut [u32]) {
    let (a, b) = terms[0];
    let tile_width = I::LANES * I::VECTORS;
    let per_word = per_word::<I>();
    let rows = a.shape()[0];
    let cols = b.shape()[1];
    let (panels, strip) = packing.split_at_mut(PANELS);
    let words: usize = terms.iter().map(|(a, _)| a.shape()[1].div_ceil(per_word)).sum();
    // The blocks have equal depth, so that the last is not too shallow to pay for its packing.
    let depth = words.div_ceil(words.div_ceil(DEPTH)).next_multiple_of(16);
    let panel_len = (depth + OVERRUN) * tile_width;
    // Against a single panel, waiting for a strip would take as long as multiplying it, so the two overlap.
    let interleave_prefetch = cols <= tile_width && !a.transposed && !a.view.dtype().is_quantized();

    for cols in chunk_ranges(0..cols, BLOCK_COLS) {
        // Several narrow blocks are packed at once, so that `a` is read in whole rows, as it is stored.
        let block_len = cols.len().div_ceil(tile_width) * panel_len;
        for packed_words in chunk_ranges(0..words, PANELS / block_len * depth) {
            for (block, panels) in chunk_ranges(packed_words.clone(), depth).zip(panels.chunks_exact_mut(block_len)) {
                for_each_segment::<I>(terms, &block, |(_, b), inner, place| {
                    let b = b.part(inner, cols.clone());
                    let panels = &mut panels[place * tile_width..];
                    // SAFETY: our caller has the instruction set.
                    unsafe { pack::panels::<I>(b, panels, panel_len, strip) };
                });
            }
            // If one pass completes the sums and the epilogue takes them, all strips can reuse the same few rows.
            let row_step =
                if matches!(mode, Mode::Epilogue(_)) && packed_words.len() == words { 0 } else { sums.stride };
            for rows in chunk_ranges(0..rows, STRIP) {
                let values = &mut sums.values[rows.start * row_step + cols.start..];
                for (block, panels) in chunk_ranges(packed_words.clone(), depth).zip(panels.chunks_exact(block_len)) {
                    let (wanted, nonzero) = match mode {
                        Mode::Set | Mode::Add | Mode::Epilogue(_) => (0..cols.len(), 0..block.len()),
                        Mode::SetBand(band) => (band.of(&rows, &cols), 0..block.len()),
                        Mode::AddFromBand(band) => {
                            let inner = band.of(&rows, &(block.start * per_word..block.end * per_word));
                            (0..cols.len(), inner.start / per_word..inner.end.div_ceil(per_word))
                        }
                    };
                    if wanted.is_empty() || nonzero.is_empty() {
                        continue;
                    }
                    let sweep = StripSweep {
                        terms,
                        rows: rows.clone(),
                        words: block.start + nonzero.start..block.start + nonzero.end,
                        panels: &panels[nonzero.start * tile_width..],
                        panel_len,
                        cols: wanted,
                        sums: Accumulator { values, stride: sums.stride },
                        add: block.start > 0 || matches!(mode, Mode::Add | Mode::AddFromBand(_)),
                    };
                    // SAFETY: our caller has the instruction set.
                    unsafe {
                        if interleave_prefetch {
                            I::with_features(
                                #[inline(always)]
                                || sweep.run::<I, true>(strip),
                            );
                        } else {
                            I::with_features(
                                #[inline(always)]
                                || sweep.run::<I, false>(strip),
                            );
                        }
                    }
                }
                if let Mode::Epilogue(epilogue) = &mut mode
                    && packed_words.end == words
                {
                    epilogue(rows, values);
                }
            }
        }
    }
}

/// One strip of `a` against a packed block of `b`.
struct StripSweep<'a> {
    terms: &'a [Term<'a>],
    rows: Range<usize>,
    words: Range<usize>,
    panels: &'a [u32],
    panel_len: usize,
    cols: Range<usize>,
    sums: Accumulator<'a>,
    add: bool,
}

impl StripSweep<'_> {
    /// Packs the strip, and multiplies it by each panel. With `INTERLEAVE_PREFETCH`, the microkernel prefetches the
    /// next strip as it goes. Otherwise packing prefetches all of it at once.
    #[inline(always)]
    unsafe fn run<I: Isa, const INTERLEAVE_PREFETCH: bool>(self, strip: &mut [u32]) {
        let depth = self.words.len();
        let rows = self.rows.len().next_multiple_of(2);
        let stride = self.sums.stride;
        let tile_width = I::LANES * I::VECTORS;
        let mut ahead = StripPrefetch::NOWHERE;
        assert!(depth <= DEPTH && strip.len() >= STRIP * DEPTH);
        for_each_segment::<I>(
            self.terms,
            &self.words,
            #[inline(always)]
            |(a, _), inner, place| {
                let a = a.part(self.rows.clone(), inner);
                if INTERLEAVE_PREFETCH && place == 0 {
                    ahead = StripPrefetch::of::<I>(&a.view);
                }
                // SAFETY: our caller has the instruction set.
                unsafe { pack::strip::<I>(a, &mut strip[place..], !INTERLEAVE_PREFETCH) };
            },
        );

        let ahead = INTERLEAVE_PREFETCH.then_some(ahead);
        for panel in self.cols.start / tile_width..self.cols.end.div_ceil(tile_width) {
            let vectors = (self.cols.end - panel * tile_width).div_ceil(I::LANES).min(I::VECTORS);
            let b = &self.panels[panel * self.panel_len..][..depth * tile_width];
            let sums = &mut self.sums.values[panel * tile_width..][..(rows - 1) * stride + vectors * I::LANES];
            let strip = strip.as_ptr();
            let panel = b.as_ptr();
            let operands =
                TileOperands { depth, strip, row_step: DEPTH, depth_step: 1, panel, panel_step: tile_width, far: true };
            // SAFETY: the slices above hold all that a tile of this size touches.
            unsafe { microkernel::<I>([rows, vectors], operands, sums.as_mut_ptr(), stride, self.add, ahead) };
        }
    }
}
