//! Matmul through cuBLAS, which wants both operands in one type, and rounds the output of each call.

use super::blas::{Gemm, Matrix};
use super::{Cuda, SCRATCH};
use crate::arena::Arena;
use crate::{Buf, DType, Operand, Result, chunk_ranges};

/// The most bytes of an operand that are converted at once. They are still in the cache when cuBLAS reads them.
const CONVERSION_BYTES: usize = 16 << 20;

/// The most bytes of a bf16 output's sums that are kept in f32 at once.
const ACCUMULATOR_BYTES: usize = SCRATCH - CONVERSION_BYTES;

impl Cuda {
    pub(super) fn matmul_by_cublas(
        &mut self,
        out: Buf,
        scale: f32,
        terms: &[(Operand, Operand)],
        addends: &[Buf],
    ) -> Result {
        if out.elements() == 0 {
            return Ok(());
        }
        let in_one_call = matches!(terms, [term @ (_, b)] if b.transposed || rows_at_once(term) >= b.buf.rows);
        if out.dtype == DType::F32 || (in_one_call && addends.is_empty()) {
            self.accumulate_terms(out, scale, terms, 0, addends.contains(&out))?;
            for addend in addends.iter().filter(|addend| **addend != out) {
                self.add(out, out, Some(*addend))?;
            }
            return Ok(());
        }
        // Each call to cuBLAS rounds its output, and could round LoRA's small term away. So, as on the CPU, the parts
        // of a bf16 output are added in f32 and rounded once.
        for rows in chunk_ranges(0..out.rows, rows_in(ACCUMULATOR_BYTES, out.cols, DType::F32)) {
            let sum = Arena::at(self.scratch + CONVERSION_BYTES, ACCUMULATOR_BYTES)
                .push([rows.len(), out.cols], DType::F32)?;
            let mut parts =
                addends.iter().map(|addend| if addend.rows == out.rows { addend.slice(rows.clone()) } else { *addend });
            let last = parts.next_back();
            self.accumulate_terms(sum, scale, terms, rows.start, false)?;
            for part in parts {
                self.add(sum, sum, Some(part))?;
            }
            self.add(out.slice(rows), sum, last)?;
        }
        Ok(())
    }

    /// Computes `out (+)= scale · Σ a·b`, for the rows of each `a` from `top` on.
    fn accumulate_terms(
        &mut self,
        out: Buf,
        scale: f32,
        terms: &[(Operand, Operand)],
        top: usize,
        mut add: bool,
    ) -> Result {
        for term @ (a, b) in terms {
            let a_rows = if a.transposed { *a } else { a.buf.slice(top..top + out.rows).n() };
            if self.try_quantized_matmul(out, scale, (a_rows, *b), add)? {
                add = true;
                continue;
            }
            let [_, inner] = a.shape();
            let dtype = a.buf.dtype;
            for rows in chunk_ranges(0..b.buf.rows, rows_at_once(term)) {
                let mut part = b.buf.slice(rows.clone());
                if part.dtype != dtype {
                    part = self.converted(part, dtype)?;
                }
                // Stored rows of `b` are columns of the output if it is transposed, and otherwise a part of the sum.
                let (cols, inner) = if b.transposed { (rows, 0..inner) } else { (0..out.cols, rows) };
                let a = if a.transposed {
                    Matrix::at(a.buf, [inner.start, top], 0).t()
                } else {
                    Matrix::at(a.buf, [top, inner.start], 0)
                };
                let b = Operand { buf: part, ..*b }.into();
                let mnk = [out.rows, cols.len(), inner.len()];
                let gemm = Gemm {
                    out: Matrix::at(out, [0, cols.start], 0),
                    a,
                    b,
                    mnk,
                    batch: 1,
                    scale,
                    add: add || inner.start > 0,
                    tf32: false,
                };
                self.blas.gemm(&mut self.gpu, gemm)?;
            }
            add = true;
        }
        Ok(())
    }

    /// Converts or dequantizes `part` to `dtype`, in the scratch.
    fn converted(&mut self, part: Buf, dtype: DType) -> Result<Buf> {
        let out = Arena::at(self.scratch, CONVERSION_BYTES).push(part.shape(), dtype)?;
        if part.dtype.is_quantized() {
            self.dequantize(out, part)?;
        } else {
            self.add(out, part, None)?;
        }
        Ok(out)
    }
}

/// Returns how many stored rows of `b` one call takes. A `b` of another type than `a` goes through the scratch.
fn rows_at_once((a, b): &(Operand, Operand)) -> usize {
    if b.buf.dtype == a.buf.dtype { b.buf.rows } else { rows_in(CONVERSION_BYTES, b.buf.cols, a.buf.dtype) }
}

/// Returns how many rows to put in `bytes`. cuBLAS's fast kernels want the aligned addresses that multiples of 64 give.
fn rows_in(bytes: usize, cols: usize, dtype: DType) -> usize {
    match bytes / (cols * dtype.size()) {
        few @ ..64 => few.max(1),
        many => many / 64 * 64,
    }
}
