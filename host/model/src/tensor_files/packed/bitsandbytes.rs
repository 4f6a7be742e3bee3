//! A matrix in bitsandbytes' 4 bits.
//!
//! | Stored tensor | Holds |
//! |---|---|
//! | `weight` | the codes of the flattened matrix, in whichever type `bnb_4bit_quant_storage` named |
//! | `weight.absmax` | the scale of each block: a float, or a byte under double quantization |
//! | `weight.nested_quant_map`, `weight.nested_absmax` | the level of each such byte, and the scales of those levels |
//! | `weight.quant_state.bitsandbytes__nf4` | JSON, with the shape, the type and the sizes of the blocks |
//!
//! bitsandbytes also stores NF4's levels as `weight.quant_map`, but dequantizes without reading them.

use std::io;
use std::ops::Range;

use fthost_backend::{DYNAMIC_8BIT_LEVELS, NF4_BLOCK, NF4_BLOCKS_PER_GROUP, Quantization, Rounding};
use serde::Deserialize;

use super::{FloatTensor, HashSink, Opened, Pieces, REMEDY, RawTensor, Role, write_scales};
use crate::stored_quantization::UNSUPPORTED_REMEDY;

/// The longest `quant_state` that is read. A real one has under 200 bytes.
const MAX_STATE_BYTES: usize = 4096;

#[derive(Deserialize)]
struct QuantState {
    quant_type: String,
    blocksize: usize,
    dtype: String,
    shape: Vec<usize>,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

impl QuantState {
    fn read(pieces: Pieces) -> Opened<Self> {
        let is_fp4 = pieces.find(Role::Fp4State).is_some();
        let stored = pieces.raw(if is_fp4 { Role::Fp4State } else { Role::Nf4State })?;
        let damaged = |cause: String| format!("has a quant_state that cannot be read: {cause}; {REMEDY}");
        if stored.bytes() > MAX_STATE_BYTES {
            return Err(damaged(format!("it has {} bytes", stored.bytes())));
        }
        let mut text = vec![0; stored.bytes()];
        stored.read(0, &mut text).map_err(|cause| damaged(cause.to_string()))?;
        serde_json::from_slice(&text).map_err(|cause| damaged(cause.to_string()))
    }
}

pub(super) struct Nf4Tensor<'a> {
    codes: RawTensor<'a>,
    scales: Scales<'a>,
    elements: usize,
    /// The number of values that share a stored scale. It is a multiple of the backend's.
    block_values: usize,
    rounding: Rounding,
}

enum Scales<'a> {
    Floats(FloatTensor<'a>),
    Nested(NestedScales<'a>),
}

/// Scales under double quantization: each is its code's level · spread + mean.
struct NestedScales<'a> {
    codes: RawTensor<'a>,
    spreads: FloatTensor<'a>,
    blocks_per_spread: usize,
    mean: f32,
    /// The level of each code, unless these are the backend's levels.
    own_levels: Option<Vec<f32>>,
}

impl<'a> NestedScales<'a> {
    fn open(pieces: Pieces<'a>, state: &QuantState, blocks: usize) -> Opened<Self> {
        let (Some(blocks_per_spread @ 1..), Some(mean)) = (state.nested_blocksize, state.nested_offset) else {
            return Err(format!("has a quant_state without nested_blocksize or nested_offset; {REMEDY}"));
        };
        let count = DYNAMIC_8BIT_LEVELS.len();
        let levels = pieces.floats(Role::NestedQuantMap, count)?.values(0, count);
        let levels = levels.map_err(|cause| format!("has a nested_quant_map that cannot be read: {cause}"))?;
        // The last bit of bitsandbytes' levels depends on the processor that computed them.
        let is_close = |(own, usual): (&f32, &f32)| own.to_bits().abs_diff(usual.to_bits()) <= 2;
        let are_usual = levels.iter().zip(&DYNAMIC_8BIT_LEVELS).all(is_close);
        Ok(Self {
            codes: pieces.bytes(Role::Absmax, blocks)?,
            spreads: pieces.floats(Role::NestedAbsmax, blocks.div_ceil(blocks_per_spread))?,
            blocks_per_spread,
            mean,
            own_levels: (!are_usual).then_some(levels),
        })
    }

