mod files;
mod own_templates;
mod parity;
mod readers;
mod serving;
mod tokenizers;

use std::path::{Path, PathBuf};

use fthost_config::Settings;
use fthost_data::{Datasets, Encoder, HubDataset, Sources, TokenFile, Tokenizer};
use fthost_files::{Files, Folder};
use fthost_types::{Error, Grants, Reason, Result};
use serde_json::{Value, json};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests")
}

fn no_hub(wanted: &HubDataset) -> Result<(Folder, Vec<String>)> {
    Err(Error::invalid(Reason::NotFound, format!("{}: there is no hub", wanted.name)))
}

/// The rows, and the notices.
fn datasets(tokenizer: &Path, model_type: &str, mut config: Value) -> Result<(Datasets, Vec<String>)> {
    config["model_name_or_path"] = json!(tokenizer);
    let files = Files::new(Grants::Everything);
    let settings = Settings::parse(&config.to_string())?.data;
    let encoder = Encoder::new(Tokenizer::load(&files.folder(tokenizer)?, model_type)?.into(), &settings)?;
    let mut notices = Vec::new();
    let found = Sources::open(&files, &settings, &no_hub, true)?.tokenize(&encoder, 1000, |text| notices.push(text))?;
    Ok((found, notices))
}

/// As LLaMA-Factory shows them.
fn rows_as_json(stored: &TokenFile, with_parts: bool) -> Value {
    let show = |index| {
        let example = stored.read(stored.row(index).unwrap()).unwrap();
        let labels: Vec<_> = example.labels.iter().map(|label| label.map_or(-100, i64::from)).collect();
        let mut row = json!({ "input_ids": example.ids, "labels": labels });
        if with_parts {
            row["parts"] = json!(example.parts);
        }
        row
    };
    (0..stored.rows()).map(show).collect()
}

fn tokenize(tokenizer: &Path, config: Value) -> Result<(Value, Vec<String>)> {
    datasets(tokenizer, "llama", config).map(|(found, notices)| (rows_as_json(&found.train, false), notices))
}
