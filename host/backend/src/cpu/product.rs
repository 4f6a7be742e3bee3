//! One thread's product, `sums (+)= a·b`, into f32 scratch.
//!
//! A block of `b` is packed once and stays in the second-level cache. Each strip of `a` is packed
//! into the first-level cache and swept across that block by a register tile.

use std::ops::Range;

use super::isa::{Isa, prefetch};
use super::pack::{self, DEPTH, ROWS, STRIP, per_word};
use super::view::{Factor, View};
use crate::{DType, pieces};

/// The most columns of `b` that are packed at once. It is a multiple of every tile's width.
pub const WIDTH: usize = 192;
/// The f32 values of scratch that a product needs.
pub const PACKING: usize = DEPTH * (WIDTH + ROWS);

/// Row `i` involves only the indices from `i + start` up to `i + end`.
#[derive(Clone, Copy)]
pub struct Band {
    pub start: isize,
    pub end: isize,
}

impl Band {
    /// The indices in `within` that any of `rows` involves, counted from its start.
    #[inline(always)]
    pub fn of(self, rows: &Range<usize>, within: &Range<usize>) -> Range<usize> {
        let clamp = |row: usize, by| row.saturating_add_signed(by).clamp(within.start, within.end) - within.start;
        clamp(rows.start, self.start)..clamp(rows.end - 1, self.end)
    }
}

#[derive(Clone, Copy)]
pub enum Mode {
    Set,
    Add,
    /// Only sums inside the band are wanted. The others are left unspecified.
    SetBand(Band),
    /// `a` is zero outside the band.
    AddFromBand(Band),
}

/// Where a product goes. It may write up to an even number of rows, and up to whole vectors
/// of columns.
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
}

type Product = unsafe fn(Sums, Factor, Factor, Mode, &mut [u32]);

/// The product for one processor.
#[derive(Clone, Copy)]
pub struct Multiplier {
    /// Columns of its register tile.
    pub tile_width: usize,
    of_any: Product,
    /// For bf16 by bf16 or by something coarser, where rounding to pairs loses nothing that matters.
    of_bf16: Product,
}

impl Multiplier {
    /// # Safety
    /// The processor must have both instruction sets.
    pub unsafe fn new<Any: Isa, Bf16: Isa>() -> Self {
        Self { tile_width: Any::LANES * Any::VECTORS, of_any: product::<Any>, of_bf16: product::<Bf16> }
    }

    pub fn run(&self, sums: Sums, a: Factor, b: Factor, mode: Mode, packing: &mut [f32]) {
        assert_eq!(a.shape()[1], b.shape()[0]);
        let run = match (a.view.dtype(), b.view.dtype()) {
            (DType::Bf16 | DType::Quantized(_), DType::Bf16) | (DType::Bf16, DType::Quantized(_)) => self.of_bf16,
            _ => self.of_any,
        };
        // SAFETY: `new` was promised the instruction sets.
        unsafe { run(sums, a, b, mode, bytemuck::cast_slice_mut(&mut packing[..PACKING])) }
    }
}

unsafe fn product<I: Isa>(sums: Sums, a: Factor, b: Factor, mode: Mode, packing: &mut [u32]) {
    let ([rows, inner], [_, cols]) = (a.shape(), b.shape());
    let (tile_width, per_word) = (I::LANES * I::VECTORS, per_word::<I>());
    let (panels, strip) = packing.split_at_mut(DEPTH * WIDTH);
    // Blocks of equal depth, so that the last is not too shallow to pay for its packing.
    let depth = inner.div_ceil(inner.div_ceil(DEPTH * per_word) * per_word).next_multiple_of(8);
    let panel_len = depth * tile_width;
    // Against a single panel, waiting for a strip would take as long as multiplying it.
    let streams = cols <= tile_width && !a.transposed && !a.view.dtype().is_quantized();

    for cols in pieces(0..cols, WIDTH) {
        // Several narrow blocks are packed at once, so that `a` is read in whole rows, as it is stored.
        let (block_len, block_depth) = (cols.len().div_ceil(tile_width) * panel_len, depth * per_word);
        for together in pieces(0..inner, panels.len() / block_len * block_depth) {
            for (inner, panels) in pieces(together.clone(), block_depth).zip(panels.chunks_exact_mut(block_len)) {
                let block = b.part(inner, cols.clone());
                // SAFETY: our caller has the instruction set.
                unsafe {
                    if block.view.dtype().is_quantized() {
                        I::compiled(
                            #[inline(always)]
                            || pack::quantized_panels::<I>(block, panels, panel_len, strip),
                        );
                    } else {
                        I::compiled(
                            #[inline(always)]
                            || pack::panels::<I>(block, panels, panel_len, strip),
                        );
                    }
                }
            }
            for rows in pieces(0..rows, STRIP) {
                for (inner, panels) in pieces(together.clone(), block_depth).zip(panels.chunks_exact(block_len)) {
                    let (wanted, nonzero) = match mode {
                        Mode::Set | Mode::Add => (0..cols.len(), 0..inner.len()),
                        Mode::SetBand(band) => (band.of(&rows, &cols), 0..inner.len()),
                        Mode::AddFromBand(band) => (0..cols.len(), band.of(&rows, &inner)),
                    };
                    if wanted.is_empty() || nonzero.is_empty() {
                        continue;
                    }
                    let (skipped, values) =
                        (nonzero.start / per_word, &mut sums.values[rows.start * sums.stride + cols.start..]);
                    let sweep = Sweep {
                        a: a.part(rows.clone(), inner.start + skipped * per_word..inner.start + nonzero.end),
                        panels: &panels[skipped * tile_width..],
                        panel_len,
                        cols: wanted,
                        sums: Sums { values, stride: sums.stride },
                        add: inner.start > 0 || matches!(mode, Mode::Add | Mode::AddFromBand(_)),
                    };
                    // SAFETY: our caller has the instruction set.
                    unsafe {
                        if streams {
                            I::compiled(
                                #[inline(always)]
                                || sweep.run::<I, true>(strip),
                            );
                        } else {
                            I::compiled(
                                #[inline(always)]
                                || sweep.run::<I, false>(strip),
                            );
                        }
                    }
                }
            }
        }
    }
}

