//! The files of a multimodal model's processor, which prepares images and applies a chat template of its own.

use std::collections::BTreeMap;
use std::io::Write;

use fthost_data::{CHAT_TEMPLATE_FILE, DEFAULT_TEMPLATE, Encoder, Runtime, TOKENIZER_CONFIG};
use fthost_files::{Folder, MAX_SETTINGS_FILE, OutputDir, Staging, read_text};
use fthost_model::{PROCESSOR_CHAT_TEMPLATE, PROCESSOR_FILES};
use fthost_types::{Reason, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::link::Outbox;

/// The text of each file, by its name. A model for text alone has none.
#[derive(Default)]
pub(super) struct ProcessorFiles(BTreeMap<&'static str, String>);

impl ProcessorFiles {
    /// Reads the files in the model's `folder`, and makes their chat template write the prompts that were trained.
    pub fn read(folder: &Folder, encoder: &Encoder, outbox: &Outbox) -> Result<Self> {
        let mut files = BTreeMap::new();
        for name in PROCESSOR_FILES {
            if let Some(text) = read_if_present(folder, name)? {
                files.insert(name, text);
            }
        }
        if files.keys().all(|name| *name == PROCESSOR_CHAT_TEMPLATE) {
            outbox.notice(format!(
                "{folder}: has no processor_config.json or preprocessor_config.json, so the export takes no images \
                 until you copy the model's there"
            ));
        }
        if let Some(trained) = encoder.served_chat_templates(Runtime::Transformers).remove(DEFAULT_TEMPLATE)
            && let Some(template) = changed_template(folder, trained, outbox)?
            && let Some(text) = files.get_mut(PROCESSOR_CHAT_TEMPLATE)
        {
            *text = format!("{:#}\n", json!({ "chat_template": template }));
        }
        Ok(Self(files))
    }

    pub fn stage(&self, staging: &Staging) -> Result<()> {
        self.0.iter().try_for_each(|(name, text)| staging.write(name, |out| out.write_all(text.as_bytes())))
    }

    /// Removes an earlier export's processor files from `output`, unless these have replaced them.
    pub fn remove_others(&self, output: &OutputDir) {
        for name in PROCESSOR_FILES {
            if !self.0.contains_key(name) {
                output.remove_file(name);
            }
        }
    }
}

/// Returns the chat template that the processor needs if the tokenizer's is `trained`, unless it can keep its own.
/// The processor prefers `chat_template.json` to the tokenizer's files, so an unchanged copy would hide `trained`.
fn changed_template(folder: &Folder, trained: String, outbox: &Outbox) -> Result<Option<String>> {
    let of_tokenizer = match read_if_present(folder, CHAT_TEMPLATE_FILE)? {
        Some(template) => Some(template),
        None => template_in(folder, TOKENIZER_CONFIG)?,
    };
    // If the model's own template was trained, then the defaults of training have been put before it.
    match of_tokenizer.and_then(|own| trained.strip_suffix(&own)) {
        Some("") => Ok(None),
        Some(defaults) => Ok(template_in(folder, PROCESSOR_CHAT_TEMPLATE)?.map(|own| format!("{defaults}{own}"))),
        None => {
            outbox.notice(format!(
                "the exported chat template is the one that was trained, and it has no place for images; to give \
                 the model images, use the chat template in {folder}"
            ));
            Ok(Some(trained))
        }
    }
}

fn read_if_present(folder: &Folder, name: &str) -> Result<Option<String>> {
    let file = folder.open_if_present(name)?;
    file.map(|input| read_text(&input.file, &input.name, MAX_SETTINGS_FILE)).transpose()
}

/// Reads `chat_template` from the JSON file `name`, if there is such a file and the key holds one template.
fn template_in(folder: &Folder, name: &str) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Keys {
        #[serde(default)]
        chat_template: Value,
    }
    let Some(file) = folder.open_if_present(name)? else { return Ok(None) };
    Ok(file.json::<Keys>(Reason::BadModel)?.chat_template.as_str().map(String::from))
}
