//! Rotary position embeddings (RoPE) on a device. Layers with the same RoPE share one table, and one set of angles.

use fthost_backend::{Buf, DType, Device, QueryScale, Result, RopeAngles, RopeStyle, Rotation};

use super::rope_spec::{QueryScaleSpec, RopeSpec};
use crate::batch::Inputs;
use crate::error::device_error;
use crate::loader::Loader;

/// A model's distinct tables of frequencies. They stay on the device when the layers are offloaded.
#[derive(Default)]
pub(crate) struct RopeTables {
    tables: Vec<RopeTable>,
}

struct RopeTable {
    spec: RopeSpec,
    /// With longrope, a second row holds the frequencies of long sequences.
    frequencies: Buf, // [1 or 2, pairs]
}

/// What RoPE needs to know of one batch.
pub(crate) struct BatchAngles {
    positions: Buf, // [tokens, 1]
    /// The cosines and sines of the positions, as `[tokens, 2 · pairs]` for each table.
    by_table: Vec<Buf>,
}

/// A layer's RoPE, once its table is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Rope {
    table: usize,
    style: RopeStyle,
    query_scale: Option<QueryScaleSpec>,
}

impl RopeTables {
    /// Loads the table of `spec`, unless an identical one is loaded already.
    pub fn load(&mut self, loader: &mut Loader, spec: &RopeSpec) -> fthost_types::Result<Rope> {
        let table = self.tables.iter().position(|table| table.spec == *spec).unwrap_or(self.tables.len());
        if table == self.tables.len() {
            self.tables.push(RopeTable::load(loader.device, spec).map_err(device_error)?);
        }
        Ok(Rope { table, style: spec.style, query_scale: spec.query_scale })
    }

    /// The most tokens that a sequence of `len` can grow to before its frequencies change, if they ever do.
    pub fn longest_with_same_frequencies(&self, len: usize) -> Option<usize> {
        let limits = self.tables.iter().filter_map(|table| table.spec.longest_short_sequence());
        limits.filter(|limit| len <= *limit).min()
    }

    /// Pushes the angles of a batch's positions, once for each table.
    pub fn push_angles(&self, device: &mut Device, inputs: &Inputs) -> Result<BatchAngles> {
        let by_table = self.tables.iter().map(|table| table.push_angles(device, inputs)).collect::<Result<_>>()?;
        Ok(BatchAngles { positions: inputs.rope_positions, by_table })
    }
}

impl RopeTable {
    fn load(device: &mut Device, spec: &RopeSpec) -> Result<Self> {
        let pairs = spec.rotary_dim / 2;
        let values = [spec.frequencies(), spec.long_frequencies()].concat();
        let frequencies = device.frozen([values.len() / pairs, pairs], DType::F32)?;
        device.write(frequencies, &values)?;
        Ok(Self { spec: spec.clone(), frequencies })
    }

    fn push_angles(&self, device: &mut Device, inputs: &Inputs) -> Result<Buf> {
        let positions = inputs.rope_positions;
        let mut table_of_token = None;
        if let Some(longest_short) = self.spec.longest_short_sequence() {
            let mut is_long = Vec::with_capacity(positions.rows());
            for (tokens, sequence_len) in inputs.row_lens.iter().zip(&inputs.sequence_lens) {
                is_long.extend(std::iter::repeat_n(u32::from(*sequence_len as usize > longest_short), *tokens));
            }
            table_of_token = Some(device.push_ids(&is_long, 1)?);
        }
        let magnitude = self.spec.attention_factor();
        let angles = device.push([positions.rows(), self.spec.rotary_dim], DType::F32)?;
        let op = RopeAngles { positions, frequencies: self.frequencies, table_of_token, magnitude };
        device.rope_angles(&op, angles)?;
        Ok(angles)
    }
}

impl Rope {
    /// Picks this layer's angles from those of a batch.
    pub fn rotation(self, angles: &BatchAngles) -> Rotation {
        Rotation { angles: angles.by_table[self.table], style: self.style }
    }

    pub fn query_scale(self, angles: &BatchAngles) -> Option<QueryScale> {
        let QueryScaleSpec { beta, period } = self.query_scale?;
        Some(QueryScale { positions: angles.positions, beta, period })
    }
}
