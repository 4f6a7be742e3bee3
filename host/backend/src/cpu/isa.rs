//! The handful of vector instructions that the kernels need, for each instruction set (ISA).

use super::element::pair;

/// A cache line of values, and a whole number of vectors in any instruction set.
pub type Line = [f32; 16];

/// Builds a line from the value of each lane.
#[inline(always)]
pub fn line(value: impl Fn(usize) -> f32) -> Line {
    let mut line = [0.0; 16];
    for (lane, into) in line.iter_mut().enumerate() {
        *into = value(lane);
    }
    line
}

/// The instructions of a GEMM's inner loop. They work on 32-bit *words*, each of which holds one f32 or, if `PAIRS`,
/// two consecutive bf16.
///
/// # Safety
/// Every method needs a processor with the instruction set, and pointers to whole vectors.
pub trait Isa {
    type Vector: Copy;
    /// The number of words in a vector.
    const LANES: usize;
    /// The number of vectors across a register tile.
    const VECTORS: usize;
    const PAIRS: bool = false;

    /// Runs `work`, which is compiled with this instruction set's target features if it is `#[inline(always)]`.
    unsafe fn with_features(work: impl FnOnce());

    unsafe fn splat(word: u32) -> Self::Vector;

    /// Returns `sums + a·b`, in f32.
    unsafe fn multiply_add(sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Rounds both lines to bf16, and packs them lane by lane into words.
    #[inline(always)]
    unsafe fn pairs(low: Line, high: Line) -> Line {
        line(|lane| f32::from_bits(pair(low[lane], high[lane])))
    }

    /// Returns the sum of each vector's lanes.
    #[inline(always)]
    unsafe fn horizontal_sums(vectors: [Self::Vector; 4]) -> [f32; 4] {
        vectors.map(|vector| {
            // SAFETY: a vector is `LANES` of f32.
            unsafe { std::slice::from_raw_parts((&raw const vector).cast::<f32>(), Self::LANES) }.iter().sum()
        })
    }

    /// Transposes 8 × 8 words.
    #[inline(always)]
    unsafe fn transpose(from: *const u32, from_stride: usize, to: *mut u32, to_stride: usize) {
        for n in 0..64 {
            // SAFETY: the caller provides eight rows of eight words on both sides.
            unsafe { *to.add(n / 8 * to_stride + n % 8) = *from.add(n % 8 * from_stride + n / 8) };
        }
    }
}

/// The fallback, on plain arrays that the compiler maps to the baseline's vectors.
pub struct Portable;

impl Isa for Portable {
    type Vector = [f32; 8];
    const LANES: usize = 8;
    const VECTORS: usize = if cfg!(target_arch = "aarch64") { 2 } else { 1 };

    #[inline(never)]
    unsafe fn with_features(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> [f32; 8] {
        [f32::from_bits(word); 8]
    }

    #[inline(always)]
    unsafe fn multiply_add(sums: [f32; 8], a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        std::array::from_fn(|i| sums[i] + a[i] * b[i])
    }
}

/// AVX-512's tile and `vdpbf16ps` in software, so that any processor can test their packing.
pub struct Emulated512<const PAIRS: bool>;

impl<const PAIRS: bool> Isa for Emulated512<PAIRS> {
    type Vector = [f32; 16];
    const LANES: usize = 16;
    const VECTORS: usize = 4;
    const PAIRS: bool = PAIRS;

    unsafe fn with_features(work: impl FnOnce()) {
        work();
    }

    unsafe fn splat(word: u32) -> [f32; 16] {
        [f32::from_bits(word); 16]
    }

