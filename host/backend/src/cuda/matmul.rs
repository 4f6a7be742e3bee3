//! Matmul through cuBLAS, which takes one product at a time, and wants both of its operands in one type.

use super::blas::{Gemm, Matrix};
use super::{Cuda, SCRATCH};
use crate::{Buf, DType, Operand, Result, chunk_ranges};

/// cuBLAS's fast kernels want aligned addresses, so a large operand is cut at multiples of this many rows or columns.
const PIECE_ALIGNMENT: usize = 64;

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
        // Each product rounds the output. LoRA's small term comes last in the list, and is written first. It is then
        // rounded on its own scale, and meets the large term in f32.
        let mut add = addends.contains(&out);
        for term in terms.iter().rev() {
            self.product(out, scale, *term, add)?;
            add = true;
        }
        for addend in addends.iter().filter(|addend| **addend != out) {
            self.launch_add(out, out, Some(*addend))?;
        }
        Ok(())
    }

    /// Computes `out (+)= scale · a·b`. A `b` of another type than `a` is converted in the scratch, each value once,
    /// unless it is quantized and `a` has so few rows that a kernel reads it directly.
    fn product(&mut self, out: Buf, scale: f32, (a, b): (Operand, Operand), add: bool) -> Result {
        let dtype = a.buf.dtype;
        if b.buf.dtype == dtype {
            return self.gemm(out, scale, (a, b), add);
        }
        if self.try_quantized_matmul(out, scale, (a, b), add)? {
            return Ok(());
        }
        let [inner, cols] = b.shape();
        // Cutting the inner dimension keeps the stored rows of `b` whole, but rounds the output once for each piece.
        if !b.transposed && out.dtype == DType::F32 {
            for piece in chunk_ranges(0..inner, piece_len(inner, cols * dtype.size())) {
                let b = self.converted(b.part(piece.clone(), 0..cols), dtype)?;
                self.gemm(out, scale, (a.part(0..out.rows, piece.clone()), b), add || piece.start > 0)?;
            }
        } else {
            for piece in chunk_ranges(0..cols, piece_len(cols, inner * dtype.size())) {
                let b = self.converted(b.part(0..inner, piece.clone()), dtype)?;
                self.gemm(out.columns(piece), scale, (a, b), add)?;
            }
        }
        Ok(())
    }

    /// Makes one call to cuBLAS.
    fn gemm(&mut self, out: Buf, scale: f32, (a, b): (Operand, Operand), add: bool) -> Result {
        let [_, inner] = a.shape();
        let mnk = [out.rows, out.cols, inner];
        let out = Matrix::from(out.n());
        self.blas.gemm(&mut self.gpu, Gemm { out, a: a.into(), b: b.into(), mnk, batch: 1, scale, add, tf32: false })
    }

    /// Converts or dequantizes `operand` to `dtype`, in the scratch.
    fn converted(&mut self, operand: Operand, dtype: DType) -> Result<Operand> {
        let buf = self.scratch().push(operand.buf.shape(), dtype)?;
        if operand.buf.dtype.is_quantized() {
            self.dequantize(buf, operand.buf)?;
        } else {
            self.launch_add(buf, operand.buf, None)?;
        }
        Ok(Operand { buf, ..operand })
    }
}

/// Cuts `count` rows or columns of `bytes_each` into the fewest pieces that fit the scratch, and returns the length of
/// a piece. The pieces are about equal, since a short last one would leave most of the GPU idle.
fn piece_len(count: usize, bytes_each: usize) -> usize {
    let most = (SCRATCH / bytes_each).max(1);
    if count <= most || most < PIECE_ALIGNMENT {
        return most;
    }
    let pieces = count.div_ceil(most / PIECE_ALIGNMENT * PIECE_ALIGNMENT);
    count.div_ceil(pieces).next_multiple_of(PIECE_ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_operand_is_cut_into_equal_aligned_pieces_that_fit() {
        assert_eq!(piece_len(24_576, 2 * 4096), 8192);
        assert_eq!(piece_len(4096, 2 * 24_576), 1024);
        assert_eq!(piece_len(4096, 2 * 12_288), 2048);
        for count in (1..40_000).step_by(997) {
            for bytes_each in [2, 8190, 49_152, 3_000_000] {
                assert!(piece_len(count, bytes_each).min(count) * bytes_each <= SCRATCH);
            }
        }
    }
}
