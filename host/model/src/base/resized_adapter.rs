//! Adapters that PEFT saved from a model whose vocabulary had grown.
//!
//! Such an adapter has no record of the growth. But PEFT then saves the whole embedding and the whole head in it,
//! whether they were trained or not, and those give both the size and the new rows.

use std::sync::Arc;

use fthost_types::Result;

use super::BaseModel;
use super::growth::{GrowthStep, TokenTable};
use crate::peft::{SavedAdapter, lora_b_name};
use crate::spec::ModelSpec;
use crate::tensor_files::{Tensor, TensorFiles};

/// What follows a module's name in that of its matrix, where the module is bare or has LoRA or trained rows on it.
/// The bare name also serves for a matrix that is trained whole.
const MATRIX_ENDINGS: [&str; 3] = ["weight", "base_layer.weight", "token_adapter.base_layer.weight"];
/// Beside a matrix that is trained whole, PEFT saves the original, and the trained one a second time.
const SPARE_ENDINGS: [&str; 2] = ["original_module.weight", "modules_to_save.weight"];

/// An adapter's copies of an embedding and a head that it does not train whole.
#[derive(Clone)]
pub(super) struct FrozenTables {
    tensors: Arc<TensorFiles>,
    embedding: Option<String>,
    head: Option<String>,
}

impl FrozenTables {
    pub fn find(&self, table: TokenTable, shape: [usize; 2]) -> Option<Result<Tensor<'_>>> {
        let name = match table {
            TokenTable::Embedding => self.embedding.as_ref()?,
            TokenTable::Head => self.head.as_ref()?,
            TokenTable::PerLayer => return None,
        };
        Some(self.tensors.tensor(name, &shape))
    }
}

fn tensor_name(module: &str, ending: &str) -> String {
    format!("base_model.model.{module}.{ending}")
}

impl SavedAdapter {
    /// Returns the size of the vocabulary that the adapter was trained with, if any of its tensors depends on that.
    pub fn vocab_size(&self, model: &ModelSpec) -> Option<usize> {
        let matrices = |module| MATRIX_ENDINGS.map(|ending| tensor_name(module, ending));
        let names = [model.embedding.name, model.head.name].into_iter().flat_map(matrices);
        let rows = |name: String| self.tensors.shape(&name).ok()?.first().copied();
        names.chain([lora_b_name(model.head.name)]).find_map(rows)
    }

    /// Returns the step by which the model must grow to `vocab_size` for this adapter.
    pub fn into_growth_step(self, model: &ModelSpec, vocab_size: usize) -> GrowthStep {
        let frozen_copy = |module: &str| {
            let mut names = MATRIX_ENDINGS.into_iter().map(|ending| tensor_name(module, ending));
            names.find(|name| self.tensors.contains(name)).filter(|_| !self.has_copy_of(module))
        };
        let head = frozen_copy(model.head.name);
        // A tied head is read from the embedding, so it needs its rows there even if the embedding is trained.
        let embedding = frozen_copy(model.embedding.name).or(head.clone().filter(|_| model.head.is_tied));
        // The other rows are all replaced by trained ones, so any seed would do.
        let mut step = GrowthStep::new(vocab_size, 0);
        if embedding.is_some() || head.is_some() {
            step.frozen_tables = Some(FrozenTables { tensors: Arc::new(self.tensors), embedding, head });
        }
        step
    }

    /// Whether the tensor `name` is a copy of a table of tokens that PEFT saved because the vocabulary had grown. A
    /// copy that the adapter computes with must equal the model's table.
    pub(crate) fn is_resized_copy(&self, name: &str, base: &BaseModel) -> Result<bool> {
        let Some(files) = &base.weight_files else { return Ok(false) };
        // PEFT takes Gemma 4's per-layer table for a part of the embedding, since its name begins alike. Its new rows
        // are the mean of the others in any program, so only the stored rows are compared.
        let per_layer_module = base.spec.per_layer_table_module();
        if name == tensor_name(&per_layer_module, "weight") {
            let stored_name = format!("{per_layer_module}.weight");
            let stored = files.tensor(&stored_name, &files.shape(&stored_name)?)?;
            let copy = self.tensors.tensor(name, &self.tensors.shape(name)?)?;
            return Ok(copy.elements >= stored.elements && stored.equals(&copy)?);
        }
        let shape = base.spec.embedding.shape();
        for module in [base.spec.embedding.name, base.spec.head.name] {
            let is_named = |endings: &[&str]| endings.iter().any(|ending| name == tensor_name(module, ending));
            if is_named(&SPARE_ENDINGS) {
                return Ok(self.has_copy_of(module));
            }
            if is_named(&MATRIX_ENDINGS) {
                let grown = base.growth.tensor(files, &base.stored_name(&format!("{module}.weight")), &shape)?;
                return self.tensors.tensor(name, &shape)?.equals(&grown);
            }
        }
        Ok(false)
    }
}
