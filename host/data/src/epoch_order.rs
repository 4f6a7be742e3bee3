use fthost_types::Result;
use rand_mt::Mt;

use crate::disk_vec::DiskVec;

/// The order of one epoch's rows: as in the files, or as `torch.randperm` gives it for a seed.
///
/// That is a Fisher-Yates shuffle, taken here one step at a time in a sparse unlinked file.
pub struct EpochOrder {
    next: u64,
    rows: u64,
    shuffle: Option<(Mt, DiskVec<1>)>,
}

impl EpochOrder {
    pub fn new(rows: u64, seed: Option<u64>) -> Result<Self> {
        let start = |seed: u64| DiskVec::zeroed(rows).map(|places| (Mt::new(seed as u32), places));
        Ok(Self { next: 0, rows, shuffle: seed.map(start).transpose()? })
    }

    fn take(&mut self, place: u64) -> Result<u64> {
        let Some((random, places)) = &mut self.shuffle else { return Ok(place) };
        // A place holds its row XOR its own index, so that an empty file is the identity.
        let row_at = |place: u64| places.get(place).map(|[row]| row ^ place);
        let other = place + u64::from(random.next_u32()) % (self.rows - place);
        let taken = row_at(other)?;
        let displaced = row_at(place)?;
        places.set(other, [displaced ^ other]).map(|()| taken)
    }
}

impl Iterator for EpochOrder {
    type Item = Result<u64>;

    fn next(&mut self) -> Option<Result<u64>> {
        (self.next < self.rows).then(|| {
            self.next += 1;
            self.take(self.next - 1)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_torchs() {
        let order = |seed| EpochOrder::new(10, seed).unwrap().map(Result::unwrap).collect::<Vec<_>>();
        // torch.randperm(10, generator=torch.Generator().manual_seed(42))
        assert_eq!(order(Some(42)), [2, 6, 1, 8, 4, 5, 0, 9, 3, 7]);
        assert_eq!(order(None), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    }
}
