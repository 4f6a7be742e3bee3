//! Frozen weights in 8 and 4 bits, with the values that bitsandbytes and transformers give them.
//!
//! A matrix is flattened and stored in groups, each of which holds its own codes and then its scales. Both are padded
//! to multiples of 16 bytes. `quantized.cuh` reads the same layout.

mod encode;
mod levels;

pub use self::levels::{DYNAMIC_8BIT_LEVELS, e4m3_level};
use self::levels::{E2M1_PAIRS, NF4_PAIRS, e8m0_scale};

/// The number of NF4 values in a block, which share a scale.
pub const NF4_BLOCK: usize = 64;
/// The number of NF4 blocks in a group, which share a second scale under double quantization.
pub const NF4_BLOCKS_PER_GROUP: usize = 256;
/// The number of MXFP4 values in a block, which share a scale.
pub const MXFP4_BLOCK: usize = 32;

const NF4_VALUES: usize = NF4_BLOCK * NF4_BLOCKS_PER_GROUP;
const ALIGNMENT: usize = 16;

/// How a frozen weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// A group is one row: a byte for each value, and the row's largest magnitude as f32.
    Int8,
    /// A group holds a nibble for each value, high nibble first, and each block's largest magnitude as f32.
    Nf4,
    /// NF4 with double quantization. Each of a group's 256 blocks has a byte, and two f32 follow them, `spread` and
    /// `mean`. A block's magnitude is its byte's level · spread + mean.
    Nf4Double,
    /// `Nf4` or `Nf4Double` from a checkpoint, which names the type that its values are rounded to.
    StoredNf4 { is_double: bool, rounding: Rounding },
    /// A group is one row: a nibble of E2M1 for each value, low nibble first, and a byte of E8M0 for each block.
    Mxfp4,
    /// A group is one row: a byte of E4M3 for each value, none of them NaN, and an f32 scale for each block of
    /// 2 to the power of `block_log2` columns. `block_log2` is at most 31.
    Fp8 { block_log2: u8, rounding: Rounding },
}

/// The type to which the product of a level and its scale is rounded. `quantized.cuh` has the same cases in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    F32,
    Bf16,
    F16,
}

/// The arrangement of a group's bytes. `quantized.cuh` has the same cases in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GroupLayout {
    Int8,
    Nf4,
    Nf4Double,
    Mxfp4,
    Fp8,
}

#[inline(always)]
fn f32_at(bytes: &[u8], at: usize) -> f32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 4])
}

impl Rounding {
    /// Rounds to the nearest value, and on a tie to the even one. The values must be in the type's range.
    #[inline(always)]
    fn apply(self, values: &mut [f32]) {
        match self {
            Self::F32 => {}
            Self::Bf16 => {
                for value in values {
                    let bits = value.to_bits();
                    *value = f32::from_bits(bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) & 0xffff_0000);
                }
            }
            Self::F16 => {
                for value in values {
                    // Adding this power of two pushes out the bits that f16 lacks, which are more below 2⁻¹⁴.
                    let exponent = (value.to_bits() & 0x7f80_0000).max((127 - 14) << 23);
                    let addend = f32::from_bits(exponent + (13 << 23));
                    *value = (value.abs() + addend - addend).copysign(*value);
                }
            }
        }
    }
}

impl Quantization {
    /// One case for each arrangement of the bytes.
    pub const LAYOUTS: [Self; 5] =
        [Self::Int8, Self::Nf4, Self::Nf4Double, Self::Mxfp4, Self::Fp8 { block_log2: 7, rounding: Rounding::F32 }];

    #[inline(always)]
    pub(crate) fn layout(self) -> GroupLayout {
        match self {
            Self::Int8 => GroupLayout::Int8,
            Self::Nf4 | Self::StoredNf4 { is_double: false, .. } => GroupLayout::Nf4,
            Self::Nf4Double | Self::StoredNf4 { is_double: true, .. } => GroupLayout::Nf4Double,
            Self::Mxfp4 => GroupLayout::Mxfp4,
            Self::Fp8 { .. } => GroupLayout::Fp8,
        }
    }

    #[inline(always)]
    pub fn rounding(self) -> Rounding {
        match self {
            Self::StoredNf4 { rounding, .. } | Self::Fp8 { rounding, .. } => rounding,
            _ => Rounding::F32,
        }
    }

    /// Tells whether each group is one row. Otherwise, blocks and groups run on from one row into the next.
    #[inline(always)]
    pub fn has_row_groups(self) -> bool {
        !matches!(self.layout(), GroupLayout::Nf4 | GroupLayout::Nf4Double)
    }

