//! Frozen weights in 8 and 4 bits, with the values that bitsandbytes gives them.
//!
//! A matrix is flattened and stored in groups, each of which holds its own codes and then its scales.
//! `quantized.cuh` reads the same layout.

/// The number of NF4 values in a block, which share a scale.
const BLOCK: usize = 64;
/// The number of blocks in a group, which share a second scale under double quantization.
const BLOCKS_PER_GROUP: usize = 256;
const NF4_VALUES: usize = BLOCK * BLOCKS_PER_GROUP;
const NF4_CODES: usize = NF4_VALUES / 2;
/// The bytes at a group's end for one or two f32, padded to keep groups aligned.
const TRAILER: usize = 16;

/// The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// The two NF4 values that each byte encodes, high nibble first.
static NF4_PAIRS: [[f32; 2]; 256] = {
    let mut pairs = [[0.0; 2]; 256];
    let mut byte = 0;
    while byte < 256 {
        pairs[byte] = [NF4[byte >> 4], NF4[byte & 15]];
        byte += 1;
    }
    pairs
};

/// The values of bitsandbytes' dynamic 8-bit type, in rising order. Its n-th decade from 1e-7 up is cut in 2ⁿ equal
/// parts.
static DYNAMIC_8BIT: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut rank = 1_usize;
    while rank < 128 {
        let decade = rank.ilog2();
        let share = ((rank - (1 << decade)) as f64 + 0.5) / (1 << decade) as f64;
        let value = ((0.1 + 0.9 * share) / 10_u32.pow(6 - decade) as f64) as f32;
        values[127 + rank] = value;
        values[127 - rank] = -value;
        rank += 1;
    }
    values[255] = 1.0;
    values
};

/// How a frozen weight is stored. `quantized.cuh` numbers the cases in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// A group is one row: a byte for each value, and the row's largest magnitude.
    Int8,
    /// A group holds a nibble for each value, and each block's largest magnitude.
    Nf4,
    /// NF4 with double quantization: the blocks' magnitudes are stored in 8 bits, around their mean over the matrix.
    Nf4Double,
}

#[inline(always)]
fn f32_at(bytes: &[u8], at: usize) -> f32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 4])
}

fn absmax(values: &[f32]) -> f32 {
    // The magnitudes are compared as integers, which vectorizes, and lets a NaN win.
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

fn inverse(magnitude: f32) -> f32 {
    1.0 / magnitude.max(1e-38)
}

/// Returns the points halfway between neighbouring levels.
fn midpoints(levels: &[f32]) -> impl Iterator<Item = f32> {
    levels.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0)
}

impl Quantization {
    /// Returns the number of values in a group of a matrix that has `cols` columns.
    #[inline(always)]
    pub fn group_values(self, cols: usize) -> usize {
        if self == Self::Int8 { cols } else { NF4_VALUES }
    }

    /// Returns the bytes that such a group takes.
    #[inline(always)]
    pub fn group_bytes(self, cols: usize) -> usize {
        match self {
            Self::Int8 => cols.next_multiple_of(16) + TRAILER,
            Self::Nf4 => NF4_CODES + BLOCKS_PER_GROUP * size_of::<f32>(),
            Self::Nf4Double => NF4_CODES + BLOCKS_PER_GROUP + TRAILER,
        }
    }

    /// Returns what `values`, which are whole groups, contribute to the `mean` that `encode` needs for a matrix of
    /// `total` values.
    pub fn share_of_mean(values: &[f32], total: usize) -> f64 {
        values.chunks(BLOCK).map(|block| f64::from(absmax(block))).sum::<f64>() / total.div_ceil(BLOCK) as f64
    }

    /// Quantizes one group. Only a matrix's last group may be short, and only `Nf4Double` reads `mean`.
    pub fn encode(self, values: &[f32], mean: f32, group: &mut [u8]) {
        group.fill(0);
        if self == Self::Int8 {
            let (codes, trailer) = group.split_at_mut(group.len() - TRAILER);
            let row_max = absmax(values);
            let scale = 127.0 / row_max.max(1e-36);
            for (code, value) in codes.iter_mut().zip(values) {
                // Adding this leaves the nearest integer in the low bits.
                *code = (value * scale + 12_582_912.0).to_bits() as u8;
            }
            trailer[..4].copy_from_slice(&row_max.to_le_bytes());
            return;
        }

        let (codes, scales) = group.split_at_mut(NF4_CODES);
        let mut block_maxes = Vec::with_capacity(BLOCKS_PER_GROUP);
        for (block, codes) in values.chunks(BLOCK).zip(codes.chunks_exact_mut(BLOCK / 2)) {
            let block_max = absmax(block);
            let mut scaled = [0.0; BLOCK];
            let mut levels = [0_u32; BLOCK];
            scaled.iter_mut().zip(block).for_each(|(scaled, value)| *scaled = value * inverse(block_max));
            for bound in midpoints(&NF4) {
                levels.iter_mut().zip(&scaled).for_each(|(level, value)| *level += u32::from(*value > bound));
            }
            codes.iter_mut().zip(levels.as_chunks().0).for_each(|(code, [high, low])| *code = (high << 4 | low) as u8);
            block_maxes.push(block_max);
        }
        if self == Self::Nf4 {
            scales[..4 * block_maxes.len()].copy_from_slice(bytemuck::cast_slice(&block_maxes));
            return;
        }
        block_maxes.iter_mut().for_each(|block_max| *block_max -= mean);
        let spread = absmax(&block_maxes);
        let midpoints = midpoints(&DYNAMIC_8BIT).collect::<Vec<_>>();
        for (code, block_max) in scales.iter_mut().zip(block_maxes) {
            *code = midpoints.partition_point(|bound| *bound < block_max * inverse(spread)) as u8;
        }
        scales[BLOCKS_PER_GROUP..][..8].copy_from_slice(bytemuck::cast_slice(&[spread, mean]));
    }

    /// Dequantizes the matrix in `stored` into `into`, starting at its `first`-th value. The values must all be in one
    /// row.
    #[inline(always)]
    pub(crate) fn decode(self, stored: &[u8], cols: usize, mut first: usize, mut into: &mut [f32]) {
        let len = self.group_bytes(cols);
        if self == Self::Int8 {
            let group = &stored[first / cols * len..][..len];
            let scale = f32_at(group, len - TRAILER) / 127.0;
            for (value, code) in into.iter_mut().zip(&group[first % cols..]) {
                *value = f32::from(code.cast_signed()) * scale;
            }
            return;
        }
        while !into.is_empty() {
            let group = &stored[first / NF4_VALUES * len..][..len];
            let block = first % NF4_VALUES / BLOCK;
            let codes = &group[block * BLOCK / 2..][..BLOCK / 2];
            let scales = &group[NF4_CODES..];
            let scale = match self {
                Self::Nf4 => f32_at(scales, 4 * block),
                _ => {
                    DYNAMIC_8BIT[usize::from(scales[block])] * f32_at(scales, BLOCKS_PER_GROUP)
                        + f32_at(scales, BLOCKS_PER_GROUP + 4)
                }
            };
            let pairs: [[f32; 2]; BLOCK / 2] = std::array::from_fn(|at| NF4_PAIRS[usize::from(codes[at])]);
            let levels = &pairs.as_flattened()[first % BLOCK..];
            let (now, later) = into.split_at_mut(levels.len().min(into.len()));
            now.iter_mut().zip(levels).for_each(|(value, level)| *value = level * scale);
            first += now.len();
            into = later;
        }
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
}
