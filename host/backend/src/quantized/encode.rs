//! Quantizes values. Int8 and NF4 get the codes and the scales that bitsandbytes gives them.

use super::levels::{DYNAMIC_8BIT_LEVELS, E2M1_LEVELS, NF4_LEVELS, e4m3_level, e8m0_scale};
use super::{GroupLayout, MXFP4_BLOCK, NF4_BLOCK, NF4_BLOCKS_PER_GROUP, Quantization};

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

/// Returns the code of the small float that is nearest to `value`. `bounds` are the midpoints of its magnitudes.
fn float_code(value: f32, bounds: &[f32], sign_bit: u8) -> u8 {
    let magnitude = bounds.partition_point(|bound| *bound < value.abs()) as u8;
    if value < 0.0 { magnitude | sign_bit } else { magnitude }
}

impl Quantization {
    /// Returns what `values`, which are whole groups, contribute to the `mean` that `encode` needs for a matrix of
    /// `total` values.
    pub fn share_of_mean(values: &[f32], total: usize) -> f64 {
        let sum: f64 = values.chunks(NF4_BLOCK).map(|block| f64::from(absmax(block))).sum();
        sum / total.div_ceil(NF4_BLOCK) as f64
    }

    /// Quantizes one group. Only a matrix's last group may be short, and only double quantization reads `mean`.
    pub fn encode(self, values: &[f32], mean: f32, group: &mut [u8]) {
        group.fill(0);
        // Only the groups that are one row depend on the number of columns.
        let (codes, scales) = self.split_group(group, values.len());
        match self.layout() {
            GroupLayout::Int8 => encode_int8(values, codes, scales),
            GroupLayout::Nf4 => {
                let block_maxes = encode_nf4(values, codes);
                scales[..4 * block_maxes.len()].copy_from_slice(bytemuck::cast_slice(&block_maxes));
            }
            GroupLayout::Nf4Double => encode_block_maxes(encode_nf4(values, codes), mean, scales),
            GroupLayout::Mxfp4 => encode_mxfp4(values, codes, scales),
            GroupLayout::Fp8 => encode_fp8(values, self.block_values(values.len()), codes, scales),
        }
    }
}

fn encode_int8(values: &[f32], codes: &mut [u8], scales: &mut [u8]) {
    let row_max = absmax(values);
    let scale = 127.0 / row_max.max(1e-36);
    for (code, value) in codes.iter_mut().zip(values) {
        // Adding this leaves the nearest integer in the low bits.
        *code = (value * scale + 12_582_912.0).to_bits() as u8;
    }
    scales[..4].copy_from_slice(&row_max.to_le_bytes());
}

/// Writes the codes, and returns each block's largest magnitude.
fn encode_nf4(values: &[f32], codes: &mut [u8]) -> Vec<f32> {
    let mut block_maxes = Vec::with_capacity(NF4_BLOCKS_PER_GROUP);
    for (block, codes) in values.chunks(NF4_BLOCK).zip(codes.chunks_exact_mut(NF4_BLOCK / 2)) {
        let block_max = absmax(block);
        let mut scaled = [0.0; NF4_BLOCK];
        let mut levels = [0_u32; NF4_BLOCK];
        scaled.iter_mut().zip(block).for_each(|(scaled, value)| *scaled = value * inverse(block_max));
        for bound in midpoints(&NF4_LEVELS) {
            levels.iter_mut().zip(&scaled).for_each(|(level, value)| *level += u32::from(*value > bound));
        }
        codes.iter_mut().zip(levels.as_chunks().0).for_each(|(code, [high, low])| *code = (high << 4 | low) as u8);
        block_maxes.push(block_max);
    }
    block_maxes
}

/// Quantizes the scales of a group's NF4 blocks, which is the second step of double quantization.
fn encode_block_maxes(mut block_maxes: Vec<f32>, mean: f32, scales: &mut [u8]) {
    block_maxes.iter_mut().for_each(|block_max| *block_max -= mean);
    let spread = absmax(&block_maxes);
    let midpoints = midpoints(&DYNAMIC_8BIT_LEVELS).collect::<Vec<_>>();
    for (code, block_max) in scales.iter_mut().zip(block_maxes) {
        *code = midpoints.partition_point(|bound| *bound < block_max * inverse(spread)) as u8;
    }
    scales[NF4_BLOCKS_PER_GROUP..][..8].copy_from_slice(bytemuck::cast_slice(&[spread, mean]));
}

fn encode_mxfp4(values: &[f32], codes: &mut [u8], scales: &mut [u8]) {
    let bounds: Vec<_> = midpoints(&E2M1_LEVELS[..8]).collect();
    for ((block, codes), scale) in values.chunks(MXFP4_BLOCK).zip(codes.chunks_mut(MXFP4_BLOCK / 2)).zip(scales) {
        // The largest magnitude gets the largest exponent of E2M1, which is 2.
        *scale = ((absmax(block).to_bits() >> 23) as u8).saturating_sub(2);
        for (index, value) in block.iter().enumerate() {
            codes[index / 2] |= float_code(value / e8m0_scale(*scale), &bounds, 8) << (index % 2 * 4);
        }
    }
}

fn encode_fp8(values: &[f32], block_values: usize, codes: &mut [u8], scales: &mut [u8]) {
    const LARGEST_CODE: u8 = 0x7e;
    let magnitudes: Vec<_> = (0..=LARGEST_CODE).map(e4m3_level).collect();
    let bounds: Vec<_> = midpoints(&magnitudes).collect();
    let blocks = values.chunks(block_values).zip(codes.chunks_mut(block_values));
    for ((block, codes), stored_scale) in blocks.zip(scales.as_chunks_mut().0) {
        let scale = absmax(block) / e4m3_level(LARGEST_CODE);
        *stored_scale = scale.to_le_bytes();
        for (code, value) in codes.iter_mut().zip(block) {
            *code = float_code(value * inverse(scale), &bounds, 0x80);
        }
    }
}
