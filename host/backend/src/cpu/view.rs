//! Bounds-checked views of the arena's matrices, which safe code cannot make alias.
//!
//! | Type | Is like | Comes from |
//! |---|---|---|
//! | [`View`] | `&[T]` | [`Inputs::view`], which refuses a buffer that overlaps an output |
//! | [`ViewMut`] | `&mut [T]` | [`Memory::split`], which refuses outputs that overlap each other |
//! | [`Grid`] | `chunks_mut` | [`ViewMut::into_tiles`]; the thread pool hands each tile to one task |
//! | [`SharedViewMut`] | `*mut [T]` | [`ViewMut::share`], for tasks whose parts form no grid; its writes are `unsafe` |
//!
//! A view covers only the elements of its own rows and columns, and not those that its row stride skips. So two tiles
//! that lie side by side are disjoint.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use super::element::{Bf16, Element, with_element};
use super::isa::prefetch;
use crate::{Buf, DType};

/// The most buffers that one operation writes.
const MAX_OUTPUTS: usize = 4;

/// The arena, borrowed exclusively for one operation.
pub struct Memory<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Memory<'a> {
    /// # Safety
    /// The `len` bytes at `start` must stay mapped for `'a`. During that time, nothing else may touch a buffer that
    /// becomes an output, or write one that becomes an input.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// Splits the arena into an operation's outputs, which it may read and write, and the rest, which it may only read.
    ///
    /// # Panics
    /// It panics if two outputs overlap, or if one is quantized. `Checked` has refused such operations already.
    pub fn split<const N: usize>(self, outputs: [Buf; N]) -> ([ViewMut<'a>; N], Inputs<'a>) {
        const { assert!(N <= MAX_OUTPUTS) };
        let mut inputs = Inputs { memory: self, outputs: [None; MAX_OUTPUTS] };
        let views = std::array::from_fn(|index| {
            let buf = outputs[index];
            assert!(!buf.dtype.is_quantized(), "{buf:?} cannot be written");
            let raw = inputs.locate(buf);
            inputs.outputs[index] = Some(buf);
            ViewMut { raw, borrow: PhantomData }
        });
        (views, inputs)
    }
}

/// The part of the arena that an operation does not write.
pub struct Inputs<'a> {
    memory: Memory<'a>,
    outputs: [Option<Buf>; MAX_OUTPUTS],
}

impl<'a> Inputs<'a> {
    /// Borrows `buf` for reading.
    ///
    /// # Panics
    /// It panics if `buf` overlaps an output. `Checked` has refused such operations already.
    pub fn view(&self, buf: Buf) -> View<'a> {
        View { raw: self.locate(buf), borrow: PhantomData }
    }

    /// Finds `buf` in memory, after checking that it is in the arena, aligned, and apart from every output.
    fn locate(&self, buf: Buf) -> RawMatrix {
        let start = self.memory.start.wrapping_add(buf.offset);
        let is_aligned = start.addr().is_multiple_of(buf.dtype.size());
        assert!(buf.bytes().end <= self.memory.len && is_aligned, "{buf:?} is not ours");
        assert!(self.outputs.iter().flatten().all(|output| !output.overlaps(buf)), "{buf:?} overlaps an output");
        let Buf { rows, cols, stride, dtype, skipped, .. } = buf;
        RawMatrix { start, rows, cols, stride, dtype, skipped }
    }
}

/// The address and shape of a matrix. Every view dereferences to one. It gives safe code no access to the elements.
#[derive(Clone, Copy)]
pub struct RawMatrix {
    start: *mut u8,
    rows: usize,
    cols: usize,
    /// The number of elements from one row to the next.
    stride: usize,
    dtype: DType,
    /// The number of values between `start` and the first element, if the matrix is quantized. See [`Buf`].
    skipped: usize,
}

// SAFETY: it is only an address. Each view that wraps it follows the aliasing rules of the reference that it is like.
unsafe impl Sync for RawMatrix {}

impl RawMatrix {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the address of an element, which need not exist.
    #[inline(always)]
    pub fn address(&self, row: usize, col: usize) -> *mut u8 {
        self.start.wrapping_add((row * self.stride + col) * self.dtype.size())
    }

