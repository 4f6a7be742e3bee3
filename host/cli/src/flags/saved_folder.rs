//! Lets `export` and `chat` start from a saved folder, with no config: an adapter says which model it belongs to.

use std::path::Path;

use fthost_config::Document;
use fthost_files::Files;
use fthost_types::{Error, Grants, Reason, Result};
use serde_json::Value;

pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_KEY: &str = "adapter_name_or_path";
const MODEL_KEY: &str = "model_name_or_path";

fn read_json(dir: &Path, name: &str) -> Result<Option<Value>> {
    let file = Files::new(Grants::Everything).folder(dir)?.open_if_present(name)?;
    file.map(|file| file.json(Reason::BadCheckpoint)).transpose()
}

/// Returns the config that names the adapter or the model in `dir`.
pub fn config_for(dir: &Path) -> Result<Document> {
    let mut document = Document::default();
    let name = Value::from(dir.display().to_string());
    if dir.join(ADAPTER_CONFIG).exists() {
        // An adapter that was trained on top of others is wrong without them.
        let manifest = read_json(dir, "fthost.json")?.unwrap_or_default();
        let mut adapters = manifest["trained_with"]["merged_adapters"].as_array().cloned().unwrap_or_default();
        adapters.push(name);
        document.insert(ADAPTER_KEY, adapters.into());
    } else if dir.join("config.json").exists() {
        document.insert(MODEL_KEY, name);
    } else {
        let found = format!("{}: has neither {ADAPTER_CONFIG} nor config.json", dir.display());
        return Err(Error::invalid(
            Reason::NotFound,
            format!("{found}; name an adapter's folder, a model's, or a config file"),
        ));
    }
    Ok(document)
}

/// Keeps the adapter in `dir` as the last of the config's, when an override has named others to apply before it.
pub fn keep_last_adapter(dir: &Path, document: &mut Document) {
    let mut names = adapter_names(document);
    if dir.join(ADAPTER_CONFIG).exists() && names.last().is_none_or(|last| Path::new(last) != dir) {
        names.push(dir.display().to_string());
        document.insert(ADAPTER_KEY, names.into());
    }
}

fn adapter_names(document: &Document) -> Vec<String> {
    match document.get(ADAPTER_KEY) {
        Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).map(String::from).collect(),
        Some(Value::String(names)) => names.split(',').map(|name| name.trim().to_owned()).collect(),
        _ => Vec::new(),
    }
}

/// Names the base model of the config's last adapter, unless the config names a model itself.
pub fn add_base_model(document: &mut Document) -> Result<()> {
    let Some(last_adapter) = adapter_names(document).pop() else { return Ok(()) };
    let dir = Path::new(&last_adapter);
    if !dir.is_dir() || document.get(MODEL_KEY).is_some() {
        return Ok(());
    }
    let adapter = read_json(dir, ADAPTER_CONFIG)?.unwrap_or_default();
    let Some(base) = adapter["base_model_name_or_path"].as_str().filter(|base| !base.is_empty()) else {
        let message = format!("{}: does not name its base model; add {MODEL_KEY}=NAME", dir.display());
        return Err(Error::invalid(Reason::MissingKey, message));
    };
    // A name on the hub has the form owner/name. Any other is a path, from the folder in which training ran.
    let is_path = base.starts_with(['/', '.']) || base.matches('/').count() != 1;
    if is_path && !Path::new(base).exists() {
        let found = format!("{}: was trained on the model {base:?}, which is not there", dir.display());
        return Err(Error::invalid(Reason::NotFound, format!("{found}; add {MODEL_KEY}=PATH")));
    }
    document.insert(MODEL_KEY, base.into());
    if adapter["revision"].is_string() && document.get("model_revision").is_none() {
        document.insert("model_revision", adapter["revision"].clone());
    }
    Ok(())
}