    unsafe fn multiply_add(sums: [f32; 16], a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        let high = |word: f32| f32::from_bits(word.to_bits() & 0xffff_0000);
        let low = |word: f32| f32::from_bits(word.to_bits() << 16);
        // The additions follow the order in Intel's manual. Products of bf16 are exact in f32.
        let paired = |i: usize| sums[i] + high(a[i]) * high(b[i]) + low(a[i]) * low(b[i]);
        // Products of f32 are exact in f64. `mul_add` would be a call for each lane here.
        let fused = |i: usize| (f64::from(a[i]) * f64::from(b[i]) + f64::from(sums[i])) as f32;
        std::array::from_fn(|i| if PAIRS { paired(i) } else { fused(i) })
    }
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_op_in_unsafe_fn, reason = "each body is only intrinsics, under the trait's contract")]
pub mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Isa, Line};

    pub struct Avx2;

    impl Isa for Avx2 {
        type Vector = __m256;
        const LANES: usize = 8;
        const VECTORS: usize = 2;

        #[inline(never)]
        #[target_feature(enable = "avx2,fma")]
        unsafe fn with_features(work: impl FnOnce()) {
            work();
        }

        #[inline(always)]
        unsafe fn splat(word: u32) -> __m256 {
            _mm256_set1_ps(f32::from_bits(word))
        }

        #[inline(always)]
        unsafe fn multiply_add(sums: __m256, a: __m256, b: __m256) -> __m256 {
            _mm256_fmadd_ps(a, b, sums)
        }

        #[inline(always)]
        unsafe fn horizontal_sums([a, b, c, d]: [__m256; 4]) -> [f32; 4] {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            transmute(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }

        #[inline(always)]
        unsafe fn transpose(from: *const u32, from_stride: usize, to: *mut u32, to_stride: usize) {
            let from = from.cast::<f32>();
            let to = to.cast::<f32>();
            for half in [0, 4] {
                // Rows i and i + 4 share a register, which leaves a 4 × 4 transpose in each lane.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in rows.iter_mut().enumerate() {
                    *row = _mm256_loadu2_m128(from.add((i + 4) * from_stride + half), from.add(i * from_stride + half));
                }
                let low01 = _mm256_unpacklo_ps(rows[0], rows[1]);
                let high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
                let low23 = _mm256_unpacklo_ps(rows[2], rows[3]);
                let high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
                _mm256_storeu_ps(to.add(half * to_stride), _mm256_shuffle_ps::<0x44>(low01, low23));
                _mm256_storeu_ps(to.add((half + 1) * to_stride), _mm256_shuffle_ps::<0xee>(low01, low23));
                _mm256_storeu_ps(to.add((half + 2) * to_stride), _mm256_shuffle_ps::<0x44>(high01, high23));
                _mm256_storeu_ps(to.add((half + 3) * to_stride), _mm256_shuffle_ps::<0xee>(high01, high23));
            }
        }
    }

    pub struct Avx512;

    impl Isa for Avx512 {
        type Vector = __m512;
        const LANES: usize = 16;
        const VECTORS: usize = 4;

        #[inline(never)]
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
        unsafe fn with_features(work: impl FnOnce()) {
            work();
        }

        #[inline(always)]
        unsafe fn splat(word: u32) -> __m512 {
            _mm512_set1_ps(f32::from_bits(word))
        }

        #[inline(always)]
        unsafe fn multiply_add(sums: __m512, a: __m512, b: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, sums)
        }

        #[inline(always)]
        unsafe fn horizontal_sums(vectors: [__m512; 4]) -> [f32; 4] {
            let mut folded = [_mm256_setzero_ps(); 4];
            for (folded, vector) in folded.iter_mut().zip(vectors) {
                *folded = _mm256_add_ps(_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector));
            }
            Avx2::horizontal_sums(folded)
        }

        #[inline(always)]
        unsafe fn transpose(from: *const u32, from_stride: usize, to: *mut u32, to_stride: usize) {
            Avx2::transpose(from, from_stride, to, to_stride);
        }
    }

    pub struct Avx512Bf16;

    impl Isa for Avx512Bf16 {
        type Vector = __m512;
        const LANES: usize = 16;
        const VECTORS: usize = 4;
        const PAIRS: bool = true;

        #[inline(never)]
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        unsafe fn with_features(work: impl FnOnce()) {
            work();
        }

        #[inline(always)]
        unsafe fn splat(word: u32) -> __m512 {
            Avx512::splat(word)
        }

        #[inline(always)]
        unsafe fn multiply_add(sums: __m512, a: __m512, b: __m512) -> __m512 {
            _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }

        #[inline(always)]
        unsafe fn pairs(low: Line, high: Line) -> Line {
            let halves = _mm512_cvtne2ps_pbh(transmute::<Line, __m512>(high), transmute::<Line, __m512>(low));
            let order: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * 16) as u16);
            transmute(_mm512_permutexvar_epi16(
                transmute::<[u16; 32], __m512i>(order),
                transmute::<__m512bh, __m512i>(halves),
            ))
        }

        #[inline(always)]
        unsafe fn horizontal_sums(vectors: [__m512; 4]) -> [f32; 4] {
            Avx512::horizontal_sums(vectors)
        }

        #[inline(always)]
        unsafe fn transpose(from: *const u32, from_stride: usize, to: *mut u32, to_stride: usize) {
            Avx2::transpose(from, from_stride, to, to_stride);
        }
    }
}

/// Prefetches the cache line at `address`, which need not be valid, into the L2 cache.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// Prefetches the cache line at `address`, which need not be valid, into the L1 cache.
#[inline(always)]
pub fn prefetch_l1(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}
