//! The inner loop of a product.

use super::isa::{Isa, prefetch, prefetch_near};
use super::pack::{DEPTH, STRIP, per_word};
use super::view::View;

/// How many words of depth ahead a panel is brought into the first-level cache.
const LEAD: usize = 8;

/// Where the next strip of `a` lies.
#[derive(Clone, Copy)]
pub struct Ahead {
    start: *const u8,
    row_bytes: usize,
    /// Of each row, for every 32 words of depth.
    step_bytes: usize,
}

impl Ahead {
    pub const NOWHERE: Self = Self { start: std::ptr::null(), row_bytes: 0, step_bytes: 0 };

    #[inline(always)]
    pub fn of<I: Isa>(a: &View) -> Self {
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

/// `R` rows by `V` vectors of sums stay in registers for all of `depth`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
pub unsafe fn tile<I: Isa, const R: usize, const V: usize>(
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
                for line in 0..V * I::LANES / 16 {
                    prefetch_near(panel.wrapping_add(($at + LEAD) * I::LANES * I::VECTORS + line * 16).cast());
                }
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
