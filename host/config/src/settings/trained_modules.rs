//! The keys for what is trained beside LoRA: whole modules, and the rows of single tokens.

use fthost_types::Result;

use crate::fields::Fields;

#[derive(Clone, Debug, PartialEq)]
pub struct TrainedModuleSettings {
    pub additional_targets: Option<Vec<String>>,
    pub trainable_tokens: Option<Vec<String>>,
}

impl TrainedModuleSettings {
    pub(super) fn read(fields: &mut Fields, _notices: &mut Vec<String>) -> Result<Self> {
        Ok(Self {
            additional_targets: fields.names("additional_target")?,
            trainable_tokens: fields.names("trainable_tokens")?,
        })
    }
}