    /// Returns the number of values that share a scale, in a matrix that has `cols` columns.
    #[inline(always)]
    pub fn block_values(self, cols: usize) -> usize {
        match self {
            Self::Int8 => cols,
            Self::Nf4 | Self::Nf4Double | Self::StoredNf4 { .. } => NF4_BLOCK,
            Self::Mxfp4 => MXFP4_BLOCK,
            Self::Fp8 { block_log2, .. } => 1 << block_log2,
        }
    }

    /// Returns the number of values in a group of a matrix that has `cols` columns.
    #[inline(always)]
    pub fn group_values(self, cols: usize) -> usize {
        if self.has_row_groups() { cols } else { NF4_VALUES }
    }

    /// Returns the bytes that the codes of such a group take.
    #[inline(always)]
    pub(crate) fn code_bytes(self, cols: usize) -> usize {
        match self.layout() {
            GroupLayout::Int8 | GroupLayout::Fp8 => cols.next_multiple_of(ALIGNMENT),
            GroupLayout::Nf4 | GroupLayout::Nf4Double => NF4_VALUES / 2,
            GroupLayout::Mxfp4 => cols.next_multiple_of(MXFP4_BLOCK) / 2,
        }
    }

    /// Returns the bytes that such a group takes.
    #[inline(always)]
    pub fn group_bytes(self, cols: usize) -> usize {
        let scale_bytes = match self.layout() {
            GroupLayout::Int8 => size_of::<f32>(),
            GroupLayout::Nf4 => NF4_BLOCKS_PER_GROUP * size_of::<f32>(),
            GroupLayout::Nf4Double => NF4_BLOCKS_PER_GROUP + 2 * size_of::<f32>(),
            GroupLayout::Mxfp4 => cols.div_ceil(MXFP4_BLOCK),
            GroupLayout::Fp8 => cols.div_ceil(self.block_values(cols)) * size_of::<f32>(),
        };
        self.code_bytes(cols) + scale_bytes.next_multiple_of(ALIGNMENT)
    }

    /// Splits such a group into its codes and its scales, each with its padding.
    pub fn split_group(self, group: &mut [u8], cols: usize) -> (&mut [u8], &mut [u8]) {
        group.split_at_mut(self.code_bytes(cols))
    }

    /// Dequantizes the matrix in `stored` into `into`, starting at its `first`-th value.
    #[inline(always)]
    pub fn decode(self, stored: &[u8], cols: usize, mut first: usize, mut into: &mut [f32]) {
        let group_values = self.group_values(cols);
        let group_bytes = self.group_bytes(cols);
        while !into.is_empty() {
            let group = &stored[first / group_values * group_bytes..][..group_bytes];
            let skipped = first % group_values;
            let (now, later) = into.split_at_mut(into.len().min(group_values - skipped));
            self.decode_in_group(group, cols, skipped, now);
            self.rounding().apply(now);
            first += now.len();
            into = later;
        }
    }

    /// Multiplies levels by their scales, from the `first`-th value of one group on.
    #[inline(always)]
    fn decode_in_group(self, group: &[u8], cols: usize, first: usize, into: &mut [f32]) {
        let (codes, scales) = group.split_at(self.code_bytes(cols));
        match self.layout() {
            GroupLayout::Int8 => {
                let scale = f32_at(scales, 0) / 127.0;
                for (value, code) in into.iter_mut().zip(&codes[first..]) {
                    *value = f32::from(code.cast_signed()) * scale;
                }
            }
            GroupLayout::Nf4 => {
                let scale_of = |block| f32_at(scales, 4 * block);
                decode_nibbles::<{ NF4_BLOCK / 2 }>(codes, &NF4_PAIRS, scale_of, first, into);
            }
            GroupLayout::Nf4Double => {
                let spread = f32_at(scales, NF4_BLOCKS_PER_GROUP);
                let mean = f32_at(scales, NF4_BLOCKS_PER_GROUP + 4);
                let scale_of = |block: usize| DYNAMIC_8BIT_LEVELS[usize::from(scales[block])] * spread + mean;
                decode_nibbles::<{ NF4_BLOCK / 2 }>(codes, &NF4_PAIRS, scale_of, first, into);
            }
            GroupLayout::Mxfp4 => {
                let scale_of = |block: usize| e8m0_scale(scales[block]);
                decode_nibbles::<{ MXFP4_BLOCK / 2 }>(codes, &E2M1_PAIRS, scale_of, first, into);
            }
            GroupLayout::Fp8 => decode_fp8(codes, scales, self.block_values(cols), first, into),
        }
    }
}

