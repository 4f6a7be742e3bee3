//! One tensor's way from its file into the arena, a piece at a time. It is converted or quantized on the way.

use std::io::{self, Read};
use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Quantization, chunk_ranges};
use fthost_files::InputFile;
use fthost_types::{Error, Result};
use rayon::prelude::*;

use super::LoraDelta;
use super::layout::Layout;
use crate::error::device_error;

/// Elements that are converted or compared at a time.
const PIECE: usize = 1 << 16;
/// Pieces that are compared where a whole comparison would take too long.
const SAMPLED_PIECES: usize = 32;
/// Elements that are quantized at a time, by all threads together.
const BATCH: usize = 1 << 19;

/// Sees a tensor's stored bytes, once and in order.
pub(crate) type HashSink<'a> = &'a mut dyn FnMut(&[u8]);

pub struct Tensor<'a> {
    pub(super) name: &'a str,
    pub(super) file: &'a InputFile,
    pub(super) layout: &'a Layout,
    pub dtype: DType,
    pub elements: usize,
    pub(crate) deltas: Vec<LoraDelta<'a>>,
}

impl Tensor<'_> {
    /// Fills `into` with its elements from `first` on, as `dtype`.
    fn read(&self, first: usize, dtype: DType, into: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        let mut stored = Vec::new();
        for (at, into) in (first..).step_by(PIECE).zip(into.chunks_mut(PIECE * dtype.size())) {
            if dtype == self.dtype && self.deltas.is_empty() {
                self.layout.read(&self.file.file, at, into)?;
                hash_sink(into);
                continue;
            }
            let count = into.len() / dtype.size();
            stored.resize(count * self.dtype.size(), 0);
            self.layout.read(&self.file.file, at, &mut stored)?;
            hash_sink(&stored);
            if self.deltas.is_empty() {
                self.dtype.convert(&stored, dtype, into);
            } else {
                let mut values = vec![0.0; count];
                self.dtype.convert(&stored, DType::F32, bytemuck::cast_slice_mut(&mut values));
                self.deltas.iter().try_for_each(|delta| delta.add(at, &mut values, hash_sink))?;
                DType::F32.convert(bytemuck::cast_slice(&values), dtype, into);
            }
        }
        Ok(())
    }

    /// Some of its elements, as `dtype`.
    pub fn bytes(&self, range: Range<usize>, dtype: DType) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len() * dtype.size()];
        self.read(range.start, dtype, &mut bytes, &mut |_| {}).map(|()| bytes)
    }

    pub fn values(&self, range: Range<usize>) -> io::Result<Vec<f32>> {
        let mut values = Vec::new();
        self.floats(range, &mut values, &mut |_| {}).map(|()| values)
    }

    pub(super) fn floats(&self, range: Range<usize>, values: &mut Vec<f32>, hash_sink: HashSink) -> io::Result<()> {
        values.resize(range.len(), 0.0);
        self.read(range.start, DType::F32, bytemuck::cast_slice_mut(values), hash_sink)
    }

    fn unreadable(&self, cause: &io::Error) -> Error {
        Error::io(format_args!("{}: tensor {}", self.file.name, self.name), cause)
    }

    fn transfer(&self, device: &mut Device, buf: Buf, fill: fthost_backend::Fill) -> Result<()> {
        device.upload(buf, fill).map_err(|error| match error {
            fthost_backend::Error::Transfer(cause) => self.unreadable(&cause),
            other => device_error(other),
        })
    }

    /// Nothing is read unless the device asks, so a dry run reads nothing.
    pub(crate) fn upload(&self, device: &mut Device, buf: Buf, hash_sink: HashSink) -> Result<()> {
        if let DType::Quantized(kind) = buf.dtype() {
            let cols = buf.cols();
            let values = Vec::new();
            let ready = io::Cursor::default();
            let mut groups = Quantizer { tensor: self, kind, cols, hash_sink, done: 0, mean: 0.0, values, ready };
            return self.transfer(device, buf, &mut |piece| groups.read_exact(piece));
        }
        let mut done = 0;
        self.transfer(device, buf, &mut |piece| {
            self.read(done, buf.dtype(), piece, hash_sink)?;
            done += piece.len() / buf.dtype().size();
            Ok(())
        })
    }

    /// For a small tensor, into a buffer of f32.
    pub(crate) fn upload_transposed(&self, device: &mut Device, buf: Buf, hash_sink: HashSink) -> Result<()> {
        let mut values = Vec::new();
        let mut done = 0;
        self.transfer(device, buf, &mut |piece| {
            if done == 0 {
                self.floats(0..self.elements, &mut values, hash_sink)?;
            }
            for bytes in piece.as_chunks_mut().0 {
                *bytes = values[done % buf.cols() * buf.rows() + done / buf.cols()].to_le_bytes();
                done += 1;
            }
            Ok(())
        })
    }

    /// Whether `other`, of the same shape, holds the same values in the coarser of the two types.
    pub(crate) fn equals(&self, other: &Tensor) -> Result<bool> {
        self.equals_in(other, chunk_ranges(0..self.elements, PIECE))
    }

    /// Like [`Self::equals`], but it compares only a few MiB, spread evenly from the first element to the last.
    pub(crate) fn seems_to_equal(&self, other: &Tensor) -> Result<bool> {
        let count = self.elements.div_ceil(PIECE);
        let step = count.div_ceil(SAMPLED_PIECES).max(1);
        let sample =
            chunk_ranges(0..self.elements, PIECE).enumerate().filter(|(at, _)| at % step == 0 || at + 1 == count);
        self.equals_in(other, sample.map(|(_, range)| range))
    }

    fn equals_in(&self, other: &Tensor, ranges: impl Iterator<Item = Range<usize>>) -> Result<bool> {
        let types = [self.dtype, other.dtype];
        let dtype = [DType::Bf16, DType::F16].into_iter().find(|coarse| types.contains(coarse)).unwrap_or(DType::F32);
        let mut both = [Vec::new(), Vec::new()];
        for range in ranges {
            for (tensor, piece) in [self, other].into_iter().zip(&mut both) {
                piece.resize(range.len() * dtype.size(), 0);
                tensor.read(range.start, dtype, piece, &mut |_| {}).map_err(|cause| tensor.unreadable(&cause))?;
            }
            if both[0] != both[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Reads as a tensor's quantized groups.
struct Quantizer<'a> {
    tensor: &'a Tensor<'a>,
    kind: Quantization,
    cols: usize,
    hash_sink: HashSink<'a>,
    /// Elements so far.
    done: usize,
    mean: f32,
    values: Vec<f32>,
    ready: io::Cursor<Vec<u8>>,
}

impl Quantizer<'_> {
    fn next_batch(&mut self) -> io::Result<()> {
        let kind = self.kind;
        let total = self.tensor.elements;
        let group_values = kind.group_values(self.cols);
        let group_bytes = kind.group_bytes(self.cols);
        let batch = BATCH.next_multiple_of(group_values);
        if self.done == 0 && kind == Quantization::Nf4Double {
            let mut mean = 0.0;
            for range in chunk_ranges(0..total, batch) {
                self.tensor.floats(range, &mut self.values, &mut |_| {})?;
                mean += Quantization::share_of_mean(&self.values, total);
            }
            self.mean = mean as f32;
        }
        self.tensor.floats(self.done..total.min(self.done + batch), &mut self.values, self.hash_sink)?;
        self.done += self.values.len();

        self.ready.set_position(0);
        let groups = self.ready.get_mut();
        let mean = self.mean;
        groups.resize(self.values.len().div_ceil(group_values) * group_bytes, 0);
        let each = self.values.par_chunks(group_values).zip(groups.par_chunks_mut(group_bytes));
        each.for_each(|(values, group)| kind.encode(values, mean, group));
        Ok(())
    }
}

impl Read for Quantizer<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.ready.position() == self.ready.get_ref().len() as u64 {
            self.next_batch()?;
        }
        self.ready.read(into)
    }
}