    /// Prefetches `len` elements of a row, which need not exist.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, col: usize, len: usize) {
        let start = self.address(row, col);
        (0..len * self.dtype.size()).step_by(64).for_each(|offset| prefetch(start.wrapping_add(offset)));
    }

    fn submatrix(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows && cols.start <= cols.end && cols.end <= self.cols);
        let part = Self { rows: rows.len(), cols: cols.len(), ..self };
        match self.dtype {
            DType::Quantized(_) => Self { skipped: self.skipped + rows.start * self.stride + cols.start, ..part },
            _ => Self { start: self.address(rows.start, cols.start), ..part },
        }
    }

    fn reshaped(self, rows: usize, cols: usize) -> Self {
        assert!(self.stride == self.cols && rows.checked_mul(cols) == Some(self.rows * self.cols));
        Self { rows, cols, stride: cols, ..self }
    }

    /// Points to `len` elements of one row, after checking their type and that they are inside the matrix.
    #[inline(always)]
    fn elements<E: Element>(&self, row: usize, col: usize, len: usize) -> *mut [E] {
        assert!(E::DTYPE == self.dtype && row < self.rows && col <= self.cols && len <= self.cols - col);
        std::ptr::slice_from_raw_parts_mut(self.start.cast::<E>().wrapping_add(row * self.stride + col), len)
    }
}

/// A matrix that may be read, and that nothing writes for `'a`.
#[derive(Clone, Copy)]
pub struct View<'a> {
    raw: RawMatrix,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// Views f32 values in a thread's own scratch as a matrix.
    pub fn of(values: &'a [f32], [rows, cols]: [usize; 2], stride: usize) -> Self {
        assert!(cols <= stride && rows * stride <= values.len());
        let start = values.as_ptr().cast_mut().cast();
        Self { raw: RawMatrix { start, rows, cols, stride, dtype: DType::F32, skipped: 0 }, borrow: PhantomData }
    }

    /// Returns a submatrix.
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { raw: self.raw.submatrix(rows, cols), ..self }
    }

    /// Returns all of a contiguous matrix as one row.
    pub fn flat(self) -> Self {
        Self { raw: self.raw.reshaped(1, self.rows * self.cols), ..self }
    }

    /// Returns the matrix as an operand of a GEMM, not transposed.
    pub fn n(self) -> OperandView<'a> {
        OperandView { view: self, transposed: false }
    }

    /// Returns the matrix as an operand of a GEMM, transposed.
    pub fn t(self) -> OperandView<'a> {
        OperandView { view: self, transposed: true }
    }

    /// Borrows `len` elements of one row, as they are stored.
    #[inline(always)]
    pub fn row_slice<E: Element>(&self, row: usize, col: usize, len: usize) -> &'a [E] {
        // SAFETY: `elements` proves the range and the type, and nothing writes a `View`'s elements for `'a`.
        unsafe { &*self.raw.elements(row, col, len) }
    }

    /// Reads one entry of a column of u32.
    #[inline(always)]
    pub fn id(&self, row: usize) -> u32 {
        self.row_slice(row, 0, 1)[0]
    }

    /// Reads one element as f32.
    #[inline(always)]
    pub fn get(&self, row: usize, col: usize) -> f32 {
        with_element!(self, E => self.row_slice::<E>(row, col, 1)[0].to_f32())
    }

    /// Fills `into` from one row, starting at `col` and widening to f32.
    #[inline(always)]
    pub fn load(&self, row: usize, col: usize, into: &mut [f32]) {
        let len = into.len();
        with_element!(self, E => for (into, from) in into.iter_mut().zip(self.row_slice::<E>(row, col, len)) {
            *into = from.to_f32();
        })
    }

    /// Loads a whole row of a matrix that may be quantized.
    #[inline(always)]
    pub fn dequantize(&self, row: usize, into: &mut [f32]) {
        let DType::Quantized(kind) = self.dtype else { return self.load(row, 0, into) };
        assert!(row < self.rows && into.len() == self.cols);
        let first = self.skipped + row * self.stride;
        let len = self.dtype.bytes(first + self.cols, self.stride);
        // SAFETY: these are the groups up to the end of one of our rows. They are within the buffer's bytes, all of
        // which `Inputs::view` has found apart from the outputs.
        let stored = unsafe { std::slice::from_raw_parts(self.start, len) };
        kind.decode(stored, self.stride, first, into);
    }

    /// Adds elements of one row, starting at `col`, to `sums`.
    #[inline(always)]
    pub fn add_to(&self, row: usize, col: usize, sums: &mut [f32]) {
        let len = sums.len();
        with_element!(self, E => for (sum, from) in sums.iter_mut().zip(self.row_slice::<E>(row, col, len)) {
            *sum += from.to_f32();
        })
    }
}

