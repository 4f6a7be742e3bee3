//! Rotary position embeddings (RoPE). Layers with the same frequencies share one table, and one set of angles.

use fthost_backend::{Buf, DType, Device, Result, RopeStyle, Rotation};

use crate::loader::Loader;

/// The RoPE of one layer.
#[derive(Clone, Debug)]
pub(crate) struct RopeSpec {
    /// The angle per position of each pair of values that rotates.
    pub frequencies: Vec<f32>,
    pub style: RopeStyle,
}

/// A model's distinct tables of frequencies. They stay on the device when the layers are offloaded.
#[derive(Default)]
pub(crate) struct RopeTables {
    tables: Vec<RopeTable>,
}

struct RopeTable {
    frequencies: Vec<f32>,
    on_device: Buf, // [1, pairs]
}

/// The cosines and sines of one batch's positions, as `[tokens, 2 · pairs]` for each table.
pub(crate) struct RopeAngles(Vec<Buf>);

/// A layer's RoPE, once its table is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Rope {
    table: usize,
    style: RopeStyle,
}

impl RopeTables {
    /// Loads the table of `spec`, unless an identical one is loaded already.
    pub fn load(&mut self, loader: &mut Loader, spec: &RopeSpec) -> fthost_types::Result<Rope> {
        if let Some(table) = self.tables.iter().position(|table| table.frequencies == spec.frequencies) {
            return Ok(Rope { table, style: spec.style });
        }
        let on_device = loader.constant(&spec.frequencies)?;
        self.tables.push(RopeTable { frequencies: spec.frequencies.clone(), on_device });
        Ok(Rope { table: self.tables.len() - 1, style: spec.style })
    }

    /// Pushes the angles of these positions, once for each table.
    pub fn push_angles(&self, device: &mut Device, positions: Buf) -> Result<RopeAngles> {
        let mut all = Vec::new();
        for table in &self.tables {
            let angles = device.push([positions.rows(), 2 * table.on_device.cols()], DType::F32)?;
            device.rope_angles(angles, positions, table.on_device)?;
            all.push(angles);
        }
        Ok(RopeAngles(all))
    }
}

impl Rope {
    /// Picks this layer's angles from those of a batch.
    pub fn rotation(self, angles: &RopeAngles) -> Rotation {
        Rotation { angles: angles.0[self.table], style: self.style }
    }
}