/// Decodes 4-bit codes from the `first`-th on. A block has `BYTES` bytes, and `pairs` has the two levels of each byte.
#[inline(always)]
fn decode_nibbles<const BYTES: usize>(
    codes: &[u8],
    pairs: &[[f32; 2]; 256],
    scale_of: impl Fn(usize) -> f32,
    mut first: usize,
    mut into: &mut [f32],
) {
    while !into.is_empty() {
        let block = first / (2 * BYTES);
        let codes = &codes[block * BYTES..][..BYTES];
        let scale = scale_of(block);
        let skipped = first % (2 * BYTES);
        let (now, later) = into.split_at_mut(into.len().min(2 * BYTES - skipped));
        if now.len() == 2 * BYTES {
            // With fixed lengths, the levels go from the table to their places without a stop in memory.
            for (values, codes) in now.as_chunks_mut::<16>().0.iter_mut().zip(codes.as_chunks::<8>().0) {
                let levels = codes.map(|code| pairs[usize::from(code)]);
                *values = std::array::from_fn(|at| levels[at / 2][at % 2] * scale);
            }
        } else {
            for (value, at) in now.iter_mut().zip(skipped..) {
                *value = pairs[usize::from(codes[at / 2])][at % 2] * scale;
            }
        }
        first += now.len();
        into = later;
    }
}

#[inline(always)]
fn decode_fp8(codes: &[u8], scales: &[u8], block_values: usize, mut first: usize, mut into: &mut [f32]) {
    while !into.is_empty() {
        let scale = f32_at(scales, 4 * (first / block_values));
        let (now, later) = into.split_at_mut(into.len().min(block_values - first % block_values));
        now.iter_mut().zip(&codes[first..]).for_each(|(value, code)| *value = e4m3_level(*code) * scale);
        first += now.len();
        into = later;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected numbers come from bitsandbytes 0.50.2: some values, and the sum of all their magnitudes.
    #[test]
    fn values_come_back_as_from_bitsandbytes() {
        let rows = 160;
        let cols = 128;
        let places = [0, 77, 5000, 16_383, 18_001, 20_479];
        let value = |n: usize| ((n * n % 1009) as f32 / 504.0 - 1.0) / (1 + n / 64 % 13) as f32;
        let values: Vec<_> = (0..rows * cols).map(value).collect();
        // bitsandbytes quantizes to 8 bits from fp16, so those values agree less closely.
        for (kind, expected, sum, tolerance) in [
            (Quantization::Nf4Double, [-1.0, 0.3583124, -1.0, 0.02470381, 0.0375068, 0.0299305], 2610.6329, 1e-5),
            (Quantization::Int8, [-1.0, 0.3779528, -0.984252, 0.02446212, 0.04199892, 0.02555595], 2613.7736, 5e-4),
        ] {
            let mut stored = vec![0; crate::DType::Quantized(kind).bytes(values.len(), cols)];
            let mean = Quantization::share_of_mean(&values, values.len()) as f32;
            let mut found = values.clone();
            let groups = values.chunks(kind.group_values(cols)).zip(stored.chunks_mut(kind.group_bytes(cols)));
            groups.for_each(|(values, group)| kind.encode(values, mean, group));
            found.chunks_mut(cols).enumerate().for_each(|(row, into)| kind.decode(&stored, cols, row * cols, into));

            let total: f64 = found.iter().map(|value| f64::from(value.abs())).sum();
            let ratios = places.into_iter().zip(expected).map(|(at, expected)| f64::from(found[at]) / expected);
            assert!(ratios.chain([total / sum]).all(|ratio| (ratio - 1.0).abs() < tolerance), "{kind:?}");
        }
    }

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        // The steps are multiples of 2¹², so that many of the values lie halfway between two 16-bit ones.
        let magnitudes = (0..half::f16::MAX.to_f32().to_bits()).step_by(3 << 12).flat_map(|bits| [bits, bits + 1]);
        for value in magnitudes.map(f32::from_bits).flat_map(|magnitude| [magnitude, -magnitude]) {
            let mut rounded = [value; 2];
            Rounding::Bf16.apply(&mut rounded[..1]);
            Rounding::F16.apply(&mut rounded[1..]);
            let expected = [half::bf16::from_f32(value).to_f32(), half::f16::from_f32(value).to_f32()];
            assert_eq!(rounded.map(f32::to_bits), expected.map(f32::to_bits), "{value}");
        }
    }

    /// The values are those of PyTorch's `float8_e4m3fn` and `float8_e8m0fnu`.
    #[test]
    fn small_floats_reach_down_to_their_subnormals() {
        assert_eq!([0x01, 0x08, 0x38, 0xbc, 0x7e].map(e4m3_level), [0.001_953_125, 0.015_625, 1.0, -1.5, 448.0]);
        assert_eq!([0, 1, 127, 130].map(e8m0_scale), [f32::MIN_POSITIVE / 2.0, f32::MIN_POSITIVE, 1.0, 8.0]);
    }
}
