//! A model's weights with adapters merged into them, as they are read.

use fthost_backend::{Costs, DType, DryRun};
use fthost_types::{Bytes, Offload, Result};

use crate::peft::factor_names;
use crate::tensor_files::{Delta, Tensor};
use crate::{BaseModel, LoraLayout, Model, SavedAdapter, Storage};

impl BaseModel {
    /// Refuses a checkpoint, and any of `adapters`, with a tensor that is missing, misshapen or without a place.
    pub fn check(&self, adapters: &[SavedAdapter]) -> Result<Model> {
        let storage = Storage { activations: DType::F32, quantization: None, offload: Offload::None };
        let mut device = DryRun::device(Costs::CPU);
        let model = Model::load(&mut device, self, storage)?;
        for saved in adapters {
            let layout = LoraLayout::of_model(&model, &saved.spec)?;
            for tensor in layout.tensors() {
                saved.tensors.tensor(&tensor.name, &tensor.shape)?;
            }
            if self.checkpoint.is_some() {
                saved.check_extras(&layout, self)?;
            }
        }
        Ok(model)
    }

    pub fn merge(&mut self, adapters: Vec<SavedAdapter>) -> Result<()> {
        if !adapters.is_empty() {
            self.check(&adapters)?;
        }
        self.merged = adapters;
        Ok(())
    }

    /// The most that merging holds at once: each adapter's largest factor, and its partner.
    pub fn merging_bytes(&self) -> Bytes {
        let largest = |saved: &SavedAdapter| {
            let sizes = saved
                .tensors
                .names()
                .filter(|name| name.contains(".lora_"))
                .filter_map(|name| saved.tensors.shape(name));
            let both = |shape: &[usize]| shape.iter().copied().fold(2 * size_of::<f32>(), usize::saturating_mul);
            Bytes::from(sizes.map(both).max().unwrap_or(0))
        };
        self.merged.iter().map(largest).sum()
    }

    /// Whether the head is no longer the embeddings, though the config ties them.
    pub fn is_untied(&self) -> bool {
        let factors = self.tie().and_then(|[head, _]| head.strip_suffix(".weight").map(factor_names));
        self.has_own_head
            || factors.is_some_and(|[a, _]| self.merged.iter().any(|saved| saved.tensors.shape(&a).is_some()))
    }

    /// The type in which a tensor is kept. As in transformers, a model that says f32 is merged in f32.
    pub fn kept_as(&self, tensor: &Tensor) -> DType {
        if self.spec.dtype == DType::F32 && !tensor.deltas.is_empty() { DType::F32 } else { tensor.dtype }
    }

    /// None if the model has no checkpoint.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>> {
        let Some(checkpoint) = &self.checkpoint else { return Ok(None) };
        let source = self.tie().filter(|[head, _]| head == name).map(|[_, embeddings]| embeddings);
        let mut tensor = checkpoint.tensor(source.as_deref().unwrap_or(name), shape)?;
        for SavedAdapter { spec, tensors: checkpoint, .. } in &self.merged {
            if let (Some(module), &[outputs, inputs]) = (name.strip_suffix(".weight"), shape)
                && let [a, b] = factor_names(module)
                && checkpoint.shape(&a).is_some()
            {
                let rank = spec.rank_of(module);
                let factors = [checkpoint.tensor(&a, &[rank, inputs])?, checkpoint.tensor(&b, &[outputs, rank])?];
                tensor.deltas.push(Delta::new(factors, rank, spec.scale_of(module)));
            }
        }
        Ok(Some(tensor))
    }

    /// The name and the shape of each tensor that the merged model has.
    pub fn contents(&self) -> Result<Vec<(String, Vec<usize>)>> {
        self.check(&[]).map(|model| model.contents)
    }
}
