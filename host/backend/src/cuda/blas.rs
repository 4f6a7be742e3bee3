//! Every call to cuBLAS, which runs the backend's GEMMs.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::cublas::result::CublasError;

use super::gpu::{Gpu, checked_cast};
use super::libraries::cublas::{self as sys, cublasMath_t, cublasOperation_t, cudaDataType};
use crate::{Buf, DType, Error, Operand, Result};

fn failed(call: &str) -> impl Fn(CublasError) -> Error {
    move |cause| Error::Cuda(format!("{call}: {:?}", cause.0))
}

/// A row-major matrix inside a buffer, or a batch of them that lie `step` elements apart.
#[derive(Clone, Copy)]
pub struct Matrix {
    /// The buffer whose first element and row stride the matrix has.
    pub buf: Buf,
    pub step: usize,
    pub transposed: bool,
}

impl Matrix {
    /// Describes the matrix that starts at this row and column of `buf`.
    pub fn at(buf: Buf, [row, col]: [usize; 2], step: usize) -> Self {
        Self { buf: buf.advanced(row * buf.stride + col), step, transposed: false }
    }

    pub fn t(self) -> Self {
        Self { transposed: true, ..self }
    }
}

impl From<Operand> for Matrix {
    fn from(Operand { buf, transposed }: Operand) -> Self {
        Self { buf, step: 0, transposed }
    }
}

/// `out[m, n] (+)= scale · a[m, k] · b[k, n]`, for each of a batch. `a` and `b` are both f32 or
/// both bf16, and `out` is like them or f32.
pub struct Gemm {
    pub out: Matrix,
    pub a: Matrix,
    pub b: Matrix,
    pub mnk: [usize; 3],
    pub batch: usize,
    pub scale: f32,
    pub add: bool,
    /// Whether f32 operands may be rounded to TF32, for the tensor cores.
    pub tf32: bool,
}

/// A matrix in the terms that cuBLAS takes.
struct MatrixArgs {
    operation: cublasOperation_t,
    address: *mut c_void,
    dtype: cudaDataType,
    /// The leading dimension.
    ld: i32,
    step: i64,
}

impl MatrixArgs {
    fn new(gpu: &Gpu, matrix: Matrix) -> Result<Self> {
        Ok(Self {
            operation: if matrix.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N },
            address: gpu.address(matrix.buf) as *mut c_void,
            dtype: if matrix.buf.dtype == DType::Bf16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_32F },
            ld: checked_cast(matrix.buf.stride)?,
            step: checked_cast(matrix.step)?,
        })
    }
}

/// A cuBLAS handle that works on the GPU's stream, in a workspace inside the GPU's one allocation.
pub struct Blas(sys::cublasHandle_t);

impl Blas {
    pub fn open(gpu: &Gpu, workspace: Buf) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { sys::cublasCreate_v2(&raw mut handle) }.result().map_err(failed("cublasCreate"))?;
        let blas = Self(handle);
        // SAFETY: the handle is new, and the stream and the workspace outlive it.
        unsafe {
            // The order matters, because setting the stream resets the workspace.
            sys::cublasSetStream_v2(blas.0, gpu.stream.cast()).result().map_err(failed("cublasSetStream"))?;
            sys::cublasSetWorkspace_v2(blas.0, gpu.address(workspace) as *mut c_void, workspace.bytes().len())
                .result()
                .map_err(failed("cublasSetWorkspace"))?;
            // This is the default mode, in which f32 is not rounded to TF32, but with partial sums kept in f32.
            sys::cublasSetMathMode(blas.0, cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
                .result()
                .map_err(failed("cublasSetMathMode"))?;
        }
        Ok(blas)
    }

    pub fn gemm(&self, gpu: &mut Gpu, Gemm { out, a, b, mnk, batch, scale, add, tf32 }: Gemm) -> Result {
        // cuBLAS is column-major, so it sees every matrix transposed, and computes outᵀ = bᵀ·aᵀ.
        let left = MatrixArgs::new(gpu, b)?;
        let right = MatrixArgs::new(gpu, a)?;
        let out = MatrixArgs::new(gpu, out)?;
        let m = checked_cast(mnk[0])?;
        let n = checked_cast(mnk[1])?;
        let k = checked_cast(mnk[2])?;
        let beta: f32 = if add { 1.0 } else { 0.0 };
        let alpha = from_ref(&scale).cast();
        let beta = from_ref(&beta).cast();
        let batch = checked_cast(batch)?;
        let compute_type = if tf32 {
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F
        };
        let algorithm = sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
        let name = if mnk.iter().any(|size| *size <= 64) { "cuBLAS, narrow" } else { "cuBLAS" };
        gpu.timed(name, || {
            // SAFETY: the two scalars are read before the call returns, and all else is device memory.
            #[rustfmt::skip]
            let status = unsafe {
                if batch == 1 {
                    sys::cublasGemmEx(
                        self.0, left.operation, right.operation, n, m, k, alpha,
                        left.address, left.dtype, left.ld,
                        right.address, right.dtype, right.ld,
                        beta, out.address, out.dtype, out.ld,
                        compute_type, algorithm,
                    )
                } else {
                    sys::cublasGemmStridedBatchedEx(
                        self.0, left.operation, right.operation, n, m, k, alpha,
                        left.address, left.dtype, left.ld, left.step,
                        right.address, right.dtype, right.ld, right.step,
                        beta, out.address, out.dtype, out.ld, out.step,
                        batch, compute_type, algorithm,
                    )
                }
            };
            status.result().map_err(failed("cublasGemmEx"))
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        let _ = unsafe { sys::cublasDestroy_v2(self.0) };
    }
}
