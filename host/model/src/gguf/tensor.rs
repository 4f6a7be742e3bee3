//! One tensor of a GGUF file: where its values come from, and how they are rearranged on their way into the file.

use std::io::{self, Write};
use std::ops::Range;

use fthost_backend::chunk_ranges;

use super::mxfp4;
use super::selection::Selection;
use super::tensor_type::TensorType;
use crate::base::BaseModel;
use crate::tensor_files::Tensor;

/// The number of values that are converted at a time, unless a single row has more.
const CHUNK_VALUES: usize = 1 << 17;

pub(super) struct GgufTensor {
    /// The name that llama.cpp has for the tensor, such as `blk.3.attn_q.weight`.
    pub name: String,
    /// The shape in PyTorch's order. A vector counts as a single row.
    pub shape: Vec<usize>,
    pub source: Source,
    /// The rows that are taken from each matrix of the source.
    pub rows: Selection,
    pub columns: Selection,
    pub change: Change,
}

pub(super) enum Source {
    /// Values that follow from the config, such as RoPE's factors.
    Computed(Vec<f32>),
    Model(ModelTensors),
}

/// Tensors of the model that have one shape, and whose matrices follow each other in the file.
pub(super) struct ModelTensors {
    pub names: Vec<String>,
    pub shape: Vec<usize>,
    /// The rows and the columns of each matrix, as the selections see them.
    pub matrix: [usize; 2],
    pub reading: Reading,
}

/// How the matrices are read from a tensor of the model.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    AsStored,
    /// The tensor has the two axes of each matrix swapped.
    Transposed,
    /// The blocks of MXFP4 are copied. They run along the rows of the matrices.
    Mxfp4Blocks,
}

/// What is done to each value.
#[derive(Clone, Copy)]
pub(super) enum Change {
    None,
    /// x becomes (1 + x) · factor.
    AddOne {
        factor: f32,
    },
    /// x becomes -exp(x).
    NegatedExp,
}

impl Change {
    fn apply(self, values: &mut [f32]) {
        match self {
            Self::None => {}
            Self::AddOne { factor } => values.iter_mut().for_each(|value| *value = (1.0 + *value) * factor),
            Self::NegatedExp => values.iter_mut().for_each(|value| *value = -value.exp()),
        }
    }
}

/// Returns the rows and the columns of each matrix in a tensor of this shape.
pub(super) fn matrix_shape(shape: &[usize]) -> [usize; 2] {
    match *shape {
        [.., rows, cols] => [rows, cols],
        [cols] => [1, cols],
        [] => [1, 1],
    }
}

impl GgufTensor {
    /// Describes a tensor that holds its source as it is.
    pub fn new(name: String, shape: Vec<usize>, source: Source) -> Self {
        Self { name, shape, source, rows: Selection::All, columns: Selection::All, change: Change::None }
    }

    pub fn cols(&self) -> usize {
        matrix_shape(&self.shape)[1]
    }

    pub fn is_mxfp4(&self) -> bool {
        matches!(self.source, Source::Model(ModelTensors { reading: Reading::Mxfp4Blocks, .. }))
    }

    fn layer_and_rest(&self) -> Option<(&str, &str)> {
        self.name.strip_prefix("blk.")?.split_once('.')
    }

    /// The index of the layer that the tensor belongs to, if it belongs to one.
    pub fn layer(&self) -> Option<usize> {
        self.layer_and_rest()?.0.parse().ok()
    }

    /// The name without its layer, such as `attn_q.weight`.
    pub fn name_in_layer(&self) -> &str {
        self.layer_and_rest().map_or(&self.name, |(_, rest)| rest)
    }

    pub fn write(&self, model: &BaseModel, stored_as: TensorType, out: &mut dyn Write) -> io::Result<()> {
        let source = match &self.source {
            Source::Computed(values) => return out.write_all(&stored_as.encode(values)?),
            Source::Model(source) => source,
        };
        let [source_rows, source_cols] = source.matrix;
        let [rows, _] = matrix_shape(&self.shape);
        for name in &source.names {
            let tensor = model.tensor(name, &source.shape).map_err(io::Error::other)?;
            let mut tensor = tensor.ok_or_else(|| io::Error::other("the model has no weight files"))?;
            if source.reading == Reading::Transposed {
                tensor = tensor.transposed([source_cols, source_rows]);
            }
            for first_row in (0..tensor.elements / source_cols).step_by(source_rows) {
                let matrix = SourceMatrix { tensor: &tensor, first_row, cols: source_cols };
                for chunk in chunk_ranges(0..rows, CHUNK_VALUES.div_ceil(source_cols)) {
                    let bytes = match source.reading {
                        Reading::Mxfp4Blocks => self.read_blocks(&matrix, chunk)?,
                        _ => stored_as.encode(&self.read_rows(&matrix, chunk)?)?,
                    };
                    out.write_all(&bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Finds the ranges of the source's elements that make up some rows of one matrix in the file.
    fn source_ranges(&self, matrix: &SourceMatrix, rows: Range<usize>) -> Vec<Range<usize>> {
        let source_rows: Vec<_> = rows.map(|row| matrix.first_row + self.rows.source_of(row)).collect();
        let runs = source_rows.chunk_by(|row, next| row + 1 == *next);
        runs.map(|run| run[0] * matrix.cols..(run[0] + run.len()) * matrix.cols).collect()
    }

    /// Reads some rows of a matrix of MXFP4, as the file has them.
    fn read_blocks(&self, matrix: &SourceMatrix, rows: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for Range { start, end } in self.source_ranges(matrix, rows) {
            let (codes, scales) = matrix.tensor.mxfp4_blocks(start / mxfp4::BLOCK_VALUES..end / mxfp4::BLOCK_VALUES)?;
            mxfp4::repack(&codes, &scales, &mut bytes);
        }
        Ok(bytes)
    }

    /// Reads the values in some rows of a matrix, as the file has them.
    fn read_rows(&self, matrix: &SourceMatrix, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let mut values = Vec::with_capacity(rows.len() * matrix.cols);
        for range in self.source_ranges(matrix, rows) {
            values.extend(matrix.tensor.values(range)?);
        }
        if self.columns != Selection::All {
            let source_columns: Vec<_> = (0..self.cols()).map(|column| self.columns.source_of(column)).collect();
            values = values.chunks(matrix.cols).flat_map(|row| source_columns.iter().map(|at| row[*at])).collect();
        }
        self.change.apply(&mut values);
        Ok(values)
    }
}

/// One of the matrices in a tensor of the model.
struct SourceMatrix<'a> {
    tensor: &'a Tensor<'a>,
    first_row: usize,
    cols: usize,
}
