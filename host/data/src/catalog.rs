//! `dataset_info.json`: which file a dataset's name means, and which columns to read.

use std::collections::BTreeMap;
use std::path::Path;

use fthost_config::{DataSettings, Stage, nearest};
use fthost_files::{Files, InputFile};
use fthost_protocol::{Error, Result};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::alpaca::Columns;
use crate::bad_dataset;

const CATALOG: &str = "dataset_info.json";

type Entry = Map<String, Value>;

/// Opens the dataset `name`: an entry of the catalog in `dir`, or else the path of a file,
/// from the current directory or from `dir`.
pub fn open(files: &Files, settings: &DataSettings, name: &str) -> Result<(InputFile, Columns)> {
    let DataSettings { dir, stage, .. } = settings;
    let looks_like_a_file = is_json(name);
    let catalog = match files.open(&dir.join(CATALOG)) {
        Err(error) if looks_like_a_file && error.is_not_found() => None,
        Err(error) if error.is_not_found() => {
            return Err(error.at(format_args!("dataset {name:?} is looked up in dataset_dir")));
        }
        opened => Some(opened?),
    };
    let entries: BTreeMap<String, Box<RawValue>> =
        catalog.as_ref().map(|file| file.json("bad-dataset")).transpose()?.unwrap_or_default();
    let place = dir.join(CATALOG);
    match entries.get(name) {
        Some(entry) => {
            let (file_name, columns) = read_entry(entry, *stage)
                .map_err(|error| error.at(format_args!("{}, entry {name:?}", place.display())))?;
            Ok((files.open(&dir.join(file_name))?, columns))
        }
        None if looks_like_a_file => {
            let in_dir = |error: Error| {
                if error.is_not_found() { files.open(&dir.join(name)).or(Err(error)) } else { Err(error) }
            };
            Ok((files.open(Path::new(name)).or_else(in_dir)?, Columns::usual(*stage)))
        }
        None => {
            let hint =
                nearest(name, entries.keys().map(String::as_str)).map(|near| format!("; did you mean {near:?}?"));
            Err(bad_dataset(format!("{}: has no dataset {name:?}{}", place.display(), hint.unwrap_or_default())))
        }
    }
}

fn is_json(name: &str) -> bool {
    Path::new(name)
        .extension()
        .is_some_and(|ending| ["json", "jsonl"].iter().any(|json| ending.eq_ignore_ascii_case(json)))
}

fn read_entry(entry: &RawValue, stage: Stage) -> Result<(String, Columns)> {
    let entry: Entry =
        serde_json::from_str(entry.get()).map_err(|_| bad_dataset(format!("is {entry}; expected an object")))?;
    let (mut columns, ranking) = (Columns::usual(stage), entry.get("ranking") == Some(&Value::Bool(true)));
    for (key, value) in entry.iter().filter(|(_, value)| !value.is_null()) {
        match (key.as_str(), value) {
            ("columns", Value::Object(names)) => columns = read_columns(names, stage, ranking)?,
            // `tags` only describes conversations, and the other two only datasets on a hub.
            ("file_name" | "file_sha1" | "tags" | "subset" | "folder", _) | ("ranking", Value::Bool(_)) => {}
            ("formatting", alpaca) if alpaca == "alpaca" => {}
            ("split", train) if train == "train" => {}
            _ => {
                return Err(Error::unsupported(format!(
                    "{key}: {value} is not supported; expected a local file_name in alpaca formatting"
                )));
            }
        }
    }
    if ranking && (columns.rejected.is_none() || columns.response.is_none()) {
        return Err(bad_dataset("columns: a ranking dataset must list prompt, chosen and rejected".to_owned()));
    }
    match entry.get("file_name").and_then(Value::as_str) {
        Some(name) if is_json(name) => Ok((name.to_owned(), columns)),
        Some(name) => {
            Err(Error::unsupported(format!("file_name: {name:?} is not supported; expected a .json or .jsonl file")))
        }
        None => Err(bad_dataset("file_name is missing, or is not text".to_owned())),
    }
}

/// As in LLaMA-Factory, a role that is not listed has no column, not its default one.
fn read_columns(names: &Entry, stage: Stage, ranking: bool) -> Result<Columns> {
    let mut columns = Columns::default();
    for (role, name) in names.iter().filter(|(_, name)| !name.is_null()) {
        let column = match role.as_str() {
            "prompt" => &mut columns.prompt,
            "query" => &mut columns.query,
            "response" if ranking => continue,
            "response" => &mut columns.response,
            "chosen" if ranking => &mut columns.response,
            "rejected" if ranking => &mut columns.rejected,
            "history" => &mut columns.history,
            "system" => &mut columns.system,
            _ => {
                let known = "prompt, query, response, history and system, and under `ranking` chosen and rejected,";
                return Err(Error::unsupported(format!("columns: {role:?} is not supported; {known} are")));
            }
        };
        let text =
            name.as_str().ok_or_else(|| bad_dataset(format!("columns: {role} is {name}; expected a column's name")))?;
        *column = Some(text.to_owned());
    }
    if (stage == Stage::Sft && !ranking && columns.response.is_none())
        || (columns.prompt.is_none() && columns.query.is_none())
    {
        let needed = if stage == Stage::Sft { "prompt and response" } else { "prompt" };
        return Err(bad_dataset(format!("columns: {needed} must be listed, since giving columns clears the defaults")));
    }
    if stage == Stage::Pt {
        (columns.response, columns.history, columns.system) = (None, None, None);
    }
    Ok(columns)
}
