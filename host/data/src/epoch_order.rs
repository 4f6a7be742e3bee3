//! Shuffles the rows of each epoch as PyTorch's `RandomSampler` does.

use fthost_types::Result;
use rand_mt::Mt;

use crate::disk_vec::DiskVec;

/// Yields the row indices of one epoch: in file order, or in the order that `torch.randperm` gives for a seed.
pub struct EpochOrder {
    position: u64,
    rows: u64,
    shuffle: Option<LazyShuffle>,
}

/// A Fisher-Yates shuffle that is taken one step at a time, in a sparse unlinked file.
struct LazyShuffle {
    rng: Mt,
    /// Each entry holds its row XOR its own position, so that a file of zeros is the identity permutation.
    permutation: DiskVec<1>,
}

impl EpochOrder {
    /// Without a `seed`, the rows are not shuffled.
    pub fn new(rows: u64, seed: Option<u64>) -> Result<Self> {
        let shuffle = match seed {
            Some(seed) => Some(LazyShuffle { rng: Mt::new(seed as u32), permutation: DiskVec::zeroed(rows)? }),
            None => None,
        };
        Ok(Self { position: 0, rows, shuffle })
    }
}

impl LazyShuffle {
    fn row_at(&self, position: u64) -> Result<u64> {
        let [entry] = self.permutation.get(position)?;
        Ok(entry ^ position)
    }

    /// Draws the row for `position` from those not yet drawn, and moves the row that was there into its place.
    fn step(&mut self, position: u64) -> Result<u64> {
        let rows_left = self.permutation.len() - position;
        let other = position + u64::from(self.rng.next_u32()) % rows_left;
        let drawn = self.row_at(other)?;
        let displaced = self.row_at(position)?;
        self.permutation.set(other, [displaced ^ other])?;
        Ok(drawn)
    }
}

impl Iterator for EpochOrder {
    type Item = Result<u64>;

    fn next(&mut self) -> Option<Result<u64>> {
        let position = self.position;
        if position == self.rows {
            return None;
        }
        self.position += 1;
        Some(match &mut self.shuffle {
            Some(shuffle) => shuffle.step(position),
            None => Ok(position),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_matches_torch_randperm() {
        let order = |seed| EpochOrder::new(10, seed).unwrap().map(Result::unwrap).collect::<Vec<_>>();
        // torch.randperm(10, generator=torch.Generator().manual_seed(42))
        assert_eq!(order(Some(42)), [2, 6, 1, 8, 4, 5, 0, 9, 3, 7]);
        assert_eq!(order(None), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    }
}
