//! Finds the tensors and the tokens' rows that merged adapters put in place of a model's own.

use fthost_types::Result;

use super::BaseModel;
use crate::peft::{SavedAdapter, copy_name, lora_a_name, token_rows_name};
use crate::tensor_files::LoraDelta;

impl BaseModel {
    /// Whether merging `adapter` makes a tied head differ from the embeddings.
    pub(super) fn is_untied_by(&self, adapter: &SavedAdapter) -> bool {
        let head = self.spec.head.name;
        adapter.tensors.contains(&lora_a_name(head))
            || adapter.tensors.contains(&token_rows_name(head))
            || adapter.has_copy_of(head)
            || adapter.has_copy_of(self.spec.embedding.name)
    }

    /// Returns what the merged adapter of this `index` puts in place of the weight of `module`, if anything.
    pub(super) fn replacement(&self, index: usize, module: &str, shape: &[usize]) -> Result<Option<LoraDelta<'_>>> {
        let adapter = &self.merged[index];
        if adapter.has_copy_of(module) {
            return Ok(Some(LoraDelta::overwriting(adapter.tensors.tensor(&copy_name(module), shape)?)));
        }
        let &[_, width] = shape else { return Ok(None) };
        let ids_in = |module| adapter.spec.trained_modules.saved_ids_in(module, &self.spec);
        // A head shares the embedding's rows if the two were still one matrix when the adapter was trained.
        let was_tied = || self.spec.head.is_tied && !self.merged[..index].iter().any(|other| self.is_untied_by(other));
        let shares_rows = module == self.spec.head.name && ids_in(module).is_none() && was_tied();
        let owner = if shares_rows { self.spec.embedding.name } else { module };
        let Some(ids) = ids_in(owner) else { return Ok(None) };
        let rows = adapter.tensors.tensor(&token_rows_name(owner), &[ids.len(), width])?;
        Ok(Some(LoraDelta::overwriting_rows(rows, ids, width)))
    }
}
