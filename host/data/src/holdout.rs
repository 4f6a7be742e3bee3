//! `val_size`: the rows that LLaMA-Factory holds out, which are the first of NumPy's permutation for the seed.

use std::ops::Range;

use fthost_config::Holdout;
use fthost_types::Result;
use rand_pcg::Pcg64;
use rand_pcg::rand_core::Rng;

use crate::bad_dataset;
use crate::disk_vec::DiskVec;

/// Shuffles the rows in place, and returns those to train on and those to evaluate.
pub fn split<const N: usize>(all: &DiskVec<N>, holdout: Holdout, seed: u64) -> Result<[Range<u64>; 2]> {
    let rows = all.len();
    let held = match holdout {
        Holdout::Fraction(share) => (share * rows as f64).ceil() as u64,
        Holdout::Rows(count) => count,
    };
    if held >= rows {
        return Err(bad_dataset(format!("val_size holds out {held} rows of {rows}, which leaves none; lower it")));
    }
    swaps(rows, seed as u32).try_for_each(|(a, b)| all.swap(a, b))?;
    Ok([held..rows, 0..held])
}

/// Which of so many rows `split` puts in each place, and the places that are held out.
pub fn order(rows: u64, holdout: Holdout, seed: u64) -> Result<(DiskVec<1>, Range<u64>)> {
    let mut order = DiskVec::new()?;
    (0..rows).try_for_each(|row| order.push([row]))?;
    split(&order, holdout, seed).map(|[_, held]| (order, held))
}

/// One for each of so many rows that is held out, and zero for the others.
pub fn held_out_flags(rows: u64, holdout: Holdout, seed: u64) -> Result<DiskVec<1>> {
    let (order, mut held) = order(rows, holdout, seed)?;
    let held_out_flags = DiskVec::zeroed(rows)?;
    held.try_for_each(|place| held_out_flags.set(order.get(place)?[0], [1])).map(|()| held_out_flags)
}

/// The steps of `numpy.random.default_rng(seed).shuffle`.
fn swaps(rows: u64, seed: u32) -> impl Iterator<Item = (u64, u64)> {
    let mut random = generator(seed);
    let mut halves =
        std::iter::repeat_with(move || random.next_u64()).flat_map(|word| [word & 0xffff_ffff, word >> 32]);
    (1..rows).rev().map(move |last| {
        let mask = u64::MAX >> last.leading_zeros();
        (last, halves.by_ref().map(|draw| draw & mask).find(|draw| *draw <= last).unwrap_or(last))
    })
}

/// PCG64, seeded through NumPy's `SeedSequence`.
fn generator(seed: u32) -> Pcg64 {
    let fold = |value: u32| value ^ (value >> 16);
    let hasher = |mut constant: u32, step: u32| {
        move |value: u32| {
            let mixed = value ^ constant;
            constant = constant.wrapping_mul(step);
            fold(mixed.wrapping_mul(constant))
        }
    };
    let mut take_in = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut give_out = hasher(0x8b51_f9dd, 0x58f3_8ded);
    let mut pool = [seed, 0, 0, 0].map(&mut take_in);
    for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(from, to)| from != to) {
        pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(take_in(pool[from]).wrapping_mul(0x4973_f715)));
    }
    let [state, stream] = [(); 2].map(|()| {
        let [a, b, c, d] = pool.map(|word| u128::from(give_out(word)));
        (b << 96) | (a << 64) | (d << 32) | c
    });
    Pcg64::new(state, stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_permutation_is_numpys() {
        let mut order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];
        swaps(10, 42).for_each(|(a, b)| order.swap(a as usize, b as usize));
        // numpy.random.default_rng(42).permutation(10)
        assert_eq!(order, [5, 6, 0, 7, 3, 2, 4, 9, 1, 8]);
    }
}
