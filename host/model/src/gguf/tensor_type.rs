//! The types in which GGUF stores a tensor's values, and the encoding of values into them.

use std::io;

use candle_core::quantized::{GgmlDType, QTensor};
use rayon::prelude::*;

use super::mxfp4;

/// The number of values that a thread quantizes at a time. The block of every type divides it.
const VALUES_PER_TASK: usize = 1 << 12;
/// Smaller values are quantized as zero. No block's scale, which is an f16, could tell them from it, and candle's
/// search for that scale would underflow and give NaN.
const SMALLEST_QUANTIZED: f32 = 1e-10;

/// The type of a tensor. The numbers are those that GGUF stores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TensorType {
    F32 = 0,
    F16 = 1,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
    /// Values are never encoded into this type. They only keep it, if the model's files have it.
    Mxfp4 = 39,
}

impl TensorType {
    fn in_candle(self) -> Option<GgmlDType> {
        match self {
            Self::F32 => Some(GgmlDType::F32),
            Self::F16 => Some(GgmlDType::F16),
            Self::Q5_0 => Some(GgmlDType::Q5_0),
            Self::Q5_1 => Some(GgmlDType::Q5_1),
            Self::Q8_0 => Some(GgmlDType::Q8_0),
            Self::Q4K => Some(GgmlDType::Q4K),
            Self::Q5K => Some(GgmlDType::Q5K),
            Self::Q6K => Some(GgmlDType::Q6K),
            Self::Mxfp4 => None,
        }
    }

    /// The number of values in a block. A row must consist of whole blocks.
    pub fn block_values(self) -> usize {
        self.in_candle().map_or(mxfp4::BLOCK_VALUES, |dtype| dtype.block_size())
    }

    /// The size of a tensor of this type.
    pub fn bytes(self, shape: &[usize]) -> usize {
        let block_bytes = self.in_candle().map_or(mxfp4::BLOCK_BYTES, |dtype| dtype.type_size());
        shape.iter().product::<usize>() / self.block_values() * block_bytes
    }

    /// Encodes whole blocks of values. Each block is encoded by itself, so the bytes do not depend on the threads.
    pub fn encode(self, values: &[f32]) -> io::Result<Vec<u8>> {
        let parts: candle_core::Result<Vec<_>> =
            values.par_chunks(VALUES_PER_TASK).map(|values| self.encode_on_one_thread(values)).collect();
        Ok(parts.map_err(io::Error::other)?.concat())
    }

    fn encode_on_one_thread(self, values: &[f32]) -> candle_core::Result<Vec<u8>> {
        let Some(dtype) = self.in_candle() else { candle_core::bail!("values cannot be encoded as {self:?}") };
        let block_values = dtype.block_size();
        let shape = (values.len() / block_values, block_values);
        let is_negligible = |value: f32| block_values > 1 && value.abs() < SMALLEST_QUANTIZED;
        let values: Vec<_> = values.iter().map(|value| if is_negligible(*value) { 0.0 } else { *value }).collect();
        let blocks = candle_core::Tensor::from_vec(values, shape, &candle_core::Device::Cpu)?;
        let stored = match self {
            // For these types, candle searches for the best scales, as llama.cpp does, only if it is given the
            // importance of each column.
            Self::Q4K | Self::Q5K => QTensor::quantize_imatrix(&blocks, &vec![1.0; block_values], dtype)?,
            _ => QTensor::quantize(&blocks, dtype)?,
        };
        Ok(stored.data()?.into_owned())
    }
}

#[cfg(test)]
mod tests {
    use candle_core::quantized::ggml_file::qtensor_from_ggml;
    use rand_mt::Mt;

    use super::*;

    fn round_trip(stored_as: TensorType, values: &[f32]) -> Vec<f32> {
        let device = candle_core::Device::Cpu;
        let bytes = stored_as.encode(values).unwrap();
        assert_eq!(bytes.len(), stored_as.bytes(&[values.len()]));
        let stored = qtensor_from_ggml(stored_as.in_candle().unwrap(), &bytes, vec![values.len()], &device).unwrap();
        stored.dequantize(&device).unwrap().to_vec1().unwrap()
    }

    /// The rows of tokens that were never trained are zero, or as small as 1e-21.
    #[test]
    fn every_type_keeps_random_tiny_and_constant_rows() {
        let mut random = Mt::new(1);
        let noise: Vec<_> = (0..VALUES_PER_TASK + 256).map(|_| random.next_u32() as i32 as f32 / 2e9).collect();
        for (stored_as, tolerance) in [
            (TensorType::Q4K, 0.12),
            (TensorType::Q5K, 0.06),
            (TensorType::Q5_0, 0.07),
            (TensorType::Q5_1, 0.04),
            (TensorType::Q6K, 0.04),
            (TensorType::Q8_0, 0.005),
        ] {
            let around_zero = [1.0, 1e-9, 1.1e-10, 1e-21, 1e-30, 0.0].map(|scale| (0.0, scale));
            for (offset, scale) in around_zero.into_iter().chain([(0.5, 0.0), (-0.5, 0.0)]) {
                let values: Vec<_> = noise.iter().map(|value| offset + scale * value).collect();
                let largest_error = tolerance * f32::max(f32::abs(offset) + scale, 1e-6);
                for (found, value) in round_trip(stored_as, &values).into_iter().zip(values) {
                    assert!((found - value).abs() <= largest_error, "{stored_as:?} stores {value} as {found}");
                }
            }
        }
    }
}
