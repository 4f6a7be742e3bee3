//! A table of embeddings, which Gemma scales.

use fthost_backend::{Buf, DType, Device, Result};

use crate::loader::Loader;
use crate::params::Weight;

/// out = table[id] · scale
#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: Weight, // [vocab, width]
    scale: Option<f32>,
}

/// Rounds `value` to the nearest number of this type.
fn rounded(value: f32, dtype: DType) -> f32 {
    let mut narrow = vec![0; dtype.size()];
    DType::F32.convert(&value.to_le_bytes(), dtype, &mut narrow);
    let mut wide = [0; size_of::<f32>()];
    dtype.convert(&narrow, DType::F32, &mut wide);
    f32::from_le_bytes(wide)
}

impl Embedding {
    /// Loads the tensor `name`. As in transformers, the scale is rounded to the type that the model computes in, so
    /// that √3072 is 55.5 in bf16.
    pub fn load(loader: &mut Loader, name: &str, shape: [usize; 2], scale: Option<f32>) -> fthost_types::Result<Self> {
        let table = loader.unquantized_matrix(name, shape)?;
        Ok(Self { table, scale: scale.map(|scale| rounded(scale, loader.storage.activations)) })
    }

    pub fn vocab_size(&self) -> usize {
        self.table.value.rows()
    }

    pub fn width(&self) -> usize {
        self.table.value.cols()
    }

    pub fn parameters(&self) -> u64 {
        self.table.value.elements() as u64
    }

    /// Writes the embedding of each of `ids` to `out`.
    pub fn forward(&self, device: &mut Device, ids: Buf, out: Buf) -> Result {
        device.gather(out, self.table.value, ids)?;
        match self.scale {
            Some(scale) => device.scale(out, scale),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_is_rounded_in_bf16_and_exact_in_f32() {
        let scale = 3072_f32.sqrt();
        assert_eq!(rounded(scale, DType::Bf16), 55.5);
        assert_eq!(rounded(scale, DType::F32), scale);
    }
}
