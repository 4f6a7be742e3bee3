//! Reads the values of one stored tensor a chunk at a time, converts them, and adds any merged LoRA to them.

use std::cell::OnceCell;
use std::io;
use std::ops::Range;

use candle_core::Tensor as Matrix;
use fthost_backend::{DType, chunk_ranges};
use fthost_files::InputFile;
use fthost_types::{Error, Result};

use super::layout::Layout;

/// The number of elements that are converted or compared at a time.
const CHUNK_ELEMENTS: usize = 1 << 16;
/// The number of chunks that are compared where a whole comparison would take too long.
const SAMPLED_CHUNKS: usize = 32;

/// A callback that sees a tensor's stored bytes, once and in order.
pub(super) type HashSink<'a> = &'a mut dyn FnMut(&[u8]);

/// A tensor in an open file. Its elements are indexed in row-major order, and are read only on demand.
pub struct Tensor<'a> {
    pub(super) name: &'a str,
    pub(super) file: &'a InputFile,
    pub(super) layout: &'a Layout,
    pub dtype: DType,
    pub elements: usize,
    /// What each merged adapter adds to the stored values.
    pub(crate) deltas: Vec<LoraDelta<'a>>,
}

impl Tensor<'_> {
    /// Fills `into` with the elements from `first` on, as `dtype`.
    pub(super) fn read(&self, first: usize, dtype: DType, into: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        let mut stored = Vec::new();
        for (start, into) in (first..).step_by(CHUNK_ELEMENTS).zip(into.chunks_mut(CHUNK_ELEMENTS * dtype.size())) {
            if dtype == self.dtype && self.deltas.is_empty() {
                self.layout.read(&self.file.file, start, into)?;
                hash_sink(into);
                continue;
            }
            let count = into.len() / dtype.size();
            stored.resize(count * self.dtype.size(), 0);
            self.layout.read(&self.file.file, start, &mut stored)?;
            hash_sink(&stored);
            if self.deltas.is_empty() {
                self.dtype.convert(&stored, dtype, into);
            } else {
                let mut values = vec![0.0; count];
                self.dtype.convert(&stored, DType::F32, bytemuck::cast_slice_mut(&mut values));
                for delta in &self.deltas {
                    delta.add_to(start, &mut values, hash_sink)?;
                }
                DType::F32.convert(bytemuck::cast_slice(&values), dtype, into);
            }
        }
        Ok(())
    }

    /// Reads a range of the elements as the bytes of `dtype`.
    pub fn bytes(&self, range: Range<usize>, dtype: DType) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len() * dtype.size()];
        self.read(range.start, dtype, &mut bytes, &mut |_| {})?;
        Ok(bytes)
    }

    /// Reads a range of the elements as f32.
    pub fn values(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        let mut values = Vec::new();
        self.read_f32(range, &mut values, &mut |_| {})?;
        Ok(values)
    }

    /// Replaces the contents of `values` with a range of the elements.
    pub(super) fn read_f32(&self, range: Range<usize>, values: &mut Vec<f32>, hash_sink: HashSink) -> io::Result<()> {
        values.resize(range.len(), 0.0);
        self.read(range.start, DType::F32, bytemuck::cast_slice_mut(values), hash_sink)
    }

    pub(super) fn read_error(&self, cause: &io::Error) -> Error {
        Error::io(format_args!("{}: tensor {}", self.file.name, self.name), cause)
    }

    /// Whether `other`, of the same shape, holds the same values in the coarser of the two types.
    pub(crate) fn equals(&self, other: &Tensor) -> Result<bool> {
        self.equals_in(other, chunk_ranges(0..self.elements, CHUNK_ELEMENTS))
    }

    /// Like [`Self::equals`], but it compares only a few MiB, spread evenly from the first element to the last.
    pub(crate) fn seems_to_equal(&self, other: &Tensor) -> Result<bool> {
        let count = self.elements.div_ceil(CHUNK_ELEMENTS);
        let step = count.div_ceil(SAMPLED_CHUNKS).max(1);
        let chunks = chunk_ranges(0..self.elements, CHUNK_ELEMENTS).enumerate();
        let sample = chunks.filter(|(index, _)| index % step == 0 || index + 1 == count);
        self.equals_in(other, sample.map(|(_, range)| range))
    }

    fn equals_in(&self, other: &Tensor, ranges: impl Iterator<Item = Range<usize>>) -> Result<bool> {
        let types = [self.dtype, other.dtype];
        let dtype = [DType::Bf16, DType::F16].into_iter().find(|coarse| types.contains(coarse)).unwrap_or(DType::F32);
        let mut own_bytes = Vec::new();
        let mut other_bytes = Vec::new();
        for range in ranges {
            own_bytes.resize(range.len() * dtype.size(), 0);
            other_bytes.resize(own_bytes.len(), 0);
            self.read(range.start, dtype, &mut own_bytes, &mut |_| {}).map_err(|cause| self.read_error(&cause))?;
            other.read(range.start, dtype, &mut other_bytes, &mut |_| {}).map_err(|cause| other.read_error(&cause))?;
            if own_bytes != other_bytes {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// What a merged adapter adds to one matrix: scale · B·A.
pub(crate) struct LoraDelta<'a> {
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

impl<'a> LoraDelta<'a> {
    pub fn new(a: Tensor<'a>, b: Tensor<'a>, rank: usize, scale: f32) -> Self {
        Self { a, b, rank, scale, loaded: OnceCell::new() }
    }

    /// Adds the delta to `values`, which are the matrix's elements from `first` on.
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
