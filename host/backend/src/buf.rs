//! Handles to matrices in a device's arena, and the types of their elements.

use std::ops::Range;

use half::{bf16, f16};

use crate::{Error, Quantization, Result};

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    F32,
    Bf16,
    /// Only frozen weights may be f16.
    F16,
    U32,
    /// Only frozen weights may be quantized, and only a matmul's right operand may be one. Uploads and downloads move
    /// its groups as bytes.
    Quantized(Quantization),
}

impl DType {
    /// Returns the size in bytes of the smallest piece that can be uploaded or downloaded.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::Quantized(_) => 1,
        }
    }

    pub(crate) fn is_quantized(self) -> bool {
        matches!(self, Self::Quantized(_))
    }

    /// Returns how many bytes hold the first `count` values of a matrix that has `cols` columns.
    #[inline(always)]
    pub(crate) fn bytes(self, count: usize, cols: usize) -> usize {
        match self {
            Self::Quantized(kind) => count.div_ceil(kind.group_values(cols)).saturating_mul(kind.group_bytes(cols)),
            _ => count.saturating_mul(self.size()),
        }
    }

    /// Rewrites little-endian values of this type as `to`, rounding to nearest. Neither may be quantized.
    pub fn convert(self, from: &[u8], to: Self, into: &mut [u8]) {
        match self {
            Self::F32 => to.encode(from.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)), into),
            Self::Bf16 => to.encode(from.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()), into),
            Self::F16 => to.encode(from.as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes).to_f32()), into),
            Self::U32 => to.encode(from.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes) as f32), into),
            Self::Quantized(_) => unreachable!("quantized values have no bytes of their own"),
        }
    }

    /// Writes `values` as this type, in little-endian order.
    fn encode(self, values: impl Iterator<Item = f32>, into: &mut [u8]) {
        fn fill<const N: usize>(into: &mut [u8], values: impl Iterator<Item = [u8; N]>) {
            into.as_chunks_mut().0.iter_mut().zip(values).for_each(|(into, value)| *into = value);
        }
        match self {
            Self::F32 => fill(into, values.map(f32::to_le_bytes)),
            Self::Bf16 => fill(into, values.map(|value| bf16::from_f32(value).to_le_bytes())),
            Self::F16 => fill(into, values.map(|value| f16::from_f32(value).to_le_bytes())),
            Self::U32 => fill(into, values.map(|value| (value as u32).to_le_bytes())),
            Self::Quantized(_) => unreachable!("quantized values have no bytes of their own"),
        }
    }
}

/// The part of the arena that a buffer is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// The base model's weights. No computation may write them, and after loading, no upload either.
    Frozen,
    /// Everything that belongs to one run.
    Stack,
}

/// Fails if `operation` would write a buffer of the frozen region.
pub(crate) fn refuse_frozen(operation: &'static str, writes: &[Buf]) -> Result {
    if writes.iter().any(|buf| buf.region == Region::Frozen) {
        return Err(Error::FrozenWrite(operation));
    }
    Ok(())
}

/// A handle to a row-major matrix in a device's arena. Only a backend can see its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buf {
    pub(crate) region: Region,
    /// The bytes before it, counted from the start of the arena and not of its region.
    pub(crate) offset: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) dtype: DType,
    /// The number of values between `offset` and the first element. It is zero unless this is a slice of a quantized
    /// matrix, which can be decoded only from its start.
    pub(crate) skipped: usize,
}

impl Buf {
    pub(crate) fn at(region: Region, offset: usize, [rows, cols]: [usize; 2], dtype: DType) -> Self {
        Self { region, offset, rows, cols, dtype, skipped: 0 }
    }

    /// Tells whether the buffer has this shape and type.
    pub(crate) fn is(self, shape: [usize; 2], dtype: DType) -> bool {
        self.shape() == shape && self.dtype == dtype
    }

    pub fn region(self) -> Region {
        self.region
    }

    pub fn rows(self) -> usize {
        self.rows
    }

    pub fn cols(self) -> usize {
        self.cols
    }

    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn elements(self) -> usize {
        self.rows * self.cols
    }

    /// Returns the bytes of the arena that the buffer occupies.
    pub(crate) fn bytes(self) -> Range<usize> {
        self.offset..self.offset + self.dtype.bytes(self.skipped + self.elements(), self.cols)
    }

    /// Tells whether the two buffers share memory.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.bytes().start < other.bytes().end && other.bytes().start < self.bytes().end
    }

    /// Returns a range of the buffer's rows, without copying them.
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {self:?}");
        if self.dtype.is_quantized() {
            return Self { skipped: self.skipped + rows.start * self.cols, rows: rows.len(), ..self };
        }
        Self { offset: self.offset + rows.start * self.cols * self.dtype.size(), rows: rows.len(), ..self }
    }

    /// Reshapes the buffer to `cols` columns, without copying it.
    pub fn with_cols(self, cols: usize) -> Self {
        assert!(self.elements().is_multiple_of(cols) && !self.dtype.is_quantized(), "{self:?} in rows of {cols}");
        Self { rows: self.elements() / cols, cols, ..self }
    }

    /// Returns the buffer as an operand of a matmul, not transposed. The name is BLAS's `N`.
    pub fn n(self) -> Operand {
        Operand { buf: self, transposed: false }
    }

    /// Returns the buffer as a transposed operand of a matmul.
    pub fn t(self) -> Operand {
        Operand { buf: self, transposed: true }
    }
}

/// One operand of a matmul: a buffer, which may be read as its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub(crate) buf: Buf,
    pub(crate) transposed: bool,
}

impl Operand {
    pub(crate) fn shape(self) -> [usize; 2] {
        if self.transposed { [self.buf.cols, self.buf.rows] } else { self.buf.shape() }
    }
}
