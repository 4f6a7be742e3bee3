//! The GEMM microkernel: the inner loop, which keeps a tile of sums in registers.

use super::isa::{Isa, prefetch, prefetch_l1};
use super::pack::{STRIP, per_word};
use super::view::View;

/// How many words of depth ahead a panel is prefetched into the L1 cache.
const PREFETCH_DISTANCE: usize = 8;

/// The location of the next strip of `a`, which the microkernel prefetches while it multiplies this one.
#[derive(Clone, Copy)]
pub struct StripPrefetch {
    start: *const u8,
    row_bytes: usize,
    /// The bytes of each row that hold 32 words of depth.
    step_bytes: usize,
}

impl StripPrefetch {
    pub const NOWHERE: Self = Self { start: std::ptr::null(), row_bytes: 0, step_bytes: 0 };

    /// Locates the strip that follows the strip `a`.
    #[inline(always)]
    pub fn of<I: Isa>(a: &View) -> Self {
        let start = a.address(STRIP, 0).cast_const();
        let row_bytes = a.address(1, 0).addr() - a.address(0, 0).addr();
        Self { start, row_bytes, step_bytes: 32 * per_word::<I>() * a.dtype().size() }
    }

    /// Issues the prefetches that belong to the `four`-th group of four words of depth.
    #[inline(always)]
    fn fetch(self, four: usize) {
        let place = self.start.wrapping_add(four % 8 * self.row_bytes + four / 8 * self.step_bytes);
        prefetch(place);
        prefetch(place.wrapping_add(self.step_bytes / 2));
    }
}

/// The microkernel's operands: a strip of some rows of `depth` words, and `depth` rows of a panel. Steps are in words.
#[derive(Clone, Copy)]
pub struct TileOperands {
    pub depth: usize,
    pub strip: *const u32,
    pub row_step: usize,
    pub depth_step: usize,
    pub panel: *const u32,
    pub panel_step: usize,
    /// Whether the panel lies beyond the L1 cache, and so is worth prefetching.
    pub far: bool,
}

/// Multiplies a strip by a panel, for a tile whose `size` is an even number of rows and a number of vectors.
///
/// # Safety
/// The processor must have the instruction set, and the pointers must hold all that a tile of this size touches.
#[inline(always)]
pub unsafe fn microkernel<I: Isa>(
    size: [usize; 2],
    operands: TileOperands,
    sums: *mut f32,
    stride: usize,
    add: bool,
    ahead: Option<StripPrefetch>,
) {
    macro_rules! one_of {
        ($(($rows:literal, $vectors:literal))*) => {
            match size {
                // SAFETY: our caller promises it.
                $([$rows, $vectors] if $vectors <= I::VECTORS => unsafe {
                    fixed_microkernel::<I, $rows, $vectors>(operands, sums, stride, add, ahead)
                },)*
                _ => unreachable!("a strip has at most {STRIP} rows"),
            }
        };
    }
    one_of!((6, 4)(6, 3)(6, 2)(6, 1)(4, 4)(4, 3)(4, 2)(4, 1)(2, 4)(2, 3)(2, 2)(2, 1));
}

/// Runs the microkernel for one size. `R` rows by `V` vectors of sums stay in registers for all of the depth.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn fixed_microkernel<I: Isa, const R: usize, const V: usize>(
    TileOperands { depth, strip, row_step, depth_step, panel, panel_step, far }: TileOperands,
    sums: *mut f32,
    stride: usize,
    add: bool,
    ahead: Option<StripPrefetch>,
) {
    // SAFETY: our caller has the instruction set, and has checked the extent of all three pointers.
    unsafe {
        let mut accumulators = [[I::splat(0); V]; R];
        if add {
            for r in 0..R {
                for v in 0..V {
                    accumulators[r][v] = sums.add(r * stride + v * I::LANES).cast::<I::Vector>().read_unaligned();
                }
            }
        }
        macro_rules! step {
            ($at:expr) => {
                let b = panel.add($at * panel_step).cast::<[I::Vector; V]>().read_unaligned();
                for line in 0..usize::from(far) * V * I::LANES / 16 {
                    prefetch_l1(panel.wrapping_add(($at + PREFETCH_DISTANCE) * panel_step + line * 16).cast());
                }
                for r in 0..R {
                    let a = I::splat(*strip.add(r * row_step + $at * depth_step));
                    for v in 0..V {
                        accumulators[r][v] = I::multiply_add(accumulators[r][v], a, b[v]);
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
                sums.add(r * stride + v * I::LANES).cast::<I::Vector>().write_unaligned(accumulators[r][v]);
            }
        }
    }
}
