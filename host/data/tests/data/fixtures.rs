//! Finds the reference data in `tests/`, builds model folders from it, and tokenizes datasets as a run does.

use std::fs;
use std::path::{Path, PathBuf};

use fthost_config::Settings;
use fthost_data::{Datasets, Encoder, Examples, GroupKind, HubDataset, Sources, TokenFile, Tokenizer};
use fthost_files::{Files, Folder};
use fthost_types::{EncodedRow, Error, Grants, Reason, Result, Split};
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

/// A folder of datasets that are read with the byte-level tokenizer and the template chatml.
///
/// Its methods take a config's other keys as YAML. They show a row as text, with its trained tokens in `⟦ ⟧`, the
/// template's markers shortened to `<u>`, `<a>` and `<e>`, and ` | ` between the sequences of a group.
pub struct Project {
    folder: tempfile::TempDir,
    dataset: String,
}

impl Project {
    pub fn with_file(name: &str, contents: &str) -> Self {
        let project = Self { folder: tempfile::tempdir().unwrap(), dataset: name.to_owned() };
        fs::write(project.path(name), contents).unwrap();
        project
    }

    pub fn with_rows(rows: &[Value]) -> Self {
        Self::with_file("rows.jsonl", &rows.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn config(&self, keys: &str) -> String {
        let dataset = if keys.lines().any(|line| line.starts_with("dataset:")) { "#" } else { "dataset:" };
        let folder = self.folder.path().display();
        format!("model_name_or_path: m\ntemplate: chatml\ndataset_dir: {folder}\n{dataset} {}\n{keys}", self.dataset)
    }

    fn tokenizer() -> Tokenizer {
        load_tokenizer(&fixtures_dir().join("templates/bytelevel"), "llama").unwrap()
    }

    /// Returns a run's datasets, and its notices with one on each line.
    pub fn datasets(&self, keys: &str) -> Result<(Datasets, String)> {
        let Settings { data, mut notices, .. } = Settings::parse(&self.config(keys))?;
        let encoder = Encoder::new(Self::tokenizer().into(), &data)?;
        let sources = Sources::open(&Files::new(Grants::Everything), &data, &no_hub, true)?.refuse_ranking()?;
        let found = sources.tokenize(&encoder, 1000, |text| notices.push(text))?;
        Ok((found, notices.join("\n")))
    }

    /// Returns a run's training rows in file order, and its notices.
    pub fn run(&self, keys: &str) -> Result<(Vec<String>, String)> {
        let (found, notices) = self.datasets(keys)?;
        let mut rows = Vec::new();
        for row in found.in_file_order() {
            let row = row?;
            let kind = row.group_kind().filter(|kind| *kind != GroupKind::Pair);
            let sequences = row.sequences().map(|sequence| {
                let example = found.train.read(sequence).unwrap();
                example.ids.into_iter().zip(example.labels.iter().map(Option::is_some)).collect()
            });
            rows.push(Self::show(kind.map(|kind| kind == GroupKind::Desirable), sequences));
        }
        Ok((rows, notices))
    }

    /// Returns the training rows as a guest's trainer gets them.
    pub fn guest(&self, keys: &str) -> Result<Vec<String>> {
        let data = Settings::for_trainer(&self.config(keys))?.data;
        let encoder = Encoder::new(Self::tokenizer().into(), &data)?;
        let examples = Examples::open(&Files::new(Grants::Everything), &data, Ok(&encoder), &no_hub, drop)?;
        let mut rows = Vec::new();
        for index in 0..examples.rows().train {
            let EncodedRow { example, details } = examples.get(Split::Train, index, &encoder)?;
            let sequences = [example].into_iter().chain(details.rejected).map(|example| {
                example.tokens.into_iter().zip(example.weights.iter().map(|weight| *weight > 0.0)).collect()
            });
            rows.push(Self::show(details.label, sequences));
        }
        Ok(rows)
    }

    /// Each token of a sequence is its id, and whether it is trained.
    fn show(label: Option<bool>, sequences: impl Iterator<Item = Vec<(u32, bool)>>) -> String {
        let tokenizer = Self::tokenizer();
        let mut texts = Vec::new();
        for tokens in sequences {
            let mut text = String::new();
            for stretch in tokens.chunk_by(|(_, a), (_, b)| a == b) {
                let piece = tokenizer.decode(&stretch.iter().map(|(id, _)| *id).collect::<Vec<_>>()).unwrap();
                text += &if stretch[0].1 { format!("⟦{piece}⟧") } else { piece };
            }
            let text = text.replace("<|im_end|>\n<|im_start|>assistant\n", "<a>");
            texts.push(text.replace("<|im_start|>user\n", "<u>").replace("<|im_end|>\n", "<e>"));
        }
        label.map_or(String::new(), |label| format!("{label} ")) + &texts.join(" | ")
    }
}
