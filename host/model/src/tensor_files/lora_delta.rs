//! What a merged adapter adds to a tensor's values as they are read.

use std::cell::OnceCell;
use std::io;

use candle_core::Tensor as Matrix;

use super::source::Source;
use super::tensor::{HashSink, Tensor};

/// A function that works like [`LoraDelta::add_to`].
type AddTo<'a> = dyn Fn(usize, &mut [f32], HashSink) -> io::Result<()> + 'a;

/// What a merged adapter does to one tensor. LoRA adds to its values, DoRA also rescales its rows, and a trained copy
/// or trained rows overwrite them.
pub(crate) struct LoraDelta<'a> {
    add_to: Box<AddTo<'a>>,
    /// The length of the tensor's rows, if the delta must be given whole ones.
    whole_row_len: Option<usize>,
}

impl<'a> LoraDelta<'a> {
    /// Makes the delta of a linear layer's matrix.
    pub fn of_linear(a: Tensor<'a>, b: Tensor<'a>, rank: usize, scale: f32) -> Self {
        let delta = LinearDelta { a, b, rank, scale, loaded: OnceCell::new() };
        Self::from_fn(move |first, values, hash_sink| delta.add_to(first, values, hash_sink))
    }

    pub fn from_fn(add_to: impl Fn(usize, &mut [f32], HashSink) -> io::Result<()> + 'a) -> Self {
        Self { add_to: Box::new(add_to), whole_row_len: None }
    }

    /// Makes this delta DoRA's: once it is added, each row of `cols` values is scaled so that its norm is its magnitude.
    pub fn with_magnitudes(self, magnitudes: Tensor<'a>, cols: usize) -> Self {
        let add_and_scale = move |first: usize, rows: &mut [f32], hash_sink: HashSink| {
            self.add_to(first, rows, hash_sink)?;
            if first == 0 {
                hash_sink(bytemuck::cast_slice(&magnitudes.values(0..magnitudes.elements)?));
            }
            let of_rows = magnitudes.values(first / cols..(first + rows.len()) / cols)?;
            for (row, magnitude) in rows.chunks_mut(cols).zip(of_rows) {
                scale_to_norm(row, magnitude);
            }
            Ok(())
        };
        Self { whole_row_len: Some(cols), ..Self::from_fn(add_and_scale) }
    }

    /// Applies the delta to `values`, which are the tensor's elements from `first` on.
    fn add_to(&self, first: usize, values: &mut [f32], hash_sink: HashSink) -> io::Result<()> {
        (self.add_to)(first, values, hash_sink)
    }
}

/// A row of zeros stays as it is, as it does in training.
fn scale_to_norm(row: &mut [f32], magnitude: f32) {
    let norm = row.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt();
    if norm != 0.0 {
        let factor = (f64::from(magnitude) / norm) as f32;
        row.iter_mut().for_each(|value| *value *= factor);
    }
}

/// Adds each of `deltas` in turn to `values`, which are the elements of `source` from `first` on.
pub(super) fn add_deltas(
    deltas: &[LoraDelta],
    source: &Source,
    first: usize,
    values: &mut [f32],
    hash_sink: HashSink,
) -> io::Result<()> {
    let row_len = deltas.iter().find_map(|delta| delta.whole_row_len).unwrap_or(1);
    let start = first - first % row_len;
    let end = (first + values.len()).next_multiple_of(row_len);
    if end - start == values.len() {
        return deltas.iter().try_for_each(|delta| delta.add_to(first, values, hash_sink));
    }
    // The hash has seen `values` already, and sees the rest of their rows when those are asked for.
    let mut whole_rows = vec![0.0; end - start];
    source.read_values(start, &mut whole_rows, &mut |_| {})?;
    add_deltas(deltas, source, start, &mut whole_rows, hash_sink)?;
    values.copy_from_slice(&whole_rows[first - start..][..values.len()]);
    Ok(())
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
