//! Adds uniform noise to a matrix, as NEFTune does to the embeddings.

use super::pool::ThreadPool;
use super::rowwise::PIECE;
use super::view::{View, ViewMut};
use crate::{UniformNoise, chunk_ranges};

pub fn add_noise(mut pool: ThreadPool, x: ViewMut, seeds: View, noise: UniformNoise) {
    pool.run_rows([x], |rows, [mut x], scratch| {
        for (band_row, row) in rows.enumerate() {
            let seed = seeds.id(row);
            for cols in chunk_ranges(0..x.view().cols(), PIECE) {
                let values = &mut scratch[..cols.len()];
                for (value, col) in values.iter_mut().zip(cols.clone()) {
                    *value = noise.value(seed, col as u32);
                }
                x.view().add_to(band_row, cols.start, values);
                x.store(band_row, cols.start, values);
            }
        }
    });
}
