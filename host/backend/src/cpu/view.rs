//! Bounds-checked access to matrices that several threads work on at once.
//!
//! The one rule that is not checked here: while a task stores to an element, no other task may
//! touch it. `Checked` keeps an operation's outputs apart from its inputs, and each kernel
//! gives its tasks disjoint parts of the outputs.

use std::marker::PhantomData;
use std::ops::Range;

use super::isa::prefetch;
use crate::{Buf, DType};

/// A stored number, with conversions that vectorise.
pub trait Element: Copy {
    const DTYPE: DType;

    fn to_f32(self) -> f32;

    /// Its nearest bf16, in the low half.
    #[inline(always)]
    fn to_bf16_bits(self) -> u32 {
        let value = self.to_f32();
        let bits = self.to_f32().to_bits();
        if value.is_nan() { 0x7fc0 } else { bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16 }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(u16);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct F16(u16);

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }
}

impl Element for u32 {
    const DTYPE: DType = DType::U32;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self as f32
    }
}

impl Element for Bf16 {
    const DTYPE: DType = DType::Bf16;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn to_bf16_bits(self) -> u32 {
        u32::from(self.0)
    }
}

impl Element for F16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        let sign = u32::from(self.0 & 0x8000) << 16;
        let magnitude = u32::from(self.0 & 0x7fff);
        let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
        let rebias = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
        f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { (magnitude << 13) + (rebias << 23) })
    }
}

/// `into[i] = combine(a[i], b[i])`, for all of `a`. Whole groups are read before they are written,
/// so that even short runs vectorise: the compiler cannot tell that the slices are apart.
#[inline(always)]
pub fn zip_map<A: Copy, T: Copy + Default>(into: &mut [T], a: &[A], b: &[A], combine: impl Fn(A, A) -> T) {
    const GROUP: usize = 16;
    let (groups, rest) = into[..a.len()].as_chunks_mut::<GROUP>();
    let (a_groups, a_rest) = a.as_chunks::<GROUP>();
    let (b_groups, b_rest) = b[..a.len()].as_chunks::<GROUP>();
    for ((into, a), b) in groups.iter_mut().zip(a_groups).zip(b_groups) {
        let mut group = [T::default(); GROUP];
        for i in 0..GROUP {
            group[i] = combine(a[i], b[i]);
        }
        *into = group;
        // Keeps the compiler from vectorising across groups, with gathers.
        std::hint::black_box(());
    }
    for ((into, a), b) in rest.iter_mut().zip(a_rest).zip(b_rest) {
        *into = combine(*a, *b);
    }
}

/// Evaluates `$body` with `$E` as the [`Element`] of a matrix of floats.
macro_rules! with_element {
    ($view:expr, $E:ident => $body:expr) => {
        match $view.dtype() {
            $crate::DType::Bf16 => {
                type $E = $crate::cpu::view::Bf16;
                $body
            }
            $crate::DType::F16 => {
                type $E = $crate::cpu::view::F16;
                $body
            }
            _ => {
                type $E = f32;
                $body
            }
        }
    };
}
pub(super) use with_element;

/// The arena, borrowed for one operation.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Memory<'a> {
    /// # Safety
    /// The bytes stay mapped for `'a`.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    pub fn view(self, buf: Buf) -> View<'a> {
        let start = self.start.wrapping_add(buf.offset);
        assert!(buf.bytes().end <= self.len && start.addr().is_multiple_of(buf.dtype.size()), "{buf:?} is not ours");
        let Buf { rows, cols, dtype, skipped, .. } = buf;
        View { start, rows, cols, stride: cols, dtype, skipped, borrow: PhantomData }
    }

    pub fn views<const N: usize>(self, bufs: [Buf; N]) -> [View<'a>; N] {
        bufs.map(|buf| self.view(buf))
    }
}

