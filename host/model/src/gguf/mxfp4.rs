//! Rearranges blocks of MXFP4 from the layout of gpt-oss's files into that of GGUF. Their values stay the same.

pub(super) const BLOCK_VALUES: usize = 32;
const CODE_BYTES: usize = BLOCK_VALUES / 2;
pub(super) const BLOCK_BYTES: usize = 1 + CODE_BYTES;

/// Appends each block to `out`, with its scale first.
///
/// In the model's files, byte i of a block holds the values 2i and 2i + 1. In GGUF, it holds the values i and i + 16.
/// Both have the earlier value in the low half of the byte.
pub(super) fn repack(codes: &[u8], scales: &[u8], out: &mut Vec<u8>) {
    for (block, scale) in codes.chunks_exact(CODE_BYTES).zip(scales) {
        out.push(*scale);
        let (first_half, second_half) = block.split_at(CODE_BYTES / 2);
        for (early, late) in first_half.iter().zip(second_half) {
            out.push((early & 0x0f) | (late << 4));
            out.push((early >> 4) | (late & 0xf0));
        }
    }
}
