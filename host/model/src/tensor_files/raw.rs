//! A tensor as it is stored, whatever its type.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use fthost_backend::{DType, chunk_ranges};
use fthost_files::InputFile;
use safetensors::Dtype;

use super::layout::{Axis, Element, gather};

/// The number of bytes that are copied at a time. Gathering them takes up to 16 times as much memory.
const CHUNK_BYTES: usize = 1 << 18;

/// A tensor in an open file, whose elements are never interpreted.
#[derive(Clone, Copy)]
pub struct RawTensor<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub(super) file: &'a InputFile,
    pub(super) dtype: Dtype,
    /// The position of the first element in the file, in bytes.
    pub(super) offset: u64,
    /// A contiguous tensor has no axes here.
    pub(super) axes: Option<&'a [Axis]>,
}

impl RawTensor<'_> {
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(super) fn elements(&self) -> usize {
        self.shape.iter().copied().fold(1, usize::saturating_mul)
    }

    /// The size of all the elements together.
    pub(super) fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.bitsize()) / 8
    }

    /// Fills `into` with the stored bytes in row-major order, from the byte `first` on.
    pub(super) fn read(&self, first: usize, into: &mut [u8]) -> io::Result<()> {
        let Some(axes) = self.axes else { return self.file.file.read_exact_at(into, self.offset + first as u64) };
        let size = self.dtype.bitsize() / 8;
        gather(&self.file.file, self.offset, size, axes, first / size, into)
    }

    /// Writes the stored elements in row-major order.
    pub fn copy_to(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut chunk = Vec::new();
        for range in chunk_ranges(0..self.bytes(), CHUNK_BYTES) {
            chunk.resize(range.len(), 0);
            self.read(range.start, &mut chunk)?;
            out.write_all(&chunk)?;
        }
        Ok(())
    }
}

/// A stored tensor of floats.
#[derive(Clone, Copy)]
pub(super) struct FloatTensor<'a> {
    pub raw: RawTensor<'a>,
    pub element: Element,
}

impl<'a> FloatTensor<'a> {
    /// An error is a phrase to follow the tensor's name.
    pub fn new(raw: RawTensor<'a>) -> Result<Self, String> {
        let element =
            Element::of(raw.dtype).ok_or_else(|| format!("is {}; expected {}", raw.dtype, Element::EXPECTED))?;
        Ok(Self { raw, element })
    }

    /// Fills `into` with the elements from `first` on, as `self.element.dtype()`.
    pub fn read(&self, first: usize, into: &mut [u8]) -> io::Result<()> {
        let size = self.element.size();
        if let Element::Native(_) = self.element {
            return self.raw.read(first * size, into);
        }
        let mut stored = vec![0; into.len() / self.element.dtype().size() * size];
        self.raw.read(first * size, &mut stored)?;
        self.element.convert(&stored, into);
        Ok(())
    }

    /// Reads `count` elements from `first` on as f32.
    pub fn values(&self, first: usize, count: usize) -> io::Result<Vec<f32>> {
        let dtype = self.element.dtype();
        let mut bytes = vec![0; count * dtype.size()];
        self.read(first, &mut bytes)?;
        let mut values = vec![0.0; count];
        dtype.convert(&bytes, DType::F32, bytemuck::cast_slice_mut(&mut values));
        Ok(values)
    }
}
