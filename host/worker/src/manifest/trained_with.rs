//! The `trained_with` record of `fthost.json`: what an adapter expects of the model and of its prompts.

use std::hash::Hasher;
use std::path::PathBuf;

use fthost_config::{DataSettings, ModelSettings, RowKind, Thinking};
use fthost_data::{CHAT_TEMPLATE_FILE, NewToken};
use fthost_files::{Folder, MAX_SETTINGS_FILE, read_text};
use fthost_model::{BaseModel, GrowthStep, MANIFEST, RopeExtension, SavedAdapter};
use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twox_hash::XxHash3_64;

use super::HashWriter;

pub const TRAINED_WITH: &str = "trained_with";

/// Later releases must read every field that is here.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainedWith {
    /// Whether the rows were documents, for which no chat template is used.
    pub on_documents: bool,
    template: Option<String>,
    default_system: Option<String>,
    enable_thinking: Option<bool>,
    /// Whether `enable_thinking` was an explicit null.
    mixed_thinking: bool,
    preserve_thinking: bool,
    /// The adapters that were merged into the base model before this one was trained.
    pub merged_adapters: Vec<PathBuf>,
    /// The hash of each of those adapters' tensors. Earlier releases recorded none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    merged_hashes: Vec<String>,
    /// See [`BaseModel::fingerprint`].
    pub base_fingerprint: Option<String>,
    /// The extension of the context that the key `rope_scaling` led to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rope_scaling: Option<RopeExtension>,
    /// The tokens that were added to the tokenizer, in order, including those of the merged adapters.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub new_tokens: Vec<NewToken>,
    /// How the model's vocabulary grew. The frozen new rows follow from this, and are not saved.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vocabulary_growth: Vec<GrowthStep>,
    /// Whether the manifest has no record, so that the fields hold only what could be recovered.
    #[serde(skip)]
    is_recovered: bool,
}

/// Returns a hash of an adapter's tensors. Adapters store it, so what goes into it must never change.
fn hash_of(adapter: &SavedAdapter) -> Result<String> {
    let mut hash = HashWriter(XxHash3_64::new());
    adapter.write_tensors(&mut hash)?;
    Ok(format!("{:016x}", hash.0.finish()))
}

impl TrainedWith {
    pub fn new(base: &BaseModel, model: &ModelSettings, data: &DataSettings) -> Result<Self> {
        Ok(Self {
            on_documents: data.row_kind() == RowKind::Document,
            template: data.template.clone(),
            default_system: data.default_system.clone(),
            enable_thinking: data.thinking.asked(),
            mixed_thinking: data.thinking == Thinking::Mixed,
            preserve_thinking: data.preserve_thinking,
            merged_adapters: model.merged.clone(),
            merged_hashes: base.merged.iter().map(hash_of).collect::<Result<_>>()?,
            base_fingerprint: base.fingerprint(),
            rope_scaling: base.spec.rope_extension,
            new_tokens: Vec::new(),
            vocabulary_growth: Vec::new(),
            is_recovered: false,
        })
    }

    /// Returns those of `merged_adapters` whose tensors none of the `given` adapters has, as far as that is recorded.
    pub fn merged_adapters_not_among(&self, given: &[SavedAdapter]) -> Result<Vec<&PathBuf>> {
        if self.merged_hashes.is_empty() {
            return Ok(Vec::new());
        }
        let given_hashes = given.iter().map(hash_of).collect::<Result<Vec<_>>>()?;
        let recorded = self.merged_adapters.iter().zip(&self.merged_hashes);
        Ok(recorded.filter(|(_, hash)| !given_hashes.contains(hash)).map(|(path, _)| path).collect())
    }

    pub fn with_vocabulary(self, new_tokens: &[NewToken], growth: &[GrowthStep]) -> Self {
        Self { new_tokens: new_tokens.to_vec(), vocabulary_growth: growth.to_vec(), ..self }
    }

    /// Returns `None` unless fthost saved the adapter.
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let Some(file) = folder.open_if_present(MANIFEST)? else { return Ok(None) };
        let manifest: Value = file.json(Reason::BadCheckpoint)?;
        if let Some(record) = manifest.get(TRAINED_WITH) {
            let damaged =
                |cause| Error::invalid(Reason::BadCheckpoint, format!("{}: {TRAINED_WITH}: {cause}", file.name));
            return Self::deserialize(record).map(Some).map_err(damaged);
        }
        let template = manifest.pointer("/run/identity/sources/template").and_then(Value::as_str).map(String::from);
        let default_system = if template.is_some() { system_in_saved_template(folder)? } else { None };
        Ok(Some(Self { template, default_system, is_recovered: true, ..Self::default() }))
    }

    /// Whether the adapter's `default_system` would be known, if it had one.
    pub fn knows_system(&self) -> bool {
        !self.is_recovered || self.default_system.is_some()
    }

    /// Sets each key of `data` that the config has left unset.
    pub fn fill_in(&self, data: &mut DataSettings) {
        if self.on_documents {
            return;
        }
        data.template = data.template.take().or_else(|| self.template.clone());
        data.default_system = data.default_system.take().or_else(|| self.default_system.clone());
        data.preserve_thinking |= self.preserve_thinking;
        if data.thinking == Thinking::Unset {
            let unsaid = if self.mixed_thinking { Thinking::Mixed } else { Thinking::Unset };
            data.thinking = self.enable_thinking.map_or(unsaid, Thinking::Asked);
        }
    }

    /// Returns each setting of the adapter's training for which `data` has another.
    pub fn differences(&self, data: &DataSettings) -> Vec<String> {
        let mut found = Vec::new();
        if self.on_documents || data.row_kind() == RowKind::Document {
            return found;
        }
        match &self.template {
            Some(name) if data.template != self.template => found.push(format!("template {name}")),
            None if data.template.is_some() && !self.is_recovered => {
                found.push("the model's own chat template".to_owned());
            }
            _ => {}
        }
        if let Some(text) = self.default_system.as_ref().filter(|_| !self.is_recovered)
            && data.default_system != self.default_system
        {
            found.push(format!("default_system {text:?}"));
        }
        if let Some(is_on) = self.enable_thinking.filter(|is_on| data.thinking != Thinking::Asked(*is_on)) {
            found.push(format!("enable_thinking {is_on}"));
        }
        found
    }
}

/// Recovers `default_system` from the chat template that the first release saved for some named templates.
fn system_in_saved_template(folder: &Folder) -> Result<Option<String>> {
    let Some(input) = folder.open_if_present(CHAT_TEMPLATE_FILE)? else { return Ok(None) };
    let source = read_text(&input.file, &input.name, MAX_SETTINGS_FILE)?;
    let literal = source.lines().nth(1).and_then(|line| {
        line.strip_prefix("{%- set system = messages[0]['content'] if has_system else ")?.strip_suffix(" %}")
    });
    Ok(literal.and_then(|literal| serde_json::from_str(literal).ok()))
}
