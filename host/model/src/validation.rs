//! Checks that the files of a model and of its adapters hold the tensors that their configs call for.

use std::collections::BTreeSet;

use fthost_types::{Error, Result};

use crate::base::BaseModel;
use crate::error::bad_model;
use crate::lora_layout::LoraLayout;
use crate::model::Model;
use crate::peft::SavedAdapter;

impl BaseModel {
    /// Refuses a tensor of the model or of `adapters` that is missing or misshapen, and one of `adapters` that has no
    /// place. Returns the model as a dry run loads it.
    pub fn check(&self, adapters: &[SavedAdapter]) -> Result<Model> {
        let model = Model::load_dry(self)?;
        for adapter in adapters {
            let layout = LoraLayout::of_model(self, &model, &adapter.spec)?;
            for tensor in layout.tensors() {
                adapter.tensors.tensor(&tensor.name, &tensor.shape)?;
            }
            for tensor in &layout.trained_modules.tensors {
                adapter.tensors.tensor(&tensor.name, &tensor.shape)?;
            }
            if self.weight_files.is_some() {
                adapter.check_extras(&layout, self)?;
            }
        }
        Ok(model)
    }

    /// Checks `adapters`, and has them added to the weights whenever those are read. Each is checked against the model
    /// with the earlier ones merged, as it was trained, since those may have untied the head from the embedding.
    pub fn merge(&mut self, adapters: Vec<SavedAdapter>) -> Result<()> {
        for adapter in adapters {
            self.check(std::slice::from_ref(&adapter))?;
            self.merged.push(adapter);
        }
        Ok(())
    }

    /// Lists the name and the shape of each tensor that the merged model has.
    pub fn contents(&self) -> Result<Vec<(String, Vec<usize>)>> {
        Ok(Model::load_dry(self)?.loaded_tensors)
    }

    /// Refuses a tied head that differs from the embeddings in so few places that [`Self::new`] missed them.
    /// It reads both in full, so it is no part of planning.
    pub fn check_tie(&self) -> Result<()> {
        let Some(files) = &self.weight_files else { return Ok(()) };
        let head = self.spec.head.weight_name();
        if !self.spec.head.is_tied || !files.contains(&head) {
            return Ok(());
        }
        let shape = self.stored_embedding_shape();
        if !files.tensor(&head, &shape)?.equals(&files.tensor(&self.spec.embedding.weight_name(), &shape)?)? {
            let remedy = format!("set {} to false in config.json", self.spec.tie_key());
            return Err(bad_model(format!(
                "the model's {head} differs from its embeddings, yet is tied to them; {remedy}"
            )));
        }
        Ok(())
    }
}

impl SavedAdapter {
    /// Refuses tensors that `layout` has no place for, unless they repeat the base model's:
    /// PEFT stores the whole `lm_head` beside its LoRA. It reads weights, so it is no part of planning.
    pub fn check_extras(&self, layout: &LoraLayout, base: &BaseModel) -> Result<()> {
        self.check_same_tokens(&layout.trained_modules, &base.spec)?;
        let mut expected: BTreeSet<_> = layout.tensors().map(|tensor| tensor.name.as_str()).collect();
        expected.extend(layout.trained_modules.tensors.iter().map(|tensor| tensor.name.as_str()));
        // Earlier releases of transformers gave Gemma 4's unused projections LoRA too, which changes nothing.
        let is_unused = |name: &str| base.spec.is_unused_kv(name.trim_start_matches("base_model.model."));
        for name in self.tensors.names().filter(|name| !expected.contains(*name) && !is_unused(name)) {
            if name.contains(".lora_embedding_") {
                return Err(Error::unsupported(format!(
                    "{}: tensor {name} is LoRA on the embeddings, which is not supported; merge this adapter with \
                     PEFT, and name the result as model_name_or_path",
                    self.tensors.name
                )));
            }
            if !self.repeats_base_tensor(name, base)? {
                let found = "is neither LoRA for its target_modules nor a copy of this model's weights";
                return Err(bad_model(format!(
                    "{}: tensor {name} {found}; was it made for another model, or another lora_target?",
                    self.tensors.name
                )));
            }
        }
        Ok(())
    }

    fn repeats_base_tensor(&self, name: &str, base: &BaseModel) -> Result<bool> {
        if self.is_resized_copy(name, base)? {
            return Ok(true);
        }
        let base_name = base.stored_name(&name.trim_start_matches("base_model.model.").replace(".base_layer", ""));
        let Some(files) = &base.weight_files else { return Ok(false) };
        let Ok(shape) = files.shape(&base_name) else { return Ok(false) };
        self.tensors.tensor(name, &shape)?.equals(&files.tensor(&base_name, &shape)?)
    }
}
