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
    /// The number of elements from one row to the next. It is more than `cols` in a range of another buffer's columns.
    pub(crate) stride: usize,
    pub(crate) dtype: DType,
    /// The number of values between `offset` and the first element. It is zero unless this is a part of a quantized
    /// matrix, which can be decoded only from the start of a group.
    pub(crate) skipped: usize,
}

impl Buf {
    pub(crate) fn at(region: Region, offset: usize, [rows, cols]: [usize; 2], dtype: DType) -> Self {
        Self { region, offset, rows, cols, stride: cols, dtype, skipped: 0 }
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

    /// Tells whether the rows follow each other without gaps.
    pub(crate) fn is_contiguous(self) -> bool {
        self.stride == self.cols
    }

    /// Returns the bytes of the arena from the buffer's first element to its last.
    pub(crate) fn bytes(self) -> Range<usize> {
        let span = if self.rows == 0 { 0 } else { (self.rows - 1) * self.stride + self.cols };
        self.offset..self.offset + self.dtype.bytes(self.skipped + span, self.stride)
    }

    /// Tells whether the two buffers share memory.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        let spans_meet = self.bytes().start < other.bytes().end && other.bytes().start < self.bytes().end;
        spans_meet && !self.is_beside(other)
    }

    /// Tells whether the two buffers take turns in memory, as two separate ranges of one matrix's columns do.
    fn is_beside(self, other: Self) -> bool {
        if self.stride != other.stride || self.dtype != other.dtype || self.dtype.is_quantized() {
            return false;
        }
        let (first, second) = if self.offset <= other.offset { (self, other) } else { (other, self) };
        let size = self.dtype.size();
        let row_bytes = self.stride * size;
        let second_start = (second.offset - first.offset) % row_bytes;
        first.cols * size <= second_start && second_start + second.cols * size <= row_bytes
    }

    /// Moves the buffer's first element on by `count` elements.
    pub(crate) fn advanced(self, count: usize) -> Self {
        let DType::Quantized(kind) = self.dtype else {
            return Self { offset: self.offset + count * self.dtype.size(), ..self };
        };
        let first = self.skipped + count;
        let group_values = kind.group_values(self.stride);
        let offset = self.offset + first / group_values * kind.group_bytes(self.stride);
        Self { offset, skipped: first % group_values, ..self }
    }

    /// Returns a range of the buffer's rows, without copying them.
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {self:?}");
        Self { rows: rows.len(), ..self.advanced(rows.start * self.stride) }
    }

    /// Returns a range of the buffer's columns, without copying them. The result is *strided*: there are gaps between
    /// its rows. An operation takes such a buffer only where its description says so.
    pub fn columns(self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns {cols:?} of {self:?}");
        Self { cols: cols.len(), ..self.advanced(cols.start) }
    }

    /// Returns consecutive ranges of the buffer's columns, which have these widths.
    pub fn split_columns<const N: usize>(self, widths: [usize; N]) -> [Self; N] {
        let mut start = 0;
        widths.map(|width| {
            start += width;
            self.columns(start - width..start)
        })
    }

    /// Returns one buffer with this one's rows and then those of `next`, if `next` continues it in memory.
    pub fn joined(self, next: Self) -> Option<Self> {
        let continuation = Self { rows: next.rows, ..self.advanced(self.rows * self.stride) };
        (continuation == next).then_some(Self { rows: self.rows + next.rows, ..self })
    }

    /// Reshapes the buffer to `cols` columns, without copying it.
    pub fn with_cols(self, cols: usize) -> Self {
        let is_plain = self.is_contiguous() && !self.dtype.is_quantized();
        assert!(is_plain && self.elements().is_multiple_of(cols), "{self:?} in rows of {cols}");
        Self { rows: self.elements() / cols, cols, stride: cols, ..self }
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

    /// Returns a submatrix, in the rows and columns that the matmul sees.
    pub(crate) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let buf = if self.transposed { self.buf.slice(cols).columns(rows) } else { self.buf.slice(rows).columns(cols) };
        Self { buf, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_a_matrix_overlap_exactly_if_they_share_an_element() {
        let matrix = Buf::at(Region::Stack, 256, [3, 4], DType::Bf16);
        let ranges = |len: usize| (0..len).flat_map(move |start| (start + 1..=len).map(move |end| start..end));
        let parts: Vec<_> = ranges(3).flat_map(|rows| ranges(4).map(move |cols| (rows.clone(), cols))).collect();
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        for (rows, cols) in &parts {
            for (other_rows, other_cols) in &parts {
                let one = matrix.slice(rows.clone()).columns(cols.clone());
                let other = matrix.slice(other_rows.clone()).columns(other_cols.clone());
                let share = meet(rows, other_rows) && meet(cols, other_cols);
                assert_eq!(one.overlaps(other), share, "{one:?} and {other:?}");
            }
        }
    }
}
