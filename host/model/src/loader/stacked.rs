//! Loads the matrices of a layer's experts as one tall matrix, from one tensor or from many.

use std::hash::Hasher;

use fthost_backend::{Buf, DType};
use fthost_types::Result;

use super::{Conversion, Loader, is_whole_groups};
use crate::error::device_error;
use crate::tensor_files::Tensor;

/// A tensor that gives some of the rows of a stacked matrix.
pub(crate) struct StackedPart {
    /// The name that the tensor has when it is not quantized.
    pub name: String,
    /// Its shape when it is not quantized: [out, in] or [experts, out, in], unless it is transposed.
    pub shape: Vec<usize>,
    /// Whether the last two axes are [in, out].
    pub is_transposed: bool,
    /// A permutation of the outputs. Row r of each expert is its stored output `row_order[r]`.
    pub row_order: Option<Vec<usize>>,
}

impl StackedPart {
    /// The lengths of the last two axes.
    fn stored_matrix_shape(&self) -> [usize; 2] {
        *self.shape.last_chunk().expect("a part has at least two axes")
    }

    /// The shape of the part within the stacked matrix.
    fn stacked_shape(&self) -> [usize; 2] {
        let [rows, cols] = self.stored_matrix_shape();
        let inputs = if self.is_transposed { rows } else { cols };
        [self.shape.iter().product::<usize>() / inputs, inputs]
    }

    /// Puts the elements of the part's `tensor` in the order of the stacked matrix.
    fn arrange<'a>(&self, mut tensor: Tensor<'a>) -> Tensor<'a> {
        if self.is_transposed {
            tensor = tensor.transposed(self.stored_matrix_shape());
        }
        match &self.row_order {
            Some(order) => tensor.with_row_order(self.stacked_shape()[1], order),
            None => tensor,
        }
    }
}

impl Loader<'_> {
    /// Whether the weight files hold the tensor `name` with this shape. One that is damaged counts as held, so that
    /// loading it reports the damage.
    pub fn has_tensor(&self, name: &str, shape: &[usize]) -> bool {
        let Some(files) = self.source.files() else { return false };
        files.contains(name) && files.shape(name).ok().is_none_or(|found| found == shape)
    }

    /// Loads one matrix that has the rows of all the `parts`, in order. It is quantized as a linear layer's would be.
    pub fn stacked_matrix(&mut self, parts: &[StackedPart]) -> Result<Buf> {
        let source = self.source;
        let mut tensors = Vec::new();
        for part in parts {
            tensors.push(source.find(&part.name, &part.shape)?.map(|tensor| part.arrange(tensor)));
        }
        let dtype = self.stacked_dtype(parts, &tensors);
        let rows = parts.iter().map(|part| part.stacked_shape()[0]).sum();
        let [_, cols] = parts[0].stacked_shape();
        let stacked = self.device.frozen([rows, cols], dtype).map_err(device_error)?;

        if !each_starts_a_group(parts, dtype) {
            // Parts that share groups are quantized together.
            if let Some(joined) = Tensor::joined(tensors.into_iter().flatten().collect()) {
                joined.upload(self.device, stacked, &mut |bytes| self.hash.write(bytes))?;
            }
            self.parameters += stacked.elements() as u64;
            self.loaded.extend(parts.iter().map(|part| (part.name.clone(), part.shape.clone())));
            return Ok(stacked);
        }
        let mut start = 0;
        for (part, tensor) in parts.iter().zip(tensors) {
            let [rows, _] = part.stacked_shape();
            self.fill(&part.name, &part.shape, tensor, stacked.slice(start..start + rows), Conversion::AsStored)?;
            start += rows;
        }
        Ok(stacked)
    }

    /// The type of a stacked matrix. Stored codes stay packed only if all the parts have one kind and share no group.
    fn stacked_dtype(&self, parts: &[StackedPart], tensors: &[Option<Tensor>]) -> DType {
        let own_dtype = |(part, tensor): (&StackedPart, &Option<Tensor>)| {
            self.matrix_dtype(&part.name, tensor.as_ref(), part.stacked_shape()[1], part.shape.len() > 2)
        };
        if let Some(dtype) = common_dtype(parts.iter().zip(tensors).map(own_dtype))
            && (!self.source.is_quantized() || each_starts_a_group(parts, dtype))
        {
            return dtype;
        }
        common_dtype(tensors.iter().map(|tensor| self.float_dtype(tensor.as_ref()))).unwrap_or(DType::F32)
    }

    /// Loads a small matrix as f32. With a `column_order`, column c is the stored column `column_order[c]`.
    pub fn f32_matrix(&mut self, name: &str, shape: [usize; 2], column_order: Option<&[usize]>) -> Result<Buf> {
        let mut tensor = self.source.find(name, &shape)?;
        if let Some(order) = column_order {
            tensor = tensor.map(|tensor| tensor.with_row_order(1, order));
        }
        let buf = self.device.frozen(shape, DType::F32).map_err(device_error)?;
        self.fill(name, &shape, tensor, buf, Conversion::AsStored)?;
        Ok(buf)
    }
}

fn each_starts_a_group(parts: &[StackedPart], dtype: DType) -> bool {
    parts[..parts.len() - 1].iter().all(|part| is_whole_groups(dtype, part.stacked_shape()))
}

fn common_dtype(mut dtypes: impl Iterator<Item = DType>) -> Option<DType> {
    dtypes.next().filter(|first| dtypes.all(|other| other == *first))
}
