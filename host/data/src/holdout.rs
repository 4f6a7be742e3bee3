//! Splits off the validation rows that `val_size` asks for. They are those that LLaMA-Factory holds out: the first rows
//! of NumPy's permutation for the seed.

use std::ops::Range;

use fthost_config::Holdout;
use fthost_types::Result;
use rand_pcg::Pcg64;
use rand_pcg::rand_core::Rng;

use crate::bad_dataset;
use crate::disk_vec::DiskVec;

/// A shuffled order of a dataset's rows, whose first positions are held out for evaluation.
pub struct HoldoutSplit {
    /// For each position, the index that its row has in file order.
    permutation: DiskVec<1>,
    held_out: u64,
}

impl HoldoutSplit {
    /// `rows` must count the dropped rows too, because LLaMA-Factory splits before it drops any.
    pub fn new(rows: u64, holdout: Holdout, seed: u64) -> Result<Self> {
        let held_out = match holdout {
            Holdout::Fraction(fraction) => (fraction * rows as f64).ceil() as u64,
            Holdout::Rows(count) => count,
        };
        if held_out >= rows {
            let message = format!("val_size holds out {held_out} rows of {rows}, which leaves none; lower it");
            return Err(bad_dataset(message));
        }
        let permutation = DiskVec::identity(rows)?;
        for (a, b) in shuffle_swaps(rows, seed as u32) {
            permutation.swap(a, b)?;
        }
        Ok(Self { permutation, held_out })
    }

    pub fn train_positions(&self) -> Range<u64> {
        self.held_out..self.permutation.len()
    }

    pub fn eval_positions(&self) -> Range<u64> {
        0..self.held_out
    }

    /// Returns the index, in file order, of the row that the shuffle has put at `position`.
    pub fn row_at(&self, position: u64) -> Result<u64> {
        let [row] = self.permutation.get(position)?;
        Ok(row)
    }

    /// Returns an entry for each row in file order, which is one if the row is held out and zero if it is not.
    pub fn held_out_flags(&self) -> Result<DiskVec<1>> {
        let flags = DiskVec::zeroed(self.permutation.len())?;
        for position in self.eval_positions() {
            flags.set(self.row_at(position)?, [1])?;
        }
        Ok(flags)
    }
}

/// Yields the pairs of positions that `numpy.random.default_rng(seed).shuffle` swaps.
fn shuffle_swaps(rows: u64, seed: u32) -> impl Iterator<Item = (u64, u64)> {
    let mut rng = numpy_default_rng(seed);
    // NumPy draws 32 bits at a time: the low half of each word, and then the high half.
    let mut draws = std::iter::repeat_with(move || rng.next_u64()).flat_map(|word| [word & 0xffff_ffff, word >> 32]);
    (1..rows).rev().map(move |last| {
        // This is rejection sampling of a number from 0 to `last`.
        let mask = u64::MAX >> last.leading_zeros();
        let other = draws.by_ref().map(|draw| draw & mask).find(|draw| *draw <= last);
        (last, other.unwrap_or(last))
    })
}

/// Returns PCG64, seeded through NumPy's `SeedSequence`, whose constants these are.
pub fn numpy_default_rng(seed: u32) -> Pcg64 {
    let xorshift = |value: u32| value ^ (value >> 16);
    let hasher = |mut constant: u32, multiplier: u32| {
        move |value: u32| {
            let mixed = value ^ constant;
            constant = constant.wrapping_mul(multiplier);
            xorshift(mixed.wrapping_mul(constant))
        }
    };

    // `SeedSequence.mix_entropy` mixes each word of the pool into each of the others.
    let mut hash_entropy = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash_entropy);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|to| *to != from) {
            let left = pool[to].wrapping_mul(0xca01_f9dd);
            let right = hash_entropy(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = xorshift(left.wrapping_sub(right));
        }
    }

    // `SeedSequence.generate_state` hashes the pool once for each 128 bits.
    let mut hash_state = hasher(0x8b51_f9dd, 0x58f3_8ded);
    let mut next_u128 = || {
        let [a, b, c, d] = pool.map(|word| u128::from(hash_state(word)));
        (b << 96) | (a << 64) | (d << 32) | c
    };
    let state = next_u128();
    let stream = next_u128();
    Pcg64::new(state, stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_permutation_matches_numpy() {
        let mut order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];
        for (a, b) in shuffle_swaps(10, 42) {
            order.swap(a as usize, b as usize);
        }
        // numpy.random.default_rng(42).permutation(10)
        assert_eq!(order, [5, 6, 0, 7, 3, 2, 4, 9, 1, 8]);
    }
}
