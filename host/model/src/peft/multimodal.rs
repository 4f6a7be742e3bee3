//! Matches an adapter that was saved for a whole multimodal model to the text model inside it.

use std::collections::BTreeMap;

use fthost_types::{Error, Result};

use super::saved::{PEFT_PREFIX, SavedAdapter};
use super::targets::Targets;
use crate::error::bad_model;
use crate::spec::ModelSpec;
use crate::wrappers::{NameLayout, TEXT_MODEL, inside};

impl SavedAdapter {
    /// Refuses an adapter that changes a part of `model` that is not loaded. If the adapter names its modules as older
    /// releases of transformers did, this gives them their current names.
    pub fn match_to(&mut self, model: &ModelSpec) -> Result<()> {
        let Some(wrapper) = model.wrapper else { return self.refuse_multimodal_names() };
        let is_skipped = |name: &&str| name.strip_prefix(PEFT_PREFIX).is_some_and(|name| wrapper.skips(name));
        if let Some(name) = self.tensors.names().find(is_skipped) {
            return Err(Error::unsupported(format!(
                "{}: tensor {name} adapts a part outside the text model, such as the vision tower, which is not \
                 supported; merge this adapter with PEFT, and name the result as model_name_or_path",
                self.tensors.name
            )));
        }
        // An adapter has flat names if it was trained on the text model alone, as `AutoModelForCausalLM` loads it.
        for layout in wrapper.older_layout.into_iter().chain([NameLayout::FLAT]) {
            self.rename_from(layout);
        }
        Ok(())
    }

    fn refuse_multimodal_names(&self) -> Result<()> {
        let is_in_text_model =
            |name: &&str| name.strip_prefix(PEFT_PREFIX).and_then(|name| inside(name, TEXT_MODEL)).is_some();
        match self.tensors.names().find(is_in_text_model) {
            Some(name) => Err(bad_model(format!(
                "{}: tensor {name} was made for a multimodal model, and this model is for text alone; name the \
                 multimodal model as model_name_or_path",
                self.tensors.name
            ))),
            None => Ok(()),
        }
    }

    /// Translates the names of the tensors and in the settings, if the tensors' names have this `layout`.
    fn rename_from(&mut self, layout: NameLayout) {
        let renaming = |stored: &str| {
            let current = layout.current_name(stored.strip_prefix(PEFT_PREFIX)?)?;
            Some((stored.to_owned(), format!("{PEFT_PREFIX}{current}")))
        };
        let renamings: Vec<_> = self.tensors.names().filter_map(renaming).collect();
        if renamings.is_empty() {
            return;
        }
        for (stored, current) in renamings {
            self.tensors.rename(&stored, &current);
        }
        self.spec.rank_pattern = with_current_names(&self.spec.rank_pattern, layout);
        self.spec.alpha_pattern = with_current_names(&self.spec.alpha_pattern, layout);
        self.spec.trained_modules.rename_from(layout);
        if let Targets::Saved(targets) = &mut self.spec.targets {
            targets.older_layout = Some(layout);
        }
    }
}

fn with_current_names<T: Copy>(by_module: &BTreeMap<String, T>, layout: NameLayout) -> BTreeMap<String, T> {
    let current = |module: &String| layout.current_name(module).unwrap_or_else(|| module.clone());
    by_module.iter().map(|(module, value)| (current(module), *value)).collect()
}