/// A matrix whose rows are `stride` elements apart.
#[derive(Clone, Copy)]
pub struct View<'a> {
    start: *mut u8,
    rows: usize,
    cols: usize,
    stride: usize,
    dtype: DType,
    /// As in [`Buf`].
    skipped: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: tasks that share a view follow the rule at the top of this file.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// A matrix in a thread's own scratch.
    pub fn of(values: &'a mut [f32], [rows, cols]: [usize; 2], stride: usize) -> Self {
        assert!(cols <= stride && rows * stride <= values.len());
        Self {
            start: values.as_mut_ptr().cast(),
            rows,
            cols,
            stride,
            dtype: DType::F32,
            skipped: 0,
            borrow: PhantomData,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows && cols.start <= cols.end && cols.end <= self.cols);
        let part = Self { rows: rows.len(), cols: cols.len(), ..self };
        match self.dtype {
            DType::Quantized(_) => Self { skipped: self.skipped + rows.start * self.stride + cols.start, ..part },
            _ => Self { start: self.address(rows.start, cols.start), ..part },
        }
    }

    /// All of a contiguous matrix as one row.
    pub fn flat(self) -> Self {
        assert_eq!(self.stride, self.cols);
        Self { rows: 1, cols: self.rows * self.cols, stride: self.rows * self.cols, ..self }
    }

    pub fn n(self) -> OperandView<'a> {
        OperandView { view: self, transposed: false }
    }

    pub fn t(self) -> OperandView<'a> {
        OperandView { view: self, transposed: true }
    }

    /// Where an element is, or would be.
    #[inline(always)]
    pub fn address(&self, row: usize, col: usize) -> *mut u8 {
        self.start.wrapping_add((row * self.stride + col) * self.dtype.size())
    }

    /// Asks for `len` elements of a row, which need not exist.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, col: usize, len: usize) {
        let start = self.address(row, col);
        (0..len * self.dtype.size()).step_by(64).for_each(|offset| prefetch(start.wrapping_add(offset)));
    }

    #[inline(always)]
    fn checked<E: Element>(&self, row: usize, col: usize, len: usize) -> *mut [E] {
        assert!(E::DTYPE == self.dtype && row < self.rows && col <= self.cols && len <= self.cols - col);
        std::ptr::slice_from_raw_parts_mut(self.start.cast::<E>().wrapping_add(row * self.stride + col), len)
    }

    /// `len` elements of one row. The caller must not store to them while it holds them.
    #[inline(always)]
    pub fn row_slice<E: Element>(&self, row: usize, col: usize, len: usize) -> &[E] {
        // SAFETY: `checked` proves the range and the type, and no other task stores to it.
        unsafe { &*self.checked(row, col, len) }
    }

    #[inline(always)]
    pub fn id(&self, row: usize) -> u32 {
        self.row_slice(row, 0, 1)[0]
    }

    #[inline(always)]
    pub fn get(&self, row: usize, col: usize) -> f32 {
        with_element!(self, E => self.row_slice::<E>(row, col, 1)[0].to_f32())
    }

    #[inline(always)]
    pub fn load(&self, row: usize, col: usize, into: &mut [f32]) {
        let len = into.len();
        with_element!(self, E => for (into, from) in into.iter_mut().zip(self.row_slice::<E>(row, col, len)) {
            *into = from.to_f32();
        })
    }

    /// Like `load` of a whole row, for a quantized matrix.
    #[inline(always)]
    pub fn dequantize(&self, row: usize, into: &mut [f32]) {
        let DType::Quantized(kind) = self.dtype else { return self.load(row, 0, into) };
        assert!(row < self.rows && into.len() == self.cols);
        let first = self.skipped + row * self.stride;
        // SAFETY: these are the groups up to the end of one of our rows, and nothing stores to them.
        let stored =
            unsafe { std::slice::from_raw_parts(self.start, self.dtype.bytes(first + self.cols, self.stride)) };
        kind.decode(stored, self.stride, first, into);
    }

    #[inline(always)]
    pub fn add_to(&self, row: usize, col: usize, sums: &mut [f32]) {
        let len = sums.len();
        with_element!(self, E => for (sum, from) in sums.iter_mut().zip(self.row_slice::<E>(row, col, len)) {
            *sum += from.to_f32();
        })
    }

    /// Only f32 and bf16 can be stored to.
    #[inline(always)]
    pub fn store(&self, row: usize, col: usize, values: &[f32]) {
        if self.dtype == DType::Bf16 {
            // SAFETY: `checked` proves the range and the type, and no other task touches it.
            let into = unsafe { &mut *self.checked::<Bf16>(row, col, values.len()) };
            for (into, value) in into.iter_mut().zip(values) {
                *into = Bf16(value.to_bf16_bits() as u16);
            }
        } else {
            // SAFETY: as above.
            unsafe { &mut *self.checked(row, col, values.len()) }.copy_from_slice(values);
        }
    }
}

/// One side of a product.
#[derive(Clone, Copy)]
pub struct OperandView<'a> {
    pub view: View<'a>,
    pub transposed: bool,
}

impl OperandView<'_> {
    pub fn shape(&self) -> [usize; 2] {
        if self.transposed { [self.view.cols, self.view.rows] } else { [self.view.rows, self.view.cols] }
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { view: if self.transposed { self.view.part(cols, rows) } else { self.view.part(rows, cols) }, ..self }
    }

    pub fn flipped(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_agree_with_the_half_crate_on_every_value() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for bits in 0..=u16::MAX {
            assert!(same(F16(bits).to_f32(), half::f16::from_bits(bits).to_f32()), "{bits:#x}");
            for low in [0, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(u32::from(bits) << 16 | low);
                assert!(same(Bf16(value.to_bf16_bits() as u16).to_f32(), half::bf16::from_f32(value).to_f32()));
            }
        }
    }
}
