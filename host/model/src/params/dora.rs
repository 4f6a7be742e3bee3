//! DoRA's part of the bindings: the trained magnitudes, and the norms that they are divided by.

use fthost_backend::{Buf, DType, Device, Result, RowNorms};

use super::{FusedLora, FusedModule, ParamBindings};
use crate::model::Model;

/// DoRA's values for each output of one `Linear`. Those of a module without LoRA are zero, which means no change.
#[derive(Clone, Copy)]
pub(crate) struct FusedDora {
    pub magnitudes: Buf, // [1, sum of the outputs]
    /// The norm of each row of W + scale · B·A.
    pub norms: Buf, // [1, sum of the outputs]
}

impl FusedDora {
    /// Pushes the two rows. They are not filled yet.
    pub(super) fn push(device: &mut Device, outputs: usize) -> Result<Self> {
        Ok(Self { magnitudes: device.push([1, outputs], DType::F32)?, norms: device.push([1, outputs], DType::F32)? })
    }
}

impl FusedLora {
    /// Writes the norms of one module, whose frozen matrix is `weight`. It never builds a matrix of that size, since
    ///
    /// ```text
    /// |W[i] + scale · B[i]·A|² = |W[i]|² + 2 · scale · B[i] · (A·Wᵀ + scale/2 · A·Aᵀ·Bᵀ)[:, i]
    /// ```
    fn write_norms(&self, device: &mut Device, module: &FusedModule, weight: Buf, norms: Buf) -> Result {
        // This copy of A has the activations' type, so the product reads W as a forward does.
        let a = self.a.slice(module.ranks.clone());
        let b = module.weights.b.value;
        let scale = module.weights.scale;
        let [outputs, rank] = b.shape();
        device.scope(|device| {
            let gram = device.push([rank, rank], DType::F32)?;
            device.matmul(gram, 1.0, &[(a.n(), a.t())], &[])?;
            let cross = device.push([rank, outputs], DType::F32)?;
            device.matmul(cross, 1.0, &[(a.n(), weight.t())], &[])?;
            device.matmul(cross, scale / 2.0, &[(gram.n(), b.t())], &[cross])?;
            device.row_norms(&RowNorms { weight, b, cross, scale }, norms)
        })
    }
}

impl ParamBindings {
    /// Computes the norms of every module that has DoRA, which takes one pass over the model's weights. They stay
    /// valid for as long as the bindings do. Without DoRA it does nothing.
    pub fn compute_dora_norms(&self, device: &mut Device, model: &Model) -> Result {
        if self.lora.iter().flatten().all(|fused| fused.dora.is_none()) {
            return Ok(());
        }
        model.visit_linears(device, |device, linear| {
            if let Some(weight) = linear.matrix
                && let Some(fused) = self.lora(linear.id.linear)
                && let Some(dora) = fused.dora
                && let Some(module) = fused.modules.iter().find(|module| module.outputs.start == linear.id.first_output)
            {
                fused.write_norms(device, module, weight, dora.norms.columns(module.outputs.clone()))?;
            }
            Ok(())
        })
    }

    /// Sets each trained magnitude to its norm, with which DoRA computes exactly what LoRA does.
    pub fn initialize_dora_magnitudes(&self, device: &mut Device) -> Result {
        let mut copies = Vec::new();
        for fused in self.lora.iter().flatten() {
            for module in &fused.modules {
                if let Some((dora, magnitude)) = fused.dora.zip(module.weights.magnitude) {
                    copies.push((magnitude.value, dora.norms.columns(module.outputs.clone())));
                }
            }
        }
        device.copy_many(&copies)
    }
}