/// A matrix that may be read and written, and that nothing else touches for `'a`.
pub struct ViewMut<'a> {
    raw: RawMatrix,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// Lends the matrix for reading. It cannot be written until the loan ends.
    #[inline(always)]
    pub fn view(&self) -> View<'_> {
        View { raw: self.raw, borrow: PhantomData }
    }

    /// Lends the matrix to a function that takes it by value.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { raw: self.raw, borrow: PhantomData }
    }

    /// Lends the matrix to several tasks at once.
    pub fn share(&mut self) -> SharedViewMut<'_> {
        SharedViewMut { raw: self.raw, borrow: PhantomData }
    }

    /// Returns the same elements of a contiguous matrix, in another shape.
    pub fn reshape(self, [rows, cols]: [usize; 2]) -> Self {
        Self { raw: self.raw.reshaped(rows, cols), ..self }
    }

    /// Returns all of a contiguous matrix as one row.
    pub fn flat(self) -> Self {
        let len = self.rows * self.cols;
        self.reshape([1, len])
    }

    /// Splits the matrix into the columns before `col`, and the rest.
    pub fn split_at_col(self, col: usize) -> (Self, Self) {
        let left = self.raw.submatrix(0..self.rows, 0..col);
        let right = self.raw.submatrix(0..self.rows, col..self.cols);
        (Self { raw: left, borrow: PhantomData }, Self { raw: right, borrow: PhantomData })
    }

    /// Cuts the matrix into tiles of `height` × `width`. Those at the bottom and at the right may be smaller.
    pub fn into_tiles(self, [height, width]: [usize; 2]) -> Grid<'a> {
        let height = height.max(1);
        let width = width.max(1);
        let shape = [self.rows.div_ceil(height), self.cols.div_ceil(width)];
        Grid { matrix: SharedViewMut { raw: self.raw, borrow: PhantomData }, height, width, shape }
    }

    /// Writes `values` to one row, starting at `col`. The matrix must be f32 or bf16.
    #[inline(always)]
    pub fn store(&mut self, row: usize, col: usize, values: &[f32]) {
        // SAFETY: `&mut self` proves that nothing else touches any element of the matrix.
        unsafe { self.share().store(row, col, values) }
    }

    /// Writes one element of a matrix of u32.
    #[inline(always)]
    pub fn store_id(&mut self, row: usize, col: usize, id: u32) {
        // SAFETY: `elements` proves the range and the type, and `&mut self` that nothing else touches the element.
        let into = unsafe { &mut *self.raw.elements(row, col, 1) };
        into[0] = id;
    }
}

/// An output that several tasks hold at once. Whoever writes through it must prove that the tasks keep apart.
#[derive(Clone, Copy)]
pub struct SharedViewMut<'a> {
    raw: RawMatrix,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> SharedViewMut<'a> {
    /// Returns a submatrix.
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { raw: self.raw.submatrix(rows, cols), ..self }
    }

    /// Claims the matrix for one task.
    ///
    /// # Safety
    /// Nothing else may touch its elements while the result lives.
    #[inline(always)]
    pub unsafe fn assume_exclusive(self) -> ViewMut<'a> {
        ViewMut { raw: self.raw, borrow: PhantomData }
    }

    /// Writes `values` to one row, starting at `col`. The matrix must be f32 or bf16.
    ///
    /// # Safety
    /// Nothing else may touch those elements during the call, or hold a view of them.
    #[inline(always)]
    pub unsafe fn store(&self, row: usize, col: usize, values: &[f32]) {
        if self.dtype == DType::Bf16 {
            // SAFETY: `elements` proves the range and the type, and our caller that the access is exclusive.
            let into = unsafe { &mut *self.raw.elements::<Bf16>(row, col, values.len()) };
            for (into, value) in into.iter_mut().zip(values) {
                *into = Bf16::from_f32(*value);
            }
        } else {
            // SAFETY: `elements` proves the range and the type, and our caller that the access is exclusive.
            unsafe { &mut *self.raw.elements(row, col, values.len()) }.copy_from_slice(values);
        }
    }
}