    fn values(&self, blocks: Range<usize>) -> io::Result<Vec<f32>> {
        let mut codes = vec![0; blocks.len()];
        self.codes.read(blocks.start, &mut codes)?;
        let first_spread = blocks.start / self.blocks_per_spread;
        let spreads = self.spreads.values(first_spread, blocks.end.div_ceil(self.blocks_per_spread) - first_spread)?;
        let levels = self.own_levels.as_deref().unwrap_or(&DYNAMIC_8BIT_LEVELS);
        let scale = |(block, code): (usize, u8)| {
            levels[usize::from(code)] * spreads[block / self.blocks_per_spread - first_spread] + self.mean
        };
        Ok(blocks.zip(codes).map(scale).collect())
    }
}

impl<'a> Nf4Tensor<'a> {
    /// Returns the tensor, and the shape of its values.
    pub fn open(pieces: Pieces<'a>) -> Opened<(Self, Vec<usize>)> {
        let state = QuantState::read(pieces)?;
        let unsupported = |found: String| Err(format!("has {found}, which is not supported; {UNSUPPORTED_REMEDY}"));
        if state.quant_type != "nf4" {
            return unsupported(format!("the quant_type {:?}", state.quant_type));
        }
        if state.blocksize == 0 || !state.blocksize.is_multiple_of(NF4_BLOCK) {
            return unsupported(format!("the blocksize {}", state.blocksize));
        }
        let rounding = match state.dtype.as_str() {
            "bfloat16" => Rounding::Bf16,
            "float16" => Rounding::F16,
            "float32" => Rounding::F32,
            other => return unsupported(format!("the dtype {other:?}")),
        };
        let elements = state.shape.iter().copied().fold(1, usize::saturating_mul);
        if state.shape.len() < 2 || elements == 0 {
            return unsupported(format!("the shape {:?} in its quant_state", state.shape));
        }

        let codes = pieces.bytes(Role::Main, elements.div_ceil(2))?;
        let blocks = elements.div_ceil(state.blocksize);
        let scales = if state.nested_blocksize.is_some() || pieces.find(Role::NestedAbsmax).is_some() {
            Scales::Nested(NestedScales::open(pieces, &state, blocks)?)
        } else {
            Scales::Floats(pieces.floats(Role::Absmax, blocks)?)
        };
        Ok((Self { codes, scales, elements, block_values: state.blocksize, rounding }, state.shape))
    }

    /// Returns the nested scales if a group can hold them as they are. Any others are worked out, and held as f32.
    fn usual_nested_scales(&self) -> Option<&NestedScales<'a>> {
        let Scales::Nested(nested) = &self.scales else { return None };
        let has_usual_sizes = self.block_values == NF4_BLOCK && nested.blocks_per_spread == NF4_BLOCKS_PER_GROUP;
        (has_usual_sizes && nested.own_levels.is_none()).then_some(nested)
    }

    pub fn kind(&self) -> Quantization {
        Quantization::StoredNf4 { is_double: self.usual_nested_scales().is_some(), rounding: self.rounding }
    }

    pub fn read_group(&self, index: usize, codes: &mut [u8], scales: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        let group_values = NF4_BLOCK * NF4_BLOCKS_PER_GROUP;
        let values = index * group_values..self.elements.min((index + 1) * group_values);
        let codes = &mut codes[..values.len().div_ceil(2)];
        self.codes.read(values.start / 2, codes)?;
        hash_sink(codes);

        let blocks = values.start / self.block_values..values.end.div_ceil(self.block_values);
        if let Some(nested) = self.usual_nested_scales() {
            let (scale_codes, trailer) = scales.split_at_mut(NF4_BLOCKS_PER_GROUP);
            let scale_codes = &mut scale_codes[..blocks.len()];
            nested.codes.read(blocks.start, scale_codes)?;
            let spread_and_mean = [nested.spreads.values(index, 1)?[0], nested.mean];
            hash_sink(scale_codes);
            hash_sink(bytemuck::cast_slice(&spread_and_mean));
            return write_scales(&spread_and_mean, trailer);
        }
        let stored = match &self.scales {
            Scales::Floats(floats) => floats.values(blocks.start, blocks.len())?,
            Scales::Nested(nested) => nested.values(blocks.clone())?,
        };
        hash_sink(bytemuck::cast_slice(&stored));
        let scale_at = |value: usize| stored[value / self.block_values - blocks.start];
        write_scales(&Vec::from_iter(values.step_by(NF4_BLOCK).map(scale_at)), scales)
    }
}
