//! The numbers that quantized codes stand for. `quantized.cuh` has the same ones.

/// The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
#[rustfmt::skip]
pub(super) const NF4_LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// The values of E2M1, the 4-bit float of MXFP4. The highest bit is the sign.
pub(super) const E2M1_LEVELS: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// The two NF4 values that each byte encodes, high nibble first.
pub(super) static NF4_PAIRS: [[f32; 2]; 256] = pairs(&NF4_LEVELS, [4, 0]);
/// The two E2M1 values that each byte encodes, low nibble first.
pub(super) static E2M1_PAIRS: [[f32; 2]; 256] = pairs(&E2M1_LEVELS, [0, 4]);

/// Lists the levels of each byte's two nibbles, which start at the bits `shifts`.
const fn pairs(levels: &[f32; 16], shifts: [usize; 2]) -> [[f32; 2]; 256] {
    let mut pairs = [[0.0; 2]; 256];
    let mut byte = 0;
    while byte < 256 {
        pairs[byte] = [levels[(byte >> shifts[0]) & 15], levels[(byte >> shifts[1]) & 15]];
        byte += 1;
    }
    pairs
}

/// The values of bitsandbytes' dynamic 8-bit type, in rising order and to the last bit. Its n-th decade from 1e-7 up is
/// cut in 2ⁿ equal parts, and a value is the middle of its part.
pub static DYNAMIC_8BIT_LEVELS: [f32; 256] = {
    const DECADES: [f32; 7] = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0];
    let mut values = [0.0; 256];
    let mut rank = 1_usize;
    while rank < 128 {
        let decade = rank.ilog2() as usize;
        let parts = 1 << decade;
        let middle = (boundary(rank - parts, parts) + boundary(rank - parts + 1, parts)) / 2.0;
        values[127 + rank] = middle * DECADES[decade];
        values[127 - rank] = -middle * DECADES[decade];
        rank += 1;
    }
    values[255] = 1.0;
    values
};

/// Returns `torch.linspace(0.1, 1, parts + 1)[index]`, which counts from the nearer end and rounds once.
const fn boundary(index: usize, parts: usize) -> f32 {
    let step = (1.0 - 0.1_f32) as f64 / parts as f64;
    if 2 * index < parts {
        (0.1_f32 as f64 + step * index as f64) as f32
    } else {
        (1.0 - step * (parts - index) as f64) as f32
    }
}

/// Decodes E4M3: one sign bit, four bits of exponent with a bias of 7, and three of mantissa. The code must not be one
/// of the two NaNs.
#[inline(always)]
pub fn e4m3_level(code: u8) -> f32 {
    let unsigned = i32::from(code & 0x7f);
    let normal = f32::from_bits((unsigned.cast_unsigned() << 20) + ((127 - 7) << 23));
    let magnitude = if unsigned < 8 { unsigned as f32 / 512.0 } else { normal };
    f32::from_bits(magnitude.to_bits() | (u32::from(code & 0x80) << 24))
}

/// Decodes E8M0, the scale of MXFP4, which is 2 to the power of `code` − 127.
#[inline(always)]
pub(super) fn e8m0_scale(code: u8) -> f32 {
    f32::from_bits((u32::from(code) << 23).max(1 << 22))
}
