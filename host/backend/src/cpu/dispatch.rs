//! Chooses the kernels for this processor's instruction set, at run time.

use std::fmt;

use super::dots::dots;
use super::experts::streamed::{self, streamed};
use super::flash_attention::{Task, attend};
use super::gemm::{Accumulator, Mode, PACKING_LEN, Term, gemm};
#[cfg(target_arch = "x86_64")]
use super::isa::x86;
use super::isa::{Emulated512, Isa, Portable};
use super::view::{OperandView, View};
use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    Emulated512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
}

/// The CPU kernels for one instruction set. Holding a value proves that this processor can run them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels(Kind);

impl Kernels {
    /// Returns the kernels that this processor can run, from slowest to fastest.
    pub fn available() -> Vec<Self> {
        let mut kinds = vec![(Kind::Portable, true)];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            kinds.extend([
                (Kind::Avx2, avx2),
                (Kind::Avx512, avx512),
                (Kind::Avx512Bf16, avx512 && has!("avx512bf16")),
            ]);
        }
        kinds.into_iter().filter(|(_, present)| *present).map(|(kind, _)| Self(kind)).collect()
    }

    /// A slow software model of `avx512_bf16`, with its rounding and its packing, that tests run on any processor.
    pub const EMULATED_AVX512: Self = Self(Kind::Emulated512);

    pub fn fastest() -> Self {
        Self::available().pop().unwrap_or(Self(Kind::Portable))
    }

    /// Runs `work`, which is compiled with these kernels' target features if it is `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn with_features(self, work: impl FnOnce()) {
        // SAFETY: `available` made `self` only after finding its instruction set.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => x86::Avx2::with_features(work),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 | Kind::Avx512Bf16 => x86::Avx512::with_features(work),
                _ => Portable::with_features(work),
            }
        }
    }

    pub(super) fn gemm_kernels(self) -> GemmKernels {
        // SAFETY: `available` made `self` only after finding its instruction set.
        unsafe {
            match self.0 {
                Kind::Portable => GemmKernels::new::<Portable, Portable>(),
                Kind::Emulated512 => GemmKernels::new::<Emulated512<false>, Emulated512<true>>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => GemmKernels::new::<x86::Avx2, x86::Avx2>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => GemmKernels::new::<x86::Avx512, x86::Avx512>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512Bf16 => GemmKernels::new::<x86::Avx512, x86::Avx512Bf16>(),
            }
        }
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Portable => "portable",
            Kind::Emulated512 => "emulated_avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => "avx512_bf16",
        })
    }
}

/// The kernels that are generic over [`Isa`], compiled for one instruction set.
#[derive(Clone, Copy)]
pub struct IsaKernels {
    tiled: unsafe fn(Accumulator, &[Term], Mode, &mut [u32]),
    dots: unsafe fn(Accumulator, &[Term], &mut [u32]),
    streamed: unsafe fn(Accumulator, View, OperandView, &mut [u32]),
    attend: unsafe fn(&Task, &mut [f32]),
}

impl IsaKernels {
    /// Runs the register-tiled GEMM. `packing` is scratch.
    pub fn tiled(&self, sums: Accumulator, terms: &[Term], mode: Mode, packing: &mut [f32]) {
        assert!(terms.iter().all(|(a, b)| a.shape()[1] == b.shape()[0]));
        // SAFETY: `GemmKernels::new` was promised the instruction set.
        unsafe { (self.tiled)(sums, terms, mode, bytemuck::cast_slice_mut(&mut packing[..PACKING_LEN])) }
    }

    /// Adds to `sums` with the dot-product GEMM, for terms that it [applies to](super::dots::applies_to).
    pub fn dots(&self, sums: Accumulator, terms: &[Term], packing: &mut [f32]) {
        // SAFETY: `GemmKernels::new` was promised the instruction set.
        unsafe { (self.dots)(sums, terms, bytemuck::cast_slice_mut(&mut packing[..PACKING_LEN])) }
    }

    /// Runs the GEMM for a large weight and few rows. `packing` is scratch.
    pub fn streamed(&self, sums: Accumulator, x: View, weight: OperandView, packing: &mut [f32]) {
        // SAFETY: `GemmKernels::new` was promised the instruction set.
        unsafe { (self.streamed)(sums, x, weight, bytemuck::cast_slice_mut(&mut packing[..streamed::PACKING_LEN])) }
    }

    /// Runs one task of flash attention.
    ///
    /// # Safety
    /// Nothing else may touch the stage's outputs for the task's resident vectors.
    pub unsafe fn attend(&self, task: &Task, scratch: &mut [f32]) {
        // SAFETY: `GemmKernels::new` was promised the instruction set, and our caller promises the outputs.
        unsafe { (self.attend)(task, scratch) }
    }
}

/// The GEMM and attention kernels for this processor.
#[derive(Clone, Copy)]
pub struct GemmKernels {
    /// The number of columns in the register tile.
    pub tile_width: usize,
    /// The kernels that multiply in f32.
    pub exact: IsaKernels,
    /// The kernels that may round both operands to bf16.
    pub rounding: IsaKernels,
}

impl GemmKernels {
    /// # Safety
    /// The processor must have both instruction sets.
    unsafe fn new<Any: Isa, Bf16: Isa>() -> Self {
        Self {
            tile_width: Any::LANES * Any::VECTORS,
            exact: IsaKernels {
                tiled: gemm::<Any>,
                dots: dots::<Any>,
                streamed: streamed::<Any>,
                attend: attend::<Any>,
            },
            rounding: IsaKernels {
                tiled: gemm::<Bf16>,
                dots: dots::<Bf16>,
                streamed: streamed::<Bf16>,
                attend: attend::<Bf16>,
            },
        }
    }

    /// Multiplies `a` by `b`, with kernels that round neither.
    pub fn gemm(&self, sums: Accumulator, a: OperandView, b: OperandView, mode: Mode, packing: &mut [f32]) {
        let is_bf16 = [a, b].iter().all(|operand| operand.view.dtype() == DType::Bf16);
        let kernels = if is_bf16 { self.rounding } else { self.exact };
        kernels.tiled(sums, &[(a, b)], mode, packing);
    }
}
