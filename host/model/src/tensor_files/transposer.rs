//! Reads stored matrices as their transposes, in bounded memory.

use std::cell::RefCell;
use std::io;

/// The most elements that are held at a time. A band takes one read for each stored row, so wide ones are faster.
pub(crate) const BAND_ELEMENTS: usize = 1 << 22;

/// A reader of a tensor whose last two axes are swapped. It keeps one band of a matrix's stored columns, so it is fast
/// only if it is read in rising order.
pub(super) struct Transposer<T> {
    /// The shape of each matrix, as it is stored.
    shape: [usize; 2],
    /// The number of stored columns in a band.
    band_cols: usize,
    band: RefCell<Band<T>>,
}

/// Consecutive elements of the transposed tensor.
#[derive(Default)]
struct Band<T> {
    first: usize,
    elements: Vec<T>,
}

/// A callback that fills a slice with the stored elements from some index on.
type ReadStored<'a, T> = &'a dyn Fn(usize, &mut [T]) -> io::Result<()>;

impl<T: Copy + Default> Transposer<T> {
    pub fn new(shape @ [rows, _]: [usize; 2]) -> Self {
        Self { shape, band_cols: (BAND_ELEMENTS / rows).max(1), band: RefCell::default() }
    }

    /// Fills `into` with the transposed tensor's elements from `first` on.
    pub fn read(&self, mut first: usize, mut into: &mut [T], read_stored: ReadStored<T>) -> io::Result<()> {
        let mut band = self.band.borrow_mut();
        while !into.is_empty() {
            if !(band.first..band.first + band.elements.len()).contains(&first) {
                self.load_band(&mut band, first, read_stored).inspect_err(|_| band.elements.clear())?;
            }
            let held = &band.elements[first - band.first..];
            let (now, later) = into.split_at_mut(held.len().min(into.len()));
            now.copy_from_slice(&held[..now.len()]);
            first += now.len();
            into = later;
        }
        Ok(())
    }

    /// Loads the band that holds the transposed tensor's element `wanted`.
    fn load_band(&self, band: &mut Band<T>, wanted: usize, read_stored: ReadStored<T>) -> io::Result<()> {
        let [rows, cols] = self.shape;
        let matrix_start = wanted - wanted % (rows * cols);
        let first_col = (wanted - matrix_start) / rows / self.band_cols * self.band_cols;
        let mut strip = vec![T::default(); self.band_cols.min(cols - first_col)];
        band.first = matrix_start + first_col * rows;
        band.elements.clear();
        band.elements.reserve_exact(self.band_cols.min(cols) * rows);
        band.elements.resize(strip.len() * rows, T::default());
        for row in 0..rows {
            read_stored(matrix_start + row * cols + first_col, &mut strip)?;
            for (column, element) in band.elements.chunks_exact_mut(rows).zip(&strip) {
                column[row] = *element;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_is_read_across_bands_and_matrices() {
        let transposer = Transposer { band_cols: 3, ..Transposer::new([5, 7]) };
        let read_indices = |first: usize, into: &mut [usize]| {
            into.iter_mut().zip(first..).for_each(|(element, index)| *element = index);
            Ok(())
        };
        let expected: Vec<_> = (0..70).map(|at| at / 35 * 35 + at % 5 * 7 + at % 35 / 5).collect();
        for range in [0..70, 3..4, 14..52, 69..70, 0..16] {
            let mut found = vec![0; range.len()];
            transposer.read(range.start, &mut found, &read_indices).unwrap();
            assert_eq!(found, expected[range]);
        }
    }
}