/// Where the next strip of `a` lies.
#[derive(Clone, Copy)]
struct Ahead {
    start: *const u8,
    row_bytes: usize,
    /// Of each row, for every 32 words of depth.
    step_bytes: usize,
}

impl Ahead {
    #[inline(always)]
    fn of<I: Isa>(a: &View) -> Self {
        let (start, row_bytes) = (a.address(STRIP, 0).cast_const(), a.address(1, 0).addr() - a.address(0, 0).addr());
        Self { start, row_bytes, step_bytes: 32 * per_word::<I>() * a.dtype().size() }
    }

    /// For the `four`th four words of depth.
    #[inline(always)]
    fn fetch(self, four: usize) {
        let place = self.start.wrapping_add(four % 8 * self.row_bytes + four / 8 * self.step_bytes);
        prefetch(place);
        prefetch(place.wrapping_add(self.step_bytes / 2));
    }
}

/// One strip of `a` against a packed block of `b`.
struct Sweep<'a> {
    a: Factor<'a>,
    panels: &'a [u32],
    panel_len: usize,
    cols: Range<usize>,
    sums: Sums<'a>,
    add: bool,
}

impl Sweep<'_> {
    /// If it `STREAMS`, the tile fetches the next strip as it goes. Otherwise packing does, all at once.
    #[inline(always)]
    unsafe fn run<I: Isa, const STREAMS: bool>(self, strip: &mut [u32]) {
        let ([rows, inner], tile_width) = (self.a.shape(), I::LANES * I::VECTORS);
        let (depth, rows, stride) = (inner.div_ceil(per_word::<I>()), rows.next_multiple_of(2), self.sums.stride);
        assert!(depth <= DEPTH && strip.len() >= STRIP * DEPTH);
        if !STREAMS && self.a.view.dtype().is_quantized() {
            // SAFETY: our caller has the instruction set.
            unsafe {
                I::compiled(
                    #[inline(always)]
                    || pack::quantized_strip::<I>(self.a, strip),
                );
            }
        } else {
            pack::strip::<I>(self.a, strip, !STREAMS);
        }

        let ahead = if STREAMS { Some(Ahead::of::<I>(&self.a.view)) } else { None };
        for panel in self.cols.start / tile_width..self.cols.end.div_ceil(tile_width) {
            let vectors = (self.cols.end - panel * tile_width).div_ceil(I::LANES).min(I::VECTORS);
            let b = &self.panels[panel * self.panel_len..][..depth * tile_width];
            let sums = &mut self.sums.values[panel * tile_width..][..(rows - 1) * stride + vectors * I::LANES];
            macro_rules! tiles {
                ($(($rows:literal, $vectors:literal))*) => {
                    match (rows, vectors) {
                        // SAFETY: the slices above hold all that a tile of this size touches.
                        $(($rows, $vectors) if $vectors <= I::VECTORS => unsafe {
                            tile::<I, $rows, $vectors>(depth, strip.as_ptr(), b.as_ptr(), sums.as_mut_ptr(), stride, self.add, ahead)
                        },)*
                        _ => unreachable!("a strip has at most {STRIP} rows"),
                    }
                };
            }
            tiles!((6, 4)(6, 3)(6, 2)(6, 1)(4, 4)(4, 3)(4, 2)(4, 1)(2, 4)(2, 3)(2, 2)(2, 1));
        }
    }
}

/// The inner loop: `R` rows by `V` vectors of sums stay in registers for all of `depth`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn tile<I: Isa, const R: usize, const V: usize>(
    depth: usize,
    strip: *const u32,
    panel: *const u32,
    sums: *mut f32,
    stride: usize,
    add: bool,
    ahead: Option<Ahead>,
) {
    // SAFETY: our caller has the instruction set, and has checked the extent of all three pointers.
    unsafe {
        let mut held = [[I::splat(0); V]; R];
        if add {
            for r in 0..R {
                for v in 0..V {
                    held[r][v] = sums.add(r * stride + v * I::LANES).cast::<I::Vector>().read_unaligned();
                }
            }
        }
        macro_rules! step {
            ($at:expr) => {
                let b = panel.add($at * I::LANES * I::VECTORS).cast::<[I::Vector; V]>().read_unaligned();
                for r in 0..R {
                    let a = I::splat(*strip.add(r * DEPTH + $at));
                    for v in 0..V {
                        held[r][v] = I::multiply_add(held[r][v], a, b[v]);
                    }
                }
            };
        }
        for four in 0..depth / 4 {
            if let Some(ahead) = ahead {
                ahead.fetch(four);
            }
            step!(4 * four);
            step!(4 * four + 1);
            step!(4 * four + 2);
            step!(4 * four + 3);
        }
        for at in depth / 4 * 4..depth {
            step!(at);
        }
        for r in 0..R {
            for v in 0..V {
                sums.add(r * stride + v * I::LANES).cast::<I::Vector>().write_unaligned(held[r][v]);
            }
        }
    }
}
