//! Finds the reference data in `tests/`, builds model folders from it, and tokenizes datasets as a run does.

use std::fs;
use std::path::{Path, PathBuf};

use fthost_config::Settings;
use fthost_data::{Datasets, Encoder, HubDataset, Sources, TokenFile, Tokenizer};
use fthost_files::{Files, Folder};
use fthost_types::{Error, Grants, Reason, Result};
use serde_json::{Value, json};

pub fn fixtures_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests")
}

pub fn no_hub(wanted: &HubDataset) -> Result<(Folder, Vec<String>)> {
    Err(Error::invalid(Reason::NotFound, format!("{}: there is no hub", wanted.name)))
}

/// Tokenizes the datasets of `config`, and returns them with the notices.
pub fn datasets(tokenizer: &Path, model_type: &str, mut config: Value) -> Result<(Datasets, Vec<String>)> {
    config["model_name_or_path"] = json!(tokenizer);
    let files = Files::new(Grants::Everything);
    let settings = Settings::parse(&config.to_string())?.data;
    let encoder = Encoder::new(Tokenizer::load(&files.folder(tokenizer)?, model_type)?.into(), &settings)?;
    let mut notices = Vec::new();
    let found = Sources::open(&files, &settings, &no_hub, true)?.tokenize(&encoder, 1000, |text| notices.push(text))?;
    Ok((found, notices))
}

/// Returns the rows as LLaMA-Factory shows them, with -100 for a masked label.
pub fn rows_as_json(stored: &TokenFile, with_parts: bool) -> Value {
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

/// Returns the training rows as JSON, and the notices.
pub fn tokenize(tokenizer: &Path, config: Value) -> Result<(Value, Vec<String>)> {
    datasets(tokenizer, "llama", config).map(|(found, notices)| (rows_as_json(&found.train, false), notices))
}

/// Returns each line of a JSON Lines file in `tests/templates`.
pub fn fixture_cases(name: &str) -> Vec<Value> {
    let text = fs::read_to_string(fixtures_dir().join("templates").join(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns a model folder with the byte-level tokenizer, and `source` as its own chat template.
pub fn model_with_own_template(source: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::copy(fixtures_dir().join("templates/bytelevel/tokenizer.json"), copy.path().join("tokenizer.json")).unwrap();
    let keys =
        json!({ "tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": source });
    fs::write(copy.path().join("tokenizer_config.json"), keys.to_string()).unwrap();
    copy
}

pub fn load_tokenizer(folder: &Path, model_type: &str) -> Result<Tokenizer> {
    Tokenizer::load(&Files::new(Grants::Everything).folder(folder)?, model_type)
}
