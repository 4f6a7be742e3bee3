//! How an adapter was trained, as far as using it needs to know: its tokenizer, its template and its system text.
//!
//! An export, a chat or an evaluation must give the model the prompts that it was trained on. So they take these from
//! the adapter's folder, and a config only overrides them.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use fthost_config::{DataSettings, ModelSettings, Settings, Stage, Thinking};
use fthost_data::{CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG, VOCABULARY_FILES};
use fthost_files::{Folder, InputFile, MAX_SETTINGS_FILE, read_text};
use fthost_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::link::Outbox;
use crate::output::manifest::MANIFEST;

/// The key of a [`TrainedWith`] in `fthost.json`.
pub const TRAINED_WITH: &str = "trained_with";

/// The settings of a run that decide what its adapter expects. Later releases must read every field that is here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainedWith {
    /// `sft` or `pt`.
    stage: String,
    template: Option<String>,
    default_system: Option<String>,
    enable_thinking: Option<bool>,
    /// Whether `enable_thinking` was an explicit null.
    mixed_thinking: bool,
    preserve_thinking: bool,
    /// The adapters that were merged into the base model before this one was trained.
    merged_adapters: Vec<PathBuf>,
}

impl TrainedWith {
    pub fn new(model: &ModelSettings, data: &DataSettings) -> Self {
        Self {
            stage: if data.stage == Stage::Pt { "pt" } else { "sft" }.to_owned(),
            template: data.template.clone(),
            default_system: data.default_system.clone(),
            enable_thinking: data.thinking.asked(),
            mixed_thinking: data.thinking == Thinking::Mixed,
            preserve_thinking: data.preserve_thinking,
            merged_adapters: model.merged.clone(),
        }
    }

    /// Returns none unless fthost saved the adapter.
    fn read(folder: &Folder) -> Result<Option<Self>> {
        let Some(file) = folder.open_if_present(MANIFEST)? else { return Ok(None) };
        let manifest: Value = file.json("bad-checkpoint")?;
        if let Some(record) = manifest.get(TRAINED_WITH) {
            let damaged = |cause| Error::invalid("bad-checkpoint", format!("{}: {TRAINED_WITH}: {cause}", file.name));
            return Self::deserialize(record).map(Some).map_err(damaged);
        }
        // A manifest without the record names at most the template, and its stage is not known.
        let template = manifest.pointer("/run/identity/sources/template").and_then(Value::as_str).map(String::from);
        let default_system = if template.is_some() { system_in_saved_template(folder)? } else { None };
        Ok(Some(Self { template, default_system, ..Self::default() }))
    }
}

/// Recovers `default_system` from a chat template that was written beside a manifest without [`TrainedWith`].
fn system_in_saved_template(folder: &Folder) -> Result<Option<String>> {
    let Some(input) = folder.open_if_present(CHAT_TEMPLATE_FILE)? else { return Ok(None) };
    let source = read_text(&input.file, &input.name, MAX_SETTINGS_FILE)?;
    let literal = source.lines().nth(1).and_then(|line| {
        line.strip_prefix("{%- set system = messages[0]['content'] if has_system else ")?.strip_suffix(" %}")
    });
    Ok(literal.and_then(|literal| serde_json::from_str(literal).ok()))
}

fn vocabulary_file(folder: &Folder) -> Result<Option<InputFile>> {
    VOCABULARY_FILES.iter().find_map(|name| folder.open_if_present(name).transpose()).transpose()
}

fn have_same_bytes(a: &InputFile, b: &InputFile) -> bool {
    let bytes = |input| BufReader::new(input).bytes().map(Result::ok);
    a.len == b.len && bytes(&a.file).eq(bytes(&b.file))
}

/// What a job takes from the last of its adapters.
pub struct AdapterOrigin {
    /// The folder to load the tokenizer from: the adapter's or the model's.
    pub tokenizer_folder: Folder,
    /// Whether a job that trains has the adapter's tokenizer, which its user may not expect.
    is_tokenizer_replaced: bool,
    /// Only a job that does not train has this.
    trained_with: Option<TrainedWith>,
    notices: Vec<String>,
}

impl AdapterOrigin {
    pub fn without_adapter(model: &Folder) -> Self {
        Self { tokenizer_folder: model.clone(), is_tokenizer_replaced: false, trained_with: None, notices: Vec::new() }
    }

    /// `find_adapter` gives the folder of each entry of `adapter_name_or_path`.
    pub fn of_job(find_adapter: impl Fn(&Path) -> Result<Folder>, model: &Folder, settings: &Settings) -> Result<Self> {
        let paths = settings.model.merged.iter().chain(&settings.model.adapter);
        let read =
            || Self::read(model, &paths.map(|path| find_adapter(path)).collect::<Result<Vec<_>>>()?, settings.trains());
        read().map_err(|error| error.at("adapter_name_or_path"))
    }

