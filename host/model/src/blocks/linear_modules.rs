//! The modules of a fused linear layer, any of which a pass may replace with a trained matrix.

use std::ops::Range;

use crate::loader::{Loader, MatrixSpec};
use crate::params::Weight;
use crate::replacements::{ModuleId, ModuleKind, Replacements};

/// Each module of one `Linear`, with its rows of W.
pub(super) struct LinearModules(Vec<(ModuleId, Range<usize>)>);

impl LinearModules {
    /// Registers the modules whose matrices are stacked in a layer's W.
    pub fn register(loader: &mut Loader, modules: &[MatrixSpec]) -> Self {
        let mut registered = Vec::new();
        let mut start = 0;
        for MatrixSpec { name, shape } in modules {
            let id = loader.register_replaceable(name, ModuleKind::QuantizableLinear, shape);
            registered.push((id, start..start + shape[0]));
            start += shape[0];
        }
        Self(registered)
    }

    /// Registers the one module of a layer that is never quantized.
    pub fn register_unquantized(loader: &mut Loader, name: &str, shape: [usize; 2]) -> Self {
        Self(vec![(loader.register_replaceable(name, ModuleKind::UnquantizedLinear, &shape), 0..shape[0])])
    }

    pub fn first(&self) -> ModuleId {
        self.0[0].0
    }

    /// Returns the parts of W that a pass computes with. `frozen` is one matrix, or has a part for each module.
    pub fn parts(&self, frozen: &[Weight], replacements: &Replacements) -> Vec<Weight> {
        if self.0.iter().all(|(id, _)| replacements.weight(*id).is_none()) {
            return frozen.to_vec();
        }
        let mut parts = Vec::new();
        for (index, (id, rows)) in self.0.iter().enumerate() {
            let frozen_part = if let [stacked] = frozen { stacked.slice(rows.clone()) } else { frozen[index] };
            parts.push(replacements.weight(*id).unwrap_or(frozen_part));
        }
        parts
    }
}
