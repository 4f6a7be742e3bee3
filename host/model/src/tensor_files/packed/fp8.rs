//! Matrices of E4M3 in `weight`, with a factor for each block of rows and columns in `weight_scale_inv`.

use std::io;

use fthost_backend::{DType, Quantization, Rounding};
use safetensors::Dtype;

use super::{FloatTensor, HashSink, Opened, Pieces, RawTensor, Role, not_a_number, write_scales};
use crate::stored_quantization::fp8_kind;
use crate::tensor_files::transposer::Transposer;

pub(super) struct Fp8Tensor<'a> {
    codes: RawTensor<'a>,
    scales: FloatTensor<'a>,
    /// The rows and the columns of each matrix, as it is read.
    shape: [usize; 2],
    /// The rows and the columns that share a scale, as they are read.
    block: [usize; 2],
    /// The distance between the scales of neighbouring matrices. It is zero if they all share one.
    scales_per_matrix: usize,
    /// This is present if the matrices are read as their transposes.
    transposer: Option<Transposer<u8>>,
}

impl<'a> Fp8Tensor<'a> {
    /// Returns the tensor, and the shape of its values. Without a `block`, a whole matrix has one scale.
    pub fn open(pieces: Pieces<'a>, block: Option<[usize; 2]>) -> Opened<(Self, Vec<usize>)> {
        let codes = pieces.raw(Role::Main)?;
        let (Dtype::F8_E4M3, &[ref leading @ .., rows @ (1..), cols @ (1..)]) = (codes.dtype, codes.shape) else {
            return Err(pieces.mismatch(Role::Main, "a matrix of F8_E4M3"));
        };
        let [block_rows, block_cols] = block.unwrap_or([rows, cols]);
        let grid = [rows.div_ceil(block_rows), cols.div_ceil(block_cols)];
        let expected = [leading, &grid].concat();
        let stored = pieces.raw(Role::Fp8Scales)?;
        // A single scale may have any number of axes.
        let is_single = grid == [1, 1] && (stored.elements() == 1 || stored.shape == leading);
        let scales = FloatTensor::new(stored).ok().filter(|_| is_single || stored.shape == expected);
        let scales = scales.ok_or_else(|| {
            let expected = format!("floats of shape {expected:?}, by weight_block_size in config.json");
            pieces.mismatch(Role::Fp8Scales, &expected)
        })?;
        let tensor = Self {
            codes,
            scales,
            shape: [rows, cols],
            block: [block_rows, block_cols],
            scales_per_matrix: if stored.elements() == 1 { 0 } else { grid[0] * grid[1] },
            transposer: None,
        };
        Ok((tensor, codes.shape.to_vec()))
    }

    pub fn kind(&self) -> Quantization {
        // transformers multiplies in the type of the scales.
        let rounding = match self.scales.element.dtype() {
            DType::Bf16 => Rounding::Bf16,
            DType::F16 => Rounding::F16,
            _ => Rounding::F32,
        };
        fp8_kind(self.block[1], self.shape[1], rounding)
    }

    pub fn transpose(&mut self) {
        self.transposer = if self.transposer.is_some() { None } else { Some(Transposer::new(self.shape)) };
        self.shape.reverse();
        self.block.reverse();
    }

    /// Reads the `index`-th row, counted through all the matrices. `codes` is as long as a row.
    pub fn read_row(&self, index: usize, codes: &mut [u8], scales: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        let [_, cols] = self.shape;
        match &self.transposer {
            Some(transposer) => transposer.read(index * cols, codes, &|first, into| self.codes.read(first, into))?,
            None => self.codes.read(index * cols, codes)?,
        }
        // The greatest magnitude is NaN's. Unlike a search, this loop vectorizes.
        if codes.iter().fold(0, |greatest, code| greatest.max(code & 0x7f)) == 0x7f {
            return Err(not_a_number("a value"));
        }
        let stored = self.row_scales(index)?;
        hash_sink(codes);
        hash_sink(bytemuck::cast_slice(&stored));
        let block_starts = (0..cols).step_by(self.kind().block_values(cols));
        write_scales(&Vec::from_iter(block_starts.map(|col| stored[col / self.block[1]])), scales)
    }

    /// Reads the scale of each stored block that the `index`-th row passes through.
    fn row_scales(&self, index: usize) -> io::Result<Vec<f32>> {
        let [rows, cols] = self.shape;
        let [block_rows, block_cols] = self.block;
        let matrix_start = index / rows * self.scales_per_matrix;
        let block_row = index % rows / block_rows;
        let count = cols.div_ceil(block_cols);
        if self.transposer.is_none() {
            return self.scales.values(matrix_start + block_row * count, count);
        }
        let stride = rows.div_ceil(block_rows);
        let span = self.scales.values(matrix_start + block_row, (count - 1) * stride + 1)?;
        Ok(span.into_iter().step_by(stride).collect())
    }
}
