//! Rewrites the safetensors files of a working folder.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::workdir::Workdir;

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub type Tensors = BTreeMap<String, Tensor>;

pub fn read(work: &Workdir, path: &str) -> Tensors {
    let decode = |(name, view): (String, TensorView)| {
        let values = match view.dtype() {
            Dtype::F32 => view.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
            Dtype::BF16 => view.data().chunks(2).map(|bytes| f32::from_le_bytes([0, 0, bytes[0], bytes[1]])).collect(),
            other => panic!("{name} is {other}"),
        };
        (name, Tensor { shape: view.shape().to_vec(), values })
    };
    SafeTensors::deserialize(&work.read(path)).unwrap().tensors().into_iter().map(decode).collect()
}

pub fn write(work: &Workdir, path: &str, tensors: &Tensors) {
    write_as(work, path, tensors, Dtype::F32, |value| value.to_le_bytes().to_vec());
}

/// `encode` gives the bytes of one value in `dtype`.
pub fn write_as(work: &Workdir, path: &str, tensors: &Tensors, dtype: Dtype, encode: fn(f32) -> Vec<u8>) {
    let bytes: Vec<Vec<u8>> =
        tensors.values().map(|tensor| tensor.values.iter().copied().flat_map(encode).collect()).collect();
    let views = tensors
        .iter()
        .zip(&bytes)
        .map(|((name, tensor), bytes)| (name, TensorView::new(dtype, tensor.shape.clone(), bytes).unwrap()));
    work.write(path, safetensors::serialize(views, None).unwrap());
}
