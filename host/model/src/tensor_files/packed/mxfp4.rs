//! Matrices in MXFP4, as gpt-oss stores its experts. `NAME_blocks` is [experts, out, in / 32, 16] bytes of codes, and
//! `NAME_scales` is [experts, out, in / 32] bytes of exponents.

use std::io;

use fthost_backend::MXFP4_BLOCK;
use safetensors::Dtype;

use super::{HashSink, Opened, Pieces, RawTensor, Role, not_a_number};

const BLOCK_BYTES: usize = MXFP4_BLOCK / 2;

pub(in crate::tensor_files) struct Mxfp4Tensor<'a> {
    codes: RawTensor<'a>,
    scales: RawTensor<'a>,
    blocks_per_row: usize,
}

impl<'a> Mxfp4Tensor<'a> {
    /// Returns the tensor, and the shape of its values in the order of their codes.
    pub(super) fn open(pieces: Pieces<'a>) -> Opened<(Self, Vec<usize>)> {
        let codes = pieces.raw(Role::Mxfp4Blocks)?;
        let (Dtype::U8, &[experts @ (1..), rows @ (1..), blocks_per_row @ (1..), BLOCK_BYTES]) =
            (codes.dtype, codes.shape)
        else {
            return Err(pieces.mismatch(Role::Mxfp4Blocks, "U8 of shape [experts, outputs, inputs / 32, 16]"));
        };
        let scales = pieces.raw(Role::Mxfp4Scales)?;
        let expected = [experts, rows, blocks_per_row];
        if ![Dtype::U8, Dtype::F8_E8M0].contains(&scales.dtype) || scales.shape != expected {
            return Err(pieces.mismatch(Role::Mxfp4Scales, &format!("U8 of shape {expected:?}")));
        }
        Ok((Self { codes, scales, blocks_per_row }, vec![experts, rows, blocks_per_row * MXFP4_BLOCK]))
    }

    /// Reads as many blocks as `scales` has bytes, from the block `first` on. `codes` has 16 bytes for each.
    pub fn read_blocks(&self, first: usize, codes: &mut [u8], scales: &mut [u8]) -> io::Result<()> {
        self.codes.read(first * BLOCK_BYTES, codes)?;
        self.scales.read(first, scales)?;
        if scales.contains(&u8::MAX) { Err(not_a_number("a scale")) } else { Ok(()) }
    }

    /// Reads the `index`-th row, counted through all the experts.
    pub(super) fn read_row(
        &self,
        index: usize,
        codes: &mut [u8],
        scales: &mut [u8],
        hash_sink: HashSink,
    ) -> io::Result<()> {
        let scales = &mut scales[..self.blocks_per_row];
        self.read_blocks(index * self.blocks_per_row, codes, scales)?;
        hash_sink(codes);
        hash_sink(scales);
        Ok(())
    }
}
