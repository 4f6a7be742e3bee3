//! What a merged adapter adds to one matrix: scale · B·A.

use std::cell::OnceCell;
use std::io;

use candle_core::{Device, Tensor as Matrix};

use super::tensor::{HashSink, Tensor};

pub(crate) struct LoraDelta<'a> {
    factors: [Tensor<'a>; 2], // A [rank, in], B [out, rank]
    rank: usize,
    scale: f32,
    /// Read when they are first needed, so that a dry run reads nothing.
    loaded: OnceCell<[Matrix; 2]>,
}

impl<'a> LoraDelta<'a> {
    pub fn new(a: Tensor<'a>, b: Tensor<'a>, rank: usize, scale: f32) -> Self {
        Self { factors: [a, b], rank, scale, loaded: OnceCell::new() }
    }

    /// Adds to the matrix's elements from `first` on.
    pub fn add(&self, first: usize, values: &mut [f32], hash_sink: HashSink) -> io::Result<()> {
        let [a, b] = &self.factors;
        let cols = self.factors[0].elements / self.rank;
        let mut load = |factor: &Tensor, cols: usize| {
            let mut values = Vec::new();
            factor.floats(0..factor.elements, &mut values, hash_sink)?;
            Matrix::from_vec(values, (factor.elements / cols, cols), &Device::Cpu).map_err(io::Error::other)
        };
        let [a, b] = match self.loaded.get() {
            Some(loaded) => loaded,
            None => {
                let loaded = [load(a, cols)?, load(b, self.rank)?];
                self.loaded.get_or_init(|| loaded)
            }
        };
        let rows = first / cols..(first + values.len()).div_ceil(cols);
        let product = b.narrow(0, rows.start, rows.len()).and_then(|b| b.matmul(a)?.flatten_all()?.to_vec1::<f32>());
        let product = product.map_err(io::Error::other)?;
        values.iter_mut().zip(&product[first % cols..]).for_each(|(value, more)| *value += self.scale * more);
        Ok(())
    }
}