macro_rules! deref_to_raw_matrix {
    ($($view:ident),*) => {$(
        impl Deref for $view<'_> {
            type Target = RawMatrix;

            #[inline(always)]
            fn deref(&self) -> &RawMatrix {
                &self.raw
            }
        }
    )*};
}
deref_to_raw_matrix!(View, ViewMut, SharedViewMut);

/// An output that has been cut into disjoint tiles, one for each task.
pub struct Grid<'a> {
    matrix: SharedViewMut<'a>,
    height: usize,
    width: usize,
    shape: [usize; 2],
}

impl<'a> Grid<'a> {
    /// Returns the number of tiles down and across.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Returns the `down`-th tile from the top and the `across`-th from the left.
    ///
    /// # Safety
    /// No tile may be taken twice.
    #[inline(always)]
    pub unsafe fn tile(&self, [down, across]: [usize; 2]) -> ViewMut<'a> {
        let top = down * self.height;
        let left = across * self.width;
        let rows = top..self.matrix.rows.min(top + self.height);
        let cols = left..self.matrix.cols.min(left + self.width);
        // SAFETY: the grid has consumed the only view of the matrix, its tiles do not overlap, and our caller takes
        // each once.
        unsafe { self.matrix.part(rows, cols).assume_exclusive() }
    }
}

/// One operand of a GEMM: a matrix, which may be read as its transpose.
#[derive(Clone, Copy)]
pub struct OperandView<'a> {
    pub view: View<'a>,
    pub transposed: bool,
}

impl OperandView<'_> {
    /// Returns the shape that the GEMM sees.
    pub fn shape(&self) -> [usize; 2] {
        if self.transposed { [self.view.cols, self.view.rows] } else { [self.view.rows, self.view.cols] }
    }

    /// Returns a submatrix, in the rows and columns that the GEMM sees.
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { view: if self.transposed { self.view.part(cols, rows) } else { self.view.part(rows, cols) }, ..self }
    }

    /// Returns the operand's transpose.
    pub fn flipped(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::arena::Arena;

    /// Runs `test` on an arena that holds one matrix of 5 × 7 zeros.
    fn with_matrix(test: impl FnOnce(Memory, Buf)) {
        let mut values = [0.0_f32; 64];
        let buf = Arena::new(Layout { frozen: 0, stack: 256, offload: 0 }).push([5, 7], DType::F32).unwrap();
        // SAFETY: `values` outlives the test, and nothing else touches it.
        test(unsafe { Memory::new(values.as_mut_ptr().cast(), size_of_val(&values)) }, buf);
    }

    #[test]
    #[should_panic(expected = "overlaps an output")]
    fn outputs_cannot_overlap() {
        with_matrix(|memory, buf| _ = memory.split([buf.slice(0..3), buf.slice(2..5)]));
    }

    #[test]
    #[should_panic(expected = "overlaps an output")]
    fn an_output_cannot_be_borrowed_as_an_input() {
        with_matrix(|memory, buf| _ = memory.split([buf.slice(0..3)]).1.view(buf.slice(2..5)));
    }

    #[test]
    #[should_panic(expected = "assertion failed")]
    fn a_part_cannot_write_to_its_neighbour() {
        with_matrix(|memory, buf| {
            let ([matrix], _) = memory.split([buf]);
            matrix.split_at_col(3).0.store(0, 0, &[1.0; 4]);
        });
    }

    #[test]
    fn tiles_cover_every_element_once() {
        with_matrix(|memory, buf| {
            let ([mut matrix], _) = memory.split([buf]);
            let grid = matrix.reborrow().into_tiles([2, 3]);
            assert_eq!(grid.shape(), [3, 3]);
            for index in 0..9 {
                // SAFETY: each index is another tile.
                let mut tile = unsafe { grid.tile([index / 3, index % 3]) };
                for row in 0..tile.rows() {
                    let mut values = vec![1.0; tile.cols()];
                    tile.view().add_to(row, 0, &mut values);
                    tile.store(row, 0, &values);
                }
            }
            assert_eq!(matrix.view().flat().row_slice::<f32>(0, 0, 35), [1.0; 35]);
        });
    }
}
