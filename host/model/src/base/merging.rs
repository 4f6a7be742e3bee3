//! Finds what the merged adapters add to each of a model's tensors.

use std::collections::BTreeSet;
use std::io::Write;

use fthost_types::{Bytes, Error, Result};
use serde_json::json;

use super::BaseModel;
use crate::expert_weights::ExpertLayout;
use crate::layer::LayerSpec;
use crate::peft::{LoraSpec, SavedAdapter, lora_a_name, lora_b_name, magnitude_name};
use crate::tensor_files::LoraDelta;

impl SavedAdapter {
    /// Writes the bytes of the tensors to `out` in the order of their names, for a hash.
    pub fn write_tensors(&self, out: &mut dyn Write) -> Result<()> {
        for name in self.tensors.names().collect::<BTreeSet<_>>() {
            self.tensors.raw_tensor(name)?.copy_to(out).map_err(|cause| Error::io(&self.tensors.name, &cause))?;
        }
        Ok(())
    }
}

impl BaseModel {
    /// Returns what each merged adapter adds to the tensor `name`, which has this shape.
    pub(super) fn lora_deltas(&self, name: &str, shape: &[usize]) -> Result<Vec<LoraDelta<'_>>> {
        let mut deltas = Vec::new();
        if let Some(module) = name.strip_suffix(".weight") {
            let a_name = lora_a_name(module);
            for (index, adapter) in self.merged.iter().enumerate() {
                deltas.extend(self.replacement(index, module, shape)?);
                let (true, &[outputs, inputs]) = (adapter.tensors.contains(&a_name), shape) else { continue };
                let rank = adapter.spec.rank_of(module);
                let a = adapter.tensors.tensor(&a_name, &[rank, inputs])?;
                let b = adapter.tensors.tensor(&lora_b_name(module), &[outputs, rank])?;
                let mut delta = LoraDelta::of_linear(a, b, rank, adapter.spec.scale_of(module));
                if adapter.spec.is_dora {
                    delta = delta.with_magnitudes(adapter.tensors.tensor(&magnitude_name(module), &[outputs])?, inputs);
                }
                deltas.push(delta);
            }
        }
        for adapter in &self.merged {
            deltas.extend(adapter.experts_delta(name, shape, self.expert_layout())?);
        }
        Ok(deltas)
    }

    /// Writes the tensors and the scales of the merged adapters to `out`, for a hash. [`Model::weights_hash`] covers
    /// no scale, and no matrix that is merged into a weight under double quantization.
    ///
    /// [`Model::weights_hash`]: crate::Model::weights_hash
    pub fn write_merged_adapters(&self, out: &mut dyn Write) -> Result<()> {
        for adapter in &self.merged {
            let LoraSpec { rank, alpha, rank_pattern, alpha_pattern, rank_stabilized, .. } = &adapter.spec;
            let scales = json!([rank, alpha, rank_pattern, alpha_pattern, rank_stabilized]);
            write!(out, "{scales}").map_err(|cause| Error::io(&adapter.tensors.name, &cause))?;
            adapter.write_tensors(out)?;
        }
        Ok(())
    }

    /// The layout that decides the order of a fused tensor's axes where its shape does not.
    fn expert_layout(&self) -> ExpertLayout {
        let routed = self.spec.layers.iter().find_map(LayerSpec::routed_experts);
        routed.map_or(ExpertLayout::Fused, |routed| routed.layout)
    }

    /// The most host memory that merging holds at once: twice the largest LoRA matrix of each adapter, in f32.
    /// Routed experts count besides, since their last two matrices stay cached while linear layers are merged.
    pub fn merging_bytes(&self) -> Bytes {
        let largest_pair = |adapter: &SavedAdapter, of_experts: bool| {
            let is_counted = |name: &&str| name.contains(".lora_") && name.contains(".experts.") == of_experts;
            let shapes = adapter.tensors.names().filter(is_counted).filter_map(|name| adapter.tensors.shape(name).ok());
            let pair_bytes = |shape: Vec<usize>| shape.into_iter().fold(2 * size_of::<f32>(), usize::saturating_mul);
            Bytes::from(shapes.map(pair_bytes).max().unwrap_or(0))
        };
        self.merged.iter().map(|adapter| largest_pair(adapter, true) + largest_pair(adapter, false)).sum()
    }
}
