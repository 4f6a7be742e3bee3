//! Reads and writes whole safetensors files, for tests that damage or rearrange a model.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::workdir::Workdir;

#[derive(Clone, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, Stored>;

pub fn read(work: &Workdir, path: &str) -> Tensors {
    let copy = |(name, view): (String, TensorView)| {
        (name, Stored { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    };
    SafeTensors::deserialize(&work.read(path)).unwrap().tensors().into_iter().map(copy).collect()
}

pub fn write<'a>(work: &Workdir, path: &str, tensors: impl IntoIterator<Item = (&'a String, &'a Stored)>) {
    let views = tensors
        .into_iter()
        .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
    work.write(path, safetensors::serialize(views, None).unwrap());
}
