//! What a merged adapter adds to a tensor's values as they are read.

use std::cell::OnceCell;
use std::io;

use candle_core::Tensor as Matrix;

use super::tensor::{HashSink, Tensor};

/// A function that works like [`LoraDelta::add_to`].
type AddTo<'a> = dyn Fn(usize, &mut [f32], HashSink) -> io::Result<()> + 'a;

/// What a merged adapter adds to one tensor.
pub(crate) struct LoraDelta<'a>(Box<AddTo<'a>>);

impl<'a> LoraDelta<'a> {
    /// Makes the delta of a linear layer's matrix.
    pub fn of_linear(a: Tensor<'a>, b: Tensor<'a>, rank: usize, scale: f32) -> Self {
        let delta = LinearDelta { a, b, rank, scale, loaded: OnceCell::new() };
        Self::from_fn(move |first, values, hash_sink| delta.add_to(first, values, hash_sink))
    }

    pub fn from_fn(add_to: impl Fn(usize, &mut [f32], HashSink) -> io::Result<()> + 'a) -> Self {
        Self(Box::new(add_to))
    }

    /// Adds the delta to `values`, which are the tensor's elements from `first` on.
    pub(super) fn add_to(&self, first: usize, values: &mut [f32], hash_sink: HashSink) -> io::Result<()> {
        self.0(first, values, hash_sink)
    }
}

/// What a merged adapter adds to one matrix: scale · B·A.
struct LinearDelta<'a> {
    a: Tensor<'a>, // [rank, in]
    b: Tensor<'a>, // [out, rank]
    rank: usize,
    scale: f32,
    /// The matrices are read when they are first needed, so that a dry run reads nothing.
    loaded: OnceCell<LoraMatrices>,
}

struct LoraMatrices {
    a: Matrix,
    b: Matrix,
}

fn read_matrix(tensor: &Tensor, cols: usize, hash_sink: HashSink) -> io::Result<Matrix> {
    let mut values = Vec::new();
    tensor.read_f32(0..tensor.elements, &mut values, hash_sink)?;
    Matrix::from_vec(values, (tensor.elements / cols, cols), &candle_core::Device::Cpu).map_err(io::Error::other)
}

impl LinearDelta<'_> {
    fn add_to(&self, first: usize, values: &mut [f32], hash_sink: HashSink) -> io::Result<()> {
        let cols = self.a.elements / self.rank;
        let LoraMatrices { a, b } = match self.loaded.get() {
            Some(loaded) => loaded,
            None => {
                let a = read_matrix(&self.a, cols, hash_sink)?;
                let b = read_matrix(&self.b, self.rank, hash_sink)?;
                self.loaded.get_or_init(|| LoraMatrices { a, b })
            }
        };
        let rows = first / cols..(first + values.len()).div_ceil(cols);
        let product = b.narrow(0, rows.start, rows.len()).and_then(|b| b.matmul(a)?.flatten_all()?.to_vec1::<f32>());
        let product = product.map_err(io::Error::other)?;
        for (value, addend) in values.iter_mut().zip(&product[first % cols..]) {
            *value += self.scale * addend;
        }
        Ok(())
    }
}
