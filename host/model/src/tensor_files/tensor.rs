//! Reads the values of one stored tensor a chunk at a time, converts them, and adds any merged LoRA to them.

use std::io;
use std::ops::Range;

use fthost_backend::{DType, chunk_ranges};
use fthost_files::InputFile;
use fthost_types::{Error, Result};

use super::lora_delta::{LoraDelta, add_deltas};
use super::source::Source;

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
    pub(super) source: Source<'a>,
    /// The narrowest type that holds the stored values exactly.
    pub dtype: DType,
    pub elements: usize,
    /// What each merged adapter adds to the stored values.
    pub(crate) deltas: Vec<LoraDelta<'a>>,
}

impl Tensor<'_> {
    /// Fills `into` with the elements from `first` on, as `dtype`.
    pub(super) fn read(&self, first: usize, dtype: DType, into: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        let mut values = Vec::new();
        for (start, into) in (first..).step_by(CHUNK_ELEMENTS).zip(into.chunks_mut(CHUNK_ELEMENTS * dtype.size())) {
            if let Source::Floats(floats) = &self.source
                && dtype == self.dtype
                && self.deltas.is_empty()
            {
                floats.read(start, into)?;
                hash_sink(into);
                continue;
            }
            self.read_f32(start..start + into.len() / dtype.size(), &mut values, hash_sink)?;
            DType::F32.convert(bytemuck::cast_slice(&values), dtype, into);
        }
        Ok(())
    }

    /// Fills `into` with the elements from `first` on.
    pub(super) fn read_values(&self, first: usize, into: &mut [f32], hash_sink: HashSink) -> io::Result<()> {
        for (start, into) in (first..).step_by(CHUNK_ELEMENTS).zip(into.chunks_mut(CHUNK_ELEMENTS)) {
            self.source.read_values(start, into, hash_sink)?;
            add_deltas(&self.deltas, &self.source, start, into, hash_sink)?;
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
        self.read_values(range.start, values, hash_sink)
    }

    /// Turns a failure to read into an error that names this tensor.
    pub fn read_error(&self, cause: &io::Error) -> Error {
        Error::io(format_args!("{}: tensor {}", self.file.name, self.name), cause)
    }

    /// Whether `other`, which is at least as long, begins with the same values in the coarser of the two types.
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