    /// `adapters` are all of the job's, in the order in which they apply.
    fn read(model: &Folder, adapters: &[Folder], trains: bool) -> Result<Self> {
        let mut origin = Self::without_adapter(model);
        let Some((adapter, earlier)) = adapters.split_last() else { return Ok(origin) };
        let trained_with = TrainedWith::read(adapter)?;
        if let Some(needed) =
            trained_with.as_ref().map(|found| &found.merged_adapters).filter(|needed| needed.len() > earlier.len())
        {
            origin.notices.push(format!(
                "{adapter} was trained on top of the adapters {needed:?}; name them before it in adapter_name_or_path"
            ));
        }

        match vocabulary_file(adapter)? {
            // Training starts from the model's own EOS and chat template, unless the adapter's tokens may be others.
            Some(own) if trains => {
                let is_copy =
                    trained_with.is_some() && vocabulary_file(model)?.is_some_and(|base| have_same_bytes(&own, &base));
                if !is_copy {
                    origin.tokenizer_folder = adapter.clone();
                    origin.is_tokenizer_replaced = true;
                }
            }
            Some(_) => origin.tokenizer_folder = adapter.clone(),
            None => {
                for name in [TOKENIZER_CONFIG, CHAT_TEMPLATE_FILE] {
                    if adapter.open_if_present(name)?.is_some() {
                        origin.notices.push(format!(
                            "{adapter}: {name} is not read, because the folder has no vocabulary; copy the model's \
                             tokenizer.json there to use it"
                        ));
                    }
                }
            }
        }
        origin.trained_with = trained_with.filter(|_| !trains);
        Ok(origin)
    }

    /// A trainer's `reset` keeps the tokenizer that is loaded, whichever adapter it names.
    pub fn keep_tokenizer_of(&mut self, opened: &Self) -> Result<()> {
        let wanted = std::mem::replace(&mut self.tokenizer_folder, opened.tokenizer_folder.clone());
        self.is_tokenizer_replaced = false;
        // The folder that the tokenizer came from may be gone by now.
        let loaded = vocabulary_file(&self.tokenizer_folder).ok().flatten();
        if vocabulary_file(&wanted)?.zip(loaded).is_some_and(|(wanted, loaded)| !have_same_bytes(&wanted, &loaded)) {
            let kept = &self.tokenizer_folder;
            self.notices
                .push(format!("reset keeps the tokenizer of {kept}; open another trainer for that of {wanted}"));
        }
        Ok(())
    }

    /// Whether the adapter was trained on documents, so that no chat template has a say in its export.
    pub fn is_pretrained(&self) -> bool {
        self.trained_with.as_ref().is_some_and(|trained| trained.stage == "pt")
    }

    /// Returns `data` with each key that it leaves unset taken from the adapter. It sends the notices about the adapter.
    pub fn complete(&self, data: &DataSettings, outbox: &Outbox) -> DataSettings {
        outbox.notices(self.notices.clone());
        if self.is_tokenizer_replaced {
            outbox
                .notice(format!("the tokenizer is that of the adapter {}, and not the model's", self.tokenizer_folder));
        }
        let mut data = data.clone();
        let Some(trained) = self.trained_with.as_ref().filter(|_| !self.is_pretrained()) else { return data };
        let mut overridden = Vec::new();
        if data.template.is_some() && data.template != trained.template && !trained.stage.is_empty() {
            overridden.push(
                trained
                    .template
                    .as_ref()
                    .map_or("the model's own chat template".to_owned(), |name| format!("template {name}")),
            );
        }
        if let Some(text) =
            trained.default_system.as_ref().filter(|text| data.default_system.as_ref().is_some_and(|own| own != *text))
        {
            overridden.push(format!("default_system {text:?}"));
        }
        data.template = data.template.or_else(|| trained.template.clone());
        data.default_system = data.default_system.or_else(|| trained.default_system.clone());
        data.preserve_thinking |= trained.preserve_thinking;
        if data.thinking == Thinking::Unsaid {
            let unsaid = if trained.mixed_thinking { Thinking::Mixed } else { Thinking::Unsaid };
            data.thinking = trained.enable_thinking.map_or(unsaid, Thinking::Asked);
        }
        if !overridden.is_empty() {
            outbox.notice(format!(
                "the config overrides what the adapter was trained with: {}",
                overridden.join(", and ")
            ));
        }
        data
    }

    /// Whether the adapter's `default_system` would be known, if it had one.
    pub fn records_system(&self) -> bool {
        self.trained_with.as_ref().is_some_and(|trained| !trained.stage.is_empty() || trained.default_system.is_some())
    }
}
