//! How a tensor's elements lie in its file, and how a run of them is read in row-major order.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use fthost_backend::{DType, e4m3_level};
use safetensors::Dtype;

/// Elements of a strided tensor are fetched by one read if they lie within this many bytes.
const GATHER_SPAN_BYTES: u64 = 4096;

/// The type of a stored element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element {
    /// A type that the backends have.
    Native(DType),
    F64,
    F8E4M3,
    F8E5M2,
}

impl Element {
    /// The types that are read, as a message names them after "expected".
    pub const EXPECTED: &str = "floats of 8, 16, 32 or 64 bits";

    pub fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::F32 => Some(Self::Native(DType::F32)),
            Dtype::BF16 => Some(Self::Native(DType::Bf16)),
            Dtype::F16 => Some(Self::Native(DType::F16)),
            Dtype::F64 => Some(Self::F64),
            Dtype::F8_E4M3 => Some(Self::F8E4M3),
            Dtype::F8_E5M2 => Some(Self::F8E5M2),
            _ => None,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::F64 => 8,
            Self::F8E4M3 | Self::F8E5M2 => 1,
        }
    }

    /// The type as which the element is read. bf16 holds every 8-bit float exactly.
    pub fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::F64 => DType::F32,
            Self::F8E4M3 | Self::F8E5M2 => DType::Bf16,
        }
    }

    /// Rewrites `stored` elements as [`Self::dtype`].
    pub fn convert(self, stored: &[u8], into: &mut [u8]) {
        match self {
            Self::Native(_) => into.copy_from_slice(stored),
            Self::F64 => {
                for (wide, narrow) in stored.as_chunks().0.iter().zip(into.as_chunks_mut().0) {
                    *narrow = (f64::from_le_bytes(*wide) as f32).to_le_bytes();
                }
            }
            Self::F8E4M3 => {
                let values: Vec<f32> = stored.iter().map(|bits| e4m3_value(*bits)).collect();
                DType::F32.convert(bytemuck::cast_slice(&values), DType::Bf16, into);
            }
            Self::F8E5M2 => {
                // E5M2 is the upper byte of an f16.
                let halves: Vec<u8> = stored.iter().flat_map(|bits| [0, *bits]).collect();
                DType::F16.convert(&halves, DType::Bf16, into);
            }
        }
    }
}

/// Decodes E4M3, which has two NaNs and no infinity.
fn e4m3_value(bits: u8) -> f32 {
    if bits & 0x7f == 0x7f { f32::NAN } else { e4m3_level(bits) }
}

/// One dimension of a tensor that is not contiguous. The stride is in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Axis {
    pub len: usize,
    pub stride: usize,
}

/// Reads the elements of a strided tensor in the order of the file, so that neighbours there share a read.
/// The tensor starts at the byte `offset`, and `into` is filled with its elements of `size` bytes from `first` on.
pub(super) fn gather(
    file: &File,
    offset: u64,
    size: usize,
    axes: &[Axis],
    first: usize,
    into: &mut [u8],
) -> io::Result<()> {
    let position = |mut index: usize| {
        let mut elements = 0;
        for axis in axes.iter().rev() {
            elements += index % axis.len * axis.stride;
            index /= axis.len;
        }
        offset + (elements * size) as u64
    };
    // Each item is the position of an element in the file, and its index in `into`.
    let mut wanted: Vec<(u64, usize)> = (0..into.len() / size).map(|at| (position(first + at), at)).collect();
    wanted.sort_unstable();

    let mut span = Vec::new();
    let mut rest = &wanted[..];
    while let [(start, _), ..] = *rest {
        let (near, far) = rest.split_at(rest.partition_point(|(position, _)| position - start < GATHER_SPAN_BYTES));
        let last = near.last().map_or(start, |(position, _)| *position);
        span.resize((last - start) as usize + size, 0);
        file.read_exact_at(&mut span, start)?;
        for (position, at) in near {
            into[at * size..][..size].copy_from_slice(&span[(position - start) as usize..][..size]);
        }
        rest = far;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of PyTorch's `float8_e4m3fn`.
    #[test]
    fn e4m3_has_subnormals_and_no_infinity() {
        assert_eq!([0x01, 0x08, 0x38, 0xbc, 0x7e].map(e4m3_value), [0.001_953_125, 0.015_625, 1.0, -1.5, 448.0]);
        assert!(e4m3_value(0xff).is_nan());
    }
}
