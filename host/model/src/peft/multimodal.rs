//! Matches an adapter that was saved for a whole multimodal model to the text model inside it.

use std::collections::BTreeMap;

use fthost_types::{Error, Result};

use super::saved::{PEFT_PREFIX, SavedAdapter};
use super::targets::Targets;
use crate::spec::ModelSpec;
use crate::wrappers::NameLayout;

impl SavedAdapter {
    /// Refuses an adapter that changes a part of `model` that is not loaded. If the adapter names its modules as older
    /// releases of transformers did, this gives them their current names.
    pub fn match_to(&mut self, model: &ModelSpec) -> Result<()> {
        let Some(wrapper) = model.wrapper else { return Ok(()) };
        let is_skipped = |name: &&str| name.strip_prefix(PEFT_PREFIX).is_some_and(|name| wrapper.skips(name));
        if let Some(name) = self.tensors.names().find(is_skipped) {
            return Err(Error::unsupported(format!(
                "{}: tensor {name} adapts a part outside the text model, such as the vision tower, which is not \
                 supported; merge this adapter with PEFT, and name the result as model_name_or_path",
                self.tensors.name
            )));
        }
        if let Some(layout) = wrapper.older_layout {
            self.rename_from(layout);
        }
        Ok(())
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
        if let Targets::Saved(targets) = &mut self.spec.targets {
            targets.older_layout = Some(layout);
        }
    }
}

fn with_current_names<T: Copy>(by_module: &BTreeMap<String, T>, layout: NameLayout) -> BTreeMap<String, T> {
    let current = |module: &String| layout.current_name(module).unwrap_or_else(|| module.clone());
    by_module.iter().map(|(module, value)| (current(module), *value)).collect()
}
